"""What can be said of a split's targets: their labels, and each one in its context."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_data.inputs import arrays_of
from trace_data.split import Split
from trace_data.task import Task

REPETITION = "repetition"
_REPETITIONS = ("new token", "token seen earlier", "repeated pair")
_CONTEXT_TOKENS, _PASSAGE_WORDS = 16, 64


class Labels(NamedTuple):
    ids: np.ndarray  # [examples, positions], -1 for none
    names: Sequence[str]


class Word(NamedTuple):
    text: str
    column: int | None = None  # where it is the target, if it is one


def token_inputs(split: Split) -> np.ndarray | None:
    """[N, T] or [N, T, F], if the model reads such ids and nothing else but a mask."""
    inputs = split.inputs
    if isinstance(inputs, dict) and inputs.keys() - {"attention_mask"} == {"input_ids"}:
        inputs = inputs["input_ids"]
    is_ids = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "iu"
    return inputs if is_ids and inputs.ndim in (2, 3) else None


def predicts_next_token(split: Split) -> bool:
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


def _read_next(split: Split) -> np.ndarray:
    """[N, T - 1]: whether each target is the input after it. All false unless that is the task."""
    branches, scored = split.branches, split.weights > 0
    goes_on = (branches[:, 1:] == branches[:, :-1]) | (branches[:, :-1] == 0)
    followed = scored[:, :-1] & goes_on & (branches[:, 1:] >= 0)
    # An example's last target, such as an end token, may be followed by padding that is not marked.
    is_inner = scored.cumsum(1)[:, :-1] < scored.sum(1, keepdims=True)
    for tokens in arrays_of(split.inputs):
        if tokens.shape == split.targets.shape == scored.shape:
            same = followed & (split.targets[:, :-1] == tokens[:, 1:])
            if same.any() and (same == followed)[is_inner].all():
                return same
    return np.zeros_like(followed)


def inherited_annotations(split: Split) -> dict[str, np.ndarray]:
    """Targets that are the next inputs have those inputs' labels, unless they are given others."""
    names = [name for name in split.annotations if name not in split.target_annotations]
    if not names or split.weights.ndim != 2 or not (is_next := _read_next(split)).any():
        return {}
    shifted = {name: np.where(is_next, split.annotations[name][:, 1:], -1) for name in names}
    return {k: np.pad(ids, ((0, 0), (0, 1)), constant_values=-1) for k, ids in shifted.items()}


def target_annotations(split: Split) -> dict[str, np.ndarray]:
    return {**split.target_annotations, **inherited_annotations(split)}


def target_labels(task: Task, split: Split, rows: np.ndarray) -> dict[str, Labels]:
    """Of some examples: the split's own, whether next tokens repeat the context, and inherited."""
    found = {
        name: Labels(ids[rows].reshape(len(rows), -1), task.labels.get(name, ()))
        for name, ids in split.target_annotations.items()
    }
    if REPETITION not in found and predicts_next_token(split):
        tokens, real = np.asarray(token_inputs(split)), split.branches >= 0
        kinds = [_repetitions(tokens[row], split.targets[row], real[row]) for row in rows]
        found[REPETITION] = Labels(np.array(kinds), _REPETITIONS)
    inherited = inherited_annotations(split).items()
    return found | {name: Labels(ids[rows], task.labels[name]) for name, ids in inherited}


def token_text(names: Sequence[str], ids: np.ndarray) -> str:
    """Of one token, which may be a sum of features. There, a 0 after the first is no feature."""
    first, *others = np.ravel(ids).tolist()
    texts = [
        str(names[i]) if 0 <= i < len(names) else str(i) for i in (first, *filter(None, others))
    ]
    return "/".join(text.strip() or repr(text) for text in texts)


def _target_text(task: Task, split: Split, row: int, column: int, is_next_token: bool) -> str:
    target = split.targets[(row, column)[: split.weights.ndim]]
    if target.dtype.kind in "iu" and not target.ndim:
        names = task.token_names if is_next_token else ()
        return token_text(task.class_names if len(task.class_names) else names, target)
    return np.array2string(target, precision=3, threshold=6)


def _read_with(split: Split, row: int, column: int, length: int) -> np.ndarray:
    """[T]: the positions of an example that are in one sequence with a prediction."""
    if split.weights.ndim == 2:
        return np.isin(split.branches[row], (0, split.branches[row, column]))
    return np.ones(length, bool) if split.mask is None else split.mask[row]


def _unquoted(split: Split, row: int, column: int) -> str:
    return f"example {row}" + f", position {column}" * (split.weights.ndim == 2)


def in_context(task: Task, split: Split, row: int, column: int) -> tuple[str, str]:
    """The last tokens that a prediction was made from, and its target."""
    answer = _target_text(task, split, row, column, predicts_next_token(split))
    if (tokens := token_inputs(split)) is None:
        return _unquoted(split, row, column), answer
    seen = _read_with(split, row, column, tokens.shape[1])
    if split.weights.ndim == 2:
        seen = seen & (np.arange(len(seen)) <= column)
    words = [token_text(task.token_names, token) for token in tokens[row, seen][-_CONTEXT_TOKENS:]]
    return " ".join(["…"] * bool(seen.sum() > len(words)) + words), answer


def _words(task: Task, split: Split, row: int, column: int) -> Iterator[Word]:
    is_next_token = predicts_next_token(split)

    def answer(at: int) -> Word:
        text = _target_text(task, split, row, at, is_next_token)
        return Word(text if is_next_token else f"→ {text}", at)

    if (tokens := token_inputs(split)) is None:
        yield from (Word(_unquoted(split, row, column)), answer(column))
        return
    is_shown = False  # as the target of the position before
    for at in np.flatnonzero(_read_with(split, row, column, tokens.shape[1])).tolist():
        if not is_shown:
            yield Word(token_text(task.token_names, tokens[row, at]))
        if is_scored := split.weights.ndim == 2 and split.weights[row, at] > 0:
            yield answer(at)
        is_shown = is_scored and is_next_token
    if split.weights.ndim == 1:
        yield answer(column)


def passage(task: Task, split: Split, row: int, column: int) -> list[Word]:
    """The stretch of an example around one prediction, with each target where it is predicted."""
    words = list(_words(task, split, row, column))
    centre = next(index for index, word in enumerate(words) if word.column == column)
    stop = min(len(words), max(_PASSAGE_WORDS, centre + _PASSAGE_WORDS // 4))
    start = max(0, stop - _PASSAGE_WORDS)
    return [*[Word("…")] * (start > 0), *words[start:stop], *[Word("…")] * (stop < len(words))]
