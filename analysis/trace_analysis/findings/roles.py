"""Obsolete: `Glossary.loss` replaces this. It goes once nothing imports it."""

from trace_analysis.store.results import Key

LOSS = Key("performance", "loss", "val")
