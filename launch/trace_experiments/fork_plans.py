"""The plan of a study of forks: what they time and score, and where they start, measure and end."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.outcomes import halfway_stages, score_keys
from trace_analysis.findings.plasticity import common_steps
from trace_analysis.findings.stages import PATIENCE, Stage
from trace_analysis.report.words import some_of
from trace_analysis.signals.signal import Signal
from trace_analysis.store.stored_run import StoredRun
from trace_experiments import training
from trace_experiments.experiment import Cadence, Experiment
from trace_experiments.forkable import Forkable
from trace_experiments.spec import Forking, Freezing
from trace_jax.errors import TraceError, require

_DEFAULT_TIMES, _TOLERANCE_EPOCHS = 5, 10


class Plan(NamedTuple):
    """Times are in steps."""

    completions: dict[Stage, int]  # in the run itself
    steps: list[int]  # at which to fork
    replicates: range
    cadence: Cadence
    wait: int | None  # how long a fork goes on after its twin's last stage
    tolerance: float
    timed: dict[str, str]  # the keys of the stages' signals
    scored: dict[str, str]  # and of the one that gives the final scores, if those are wanted
    until: int  # the step of the final scores; 0 lets a fork end once its stages are complete

    @property
    def stages(self) -> list[Stage]:
        return list(self.completions)

    @property
    def keys(self) -> dict[str, str]:
        return self.timed | self.scored


def signals_named(experiment: Experiment, names: Sequence[str]) -> list[Signal]:
    stand_ins = [Stage(name, name, "") for name in names]
    return experiment.selection.for_stages(experiment.study.task, stand_ins)


def _measured(experiment: Experiment, names: Sequence[str]) -> StoredRun:
    signals = signals_named(experiment, names)
    for signal in signals:
        require(
            experiment.checkpoints is None or not signal.needs_adam,
            f"Forks of a run that was trained elsewhere cannot time {signal.name}, which reads "
            "the optimiser. Give other --stages.",
        )
    selection = dataclasses.replace(experiment.selection, signals=signals, skipped={})
    return training.measure(experiment, selection)


def _stages_to_time(experiment: Experiment, asked: Sequence[Stage]) -> Sequence[Stage]:
    """A run that was extended may have completed other stages than its earlier forks timed."""
    design, stages = experiment.folder.design(), asked or experiment.stages
    if asked or design is None or not experiment.folder.forks():
        return stages
    earlier = [Stage(*fields) for fields in design.stages]
    if stages and earlier and set(earlier) < set(stages):
        experiment.host.warn(
            f"Only {', '.join(stage.name for stage in earlier)} will be timed, as in the earlier "
            f"forks. To time the other stages too, move {experiment.folder.forks_path} away."
        )
        return earlier
    return stages or earlier


def _control(
    experiment: Experiment, stages: Sequence[Stage], scoring: Sequence[str]
) -> tuple[StoredRun, Sequence[Stage]]:
    """The run, measured. Without `stages`, it is timed by its skills, or else by its loss."""
    if stages:
        return _measured(experiment, [*(stage.signal for stage in stages), *scoring]), stages
    for signal in ["skills", "performance"] if experiment.study.task.skills else ["performance"]:
        if stages := halfway_stages(run := _measured(experiment, [signal]), signal):
            break
    return run, stages


def _completions(
    experiment: Experiment, control: StoredRun, stages: Sequence[Stage]
) -> dict[Stage, int]:
    """When the control completed each stage that it did."""
    grid = common_steps(control.metrics, stages)
    metrics = {key: x.where(np.isin(x.steps, grid)) for key, x in control.metrics.items()}
    times = {stage: stage.completion(metrics, experiment.unit) for stage in stages}
    for stage in (stage for stage, step in times.items() if step is None):
        experiment.host.warn(
            f"The run never held {stage.name} for {PATIENCE} measurements, so it is not timed."
        )
    return {stage: step for stage, step in times.items() if step is not None}


def _fork_steps(
    source: Forkable, times: Sequence[int], completions: Sequence[int], end: int
) -> list[int]:
    """A run that was trained elsewhere is forked once by default, since its forks cost more."""
    starts, unit = source.origin.starts, source.experiment.unit
    if not times and not (source.is_ours and completions):
        before = min([*completions, end]) if completions else 0
        return [max((step for step in starts if step < before), default=starts[0])]
    if not times:
        first = min(completions) if min(completions) < max(completions) else 0
        spread = np.linspace(first, max(completions), _DEFAULT_TIMES, endpoint=False)
        times = [int(step // unit) for step in spread if step < end] or [0]
    require(
        max(times) * unit <= source.origin.last,
        "The times to fork at (--at) must lie within the control, which ended at "
        f"{source.origin.last // unit}.",
    )
    for time in (time for time in times if time * unit not in starts):
        known = some_of([f"{step:d}" for step in starts], 30)
        base = "" if time else " For step 0, give `run` the model that it began from, as --base."
        raise TraceError(
            f"No fork can start at step {time}. Give --at a checkpoint: {known}.{base}"
        )
    return [time * unit for time in sorted(set(times))]


def _pace(source: Forkable, grid: frozenset[int]) -> tuple[frozenset[int], int]:
    """The steps to measure at past the control's end, and the usual time between measurements."""
    if not source.is_ours:
        return frozenset(), int(np.median(np.diff(sorted(grid)))) if len(grid) > 1 else 1
    experiment, end = source.experiment, source.origin.last
    schedule, cadence = experiment.schedule, experiment.cadence
    pace, every = cadence.checkpoints, schedule.checkpoint_every
    if schedule.measure_every and all(step in grid for step in cadence.measured if step <= end):
        pace, every = cadence.measured, schedule.measure_every
    return frozenset(step for step in pace if step > end), every * experiment.unit


