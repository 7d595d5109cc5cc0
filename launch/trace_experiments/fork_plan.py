"""What a freezing study is to do: when to fork, what to time, and where to measure."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_analysis.findings.plasticity import common_steps
from trace_analysis.findings.stages import PATIENCE, Stage
from trace_analysis.store.metrics import Metrics
from trace_analysis.store.stored_run import StoredRun
from trace_experiments.experiment import Experiment
from trace_experiments.replicates import REPLICATES
from trace_experiments.schedule import Cadence
from trace_jax.errors import require

_DEFAULT_TIMES, _TOLERANCE_EPOCHS = 5, 10
NOTHING = "none"  # in place of a part: a fork that repeats the control


@dataclasses.dataclass(frozen=True)
class Freezes:
    """Times are in the run's unit. What is left empty or 0 is chosen from the control."""

    at: Sequence[int] = ()
    frozen: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    tolerance: float = 0.0
    max_delay: int = 0
    replicates: int = REPLICATES
    roles: Mapping[str, Any] = dataclasses.field(
        default_factory=dict
    )  # more fields of the `Design`

    def __post_init__(self) -> None:
        require(
            min(*self.at, self.tolerance, self.max_delay) >= 0,
            "The times to freeze at, the tolerance and max_delay cannot be negative.",
        )
        require(self.replicates >= 1, f"replicates is {self.replicates}; it must be at least 1.")


class Plan(NamedTuple):
    """In steps."""

    completions: dict[Stage, int]  # in the run itself
    steps: list[int]  # at which to fork
    replicates: range
    cadence: Cadence
    wait: int | None  # how long a frozen fork goes on after its twin's last stage
    tolerance: float
    keys: dict[str, str]  # of the stages' signals

    @property
    def stages(self) -> list[Stage]:
        return list(self.completions)


def _fork_steps(times: Sequence[int], completions: Sequence[int], unit: int, end: int) -> list[int]:
    require(
        max(times, default=0) * unit <= end,
        f"The times to freeze at (--at) must lie within the control, which ended at {end // unit}.",
    )
    if not times:
        first = min(completions) if min(completions) < max(completions) else 0
        spread = np.linspace(first, max(completions), _DEFAULT_TIMES, endpoint=False)
        times = [int(step // unit) for step in spread]
    return [time * unit for time in sorted(set(times))]


def _completions(
    experiment: Experiment, metrics: Metrics, stages: Sequence[Stage]
) -> dict[Stage, int]:
    """When the control completed each stage that it did."""
    grid = common_steps(metrics, stages)
    metrics = {key: series.where(np.isin(series.steps, grid)) for key, series in metrics.items()}
    times = {stage: stage.completion(metrics, experiment.unit) for stage in stages}
    completions = {stage: step for stage, step in times.items() if step is not None}
    require(
        completions,
        "The control completed no stage, so no delay can be measured. Train it longer, or give "
        "other stages.",
    )
    for stage in times.keys() - completions.keys():
        experiment.host.warn(f"The control never completed {stage.name}, so it is left out.")
    return completions


def plan_of(
    experiment: Experiment, freezes: Freezes, control: StoredRun, stages: Sequence[Stage]
) -> Plan:
    assert control.progress is not None
    schedule, unit, end = experiment.schedule, experiment.unit, control.progress.step
    completions = _completions(experiment, control.metrics, stages)
    steps = _fork_steps(freezes.at, list(completions.values()), unit, end)
    # A fork is measured at exactly the control's steps, or its delays would come from the grids.
    # Past the control's end it keeps that pace: the live one, or that of the checkpoints.
    grid = frozenset(common_steps(control.metrics, list(completions)).tolist())
    pace, interval = experiment.cadence.checkpoints, schedule.checkpoint_every * unit
    if schedule.measure_every and all(s in grid for s in experiment.cadence.measured if s <= end):
        pace, interval = experiment.cadence.measured, schedule.measure_every * unit
    return Plan(
        completions=completions,
        steps=steps,
        replicates=range(1) if freezes.replicates == 1 else range(1, freezes.replicates + 1),
        cadence=Cadence(schedule.steps, grid.union(step for step in pace if step > end)),
        wait=freezes.max_delay * unit + (PATIENCE - 1) * interval if freezes.max_delay else None,
        tolerance=freezes.tolerance * unit or (_TOLERANCE_EPOCHS * unit if unit > 1 else interval),
        keys={stage.signal: control.keys[stage.signal] for stage in completions},
    )
