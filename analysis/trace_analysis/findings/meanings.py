"""Obsolete: `glossary.py` replaces this. It goes once nothing imports it."""

from collections.abc import Mapping

from trace_analysis.findings.roles import is_event, is_head_score
from trace_analysis.store.metrics import Key

# By signal and by `_stem`.
_DEFINITIONS = {
    ("performance", "exact_match"): "the share of examples in which every prediction is right",
    ("performance", "*/token_accuracy"): "the share of right predictions, where the target has "
    "this label",
    ("tokens", "loss_by/*"): "the mean loss of the targets that have this label",
    ("tokens", "in_context"): "the loss late in a sequence less that early in it",
    ("probes", "*/accuracy"): "how well a linear classifier reads the label off the last layer",
    ("paper_probes", "*/mean_accuracy"): "a small network that was fitted to read the label at the "
    "last checkpoint, so it tends to rise as the model nears that",
    ("curvature", "score"): "how sharply the loss bends, from the Hessian's top eigenvalues",
    ("curvature", "trace"): "the sum of all the Hessian's eigenvalues",
    ("dimension", "two_nn"): "the number of directions in which nearby hidden states differ",
    ("information", "from_input"): "how much a hidden state tells of the embedding, in nats",
    ("weights", "norm_by_layer"): "the length of a layer's weights as one vector",
    ("weights", "distance_by_layer"): "how far a layer's weights are from the first checkpoint's",
    ("weights", "movement_by_layer"): "how far a layer's weights moved since the checkpoint before",
    ("weights", "stable_rank_by_layer"): "about how many directions a layer's matrices use",
    ("heads", "induction"): "a head's attention to what followed the present token earlier on",
    ("heads", "previous_token"): "a head's attention to the token just before",
    ("heads", "entropy"): "how widely a head spreads its attention",
    ("heads", "ablation"): "the rise in loss when a head's output is replaced by its mean",
    ("heads", "block_ablation"): "the rise in loss when a block's output is replaced by its mean",
}
_BASELINES = {
    "chance": "a uniform guess",
    "uniform": "even attention",
    "majority_class": "always the commonest label",
    "control_task": "the same probe on random labels",
    "floor_loss": "a perfect model",
    "ceiling": "the most that the sample can show",
}
_GAINS = {
    ("loss", "val"): "The validation loss drops",
    ("loss", "train"): "The training loss drops",
    ("token_accuracy", "val"): "More validation targets are predicted right",
    ("token_accuracy", "train"): "More training targets are predicted right",
    ("exact_match", "val"): "The model gets more examples wholly right",
    ("in_context", "val"): "Late tokens gain on early ones",
}


def _stem(metric: str) -> str:
    """With a star for the name of an annotation."""
    if metric.startswith("loss_by/"):
        return "loss_by/*"
    return "*/" * ("/" in metric) + metric.rpartition("/")[2]


def definition(key: Key, events: Mapping[str, str]) -> str:
    """Of a built-in series; empty where its title says enough. `events` are the task's."""
    if is_event(key):
        return f"how often {events[key.metric]}" if key.metric in events else ""
    if key.signal == "heads" and is_head_score(key.metric) and "/" in key.metric:
        return "the share of a head's attention that goes to those tokens"
    text = _DEFINITIONS.get((key.signal, _stem(key.metric)), "")
    is_output = text and (key.signal, key.label) == ("weights", "head")
    return f"{text}; “head” is the output layer" if is_output else text


def annotation(key: Key) -> str:
    """Of a series of performance by label, what its labels are of."""
    return key.metric.removeprefix("loss_by/").removesuffix("/token_accuracy")


def baseline_name(metric: str) -> str:
    name = metric.partition("(")[0].rpartition("/")[2]
    return _BASELINES.get(name, name.replace("_", " "))


def is_gain(key: Key, move: float) -> bool:
    """Whether a move in a series of performance is for the better."""
    is_loss = _stem(key.metric) in ("loss", "perplexity", "loss_by/*", "in_context")
    return not is_event(key) and move != 0 and (move < 0) == is_loss


def gain_in_words(key: Key) -> str:
    """What has happened when such a series without a label gains; empty if its title says it."""
    return _GAINS.get((key.metric, key.split), "")
