"""The built-in series that have a part of their own in the findings. Reports name none."""

from trace_analysis.findings.records import Curve
from trace_analysis.store.metrics import Key

_LINKED = "attention_to/"
LOSS = Key("performance", "loss", "val")
LOSS_TITLE = "Validation loss"
LOSS_FLOOR = LOSS._replace(metric="floor_loss")
PERFORMANCE = ("performance", "events", "tokens")  # signals whose transitions are explained
# TRACE marks its phase shift where the first falls below the second.
FALLING = Curve(Key("curvature", "score", "train"), "curvature", "Curvature score")
RISING = Curve(Key("dimension", "two_nn", "val", "mean"), "dimension", "Mean dimension")
# What a comparison tabulates at the last step.
HEADLINE_TITLE = "Validation performance at the last step"
HEADLINE = [
    LOSS._replace(metric=m) for m in ("exact_match", "token_accuracy", "bleu", "perplexity")
]


def is_head_score(metric: str) -> bool:
    """Whether a metric of `heads` is a share of a head's attention."""
    return metric in ("induction", "previous_token") or metric.startswith(_LINKED)


def spelled(metric: str) -> str:
    """A metric's name in words."""
    words = metric.rpartition("/")[2].replace("_", " ").replace("@first", " at the first step")
    if metric.startswith(_LINKED):
        return f"attention to {words}"
    whole = {"previous token": "previous-token score", "induction": "induction score"}
    whole |= {"bleu": "BLEU", "llc": "LLC", "r hat": "R-hat"}
    return whole.get(words, words.replace("f1", "F1").replace("cka", "CKA"))
