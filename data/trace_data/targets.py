"""What can be said of a split's targets: their labels, and each one in its context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_data.split import Split
from trace_data.task import Task

REPETITION = "repetition"
_REPETITIONS = ("new token", "token seen earlier", "repeated pair")
_CONTEXT_TOKENS = 16


class Labels(NamedTuple):
    ids: np.ndarray  # [examples, positions], -1 for none
    names: Sequence[str]


def token_inputs(split: Split) -> np.ndarray | None:
    """[N, T] or [N, T, F], if the model reads such ids and nothing else but a mask."""
    inputs = split.inputs
    if isinstance(inputs, dict) and inputs.keys() - {"attention_mask"} == {"input_ids"}:
        inputs = inputs["input_ids"]
    is_ids = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "iu"
    return inputs if is_ids and inputs.ndim in (2, 3) else None


def _predicts_next_token(split: Split) -> bool:
    tokens = token_inputs(split)
    if tokens is None or not tokens.shape == split.targets.shape == split.weights.shape:
        return False
    followed = (split.weights[:, :-1] > 0) & (split.branches[:, 1:] == 0)
    return bool(followed.any() and (split.targets[:, :-1] == tokens[:, 1:])[followed].all())


def _repetitions(tokens: np.ndarray, targets: np.ndarray, real: np.ndarray) -> np.ndarray:
    """[T]: whether each target has been read by then, and whether after this same token."""
    kinds = np.full(len(tokens), -1)
    seen, pairs, previous = set(), set(), -1
    for position in np.flatnonzero(real):
        token, target = int(tokens[position]), int(targets[position])
        seen.add(token)
        pairs.add((previous, token))
        kinds[position], previous = 2 if (token, target) in pairs else target in seen, token
    return kinds


def target_labels(task: Task, split: Split, rows: np.ndarray) -> dict[str, Labels]:
    """Of some examples: the split's own, and for next tokens whether they repeat the context."""
    found = {
        name: Labels(ids[rows].reshape(len(rows), -1), task.labels.get(name, ()))
        for name, ids in split.target_annotations.items()
    }
    if REPETITION not in found and _predicts_next_token(split):
        tokens, real = np.asarray(token_inputs(split)), split.branches >= 0
        kinds = [_repetitions(tokens[row], split.targets[row], real[row]) for row in rows]
        found[REPETITION] = Labels(np.array(kinds), _REPETITIONS)
    return found


def _text(names: Sequence[str], ids: np.ndarray) -> str:
    """Of one token, which may be a sum of features. There, a 0 after the first is no feature."""
    first, *others = np.ravel(ids).tolist()
    texts = [
        str(names[i]) if 0 <= i < len(names) else str(i) for i in (first, *filter(None, others))
    ]
    return "/".join(text.strip() or repr(text) for text in texts)


def in_context(task: Task, split: Split, row: int, column: int) -> tuple[str, str]:
    """The last tokens that a prediction was made from, and its target."""
    target = split.targets[(row, column)[: split.weights.ndim]]
    names = task.token_names if _predicts_next_token(split) else ()
    if target.dtype.kind in "iu" and not target.ndim:
        answer = _text(task.class_names if len(task.class_names) else names, target)
    else:
        answer = np.array2string(target, precision=3, threshold=6)
    if (tokens := token_inputs(split)) is None:
        return f"example {row}" + f", position {column}" * (split.weights.ndim == 2), answer
    seen = np.ones(tokens.shape[1], bool) if split.mask is None else split.mask[row]
    if split.weights.ndim == 2:
        branches = split.branches[row]
        seen = np.isin(branches, (0, branches[column])) & (np.arange(len(branches)) <= column)
    words = [_text(task.token_names, token) for token in tokens[row, seen][-_CONTEXT_TOKENS:]]
    return " ".join(["…"] * bool(seen.sum() > len(words)) + words), answer