def plan_forks(source: Forkable, spec: Freezing, asked: Sequence[Stage]) -> tuple[StoredRun, Plan]:
    """With the run itself, which is first measured as its forks will be."""
    experiment, unit, end = source.experiment, source.experiment.unit, source.origin.last
    last, until = experiment.schedule.steps if source.is_ours else end, 0
    if isinstance(spec, Forking) and spec.until:
        require(spec.until * unit <= end, f"--until is past the run's end, {end // unit}.")
        last = until = spec.until * unit
    elif isinstance(spec, Forking) and not spec.max_delay:
        until = end
    scoring = ["skills" if experiment.study.task.skills else "performance"] if until else []
    control, stages = _control(experiment, _stages_to_time(experiment, asked), scoring)
    completions = _completions(experiment, control, stages)
    require(
        completions or until,
        "The control completed no stage, so no delay can be measured. Train it longer, or give "
        "other --stages, such as 'performance/token_accuracy>=0.9'.",
    )
    # A fork is measured at exactly the control's steps, or its delays would come from the grids.
    steps = common_steps(control.metrics, list(completions))
    if not completions:
        steps = control.metrics[score_keys(control.metrics, scoring[0])[0]].steps
    beyond, interval = _pace(source, grid := frozenset(steps.tolist()))
    starts = _fork_steps(source, spec.at, list(completions.values()), until or last)
    require(
        not until or starts[-1] < until,
        f"Forks must start (--at) before they end, at {until // unit}.",
    )
    return control, Plan(
        completions=completions,
        steps=starts,
        replicates=range(1) if spec.replicates == 1 else range(1, spec.replicates + 1),
        cadence=Cadence(last, grid.union(beyond, [until] if until else [])),
        wait=spec.max_delay * unit + (PATIENCE - 1) * interval if spec.max_delay else None,
        tolerance=spec.tolerance * unit or (_TOLERANCE_EPOCHS * unit if unit > 1 else interval),
        timed={stage.signal: control.keys[stage.signal] for stage in completions},
        scored={signal: control.keys[signal] for signal in scoring},
        until=until,
    )
