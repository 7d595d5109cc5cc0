"""The verdict of the forks that were trained without the examples blamed for a change.

The verdict is looked at after each replicate from the third on, and the first that settles it
stands. Look k may be wrong with a chance of 0.025 / (k (k + 1)) on each side. Those sum to 0.025,
so the intervals hold at 95% however many replicates are added, and in however many calls.

Shapes: R replicates, K steps, N sampled examples of the skill.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import scipy.special

from trace_analysis.findings.effects import Pair, Time, effect
from trace_analysis.findings.outcomes import (
    Bounded,
    Fidelity,
    ScoreVerdict,
    fidelity,
    mean_curve,
    score_verdict,
)
from trace_analysis.findings.records import Effect
from trace_analysis.store.explained import Explained, Subject
from trace_analysis.store.results import Series
from trace_analysis.store.stored_run import StoredRun
from trace_analysis.store.trials import ARMS, Trial, TrialFolder

if TYPE_CHECKING:
    from trace_analysis.findings.examples import DataFinding

FEWEST = 3  # replicates that can settle a verdict
MATERIAL = 0.2  # of the change
_TAIL = 0.025

Verdict = Literal["confirmed", "refuted", "unresolved", "unconfirmed"]


@dataclasses.dataclass(frozen=True)
class Removal:
    """What leaving some examples out did, against the twin."""

    share: Bounded  # of the twin's change that it took away
    score: float  # the margin or the loss at the end
    change: Bounded  # in that score
    verdict: ScoreVerdict
    delay: Effect  # of half of the run's change
    curve: Series = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Forked:
    """What the replicates showed between the steps `start` and `until`."""

    start: int
    until: int
    last: int  # the run's
    replicates: int
    metric: str
    sampled: int  # of the skill's `examples`
    examples: int
    twin: float  # its margin or loss at the end
    without: Removal  # of the culprits
    control: Removal  # of as many others
    excess: Bounded  # the first's share less the second's
    fidelity: Fidelity
    assumed: tuple[str, ...]
    run_curve: Series = dataclasses.field(repr=False, compare=False)
    twin_curve: Series = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Confirmation:
    """It is "unconfirmed" if no fork was trained, or if the forks can show nothing of the run."""

    skill: str
    improved: bool
    culprits: int
    verdict: Verdict
    reason: str  # why it is not settled
    remedy: str  # the command or call that would go further, if one would
    forked: Forked | None


def _bounded(mean: float, deviations: np.ndarray, examples: int) -> Bounded:
    """`deviations` are [R, N]. Where those N are a sample of the `examples`, that adds an error."""
    count, sampled = deviations.shape
    if count < FEWEST:
        return Bounded(mean)
    look = count - FEWEST + 1
    quantile = -scipy.special.stdtrit(count - 1, _TAIL / (look * (look + 1)))
    by_replicate = quantile * deviations.mean(1).std(ddof=1) / np.sqrt(count)
    by_example = 0.0
    if sampled < examples:
        error = deviations.mean(0).std(ddof=1) * np.sqrt(1 / sampled - 1 / examples)
        by_example = -scipy.special.stdtrit(sampled - 1, _TAIL / 2) * error
    reach = float(np.hypot(by_replicate, by_example))
    return Bounded(mean, mean - reach, mean + reach)


def _share(lost: np.ndarray, gained: np.ndarray, examples: int) -> Bounded:
    """The ratio of the means of two [R, N]."""
    whole = gained.mean() or np.inf  # a twin that did not move has nothing to lose
    share = float(lost.mean() / whole)
    return _bounded(share, (lost - share * gained) / whole, examples)


def _half_time(steps: np.ndarray, done: np.ndarray) -> Time:
    """When the share of the change that is `done` [K] first passed a half, by interpolation."""
    if not (after := int((done >= 0.5).argmax())):
        return Time(float(steps[-1]), True)
    around = slice(after - 1, after + 1)
    return Time(float(np.interp(0.5, done[around], steps[around])), False)


def _forked(subject: Subject, trial: Trial, scores: np.ndarray) -> Forked:
    """`scores` are [R, arms, K, N], and higher is better."""
    steps, sign = np.array(trial.steps), -1 if trial.metric == "loss" else 1
    arms = dict(zip(ARMS, sign * scores.swapaxes(0, 1), strict=True))
    original = sign * np.array(trial.original, float)
    run = Series(np.array(trial.checkpoints), original, np.nan * original, {})
    twin, twin_curve = arms["twin"], mean_curve(steps, arms["twin"].mean(2))
    gained, in_span = twin[:, -1] - twin[:, 0], steps <= subject.after
    whole = original[run.steps <= subject.after][-1] - original[0]
    gap = float(np.diff(steps[in_span]).max())  # an interpolated time is good to half of this

    def times(arm: np.ndarray) -> list[Time]:
        return [_half_time(steps, (curve - curve[0]) / whole) for curve in arm.mean(2)]

    def removal(name: str) -> Removal:
        arm = arms[name]
        moved, pairs = arm[:, -1] - twin[:, -1], list(map(Pair, times(arm), times(twin)))
        change = _bounded(float(moved.mean()), moved, trial.examples)
        return Removal(
            share=_share(-moved, gained, trial.examples),
            score=float(arm[:, -1].mean()),
            change=change,
            verdict=score_verdict(change, trial.metric, MATERIAL * abs(gained.mean())),
            delay=effect(name, trial.steps[0], subject.name, pairs, gap, resolution=gap / 2),
            curve=mean_curve(steps, arm.mean(2)),
        )

    return Forked(
        start=trial.steps[0],
        until=trial.steps[-1],
        last=trial.last,
        replicates=len(scores),
        metric=trial.metric,
        sampled=scores.shape[-1],
        examples=trial.examples,
        twin=float(twin[:, -1].mean()),
        without=removal("without"),
        control=removal("control"),
        excess=_share(arms["control"][:, -1] - arms["without"][:, -1], gained, trial.examples),
        fidelity=fidelity(run, twin_curve, tolerance=0),
        assumed=tuple(trial.assumed),
        run_curve=run,
        twin_curve=twin_curve,
    )


def _verdict(forked: Forked) -> Verdict:
    if forked.replicates < FEWEST:
        return "unresolved"
    if not forked.fidelity.faithful:
        return "unconfirmed"
    shares = forked.without.share, forked.excess
    if all(share.low is not None and share.low > MATERIAL for share in shares):
        return "confirmed"
    is_small = any(share.high is not None and share.high < MATERIAL for share in shares)
    return "refuted" if is_small else "unresolved"


def judged(subject: Subject, culprits: int, trial: Trial, scores: np.ndarray) -> Confirmation:
    """`scores` are as `TrialFolder.scores` gives them."""
    found = Confirmation(
        subject.name, subject.improved, culprits, "unconfirmed", trial.reason, trial.remedy, None
    )
    for count in range(1, len(scores) + 1):
        if not np.isfinite(scores[:count]).all():
            reason = "A fork diverged, so its score says nothing of the examples."
            return dataclasses.replace(found, verdict="unconfirmed", reason=reason, remedy="")
        forked = _forked(subject, trial, scores[:count])
        found = dataclasses.replace(found, verdict=_verdict(forked), forked=forked)
        if found.verdict == "unconfirmed":
            reason = (
                f"Trained again on every example, the model made {forked.fidelity.share or 0:.0%} "
                "of the run's change, so the forks are not like the run. Check that the data is "
                "what it was trained on, and what had to be assumed."
            )
            return dataclasses.replace(found, reason=reason, remedy="")
        if found.verdict != "unresolved":
            further = trial.remedy if forked.until < forked.last else ""
            return dataclasses.replace(found, reason="", remedy=further)
    return found


def is_current(trial: Trial, run: StoredRun) -> bool:
    """Whether the checkpoints that its twin is compared with are still the run's."""
    return [run.index.weights.get(step, "") for step in trial.checkpoints] == trial.weights


def confirmation_of(
    run: StoredRun, explained: Explained, data_finding: "DataFinding | None"
) -> Confirmation | None:
    """None if there are no culprits, or if no one has tried to confirm them."""
    culprits: Sequence[int] = data_finding.culprits if data_finding else ()
    if data_finding is None or not len(culprits):
        return None
    folder = TrialFolder(explained, data_finding.digest, culprits)
    if (trial := folder.trial()) is None or not is_current(trial, run):
        return None
    scores = folder.scores(trial)
    if trial.steps and trial.last < run.index.steps[-1]:  # the training has gone on since
        trial = dataclasses.replace(trial, last=run.index.steps[-1])
    return judged(explained.subject, len(culprits), trial, scores)
