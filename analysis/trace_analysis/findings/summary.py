"""The findings of one run."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.mechanisms.explaining import explanations, fork_tests, token_losses
from trace_analysis.findings.mechanisms.moments import moments_of
from trace_analysis.findings.phases import phases_of
from trace_analysis.findings.plasticity import forks_left_out, plasticity
from trace_analysis.findings.records import Course, Crossing, Findings, Point
from trace_analysis.findings.shown import scores_of
from trace_analysis.findings.stages import PATIENCE, Stage, stages_of
from trace_analysis.findings.watching import watch
from trace_analysis.store.metrics import Metrics, Series
from trace_analysis.store.stored_run import StoredRun

_NORMALISATION = "each series scaled to run from 0 at its minimum to 1 at its maximum"


def last_fall_below(falling: Series, rising: Series) -> tuple[float | None, int]:
    """Where the first passes below the second for good, if it does, and how often they cross."""
    steps = np.intersect1d(falling.steps, rising.steps)
    pair = np.stack([series.values[np.isin(series.steps, steps)] for series in (falling, rising)])
    steps, pair = steps[np.isfinite(pair).all(0)], pair[:, np.isfinite(pair).all(0)]
    if len(steps) < 2 or not np.ptp(pair, axis=1).all():
        return None, 0
    upper, lower = (pair - pair.min(1, keepdims=True)) / np.ptp(pair, axis=1, keepdims=True)
    lead = upper - lower
    flips = np.flatnonzero(np.diff(lead > 0))
    if not len(flips) or lead[-1] > 0:
        return None, len(flips)
    around = slice(flips[-1], flips[-1] + 2)
    return float(np.interp(0, -lead[around], steps[around])), len(flips)


def crossing(metrics: Metrics) -> Crossing | None:
    if roles.FALLING.key not in metrics or roles.RISING.key not in metrics:
        return None
    step, count = last_fall_below(metrics[roles.FALLING.key], metrics[roles.RISING.key])
    return Crossing(roles.FALLING, roles.RISING, step, count, _NORMALISATION)


def _loss(run: StoredRun) -> Course | None:
    if (loss := run.metrics.get(roles.LOSS)) is None or not np.isfinite(loss.values).any():
        return None
    first, last, lowest = (
        Point(int(loss.steps[at]), float(loss.values[at]))
        for at in (0, -1, np.nanargmin(loss.values))
    )
    rose = last.value > 1.05 * lowest.value + 2 * loss.errors[-1]
    return Course(scores_of(run)[roles.LOSS], first, last, lowest if rose else None)


def _cautions(run: StoredRun, stages: Sequence[Stage]) -> Iterator[str]:
    yield from (text for _, text in sorted(run.index.damaged.items()))
    yield from run.warnings
    if run.progress and run.progress.status == "training":
        yield f"Training has not finished: it had reached step {run.progress.step:,}."
    if run.progress and run.progress.status == "diverged":
        yield (
            "Training stopped when the loss was no longer finite, after step "
            f"{run.progress.step:,}."
        )
    if run.manifest.config.get("mask") == "inverted":
        yield (
            "This is the inverted-mask control: the model sees the tokens that it is asked to "
            "predict."
        )
    loss, floor = run.metrics.get(roles.LOSS), run.metrics.get(roles.LOSS_FLOOR)
    title = scores_of(run)[roles.LOSS]
    if loss and floor and np.any(loss.values + 3 * loss.errors < floor.values):
        yield f"{title} is below the generator's floor, so the model is seeing its targets."
    if loss and len(broken := loss.steps[~np.isfinite(loss.values)]):
        yield (
            f"{title} is not finite at {len(broken):,} of the {len(loss.steps):,} "
            f"steps measured, first at step {broken[0]:,}."
        )
    for stage in stages:
        if stage.key(run.metrics) is None:
            yield f"The stage {stage.name} has no measurements, so it could not be timed."
        elif stage.is_lost(run.metrics, run.steps_per_unit):
            yield (
                f"The stage {stage.name} was complete, but holds at none of the last {PATIENCE} "
                "measurements."
            )
    for study in (run.folder, *run.folder.fork_tests()):
        if unfinished := study.unfinished_forks():
            yield (
                f"{len(unfinished):,} of the forks in {study.study}/ have not finished, such as "
                f"{unfinished[0]}, and are left out. Wait for them, or repeat the command."
            )
    if outdated := forks_left_out(run):
        yield (
            f"The forks {', '.join(outdated)} were measured with other settings than the latest "
            "ones, and are left out. Freeze at those times again."
        )


def summarise(run: StoredRun) -> Findings:
    stages, watched, tokens = stages_of(run), watch(run), token_losses(run)
    moments = moments_of(run, stages, watched)
    phases, unplaced = phases_of(run, moments, watched)
    explained = explanations(run, moments, tokens)
    return Findings(
        stages={stage.name: stage.completion(run.metrics, run.steps_per_unit) for stage in stages},
        transitions=watched,
        crossing=crossing(run.metrics),
        plasticity=plasticity(run),
        loss=_loss(run),
        damaged=run.index.damaged,
        skipped=run.index.skipped,
        warnings=tuple(run.warnings),
        cautions=tuple(_cautions(run, stages)),
        explanations=explained,
        token_groups=tokens.groups() if tokens else None,
        fork_tests=fork_tests(run, explained),
        phases=phases,
        unplaced=unplaced,
    )
