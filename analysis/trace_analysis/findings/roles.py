"""Obsolete: `glossary.py` replaces this. It goes once nothing imports it."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings import explanations, tokens
from trace_analysis.findings.glossary import Glossary, is_head  # noqa: F401
from trace_analysis.findings.records import Explanation
from trace_analysis.signals.display import Plot
from trace_analysis.store.metrics import Key
from trace_analysis.store.stored_run import StoredRun

_LINKED = "attention_to/"
HEAD_KINDS = {"induction": "induction head", "previous_token": "previous-token head"}
LOSS = Key("performance", "loss", "val")
LOSS_TITLE = "Validation loss"
LOSS_FLOOR = LOSS._replace(metric="floor_loss")
SCORES = {LOSS: LOSS_TITLE, LOSS._replace(metric="token_accuracy"): "Validation accuracy"}
HEADLINE_TITLE = "Validation performance at the last step"


def is_head_score(metric: str) -> bool:
    """Whether a metric of `heads` is a share of a head's attention."""
    return metric in ("induction", "previous_token") or metric.startswith(_LINKED)


def head_with(role: str) -> str:
    """As "an induction head", for one of those scores."""
    kind = HEAD_KINDS.get(role, f"head with {spelled(role)}")
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


def is_event(key: Key) -> bool:
    """Its rise need not be a gain, unless the task makes it a stage."""
    return key.signal == "events"


def is_labelled_by_layer(key: Key) -> bool:
    return key.metric.endswith("_by_layer")


def spelled(metric: str) -> str:
    """A metric's name in words."""
    words = metric.rpartition("/")[2].replace("_", " ").replace("@first", " at the first step")
    if metric.startswith(_LINKED):
        return f"attention to {words}"
    whole = {"previous token": "previous-token score", "induction": "induction score"}
    whole |= {"bleu": "BLEU", "llc": "LLC", "r hat": "R-hat"}
    return whole.get(words, words.replace("f1", "F1").replace("cka", "CKA"))


def plots_of(run: StoredRun) -> list[tuple[str, Plot]]:
    return Glossary(run).plots


def scores_of(run: StoredRun) -> dict[Key, str]:
    glossary = Glossary(run)
    return glossary.scores | {key: glossary.wording.of(title) for key, title in SCORES.items()}


def undrawn_metrics(run: StoredRun, signal: str) -> list[str]:
    return Glossary(run).undrawn(signal)


def key_of(part: str, metric: str) -> Key:
    return Key("heads", metric, "" if metric == "induction" else "val", label=part)


def token_losses(run: StoredRun) -> tokens.TokenLosses | None:
    return tokens.token_losses(Glossary(run))


def patterns_of(run: StoredRun, found: Sequence[Explanation]) -> explanations.Patterns | None:
    return explanations.patterns_of(Glossary(run), found)


def highest_scores(run: StoredRun) -> Iterator[Key]:
    return explanations.highest_scores(Glossary(run))
