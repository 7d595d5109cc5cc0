"""What is known of how each of several runs was made, and which of that differs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.changes import as_meant
from trace_analysis.findings.glossary import Glossary
from trace_analysis.logs.log import Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.store.schemas import FROM_PYTHON
from trace_analysis.store.stored_run import StoredRun

Facts = dict[str, str]
ONLY_LOGGED = (
    "Of how another trainer's runs were made, only what their logs show is known. Their data, "
    "batch size or adapters may differ too."
)
_UNKNOWN = "not known"


def settings_of_each(runs: Sequence[StoredRun]) -> list[Facts]:
    """But for the seed. Those of training are known only of a run that was trained here."""
    defaults: dict[str, Any] = {k: v for run in runs for k, v in run.manifest.defaults.items()}
    shared = [name for name in runs[0].keys if all(name in run.keys for run in runs)]
    described = []
    for run in runs:
        config = defaults | run.manifest.config if run.manifest.trained_here else {}
        signals = {f"{n}.{k}": v for n in shared for k, v in run.index.signals[n].settings.items()}
        facts = config | signals | {"data": run.manifest.data_hash[:8]}
        described.append(
            {k: str(v).removeprefix(FROM_PYTHON) for k, v in facts.items() if k != "seed"}
        )
    return described


def logged_facts(log: Log) -> Facts:
    """The rate has two digits, since a log may just miss the top of a schedule."""
    facts = {}
    for name, series in log.series.items():
        finite, kind = series.where(np.isfinite(series.values)), meaning_of(name).kind
        if kind == "rate" and len(finite.steps):
            facts["highest learning rate"] = f"{finite.values.max():.2g}"
            facts["step of the highest rate"] = f"{finite.steps[finite.values.argmax()]:,}"
        if kind == "epoch" and len(finite.steps):
            facts["epochs"] = f"{round(finite.values.max(), 2):,g}"
    return facts


def _of_trainer(run: StoredRun) -> Facts:
    if not run.logs:
        return {}
    facts, glossary = logged_facts(run.logs[0]), Glossary(run)
    for key in run.logged:
        meaning = meaning_of(key.metric)
        if meaning.kind == "loss" and meaning.is_plain and key.label in ("", run.logs[0].run):
            last = as_meant(glossary, key).values[-1]
            facts[f"last logged {key.metric}"] = "undefined" if np.isnan(last) else f"{last:.3g}"
    return facts


def facts_of(runs: Sequence[StoredRun]) -> list[Facts]:
    """Those settings, each model's size, and what a trainer's log shows."""
    found = []
    for run, facts in zip(runs, settings_of_each(runs), strict=True):
        if not all(one.manifest.trained_here for one in runs):
            facts["examples that are measured"] = facts.pop("data")
        found.append(facts | {"parameters": f"{run.manifest.parameters:,}"} | _of_trainer(run))
    return found


def differences(facts: Sequence[Mapping[str, str]]) -> list[Facts]:
    """Of each, those facts that some two are known to differ in."""
    names = dict.fromkeys(name for own in facts for name in own)
    differing = [name for name in names if len({own[name] for own in facts if name in own}) > 1]
    return [{name: own.get(name, _UNKNOWN) for name in differing} for own in facts]
