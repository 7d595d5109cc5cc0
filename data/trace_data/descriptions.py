"""A task in words, for a reader who has not met it: what it asks, and its examples quoted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_data.alchemy import EVENTS
from trace_data.split import Split
from trace_data.task import EXACT, Task, predicts_next_token, token_inputs

_CONTEXT_TOKENS, _PASSAGE_WORDS = 16, 64
_ABSYNTH = "ABSynth is a generated language, with made-up words such as noun7."
_FRAME = (
    "The model reads a sentence and then writes its frame: each role in it, followed by the word "
    "that fills the role, as in “AGENT noun7 PATIENT noun31”."
)
_ALCHEMY = (
    "In Alchemy, potions turn one stone into another, by rules (a chemistry) that differ from one "
    "example to the next. The model reads some of those changes, and names the stone, out of 108, "
    "that a change it was not shown would give."
)
_ALCHEMY_SETS = {
    "A": "one of the 8 stones of this chemistry",
    "B": "one of the 4 stones that the query's potion can lead to",
    "R": "a stone that so many potions can reach",
}
_ANNOTATIONS = {
    "pos": "a word's part of speech",
    "upos": "a word's part of speech",
    "deprel": "a word's syntactic relation",
    "roles": "a word's semantic role, such as the agent who acts",
    "answer_corner": "the answer's place on the cube that a chemistry's stones form",
    "reward": "the value of the query's stone",
}


def described(task: Task) -> Iterator[str]:
    """Sentences on what the model is asked, how much data there is, and what its labels mean."""
    if task.name.startswith("ABSynth, "):
        yield _ABSYNTH
    yield _objective(task)
    train, val = (len(task.splits[name]) for name in ("train", "val"))
    yield f"There are {train:,} training and {val:,} validation examples."
    labels = []
    for name, kinds in task.labels.items():
        meaning = f" is {_ANNOTATIONS[name]}" if name in _ANNOTATIONS else ""
        labels.append(f"“{name}”{meaning} ({len(kinds)} kinds)")
    if labels:
        yield f"Labels: {'; '.join(labels)}."


def _objective(task: Task) -> str:
    val = task.splits["val"]
    if _is_alchemy(task):
        return _ALCHEMY
    if predicts_next_token(val):
        is_frame = task.name.endswith(", frame") and "roles" in task.labels
        return _FRAME if is_frame else "The model predicts each token from those before it."
    where = "at each scored position" if val.weights.ndim == 2 else "for each example"
    return f"The model makes one prediction {where}."


def _is_alchemy(task: Task) -> bool:
    return tuple(task.events) in EVENTS.values() and task.name.startswith("Alchemy")


def event_meanings(task: Task) -> dict[str, str]:
    """By each event's name, what is so when it holds."""
    sets = {EXACT: "exactly right"} | (_ALCHEMY_SETS if _is_alchemy(task) else {})

    def member(name: str) -> str:
        return sets.get(name, f"in the set {name}")

    return {
        event.name: f"the prediction is {member(event.inside)}"
        + (f", given that it is {member(event.given)}" if event.given else "")
        for event in task.events
    }


class Word(NamedTuple):
    text: str
    column: int | None = None  # where it is the target, if it is one


def token_text(names: Sequence[str], ids: np.ndarray) -> str:
    """Of one token, which may be a sum of features. There, a 0 after the first is no feature."""
    first, *others = np.ravel(ids).tolist()
    texts = [
        str(names[i]) if 0 <= i < len(names) else str(i) for i in (first, *filter(None, others))
    ]
    return "/".join(text.strip() or repr(text) for text in texts)


def in_context(task: Task, split: Split, row: int, column: int) -> tuple[str, str]:
    """The last tokens that a prediction was made from, and its target."""
    answer = _target_text(task, split, row, column, predicts_next_token(split))
    if (tokens := token_inputs(split)) is None:
        return _unquoted(split, row, column), answer
    seen = _read_with(split, row, column, tokens.shape[1])
    if split.weights.ndim == 2:
        seen = seen & (np.arange(len(seen)) <= column)
    words = [token_text(task.token_names, token) for token in tokens[row, seen][-_CONTEXT_TOKENS:]]
    if seen.sum() > len(words):
        words.insert(0, "…")
    return " ".join(words), answer


def passage(task: Task, split: Split, row: int, column: int) -> list[Word]:
    """The stretch of an example around one prediction, with each target where it is predicted."""
    words = list(_words(task, split, row, column))
    centre = next(index for index, word in enumerate(words) if word.column == column)
    stop = min(len(words), max(_PASSAGE_WORDS, centre + _PASSAGE_WORDS // 4))
    start = max(0, stop - _PASSAGE_WORDS)
    before = [Word("…")] if start > 0 else []
    after = [Word("…")] if stop < len(words) else []
    return before + words[start:stop] + after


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
    return f"example {row}, position {column}" if split.weights.ndim == 2 else f"example {row}"
