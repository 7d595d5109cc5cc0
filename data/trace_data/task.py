"""A task: splits of arrays, with the ground truth beside them. Shapes: N examples, T positions."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trace_data.errors import require
from trace_data.inputs import arrays_of, as_inputs, narrowed, own_mask

MAX_SEQUENCE = 8192
IGNORED = -100  # the label that PyTorch leaves out of a loss
EXACT = "C"  # the candidate set that holds only the target


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Examples with a prediction at each position (weights [N, T]) or one each (weights [N]).

    N counts the examples and T the positions, of which there may be 8,192. Inputs and targets of 64
    bits are narrowed to 32, as JAX will hold them.

    Attributes:
        inputs: [N, T] token ids, [N, T, F] feature ids, or any [N, ...] that the model reads, or
            a dict or a tuple of such arrays.
        targets: What the model's criterion compares with its outputs. Its shape starts with that
            of `weights`.
        weights: Each prediction's weight in the loss; one with weight 0 is not scored. By default 1
            for each integer target, or for each example of other targets, and 0 for padding. A
            target of -100 always has weight 0. One with weight 0 may be anything, even NaN.
        annotations: For probes: by name, a label id for each input position, or -1 for none. Each
            is shaped like `weights`, and `Task.labels` names the ids.
        target_annotations: The same for each target, to break accuracy down by.
        candidates: By name, a set of classes for each scored prediction: [S, K], with the rows in
            the order of `targets[weights > 0]` and padded with -1. An `Event` is defined on them.
        lengths: [N], how many positions of each example are real, where the rest is padding. It is
            a short way to give `mask`, and is not kept.
        mask: [N, T], true for the real positions and false for padding, which may be on either
            side. By default it is the inputs' own `attention_mask`, if they are a dict with one.
            Where each position has a prediction, it is kept as `branches`.
        branches: Shaped like `weights`, for examples in which several continuations share a prefix,
            the trunk: 0 for the trunk, 1, 2, ... for the continuations, and -1 for padding. In
            `[0, 0, 1, 2, -1]`, the third and fourth tokens see the first two but not each other.
        exchangeable: (count, length): each example starts with `count` blocks of `length` tokens,
            whose order training shuffles afresh each time that it draws the example.
        logprobs: Each target's true log-probability, where a generator knows it.

    Raises:
        DataError: If the shapes disagree, a weight is negative or not finite, every weight is 0,
            or padding has a weight.

    Example:
        >>> import numpy as np
        >>> from trace_data import Split
        >>> tokens = np.array([[1, 2, 3, 4], [5, 6, 7, 0]])
        >>> split = Split(tokens[:, :-1], tokens[:, 1:], lengths=np.array([3, 2]))
        >>> split.weights.tolist()
        [[1.0, 1.0, 1.0], [1.0, 1.0, 0.0]]
    """

    inputs: Any
    targets: np.ndarray
    weights: np.ndarray = None  # type: ignore[assignment]
    _: dataclasses.KW_ONLY
    annotations: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    target_annotations: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    candidates: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    lengths: dataclasses.InitVar[np.ndarray | None] = None
    branches: np.ndarray = None  # type: ignore[assignment]
    exchangeable: tuple[int, int] = (0, 0)
    logprobs: np.ndarray | None = None
    mask: np.ndarray | None = None

    def __post_init__(self, lengths: np.ndarray | None) -> None:
        require(
            not isinstance(self.targets, Mapping),
            "Targets are one array. Stack several along a last axis, for the criterion to part.",
        )
        targets = narrowed(self.targets)
        require(targets.ndim and len(targets), "A split needs at least one example.")
        inputs, weights, branches = (
            as_inputs(self.inputs, len(targets)),
            self.weights,
            self.branches,
        )
        shape = targets.shape if targets.dtype.kind in "iu" else targets.shape[:1]
        shape = shape if weights is None else np.shape(weights)
        shapes = [array.shape for array in arrays_of(inputs)]
        require(
            len(shape) in (1, 2)
            and targets.shape[: len(shape)] == shape
            and any(found[: len(shape)] == shape for found in shapes)
            and all(found[:1] == shape[:1] for found in shapes),
            f"Inputs {', '.join(map(str, shapes))} and targets {targets.shape} must both start "
            f"with the weights' shape {shape}, which is [examples] or [examples, positions].",
        )
        mask = _mask_of(inputs, shape, self.mask, lengths if branches is None else None)
        if len(shape) == 2 and mask is not None:
            branches, mask = np.where(mask, 0 if branches is None else branches, -1), None
        branches = np.zeros(shape, np.int16) if branches is None else np.asarray(branches, np.int16)
        weights = np.asarray(branches >= 0 if weights is None else weights, np.float32)
        if targets.dtype.kind == "i" and targets.shape == shape:
            weights = np.where(targets == IGNORED, 0, weights)
        filled = {
            "inputs": inputs,
            "targets": targets,
            "weights": weights,
            "branches": branches,
            "mask": mask,
            "exchangeable": tuple(self.exchangeable),
        }
        for group in ("annotations", "target_annotations", "candidates"):
            filled[group] = {k: np.asarray(v, np.int32) for k, v in getattr(self, group).items()}
        for name, value in filled.items():
            object.__setattr__(self, name, value)
        self._check()

    def _check(self) -> None:
        shape = self.weights.shape
        require(
            len(shape) == 1 or shape[1] <= MAX_SEQUENCE,
            f"Sequences of {shape[-1]} positions are over the limit of {MAX_SEQUENCE}; "
            "shorten them.",
        )
        aligned = [*self.annotations.items(), *self.target_annotations.items()]
        for name, array in [*aligned, ("branches", self.branches)]:
            require(array.shape == shape, f"{name!r} has shape {array.shape}; give it {shape}.")
        require(
            np.isfinite(self.weights).all() and self.weights.min() >= 0 and self.weights.any(),
            "Weights must be finite and not negative, and at least one must be positive.",
        )
        require(not self.weights[self.branches < 0].any(), "Padding must have weight 0.")
        branches = self.branches.reshape(len(self), -1)
        require(
            not np.any((branches == 0) & (np.maximum.accumulate(branches, axis=1) > 0)),
            "In `branches`, the trunk (0) must come before the continuations. To mark padding "
            "with zeros and real positions with ones, give `mask`.",
        )
        scored = np.count_nonzero(self.weights)
        for name, sets in self.candidates.items():
            require(
                sets.ndim == 2 and len(sets) == scored,
                f"Candidate set {name!r} has shape {sets.shape}; give a row for each of the "
                f"{scored} predictions that have a weight.",
            )

    def __len__(self) -> int:
        return len(self.targets)


