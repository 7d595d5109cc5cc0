"""What each experiment can be asked, declared once.

A field here is a flag, its line in `--help`, a keyword of the library's function and its line in
that function's docstring. `--help` reads this module, so it must not import JAX.
"""

import dataclasses
import functools
import inspect
import numbers
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from trace_analysis.shards import ALONE, Shard, as_shard
from trace_jax.errors import TraceError, require, unknown, whole
from trace_jax.settings import Settings, parse_like, setting

F = TypeVar("F", bound=Callable[..., Any])


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def as_list(name: str, values: Any) -> list[Any]:
    require(
        not isinstance(values, str | numbers.Number) and getattr(values, "ndim", 1) > 0,
        f"Give {name} as a list, such as [{values!r}].",
    )
    return [] if values is None else list(values)


def _scalar(kind: type, name: str, value: Any) -> Any:
    if kind is float:
        is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
        require(is_number, f"{name} is {value!r}; give a number.")
    return whole(name, value) if kind is int else kind(value)


def _whole_numbers(flag: str, text: str) -> list[int]:
    found: list[int] = []
    for item in listed(text):
        if (parts := re.fullmatch(r"(\d+)(?::(\d+):([1-9]\d*))?", item)) is None:
            raise TraceError(f"{flag} holds {item!r}. Give whole numbers, or start:stop:stride.")
        start, stop, stride = parts.groups()
        found += range(int(start), int(stop or start) + 1, int(stride or 1))
    require(found or not text, f"{flag}={text} is empty. Give a start that is not past the stop.")
    return found


def _shard_in(flag: str, text: str) -> Shard:
    if (parts := re.fullmatch(r"(\d+)/(\d+)", text)) is None:
        raise TraceError(f"{flag} is {text!r}. Give I/N with I from 0 to N - 1.")
    return as_shard([int(number) for number in parts.groups()])


def _field(default: Any, description: str, *, parse: Any, check: Any) -> Any:
    """`parse(flag, text)` reads a command line, and `check(name, value)` what Python gives."""
    metadata = {"description": description, "choices": (), "parse": parse, "check": check}
    return dataclasses.field(default=default, metadata=metadata)


def several(kind: type, description: str, default: Sequence[Any] = ()) -> Any:
    """A list in Python, and items with commas between them on a command line."""

    def parse(flag: str, text: str) -> list[Any]:
        if kind is int:
            return _whole_numbers(flag, text)
        return [parse_like(kind(), flag, item) for item in listed(text)]

    def check(name: str, values: Any) -> tuple[Any, ...]:
        return tuple(_scalar(kind, f"An item of {name}", x) for x in as_list(name, values))

    return _field(default, description, parse=parse, check=check)


