"""What a signal is: a measurement of one checkpoint, and how to show it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from trace_analysis.signals.study import Study, bounded_batch
from trace_jax import Model, TraceError
from trace_jax.errors import require
from trace_jax.models.model import Variables


class Unavailable(TraceError):
    """This task or model lacks what the signal needs. Replay skips it and states the reason."""


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reading:
    """Rows of `metrics.csv`: one for a scalar `value`, or one for each of `labels`.

    `flags` maps a note to where it applies, and the report marks those values. `undefined` is the
    note for a NaN.
    """

    metric: str = dataclasses.field(metadata={"static": True})
    value: Any
    stderr: Any = None
    _: dataclasses.KW_ONLY
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    split: str = _static("")
    layer: str = _static("")
    labels: tuple[str, ...] = _static(())
    undefined: str = _static("the estimate is not finite")


@dataclasses.dataclass(frozen=True)
class Plot:
    """A figure or table, as data, so that a report needs none of the signal's code.

    `metrics` may name another signal's as `signal:metric`. There is a panel for each value of the
    columns `panels`, and a line for each value of the rest. `references` are drawn dashed, each in
    the colour of the metric that it maps to, or in grey. A heat map has a row for each label; a
    table shows the last step, or the first for `metric@first`. `compare` repeats the figure
    in reports over several runs.
    """

    title: str
    metrics: Sequence[str]
    _: dataclasses.KW_ONLY
    y_label: str = ""
    caption: str = ""
    kind: Literal["lines", "heatmap", "table"] = "lines"
    panels: Sequence[str] = ()
    references: Mapping[str, str] = dataclasses.field(default_factory=dict)
    log_y: bool = False
    compare: bool = False


@dataclasses.dataclass(frozen=True)
class Watch:
    """A series to search for change points. Where several layers have it, the last one's."""

    title: str
    metric: str
    split: str = ""


def evenly_spread(steps: Sequence[int], count: int) -> list[int]:
    return sorted({steps[round(i)] for i in np.linspace(0, len(steps) - 1, count)})


def _validation_batch(study: Study, settings: Any) -> tuple[Any, Any]:
    return bounded_batch(study, "val", 256), settings


@dataclasses.dataclass(frozen=True)
class Signal:
    """A name, frozen settings and a pure function of one checkpoint.

    Attributes:
        measure: `(model, variables, batch, context, key)` to `Reading`s, or to a dict of scalars.
            Every checkpoint gets the same batch, context and key.
        settings: a frozen dataclass, whose fields `--set` can change.
        prepare: `(study, settings)` to the batch and the context, called once. By default these are
            up to 256 validation examples, and the settings. `study` is a `Study`.
        jit: False lets `measure` use NumPy or scikit-learn, one checkpoint at a time.
        vectorise: False keeps checkpoints out of `vmap` on a CPU, where loops of unequal length
            would wait for each other.
        anchors: picks, from all steps, the checkpoints that `prepare` reads as `study.anchors`.
        needs_adam: adds the optimiser's state to the variables, as `variables["adam"]`.
        stages: metrics whose completion times go into the findings.
        plots, watch: by default, a figure and a search for change points for each metric.
        version: keys stored results, with the settings. Raise it when the method changes.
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
    stages: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    watch: Sequence[Watch] = ()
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


def settings_of(signal: Signal) -> dict[str, Any]:
    if dataclasses.is_dataclass(signal.settings):
        fields = dataclasses.asdict(signal.settings)  # type: ignore[arg-type]
        return {k: v if isinstance(v, int | float | str) else repr(v) for k, v in fields.items()}
    return {} if signal.settings is None else {"settings": repr(signal.settings)}
