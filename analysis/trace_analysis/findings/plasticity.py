"""Plasticity windows: how long each layer had to stay trainable for each stage to come on time.

A fork is compared with its control under one key and at the same steps. Otherwise a delay could
come from the settings of a signal, or from one of the two having been measured more often.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from trace_analysis.findings.records import Delay, Fork, Plasticity, Window
from trace_analysis.findings.stages import Stage
from trace_analysis.store.metrics import Metrics, Series, collect
from trace_analysis.store.stored_run import StoredRun


def common_steps(metrics: Metrics, stages: Sequence[Stage]) -> np.ndarray:
    """Those at which all the stages were measured."""
    keys = [key for stage in stages if (key := stage.key(metrics)) is not None]
    return functools.reduce(np.intersect1d, [metrics[key].steps for key in keys] or [np.array([])])


def _paired(control: Series, fork: Series | None, fork_step: int) -> tuple[Series, Series]:
    """The control, and the fork's whole history: the control's up to the fork, then its own.

    While both were running, only the steps that both were measured at are kept.
    """
    if fork is None:
        return control, control.where(control.steps <= fork_step)
    alone = (fork.steps > control.steps[-1]) | np.isin(fork.steps, control.steps)
    after = fork.where(alone & (fork.steps > fork_step))
    outside = (control.steps <= fork_step) | (control.steps > fork.steps[-1])
    control = control.where(outside | np.isin(control.steps, fork.steps))
    before = control.where(control.steps <= fork_step)
    steps, values, errors = (
        np.concatenate([getattr(part, field) for part in (before, after)])
        for field in ("steps", "values", "errors")
    )
    return control, Series(steps, values, errors, {})


def _delays(
    control: Metrics, fork: StoredRun, fork_metrics: Metrics, stages: Sequence[Stage]
) -> Fork:
    step, every, delays = fork.manifest.fork_step, fork.steps_per_unit, {}
    assert step is not None and fork.progress is not None
    for stage in stages:
        if (key := stage.key(control)) is not None:
            pair = _paired(control[key], fork_metrics.get(key), step)
            on_time, frozen = (stage.completion({key: series}, every) for series in pair)
            if on_time is not None:
                # A stage that never came is censored: its delay is at least what the fork ran for.
                end = fork.progress.step if frozen is None else frozen
                delays[stage.name] = Delay(end - on_time, frozen is None)
    return Fork(fork.manifest.frozen, step, delays)


def window(forks: Iterable[Fork], stage: str, tolerance: float) -> Window:
    delays = {fork.step: fork.stages[stage] for fork in forks if stage in fork.stages}
    late = [step for step, found in delays.items() if found.censored or found.delay > tolerance]
    safe = [step for step in delays if step > max(late, default=-1)]
    return Window(max(late, default=None), min(safe, default=None))


def _finished_forks(run: StoredRun) -> tuple[dict[str, str], list[StoredRun], list[StoredRun]]:
    """The keys that the study is measured under, the forks that have them, and the others."""
    design, forks = run.folder.design(), map(StoredRun, run.folder.forks())
    finished = [fork for fork in forks if fork.progress and fork.progress.status != "training"]
    if design is None or not finished:
        return {}, [], []
    keys = design.keys or finished[0].keys  # format 1 left them to the forks
    fitting = [fork for fork in finished if fork.keys.items() >= keys.items()]
    return keys, fitting, [fork for fork in finished if fork not in fitting]


def forks_left_out(run: StoredRun) -> list[str]:
    *_, others = _finished_forks(run)
    return [fork.folder.path.name for fork in others]


def plasticity(run: StoredRun) -> Plasticity | None:
    """From the finished forks of a run; None if it has none."""
    (keys, finished, _), design = _finished_forks(run), run.folder.design()
    if design is None or not finished:
        return None
    stages, control = [Stage(*fields) for fields in design.stages], collect(run.rows(keys))
    grid = common_steps(control, stages)
    control = {key: series.where(np.isin(series.steps, grid)) for key, series in control.items()}
    on_time = {stage.name: stage.completion(control, run.steps_per_unit) for stage in stages}
    forks = [_delays(control, fork, collect(fork.rows(keys)), stages) for fork in finished]
    forks.sort(key=lambda fork: (fork.layer, fork.step))
    windows = {
        name: {
            layer: window((f for f in forks if f.layer == layer), name, design.tolerance)
            for layer in dict.fromkeys(fork.layer for fork in forks)
        }
        for name, step in on_time.items()
        if step is not None
    }
    return Plasticity(stages[0].name, on_time, design.tolerance, forks, windows)


def _mean_delay(seeds: Sequence[Sequence[Fork]], stage: str, time: int) -> Delay:
    """Each seed's forks are in order of time, and are interpolated to `time`."""

    def mean(field: str) -> float:
        curves = [[(f.step, getattr(f.stages[stage], field)) for f in forks] for forks in seeds]
        return float(np.mean([np.interp(time, *zip(*curve, strict=True)) for curve in curves]))

    return Delay(mean("delay"), mean("censored") > 0)


def averaged(studies: Sequence[Plasticity]) -> Plasticity:
    """The mean over seeds, with each seed's time counted from its own anchor stage.

    Seeds froze at different relative times, so each is interpolated, within the span that all
    cover. A mean is censored if any delay that went into it is.
    """
    first, means = studies[0], []
    stages = [
        name for name in first.control if all(name in f.stages for s in studies for f in s.forks)
    ]
    for layer in dict.fromkeys(fork.layer for fork in first.forks):
        seeds = [
            [dataclasses.replace(f, step=f.step - s.origin) for f in s.forks if f.layer == layer]
            for s in studies
        ]
        for time in sorted({fork.step for forks in seeds for fork in forks}):
            if all(forks and forks[0].step <= time <= forks[-1].step for forks in seeds):
                means.append(Fork(layer, time, {s: _mean_delay(seeds, s, time) for s in stages}))
    return dataclasses.replace(
        first, control=first.control | {first.anchor: 0}, forks=means, windows={}
    )
