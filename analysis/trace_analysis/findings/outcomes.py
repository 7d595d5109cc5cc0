"""Where forks ended: each skill's final score against the twin's, and how faithful that twin was.

A twin cannot repeat the order of the run's batches, and of a Trainer's run it has to assume some
settings. So it is set beside the run: one that does not learn as the run did shows nothing of it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.plasticity import counted_forks
from trace_analysis.findings.seeds import interval
from trace_analysis.findings.skills import skill_findings
from trace_analysis.findings.stages import Stage
from trace_analysis.store.results import Key, Metrics, Series, collect
from trace_analysis.store.schemas import Design, Manifest
from trace_analysis.store.stored_run import StoredRun

LOSS = "the validation loss"
_NEGLIGIBLE = 0.1  # of all that a score moved in the run
_FAITHFUL = 0.5, 2.0  # the least and the most of the run's change that a twin may make

ScoreVerdict = Literal["better", "worse", "no_effect", "unresolved"]


@dataclasses.dataclass(frozen=True)
class Bounded:
    """A mean and its 95% interval, which too few replicates do not have."""

    mean: float
    low: float | None = None
    high: float | None = None


@dataclasses.dataclass(frozen=True)
class Fidelity:
    """The twins' mean beside the run's checkpoints."""

    share: float | None  # of the run's change that the twins made; None if it has no clear one
    gap: float  # the largest distance at a checkpoint, in the score's unit
    faithful: bool


class Curves(NamedTuple):
    """A fork's and its twin's are means over the replicates, with their standard errors."""

    run: Series
    twin: Series
    fork: Series


@dataclasses.dataclass(frozen=True)
class ForkOutcome:
    """What an intervention from `step` on did to one score at `until`."""

    layer: str  # the name of the intervention, as in an `Effect`
    step: int
    until: int
    skill: str  # or `LOSS`
    metric: str  # "margin" or "loss"
    twin: float
    fork: float
    change: Bounded  # the fork's less the twin's
    verdict: ScoreVerdict
    tolerance: float  # a change that does not count
    replicates: int
    fidelity: Fidelity
    assumed: Sequence[str]  # of a run that was trained elsewhere
    curves: Curves = dataclasses.field(repr=False, compare=False)


def score_keys(metrics: Metrics, signal: str) -> list[Key]:
    """Of each skill its margin, or else its loss. Without skills, the validation loss."""
    if signal != "skills":
        return [Key(signal, "loss", "val")]
    losses = [key for key in metrics if key[:2] == (signal, "loss")]
    margins = [key._replace(metric="margin") for key in losses]
    return [margin if margin in metrics else x for x, margin in zip(losses, margins, strict=True)]


def _halfway(run: StoredRun, key: Key, first: int, last: int) -> Stage:
    steps, values, *_ = run.metrics[key]
    start, end = np.interp([first, last], steps, values).tolist()
    metric, name = "/".join(filter(None, key[1:3])), f"{key.label or LOSS} (half-way)"
    return Stage(name, key.signal, metric, None, (start + end) / 2, end < start, key.label)


def halfway_stages(run: StoredRun, signal: str) -> list[Stage]:
    """A stage at half of the change in each skill or folder of them, or in the loss."""
    keys = {key.label: key for key in score_keys(run.metrics, signal)}
    if signal != "skills":
        loss = run.metrics[keys[""]]
        steps, values, *_ = loss.where(np.isfinite(loss.values))
        has_fallen = len(steps) and values.min() < values[0]
        return [_halfway(run, keys[""], steps[0], steps[values.argmin()])] if has_fallen else []
    stages = []
    for skill in skill_findings(Glossary(run))[0]:
        moves = [*skill.turn[:1], skill.margin or skill.overall]
        clear = [move for move in moves if move.verdict in ("gain", "loss")]
        if clear and not skill.group:
            stages.append(
                _halfway(run, keys[skill.name], clear[-1].first.step, clear[-1].last.step)
            )
    return stages


def mean_curve(steps: np.ndarray, values: np.ndarray) -> Series:
    """Of `values` [replicates, steps]."""
    count = len(values)
    errors = values.std(0, ddof=1) / np.sqrt(count) if count > 1 else np.full(len(steps), np.nan)
    return Series(steps, values.mean(0), errors, {})


def score_verdict(change: Bounded, metric: str, tolerance: float) -> ScoreVerdict:
    if change.low is None or change.high is None:
        return "unresolved"
    if change.low > tolerance or change.high < -tolerance:
        return "better" if (change.mean < 0) == (metric == "loss") else "worse"
    return "no_effect" if -tolerance <= change.low and change.high <= tolerance else "unresolved"


def fidelity(run: Series, twin: Series, tolerance: float) -> Fidelity:
    """Over the checkpoints within the twin's steps. A smaller change than `tolerance` is none."""
    run = run.where(np.isin(run.steps, twin.steps) & np.isfinite(run.values))
    if len(run.steps) < 2:
        return Fidelity(None, np.nan, False)
    ours = twin.values[np.isin(twin.steps, run.steps)]
    gap, change = float(np.abs(ours - run.values).max()), run.values[-1] - run.values[0]
    if abs(change) <= tolerance:
        return Fidelity(None, gap, bool(abs(ours[-1] - run.values[-1]) <= 2 * tolerance))
    share = float((ours[-1] - run.values[0]) / change)
    return Fidelity(share, gap, _FAITHFUL[0] <= share <= _FAITHFUL[1])


