"""Plasticity windows: until when each intervention, such as a frozen layer, delayed each stage.

A fork is compared with its twin under one key and at the same steps. Otherwise a delay
could come from the settings of a signal, or from one of the two having been measured more often.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.effects import Pair, Time, effect
from trace_analysis.findings.records import Delay, Effect, Fork, Plasticity, Window
from trace_analysis.findings.stages import Stage
from trace_analysis.store.results import Key, Metrics, Series, collect
from trace_analysis.store.schemas import Manifest
from trace_analysis.store.stored_run import StoredRun

Keys = Mapping[str, str]  # by signal
STOPPED_STATISTICS = {"frozen_statistics": "stopped"}  # in the config of a fork that has any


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


def _time(stage: Stage, key: Key, series: Series, run: StoredRun) -> Time:
    assert run.progress is not None
    if (step := stage.completion({key: series}, run.steps_per_unit)) is not None:
        return Time(step, False)
    if run.progress.status == "diverged":  # so it would not have come in the time left either
        return Time(run.manifest.horizon or run.progress.step, True)
    return Time(stage.earliest(series, run.steps_per_unit, run.progress.step), True)


def _twin_of(fork: StoredRun, run: StoredRun) -> StoredRun:
    """A fork that names no twin is compared with the run."""
    return StoredRun(run.folder.twin(fork.manifest.twin)) if fork.manifest.twin else run


def _pairs(
    run: StoredRun, control: Metrics, fork: StoredRun, keys: Keys, stages: Sequence[Stage]
) -> dict[str, Pair]:
    """By stage."""
    step, pairs = fork.manifest.fork_step, {}
    assert step is not None
    twin = _twin_of(fork, run)
    changed, unchanged = collect(fork.rows(keys)), collect(twin.rows(keys))
    for stage in stages:
        if (key := stage.key(control)) is not None:
            _, history = _paired(control[key], unchanged.get(key), step)
            theirs, ours = _paired(history, changed.get(key), step)
            pairs[stage.name] = Pair(_time(stage, key, ours, fork), _time(stage, key, theirs, twin))
    return pairs


def _counted(replicates: Sequence[StoredRun]) -> Sequence[StoredRun]:
    """The run's own order of batches chose the times to fork at, so it is left out of a test."""
    fresh = [fork for fork in replicates if fork.manifest.replicate]
    return fresh if len(fresh) > 1 else replicates[:1]


def window(effects: Sequence[Effect], tolerance: float) -> Window:
    """Of one intervention and stage. An untested delay counts at its face value."""
    late = [
        found.step
        for found in effects
        if (found.verdict == "delayed" if found.tested else found.seems_late(tolerance))
    ]
    doubtful = [found.step for found in effects if found.tested and found.verdict == "unresolved"]
    safe = [found.step for found in effects if found.step > max([*late, *doubtful], default=-1)]
    return Window(max(late, default=None), min(safe, default=None))


def _is_finished(run: StoredRun, keys: Keys) -> bool:
    ended = run.progress is not None and run.progress.status != "training"
    return ended and run.keys.items() >= keys.items()


def basis_of(run: StoredRun, data: str, step: int) -> dict[str, str]:
    """For a fork's config: what it rests on, that a run which was trained elsewhere may change."""
    return {"fork_data": data, "fork_weights": run.index.weights.get(step, "")} if data else {}


def _finished_forks(run: StoredRun) -> tuple[list[StoredRun], list[StoredRun]]:
    """Those that were measured under the study's keys, and the others."""
    design, unfinished = run.folder.design(), run.folder.unfinished_forks()
    forks = [StoredRun(fork) for fork in run.folder.forks() if fork.path.name not in unfinished]
    finished = [fork for fork in forks if fork.progress and fork.progress.status != "training"]
    if design is None:
        return [], []
    keys = design.keys

    def has_twin(fork: StoredRun) -> bool:
        twin = run.folder.twin(fork.manifest.twin)
        return not fork.manifest.twin or (twin.exists and _is_finished(StoredRun(twin), keys))

    def fits(fork: StoredRun) -> bool:
        basis = basis_of(run, design.data, fork.manifest.fork_step or 0)
        return _is_finished(fork, keys) and basis.items() <= fork.manifest.config.items()

    fitting = [fork for fork in finished if fits(fork) and has_twin(fork)]
    return fitting, [fork for fork in finished if fork not in fitting]


def counted_forks(run: StoredRun) -> dict[tuple[str, int], Sequence[StoredRun]]:
    """The finished replicates that count, by the intervention's name and its step."""
    replicates: dict[tuple[str, int], list[StoredRun]] = {}
    for fork in sorted(_finished_forks(run)[0], key=lambda fork: fork.manifest.replicate):
        name, step = fork.manifest.intervention["name"], fork.manifest.fork_step or 0
        replicates.setdefault((name, step), []).append(fork)
    return {which: _counted(group) for which, group in sorted(replicates.items())}


def _may_have_moving_statistics(fork: Manifest) -> bool:
    """Earlier releases let the running statistics of a frozen part move, such as BatchNorm's."""
    model = fork.computation("model")
    has_statistics = model is not None and any(model.samples.get("running statistics", ()))
    is_old = not STOPPED_STATISTICS.items() <= fork.config.items()
    return has_statistics and is_old and fork.intervention["kind"] == "freeze"


