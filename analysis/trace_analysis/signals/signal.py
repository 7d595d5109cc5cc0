"""What a signal is: a measurement of one checkpoint, with what it reads, costs and returns."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_analysis.signals.display import Metric, Plot, Watch
from trace_analysis.signals.study import Study, bounded_batch
from trace_jax import Model
from trace_jax.errors import require, unknown
from trace_jax.models.model import Variables
from trace_jax.settings import parse_like

# `Run.array` gives these names to its own dimensions and coordinates.
_RESERVED_DIMS = {"step", "split", "layer", "label", "value", "stderr", "flagged", "note"}
UNDEFINED = "undefined: "  # opens the note of a NaN; a flag that opens so gives the reason


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reading:
    """A value that a signal measured: a scalar, one for each of `labels`, or an array with `dims`.

    Scalars and labelled values are rows of `metrics.csv`. Arrays are kept beside them, and
    `Run.array` gives either kind over steps.

    Attributes:
        metric: its name.
        value: the number or numbers.
        stderr: its standard error, of the same shape, if it has one.
        parts: how far each of G disjoint groups of the examples pulls the value, as a last axis
            that sums to 0. With it, a change between steps is tested by its paired error, which
            is often far smaller. The groups must be the same at every step; 16 is a good G.
        flags: a note, such as "unconverged", to whether it applies to each value. The report marks
            those values.
        split: the split that it was measured on, if one.
        layer: the layer that it describes, if one.
        labels: a name for each entry of a vector.
        undefined: the note for a value that is not finite.
        dims: a name for each axis of an array.
        coords: for any of `dims`, a number or a name for each of its entries.

    Examples:
        >>> import numpy as np
        >>> from trace_analysis import Reading
        >>> scalar = Reading("norm", 3.0, 0.1, layer="layer_0")
        >>> heads = {"head": ["L0H0", "L0H1"]}
        >>> Reading("entropy", np.ones((2, 16)), dims=("head", "position"), coords=heads).dims
        ('head', 'position')
    """

    metric: str = dataclasses.field(metadata={"static": True})
    value: Any
    stderr: Any = None
    parts: Any = None
    _: dataclasses.KW_ONLY
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    split: str = _static("")
    layer: str = _static("")
    labels: tuple[str, ...] = _static(())
    undefined: str = _static("the estimate is not finite")
    dims: tuple[str, ...] = _static(())
    coords: Any = dataclasses.field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        # JAX hashes these three when it compiles, so each is made a tuple.
        dims = (self.dims,) if isinstance(self.dims, str) else tuple(self.dims)
        coords = tuple(
            (dim, ticks if isinstance(ticks, tuple) else tuple(np.asarray(ticks).tolist()))
            for dim, ticks in dict(self.coords).items()
        )
        for name, value in (("labels", tuple(self.labels)), ("dims", dims), ("coords", coords)):
            object.__setattr__(self, name, value)
        require(
            not (dims and self.labels) and {dim for dim, _ in coords} <= set(dims),
            f"The metric {self.metric!r} takes either labels, or dims and their coords.",
        )
        require(
            len(set(dims) - _RESERVED_DIMS) == len(dims),
            f"The dims of {self.metric!r} must differ from each other and from "
            f"{', '.join(sorted(_RESERVED_DIMS))}. Rename them.",
        )


def _require_list(value: Any, kind: type, subject: str, items: str) -> None:
    """A generator would be used up by its first reader, and a string read letter by letter."""
    is_list = isinstance(value, Collection) and not isinstance(value, str)
    require(
        is_list and all(isinstance(item, kind) for item in value),
        f"The {subject} must be a list of {items}, in square brackets, and not {value!r}.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """What a signal takes of time and memory, and how it can make do with less.

    Attributes:
        passes: its work at one checkpoint, in forward passes over its largest batch. A replay
            orders signals by this, and tells from it whether one will fit in the time.
        budget: parameters times tokens that it may read of a language model from `from_pretrained`
            or `from_torch`, on a CPU. A GPU has 1,000 times as much. By default there is no limit.
        tokens: the fewest and the most that the budget can come to.
        counts: the settings that count examples, which are lowered to meet the budget.
        on_text: settings that differ for such a model, whose examples are windows of text.
        leaner: changes to its settings that measure the same thing in less memory. Each is added
            to those before it until the compiled signal fits. One that names a setting that the
            user gave is passed over.
        copies: how many copies of the parameters it holds, if that is known. Settings that would
            take half the memory by this count are not even compiled, if there are leaner ones.
        repeatable: it relies on getting the same bits when it computes something again. That is
            slower on a GPU.

    Examples:
        >>> from trace_analysis import Cost
        >>> Cost(passes=3, budget=1e10, leaner=[{"chunk_tokens": 256}]).counts
        ('examples',)
    """

    passes: float = 1
    budget: float | None = None
    tokens: tuple[float, float] = (0, math.inf)
    counts: Sequence[str] = ("examples",)
    on_text: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    leaner: Sequence[Mapping[str, Any]] = ()
    copies: float = 0
    repeatable: bool = False

    def __post_init__(self) -> None:
        _require_list(self.counts, str, "counts of a Cost", "settings' names")
        _require_list(self.leaner, Mapping, "leaner of a Cost", "dicts from setting to value")
        require(
            isinstance(self.on_text, Mapping),
            f"The on_text of a Cost must be a dict from setting to value, not {self.on_text!r}.",
        )


def _checked_cost(cost: Any, signal: str) -> Cost:
    require(
        isinstance(cost, Cost | None),
        f"The cost of {signal!r} must be a trace_analysis.Cost, as in Cost(passes=3), or a "
        f"function that returns one, and not {cost!r}.",
    )
    return cost or Cost()


class Earlier(NamedTuple):
    """The parameters that a checkpoint is compared with, or None where they are not at hand."""

    start: Any = None
    previous: Any = None
    gaps: tuple[int, ...] = ()  # the steps since the previous checkpoint, and those just before it


def _validation_batch(study: Study, settings: Any) -> tuple[Any, Any]:
    return bounded_batch(study, "val", 256), settings


@dataclasses.dataclass(frozen=True)
class Signal:
    """A measurement of one checkpoint. It needs only a name and a function; the rest is optional.

    Attributes:
        name: letters, digits and `_`. With a built-in signal's name, it takes that one's place.
        measure: `(model, variables, batch, context, key)` to `Reading`s, or to a dict of scalars.
            Every checkpoint gets the same batch, context and key.
        settings: a frozen dataclass, whose fields `--set` can change.
        prepare: `(study, settings)` to the batch and the context, called once. By default these are
            up to 256 validation examples, and the settings. `study` is a `Study`.
        jit: False lets `measure` use NumPy or scikit-learn, one checkpoint at a time.
        vectorise: False measures one checkpoint at a time on a CPU. That is faster for a loop that
            runs until it converges, since in a `vmap` every checkpoint waits for the slowest.
        anchors: `(steps, settings)` to the steps of the other checkpoints that `prepare` reads, as
            `study.anchors`.
        needs_adam: adds the optimiser's state to the variables, as `variables["adam"]`.
        needs_states: it reads only hidden states. `prepare` gives `study.points(...)` as the batch,
            or a tuple or dict of them, and `measure` gets each as a dict from layer to [N, D], with
            no variables. Signals that ask for the same points share one forward pass.
        needs_earlier: adds the parameters of the first and the previous checkpoint, as
            `variables["earlier"].start` and `.previous`, or None. It says which metrics read which,
            by how their names begin: `{"distance": "start", "movement": "previous"}`.
        needs_hessian: it takes Hessian-vector products. A model whose second derivative is wrong
            is then refused, and values that float32 spoils are flagged.
        data: its own, such as `Split`s from a user's files. `prepare` reads it as `study.data`.
        cost: a `Cost`, or a function from `(model, settings)` to one.
        stages: metrics to time: each is complete once it stays at or above 0.95.
        plots: by default, a figure for each metric.
        watch: by default, each metric is searched for landmarks.
        metrics: what each metric is, as `Metric`s, so that findings can use and explain it.
        version: change it to have the results computed again. An edit to your function, to a
            variable that it reads or to its `data` does that by itself.

    Examples:
        >>> import optax
        >>> from trace_analysis import Signal
        >>> def measure(model, variables, batch, context, key):
        ...     return {"l2": optax.tree_utils.tree_norm(variables["params"])}
        >>> Signal("weight_norm", measure).name
        'weight_norm'
    """

    name: str
    measure: Callable[[Model, Variables, Any, Any, jax.Array], Any]
    _: dataclasses.KW_ONLY
    settings: Any = None
    prepare: Callable[[Study, Any], tuple[Any, Any]] = _validation_batch
    jit: bool = True
    vectorise: bool = True
    anchors: Callable[[Sequence[int], Any], Sequence[int]] | None = None
    needs_adam: bool = False
    needs_states: bool = False
    needs_earlier: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    needs_hessian: bool = False
    data: Any = dataclasses.field(default=None, compare=False, repr=False)
    cost: Cost | Callable[[Model, Any], Cost] | None = dataclasses.field(default=None, hash=False)
    stages: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    watch: Sequence[Watch] = ()
    metrics: Sequence[Metric] = ()
    version: str = "1"

    def __post_init__(self) -> None:
        require(
            isinstance(self.name, str) and callable(self.measure),
            "A Signal takes its name first, and then the function that measures.",
        )
        require(
            not isinstance(self.settings, type),
            f"The settings of {self.name!r} are a class. Give an instance of it.",
        )
        require(
            self.name.isascii() and self.name.isidentifier(),
            f"A signal's name is a file name too, so {self.name!r} must be letters, digits and _.",
        )
        _require_list(self.stages, str, f"stages of {self.name!r}", "metrics' names")
        for field, kind in (("plots", Plot), ("watch", Watch), ("metrics", Metric)):
            items = f"trace_analysis.{kind.__name__}"
            _require_list(getattr(self, field), kind, f"{field} of {self.name!r}", items)
        if not callable(self.cost):
            _checked_cost(self.cost, self.name)
        require(
            isinstance(self.needs_earlier, Mapping)
            and all(which in ("start", "previous") for which in self.needs_earlier.values()),
            f"The needs_earlier of {self.name!r} must map metrics to 'start' or 'previous', as in "
            f"{{'drift': 'start'}}, and not be {self.needs_earlier!r}.",
        )
        require(
            not (self.needs_earlier and self.jit),
            f"The signal {self.name!r} reads earlier checkpoints, which may be missing. Give it "
            "jit=False.",
        )
        require(
            not (self.needs_states and (self.needs_adam or self.needs_earlier)),
            f"The signal {self.name!r} needs states, so it is given no variables, and cannot read "
            "Adam's state or earlier checkpoints. Make two signals of it.",
        )


def setting_of(signal: Signal, name: str) -> Any:
    require(
        dataclasses.is_dataclass(signal.settings), f"The signal {signal.name!r} has no settings."
    )
    names = [field.name for field in dataclasses.fields(signal.settings)]
    if name not in names:
        raise unknown(f"{signal.name} setting", name, names)
    return getattr(signal.settings, name)


def with_settings(signal: Signal, changes: Mapping[str, Any]) -> Signal:
    """A value may be text, as from a command line."""
    if not changes:
        return signal
    parsed = {
        name: parse_like(setting_of(signal, name), f"{signal.name}.{name}", value)
        for name, value in changes.items()
    }
    return dataclasses.replace(signal, settings=dataclasses.replace(signal.settings, **parsed))


def cost_of(signal: Signal, model: Model) -> Cost:
    cost = signal.cost(model, signal.settings) if callable(signal.cost) else signal.cost
    return _checked_cost(cost, signal.name)


def reads_other_checkpoints(signal: Signal) -> bool:
    return signal.anchors is not None and bool(signal.anchors([0], signal.settings))