@dataclasses.dataclass(frozen=True)
class Spec(Settings):
    """Each value gets its field's type, so 1e3 is a number of steps. None is the default."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check = field.metadata.get("check", functools.partial(_scalar, type(field.default)))
            given = getattr(self, field.name)
            value = field.default if given is None else check(field.name, given)
            object.__setattr__(self, field.name, value)
        super().__post_init__()

    @classmethod
    def of_keywords(cls, options: Mapping[str, Any], without: Collection[str] = ()) -> Self:
        known = [field.name for field in dataclasses.fields(cls) if field.name not in without]
        for name in options.keys() - known:
            raise unknown("argument", name, known)
        return cls(**options)


def picked(kind: type[Settings], given: Mapping[str, Any]) -> Any:
    """From flags or a stored config, which hold other settings too."""
    return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given})


def takes(
    kind: type[Spec], without: Collection[str] = (), *, and_others: bool = False, **defaults: Any
) -> Callable[[F], F]:
    """Show a function's `**options` as the fields of a spec, in its signature and under `Args`.

    `and_others` says that it takes further keywords too.
    """
    fields = [field for field in dataclasses.fields(kind) if field.name not in without]
    keywords = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(field.name, field.default),
            annotation=field.type,
        )
        for field in fields
    ]
    wrapper = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    lines = "\n".join(wrapper.fill(f"{f.name}: {f.metadata['description']}") for f in fields)

    def documented(function: F) -> F:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        further = [rest] if and_others else []
        function.__signature__ = signature.replace(parameters=[*own, *keywords, *further])  # type: ignore[attr-defined]
        text = inspect.getdoc(function) or ""
        function.__doc__ = text.replace("\n\nReturns:", f"\n{lines}\n\nReturns:")
        return function

    return documented


@dataclasses.dataclass(frozen=True)
class Schedule(Spec):
    """Of `train` and `run`."""

    seed: int = setting(0, "Seed of the weights, the batches and dropout.", least=0, below=2**31)
    steps: int = setting(0, "Steps to train. Raise it to extend a run.", least=0, below=2**31)
    batch_size: int = setting(128, "Examples in a step.", least=1)
    share_support: bool = setting(
        False, "Train a chemistry's queries behind one support; batch_size then counts chemistries."
    )
    time_unit: str = setting(
        "step", "What the cadences and the report count in.", choices=("step", "epoch")
    )
    checkpoint_every: int = setting(
        500,
        "Time between checkpoints. In Python, None is a twentieth of the first call's steps.",
        least=1,
    )
    early_checkpoints: int = setting(
        8, "Log-spaced checkpoints before the first regular one.", least=0, below=1000
    )
    state_every: int = setting(
        10,
        "Keep the optimiser's state at every n-th checkpoint; 0 for none. Forks start sooner from "
        "more of them, at the cost of disk.",
        least=0,
    )
    measure_every: int = setting(
        0,
        "Time between measurements of the stages, to time them more finely; 0 is at checkpoints.",
        least=0,
    )
    stop_early: bool = setting(False, "Stop once every stage is complete.")
    repeatable: bool = setting(
        False,
        "On a GPU, train with slower kernels that give the same bits each time. A CPU always does.",
    )


@dataclasses.dataclass(frozen=True)
class Workers(Spec):
    """How many trainings are shared out."""

    together: int = setting(
        0, "Trainings to run side by side in one program; 0 is 1 on a CPU, else up to 64.", least=0
    )
    shard: Shard = _field(  # noqa: RUF009 - it makes a field
        ALONE,
        "I/N, or (i, n) in Python: do share I, from 0, of the N that workers on one folder do "
        "between them. The last to finish writes the report.",
        parse=_shard_in,
        check=lambda _, pair: as_shard(pair),
    )


@dataclasses.dataclass(frozen=True)
class Freezing(Workers):
    """Of `freeze`. Times are in the run's unit: epochs for Alchemy, else steps."""

    at: Sequence[int] = several(
        int,
        "Times to fork at, in the run's unit. A flag takes 5,20,40 or start:stop:stride. "
        "Default: 5 across the stages.",
    )
    frozen: Sequence[str] = several(
        str,
        "Layers, components, blocks or heads to freeze, one to a fork. L0H0+L0H1 freezes both, and "
        "'none' nothing. Without any, `freeze` takes every layer but the head.",
    )
    stages: Sequence[str] = several(
        str, "Thresholds to time in place of the run's own. Times are counted from the first."
    )
    tolerance: float = setting(
        0.0,
        "A delay that does not count. 0 is the interval between measurements, or 10 in a run that "
        "counts epochs.",
        least=0,
    )
    # With fewer, most parts that delay nothing stay unresolved: see docs/calibration.md#forks.
    replicates: int = setting(
        8,
        "Pairs of forks, each on a new order of batches. 3 show only a large delay. With 1, the "
        "pair keeps the run's order, and gives no verdict.",
        least=1,
    )
    max_delay: int = setting(
        0, "Give a fork up this long after its twin's last stage; 0 is the run's length.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.at, default=0) >= 0, "The times to fork at cannot be negative.")


@dataclasses.dataclass(frozen=True)
class Forking(Freezing):
    """Of `fork`, whose forks go on to the run's end for their final scores."""

    rate: Sequence[float] = several(float, "Factors on the learning rate, one to a fork.")
    without: Sequence[str] = several(
        str,
        "Examples to drop, all in one fork: places in the data from 0, ranges such as 10:19, a "
        "file of places, COLUMN=VALUE, or batch:STEP for the batch that the run took then.",
    )
    weight: float = setting(0.0, "The factor on those examples' loss; 0 drops them.", least=0)
    clamp: Sequence[str] = several(
        str,
        "Attention or outputs to hold fixed, one to a fork, such as L0H0:previous_token, "
        "attention_0:uniform or feed_forward_1:zero. A + joins several.",
    )
    until: int = setting(0, "The time at which forks end; 0 is the run's end.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.without or not self.weight, "Name the examples for `weight`, with `without`.")


@dataclasses.dataclass(frozen=True)
class Explaining(Workers):
    """Of `explain`. Times are in the run's unit."""

    skill: Sequence[str] = several(
        str, "The skills to explain, by name. Default: each that changed, or else a transition."
    )
    near: int = setting(
        -1,
        "A time in the transition or stage to explain; -1 is the one with the strongest head.",
        least=-1,
    )
    between: Sequence[int] = several(
        int, "Two checkpoints, such as 20,40, in place of those around the change."
    )
    part_examples: int = setting(
        0,
        "The most examples on which parts are measured; 0 goes by the model's size.",
        least=0,
    )
    part_heads: int = setting(
        0, "The heads of largest share that are grafted too; likewise with 0.", least=0
    )
    graft: str = setting(
        "", "A new folder, in which to save the model with the old weights of the parts put back."
    )
    undo: Sequence[str] = several(
        str, "The parts to put back there. Default: the smallest group that undoes the change."
    )
    data_checkpoints: int = setting(
        3,
        "The most checkpoints at which the training examples are scored. The time goes with it.",
        least=1,
    )
    minutes: float = setting(
        5.0, "The time for the forks that confirm each skill's examples; 0 is none.", least=0
    )
    until: int = setting(
        0, "The time at which those forks end; 0 is the run's end, if minutes allow.", least=0
    )
    at: int = setting(
        -1,
        "The time to freeze heads at; -1 is as long before the transition as it lasts.",
        least=-1,
    )
    candidates: int = setting(
        0,
        "Heads to freeze, with up to as many controls; 0 is those that stand out, from 1 to 4.",
        least=0,
    )
    replicates: int = setting(
        0,
        "Forks of each head, on new orders of batches; 0 is 5. Forks without examples stop once "
        "their verdict is settled or the minutes are spent, and for them 0 is at most 20.",
        least=0,
    )
    max_delay: int = setting(
        0, "Give a fork up this long after its twin's transition; 0 is the run's length.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.replicates != 1, "replicates must be at least 2, as one has no interval.")
        require(
            not self.between or (len(self.between) == 2 and self.between[0] < self.between[1]),
            "Give `between` two times, the earlier first, as in --between=20,40.",
        )
        require(
            self.near < 0 or not (self.skill or self.between),
            "`near` chooses a transition, so it cannot go with `skill` or `between`. Leave it out.",
        )
        require(self.graft or not self.undo, "Say where to save that model, with --graft=FOLDER.")


@dataclasses.dataclass(frozen=True)
class DataFile(Spec):
    """The examples that a run was trained on, for the commands `explain` and `fork`."""

    data: str = setting(
        "",
        "The file that the run was trained on, or `train` for the training split that the folder "
        "holds. `fork` remembers the last one given.",
    )
    data_columns: Sequence[str] = several(
        str, "Its columns, where they have unusual names, such as prompt=Q,completion=A."
    )
    scored: str = setting(
        "",
        "The tokens that had a loss in training. By default the Trainer's arguments or log tell.",
        choices=("", "all", "answers"),
    )
    max_length: int = setting(
        0, "The tokens at which training cut an example; 0 is as the Trainer recorded.", least=0
    )


@dataclasses.dataclass(frozen=True)
class Sweeping(Workers):
    """Of `sweep`."""

    seeds: Sequence[int] = several(
        int, "Each combination is trained with each seed, and they are averaged.", (0,)
    )