def _real(split: Split) -> np.ndarray:
    return split.branches >= 0 if split.mask is None else split.mask


def _mask_of(inputs: Any, shape: tuple[int, ...], mask: Any, lengths: Any) -> np.ndarray | None:
    """[N, T], from whichever way it was given. `shape` is that of the weights."""
    grids = {array.shape[:2] for array in arrays_of(inputs) if array.ndim > 1}
    grids = {shape} if len(shape) == 2 else grids
    if lengths is not None:
        require(mask is None, "Give `lengths` or `mask`, not both.")
        require(
            len(grids) == 1 and np.shape(lengths) == shape[:1] and np.min(lengths) >= 1,
            "lengths needs inputs with one number of positions, and one positive number for each "
            "example.",
        )
        return np.arange(grids.pop()[1]) < np.asarray(lengths)[:, None]
    if mask is None:
        mask = own_mask(inputs)
        return mask.astype(bool) if mask is not None and mask.shape in grids else None
    require(
        np.shape(mask) in grids and np.isin(mask, (0, 1)).all(),
        f"mask has shape {np.shape(mask)}. Give it the inputs' [examples, positions], with 1 for a "
        "real position and 0 for padding.",
    )
    return np.asarray(mask, bool)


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

    Example:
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

    Example:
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

    Raises:
        DataError: If `train` or `val` is missing, an id is out of range or has no name, or an event
            needs a set or an annotation that `val` lacks, or the sets of a stage do not nest.

    Example:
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
        self._check_ids("vocabulary", "inputs", [(s.inputs, _real(s)) for s in splits])
        self._check_ids("classes", "targets", [(s.targets, s.weights > 0) for s in splits])
        for split in self.splits.values():
            for name, ids in [*split.annotations.items(), *split.target_annotations.items()]:
                require(
                    ids.max() < len(self.labels.get(name, ())),
                    f"Annotation {name!r} has ids up to {ids.max()}; name them all in `labels`.",
                )
        for event in self.events:
            self._check_event(event, self.splits["val"])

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
