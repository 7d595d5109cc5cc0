"""A task: its splits, what their ids mean, the events to follow, and the labels of its targets."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_data.errors import require
from trace_data.skill import Skill
from trace_data.split import Split, arrays_of, real_positions
from trace_data.tokenizer import Tokenizer

EXACT = "C"  # the candidate set that holds only the target
REPETITION = "repetition"  # the labels that every task of next tokens has
_REPETITIONS = ("new token", "token seen earlier", "repeated pair")


@dataclasses.dataclass(frozen=True)
class Event:
    """A rate to follow over training: how often the predicted class is in a set of candidates.

        P(prediction in `inside` | prediction in `given`)

    The `events` signal measures it on the `val` split. The sets are named in `Split.candidates`,
    except for `C`, which is always there and holds only the target.

    Attributes:
        name: The name of the metric, such as `B|A`.
        inside: The candidate set that counts as a hit.
        given: Only predictions in this candidate set are counted. Left empty, all are.
        stage: Whether the event is a stage of learning, whose completion time is to be reported.
            For a stage, `inside` must lie within `given`.
        by: A target annotation. The rate is then measured for each of its labels separately.
        figure: The title of the event's figure. Events with the same title are drawn together.

    Examples:
        Where the prediction has the right parity, how often is it exactly right?

        >>> import numpy as np
        >>> from trace_data import Event, Split, Task
        >>> digits = np.arange(4)
        >>> split = Split(digits[:, None], digits, candidates={"parity": [[0, 2], [1, 3]] * 2})
        >>> exact = Event("exact|parity", inside="C", given="parity", stage=True)
        >>> Task({"train": split, "val": split}, events=[exact]).events[0].name
        'exact|parity'
    """

    name: str
    inside: str
    given: str = ""
    _: dataclasses.KW_ONLY
    stage: bool = False
    by: str = ""
    figure: str = "Factors of the accuracy"


def nested_events(*sets: str) -> tuple[Event, ...]:
    """Factorise the accuracy by the chain rule over ever smaller candidate sets.

    If A contains B, and B contains the set C that holds only the target, then

        P(C) = P(A) P(B | A) P(C | A, B).

    Args:
        *sets: Names from `Split.candidates`, from the largest set to the smallest. Each must
            contain the next, and the last must contain the target. `Task` checks that.

    Returns:
        An `Event` for each factor, marked as a stage, and then one for their product, `C`.

    Examples:
        >>> from trace_data import nested_events
        >>> [(event.name, event.stage) for event in nested_events("A", "B")]
        [('A', True), ('B|A', True), ('C|AB', True), ('C', False)]
    """
    chain = (*sets, EXACT)
    stages = [Event(chain[0], chain[0], stage=True)]
    for depth, (given, inside) in enumerate(itertools.pairwise(chain), 1):
        stages.append(Event(f"{inside}|{''.join(chain[:depth])}", inside, given, stage=True))
    return (*stages, Event(EXACT, EXACT, figure="Accuracy"))


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """The data that a model is trained and measured on, with its ground truth.

    Attributes:
        splits: A `Split` for `train`, one for `val`, and perhaps others.
        name: What the report calls the task.
        labels: For each annotation of the splits, the names of its label ids, in order.
        events: The rates that the `events` signal measures on `val`; see `nested_events`.
        vocabulary: The number of input ids. Left at 0, it is one more than the largest in any
            split, or stays 0 if the inputs are not integers.
        classes: The number of output classes. Left at 0, it is read from the targets likewise.
        notes: Sentences that tell the report's reader what was done to the data.
        token_names: The text of each input id, for the examples that a report quotes. An id
            beyond them is quoted as its number.
        class_names: The same for each class. Where the targets are next tokens, leave it out.
        tokenizer: What made the ids from text, and makes them from new text. `language_task` and
            `subword_task` set it. A run folder does not store it.
        skills: What the `skills` signal scores. They may change without making it another task.

    Raises:
        DataError: If `train` or `val` is missing, an id is out of range or has no name, or an event
            needs a set or an annotation that `val` lacks, or the sets of a stage do not nest.

    Examples:
        Addition modulo 5, with one prediction for each pair of numbers:

        >>> import numpy as np
        >>> from trace_data import Split, Task
        >>> pairs = np.array([(a, b) for a in range(5) for b in range(5)])
        >>> sums = pairs.sum(1) % 5
        >>> train, val = Split(pairs[:20], sums[:20]), Split(pairs[20:], sums[20:])
        >>> task = Task({"train": train, "val": val}, name="addition")
        >>> task.vocabulary, task.classes
        (5, 5)
    """

    splits: Mapping[str, Split]
    _: dataclasses.KW_ONLY
    name: str = "task"
    labels: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    events: Sequence[Event] = ()
    vocabulary: int = 0
    classes: int = 0
    notes: Sequence[str] = ()
    token_names: Sequence[str] = ()
    class_names: Sequence[str] = ()
    tokenizer: Tokenizer | None = dataclasses.field(default=None, repr=False)
    skills: Sequence[Skill] = ()

    def __post_init__(self) -> None:
        require(
            {"train", "val"} <= set(self.splits),
            f"A task needs the splits 'train' and 'val'; this one has {list(self.splits)}.",
        )
        require(
            all(isinstance(split, Split) for split in self.splits.values()),
            "Give each split as a trace_data.Split(inputs, targets).",
        )
        splits = self.splits.values()
        self._check_ids("vocabulary", "inputs", [(s.inputs, real_positions(s)) for s in splits])
        self._check_ids("classes", "targets", [(s.targets, s.weights > 0) for s in splits])
        for split in self.splits.values():
            for name, ids in [*split.annotations.items(), *split.target_annotations.items()]:
                require(
                    ids.max() < len(self.labels.get(name, ())),
                    f"Annotation {name!r} has ids up to {ids.max()}; name them all in `labels`.",
                )
        require(
            not any(isinstance(x, Mapping | str) for x in (self.token_names, self.class_names)),
            "Give token_names and class_names as lists, with the name of each id in order.",
        )
        require(
            isinstance(self.tokenizer, Tokenizer | None),
            "tokenizer must be another task's. To read text with a model's own, use subword_task.",
        )
        for event in self.events:
            self._check_event(event, self.splits["val"])
        self._check_skills()

    def _check_skills(self) -> None:
        require(
            isinstance(self.skills, Sequence) and all(isinstance(s, Skill) for s in self.skills),
            "Give skills as a list of trace_data.Skill, such as read_skills returns.",
        )
        groups = {skill.group for skill in self.skills} - {""}
        for name, count in collections.Counter([*(s.name for s in self.skills), *groups]).items():
            require(count == 1, f"Two skills are named {name!r}. Rename one: --skill=NAME=FILE.")

    def _check_ids(self, field: str, part: str, arrays: Sequence[tuple[Any, np.ndarray]]) -> None:
        """Each array comes with where it counts."""
        if not all(isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" for ids, _ in arrays):
            return
        size = getattr(self, field) or 1 + max(int(ids.max()) for ids, _ in arrays)
        object.__setattr__(self, field, size)
        require(
            all(ids[counts].min() >= 0 and int(ids[counts].max()) < size for ids, counts in arrays),
            f"The {part} must lie from 0 to {size - 1}, as {field} says. Mark padding with `mask`, "
            "and a position that has no target with weight 0.",
        )

    @staticmethod
    def _check_event(event: Event, split: Split) -> None:
        sets = {**split.candidates, EXACT: split.targets[split.weights > 0][:, None]}
        for name in filter(None, (event.inside, event.given)):
            require(
                name in sets, f"Event {event.name!r} needs the candidate set {name!r} in 'val'."
            )
        require(
            not event.by or event.by in split.target_annotations,
            f"Event {event.name!r} needs the target annotation {event.by!r} in 'val'.",
        )
        if event.stage and event.given:
            inner, outer = sets[event.inside], sets[event.given]
            require(
                np.all((inner[:, :, None] == outer[:, None]).any(2) | (inner < 0)),
                f"Candidate set {event.inside!r} is not within {event.given!r}, so the stages "
                "would not multiply to the accuracy. Nest the sets.",
            )


def at_last_position(task: Task) -> Task:
    """A task with one target for each token sequence, as one that a decoder can be trained on."""

    def convert(split: Split) -> Split:
        ends = -1 if split.mask is None else -1 - split.mask[:, ::-1].argmax(1)

        def last(values: np.ndarray, fill: int) -> np.ndarray:
            spread = np.full(split.inputs.shape[:2], fill, values.dtype)
            spread[np.arange(len(split)), ends] = values
            return spread

        return Split(
            split.inputs,
            last(split.targets, 0),
            last(split.weights, 0),
            annotations={name: last(ids, -1) for name, ids in split.annotations.items()},
            target_annotations={
                name: last(ids, -1) for name, ids in split.target_annotations.items()
            },
            candidates=split.candidates,
            mask=split.mask,
        )

    return dataclasses.replace(task, splits={k: convert(v) for k, v in task.splits.items()})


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


class Labels(NamedTuple):
    ids: np.ndarray  # [examples, positions], -1 for none
    names: Sequence[str]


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


def target_annotations(split: Split) -> dict[str, np.ndarray]:
    return {**split.target_annotations, **inherited_annotations(split)}


def inherited_annotations(split: Split) -> dict[str, np.ndarray]:
    """Targets that are the next inputs have those inputs' labels, unless they are given others."""
    names = [name for name in split.annotations if name not in split.target_annotations]
    if not names or split.weights.ndim != 2 or not (is_next := _read_next(split)).any():
        return {}
    shifted = {name: np.where(is_next, split.annotations[name][:, 1:], -1) for name in names}
    return {k: np.pad(ids, ((0, 0), (0, 1)), constant_values=-1) for k, ids in shifted.items()}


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