def _outcome(
    fork: Manifest, design: Design, key: Key, run: Series, steps: np.ndarray, scores: np.ndarray
) -> ForkOutcome:
    """`scores` are [fork and twin, replicates, steps]."""
    changed, twin = (mean_curve(steps, own) for own in scores)
    found = interval((scores[0, :, -1] - scores[1, :, -1]).tolist())
    finite = run.where(np.isfinite(run.values))
    tolerance = float(np.fmax(_NEGLIGIBLE * np.ptp(finite.values), finite.errors[-1]))
    change = Bounded(found.mean, found.low, found.high)
    return ForkOutcome(
        layer=fork.intervention["name"],
        step=fork.fork_step or 0,
        until=int(steps[-1]),
        skill=key.label or LOSS,
        metric=key.metric,
        twin=float(twin.values[-1]),
        fork=float(changed.values[-1]),
        change=change,
        verdict=score_verdict(change, key.metric, tolerance),
        tolerance=tolerance,
        replicates=scores.shape[1],
        fidelity=fidelity(run, twin, tolerance),
        assumed=design.assumed,
        curves=Curves(run, twin, changed),
    )


def _of_one_fork(
    fork: Manifest, design: Design, measured: Sequence[Metrics], control: Metrics
) -> Iterator[ForkOutcome]:
    """`measured` has each replicate's series, and then each of their twins'."""
    start, (signal,) = fork.fork_step or 0, design.scores
    for key in score_keys(control, signal):
        if not all(key in own for own in measured) or np.isnan(control[key].values).all():
            continue
        shared = set.intersection(*(set(own[key].steps.tolist()) for own in measured))
        steps = np.array(sorted(step for step in shared if start <= step <= design.until))
        scores = np.array([own[key].values[np.isin(own[key].steps, steps)] for own in measured])
        if len(steps) and steps[-1] > start and np.isfinite(scores).all():
            scores = scores.reshape(2, -1, len(steps))
            yield _outcome(fork, design, key, control[key], steps, scores)


def fork_outcomes(run: StoredRun) -> tuple[ForkOutcome, ...]:
    """A fork that diverged has none, and nor has one that stopped once its stages were complete."""
    if (design := run.folder.design()) is None or not design.scores:
        return ()
    control, found = collect(run.rows(design.scores)), list[ForkOutcome]()

    def went_on(fork: StoredRun) -> bool:
        end = fork.progress
        assert end is not None
        return end.step >= design.until or (end.status == "finished" and not end.stopped_early)

    for replicates in counted_forks(run).values() if control else ():
        if all(fork.manifest.twin and went_on(fork) for fork in replicates):
            twins = [StoredRun(run.folder.twin(fork.manifest.twin)) for fork in replicates]
            measured = [collect(one.rows(design.scores)) for one in (*replicates, *twins)]
            found += _of_one_fork(replicates[0].manifest, design, measured, control)
    return tuple(found)
