"""A task in words, for a reader who has not met it."""

from collections.abc import Iterator

from trace_data.alchemy.events import EVENTS
from trace_data.targets import predicts_next_token
from trace_data.task import EXACT, Task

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


def _is_alchemy(task: Task) -> bool:
    return tuple(task.events) in EVENTS.values() and task.name.startswith("Alchemy")


def _objective(task: Task) -> str:
    val = task.splits["val"]
    if _is_alchemy(task):
        return _ALCHEMY
    if predicts_next_token(val):
        is_frame = task.name.endswith(", frame") and "roles" in task.labels
        return _FRAME if is_frame else "The model predicts each token from those before it."
    where = "at each scored position" if val.weights.ndim == 2 else "for each example"
    return f"The model makes one prediction {where}."


def described(task: Task) -> Iterator[str]:
    """Sentences on what the model is asked, how much data there is, and what its labels mean."""
    if task.name.startswith("ABSynth, "):
        yield _ABSYNTH
    yield _objective(task)
    train, val = (len(task.splits[name]) for name in ("train", "val"))
    yield f"There are {train:,} training and {val:,} validation examples."
    labels = [
        f"“{name}”"
        + f" is {_ANNOTATIONS.get(name)}" * (name in _ANNOTATIONS)
        + f" ({len(kinds)} kinds)"
        for name, kinds in task.labels.items()
    ]
    if labels:
        yield f"Labels: {'; '.join(labels)}."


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