def cautions_on_forks(run: StoredRun) -> Iterator[str]:
    studies = run.folder, *run.folder.fork_tests()
    for study in studies:
        if unfinished := study.unfinished_forks():
            yield (
                f"{len(unfinished):,} of the forks in {study.study}/ have not finished, such as "
                f"{unfinished[0]}, and are left out. Wait for them, or repeat the command."
            )
    ended = {
        fork.path.name: (fork.manifest(), progress)
        for study in studies
        for fork in (*study.forks(), *study.twins())
        if (progress := fork.progress()) and progress.status != "training"
    }
    if diverged := [name for name, (_, end) in ended.items() if end.status == "diverged"]:
        yield (
            f"The forks {', '.join(diverged)} diverged. They count as never completing the stages "
            "that were left, so their delay shows a training that failed, and not a slower one."
        )
    if doubted := [name for name, (fork, _) in ended.items() if _may_have_moving_statistics(fork)]:
        yield (
            f"An earlier release trained the forks {', '.join(doubted)}, and let any running "
            "statistics of the frozen part move. Repeat their command, which mends those affected."
        )
    if outdated := [fork.folder.path.name for fork in _finished_forks(run)[1]]:
        yield (
            f"The forks {', '.join(outdated)} were measured with other settings than the latest "
            "ones, or began from other data or weights, and are left out. Ask for them again."
        )


def interventions(run: StoredRun) -> dict[str, str]:
    """By the short name of each of its forks, what that changed, as in "layer_0 frozen"."""
    changes = (fork.manifest().intervention for fork in run.folder.forks())
    return {change["name"]: change["words"] for change in changes}


def plasticity(run: StoredRun) -> Plasticity | None:
    """From the finished forks of a run; None if it has none, or they time no stage."""
    replicates, design = counted_forks(run), run.folder.design()
    if design is None or not (replicates and design.stages):
        return None
    stages, control = [Stage(*fields) for fields in design.stages], collect(run.rows(design.keys))
    grid = common_steps(control, stages)
    control = {key: series.where(np.isin(series.steps, grid)) for key, series in control.items()}
    on_time = {stage.name: stage.completion(control, run.steps_per_unit) for stage in stages}
    gaps = {
        name: float(step - grid[grid < step].max(initial=0))
        for name, step in on_time.items()
        if step is not None
    }
    forks, effects = [], []
    for (layer, step), group in replicates.items():
        timed = [_pairs(run, control, fork, design.keys, stages) for fork in group]
        found = [
            effect(layer, step, name, [pairs[name] for pairs in timed], design.tolerance, gap)
            for name, gap in gaps.items()
        ]
        forks.append(Fork(layer, step, {e.stage: Delay(e.delay, e.censored > 0) for e in found}))
        effects += found
    effects.sort(key=lambda found: found.step)
    windows: dict[str, dict[str, Window]] = {}
    for name, layer in itertools.product(on_time, dict.fromkeys(fork.layer for fork in forks)):
        if found := [e for e in effects if (e.stage, e.layer) == (name, layer)]:
            windows.setdefault(name, {})[layer] = window(found, design.tolerance)
    return Plasticity(stages[0].name, on_time, design.tolerance, forks, windows, effects)


class StageCurves(NamedTuple):
    """The series that times a stage, in the forks from one step. Each is by its replicate."""

    stage: Stage
    key: Key
    step: int
    twins: dict[int, Series]
    forks: dict[str, dict[int, Series]]  # by the intervention's name


def stage_curves(run: StoredRun, steps: Sequence[int]) -> list[StageCurves]:
    design, found = run.folder.design(), dict[tuple[int, Stage], StageCurves]()
    assert design is not None
    twins: dict[str, Metrics] = {}  # by name, since the forks of one replicate share theirs
    for (name, step), group in counted_forks(run).items():
        for fork in group if step in steps else ():
            if (twin := fork.manifest.twin) not in twins:
                twins[twin] = collect(_twin_of(fork, run).rows(design.keys))
            changed, unchanged = collect(fork.rows(design.keys)), twins[twin]
            for stage in itertools.starmap(Stage, design.stages):
                if (key := stage.key(changed)) and key in unchanged:
                    own = found.setdefault((step, stage), StageCurves(stage, key, step, {}, {}))
                    own.twins[fork.manifest.replicate] = unchanged[key]
                    own.forks.setdefault(name, {})[fork.manifest.replicate] = changed[key]
    return sorted(found.values(), key=lambda own: own.step)


def _mean_delay(seeds: Sequence[Sequence[Fork]], stage: str, time: int) -> Delay:
    """Each seed's forks are in order of time, and are interpolated to `time`."""

    def mean(field: str) -> float:
        curves = [[(f.step, getattr(f.stages[stage], field)) for f in forks] for forks in seeds]
        return float(np.mean([np.interp(time, *zip(*curve, strict=True)) for curve in curves]))

    return Delay(mean("delay"), mean("censored") > 0)


def averaged(studies: Sequence[Plasticity]) -> Plasticity:
    """The mean over seeds, with each seed's time counted from its own anchor stage.

    Seeds forked at different relative times, so each is interpolated, within the span that all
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
        first, control=first.control | {first.anchor: 0}, forks=means, windows={}, effects=[]
    )
