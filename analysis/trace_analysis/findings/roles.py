"""The built-in series that have a part of their own in the findings. Reports name none."""

import re

from trace_analysis.findings.records import Curve
from trace_analysis.store.metrics import Key

_LINKED = "attention_to/"
HEAD_KINDS = {"induction": "induction head", "previous_token": "previous-token head"}
LOSS = Key("performance", "loss", "val")
LOSS_TITLE = "Validation loss"
LOSS_FLOOR = LOSS._replace(metric="floor_loss")
SCORES = {LOSS: LOSS_TITLE, LOSS._replace(metric="token_accuracy"): "Validation accuracy"}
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


def head_with(role: str) -> str:
    """As "an induction head", for one of those scores."""
    kind = HEAD_KINDS.get(role, f"head with {spelled(role)}")
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


def is_ablation(key: Key) -> bool:
    """It shows what a model needs. It can rise for a part that training never touched."""
    return key.signal == "heads" and key.metric.endswith("ablation")


def is_event(key: Key) -> bool:
    """Its rise need not be a gain, unless the task makes it a stage."""
    return key.signal == "events"


def is_head(key: Key) -> bool:
    return bool(re.fullmatch(r"L\d+H\d+", key.label))


def layer_of(head: str) -> int:
    return int(head.removeprefix("L").partition("H")[0])


def is_labelled_by_layer(key: Key) -> bool:
    return key.metric.endswith("_by_layer")


def controls_of(key: Key) -> list[Key]:
    """The series that a built-in one must beat to mean anything, beside its figure's references."""
    annotation, _, name = key.metric.rpartition("/")
    is_probe = (key.signal, name) == ("probes", "accuracy")
    return [key._replace(metric=f"{annotation}/control_task")] * is_probe


def spelled(metric: str) -> str:
    """A metric's name in words."""
    words = metric.rpartition("/")[2].replace("_", " ").replace("@first", " at the first step")
    if metric.startswith(_LINKED):
        return f"attention to {words}"
    whole = {"previous token": "previous-token score", "induction": "induction score"}
    whole |= {"bleu": "BLEU", "llc": "LLC", "r hat": "R-hat"}
    return whole.get(words, words.replace("f1", "F1").replace("cka", "CKA"))
