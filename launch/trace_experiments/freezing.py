"""A freezing study: forks of a finished run, each with one part frozen from some time on."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from trace_analysis.findings.stages import Stage
from trace_analysis.progress import say_beside_progress
from trace_analysis.report import write_report
from trace_analysis.shards import Shard
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.schemas import Design
from trace_experiments import pipeline
from trace_experiments.claiming import check_training
from trace_experiments.experiment import Experiment
from trace_experiments.fork_plan import NOTHING, Freezes, Plan, plan_of
from trace_experiments.forks import Forks, start_again
from trace_experiments.methods import STOPPED_STATISTICS, check_methods, let_statistics_run
from trace_jax.errors import require
from trace_jax.models.groups import layer_names
from trace_jax.models.parts import part_named


def _check_earlier_forks(
    folder: RunFolder, stages: Sequence[Stage], leaves: Mapping[str, list[str]]
) -> None:
    for manifest in (fork.manifest() for fork in folder.forks()):
        old, layer = [Stage(*fields) for fields in manifest.stages], manifest.frozen
        if old != list(stages):
            raise Changed(
                f"{folder.forks_path} times the stages {[s.name for s in old]}, not "
                f"{[s.name for s in stages]}. Nothing was changed. Give the same stages, or move "
                "that folder away."
            )
        if layer in leaves and manifest.frozen_leaves not in (None, leaves[layer]):
            raise Changed(
                f"In {folder.forks_path}, the part {layer!r} stands for other parameters than it "
                "does in this model. Nothing was changed. Give this group another name."
            )


def _set_aside_unstopped_forks(experiment: Experiment) -> None:
    forks = [fork for fork in experiment.folder.forks() if let_statistics_run(experiment, fork)]
    for fork in forks:
        start_again(fork)
        refresh_csv(fork)
        fork.amend(config=fork.manifest().config | STOPPED_STATISTICS)
    if forks:
        experiment.host.warn(
            f"In the forks {', '.join(fork.path.name for fork in forks)}, an earlier release let "
            "the frozen part's running statistics move. They are set aside, and those that are "
            "asked for are trained again."
        )


def _stages_to_time(experiment: Experiment, freezes: Freezes) -> Sequence[Stage]:
    """A run that was extended may have completed more stages than its earlier forks timed."""
    design, stages = experiment.folder.design(), freezes.stages or experiment.stages
    earlier = [Stage(*fields) for fields in design.stages] if design else []
    if experiment.folder.forks() and earlier and set(earlier) < set(stages) and not freezes.stages:
        experiment.host.warn(
            f"Only {', '.join(stage.name for stage in earlier)} will be timed, as in the earlier "
            f"forks. To time the other stages too, move {experiment.folder.forks_path} away."
        )
        return earlier
    return stages


def _cost(plan: Plan, missing: Mapping[tuple[int, int], Sequence[str]], trained: int) -> str:
    """Were each twin to complete its stages when the run did."""
    end, likely, most = max(plan.completions.values()), 0, 0
    for (step, _), layers in missing.items():
        on_time, last = max(0, end - step), plan.cadence.last - step
        likely += (len(layers) + 1) * on_time
        longest = last if plan.wait is None else min(last, on_time + plan.wait)
        most += on_time + len(layers) * longest
    return (
        f"Forks to train: {sum(map(len, missing.values())):,} frozen and {len(missing):,} "
        f"unfrozen. That is about {likely:,} steps if no stage is delayed, and {most:,} if every "
        f"fork is given up: {likely / trained:.1f} to {most / trained:.1f} times the run's own."
    )


def _leaves_to_freeze(experiment: Experiment, layers: Sequence[str]) -> dict[str, list[str]]:
    groups, params = experiment.study.model.groups, experiment.shapes["params"]
    layers = layers or [name for name in layer_names(groups, params) if name != "head"]
    return {
        layer: []
        if layer == NOTHING
        else sorted({s.name for s in part_named(groups, params, layer)})
        for layer in layers
    }


def check_finished(experiment: Experiment) -> None:
    require(experiment.checkpoints is None, "Freezing needs a run that trace-jax trained.")
    check_training(experiment)
    check_methods(experiment)
    progress = experiment.folder.progress()
    require(
        progress and progress.reaches(experiment.schedule.steps),
        f"{experiment.folder.path} has not finished training. Finish it first.",
    )


def run_forks(experiment: Experiment, freezes: Freezes, together: int, shard: Shard) -> Path | None:
    """Returns the report, once no worker has a fork left."""
    folder, study, selection = experiment.folder, experiment.study, experiment.selection
    check_finished(experiment)
    selection.check_stages(study, freezes.stages)
    stages = _stages_to_time(experiment, freezes)
    require(stages, "This run has no stages. Give some, such as 'performance/token_accuracy>=0.9'.")
    leaves = _leaves_to_freeze(experiment, freezes.frozen)
    timing = dataclasses.replace(
        selection, signals=selection.for_stages(study.task, stages), skipped={}
    )
    with contextlib.ExitStack() as held:
        with folder.designing():
            held.enter_context(folder.forking(*shard))
            control = pipeline.measure(experiment, timing)
            plan = plan_of(experiment, freezes, control, stages)
            _check_earlier_forks(folder, plan.stages, leaves)
            _set_aside_unstopped_forks(experiment)
            forks = Forks(experiment, control, plan, leaves, min(together, len(leaves)))
            timed = [list(stage) for stage in plan.stages]
            asked = forks.names(), forks.horizons()
            folder.write_design(Design(timed, plan.tolerance, plan.keys, *asked, **freezes.roles))
        if missing := forks.missing(shard.stretch(forks.pieces())):
            assert control.progress is not None
            say_beside_progress(_cost(plan, missing, max(1, control.progress.step)))
            forks.train(missing)
    if unfinished := folder.unfinished_forks():
        experiment.host.say(
            f"{len(unfinished):,} forks are left to the other shards. The last writes the report."
        )
    return None if unfinished else write_report(RunFolder(folder.path))
