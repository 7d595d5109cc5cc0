"""A folder shows one training. Here new weights are held against those that it has seen.

Equal weights at one step prove that two trajectories are one training up to that step. Known steps
that the new weights do not vouch for are set aside: their results stay in the logs, out of sight.
"""

from collections.abc import Callable, Collection

from trace_analysis.replay.checkpoints import Checkpoints
from trace_analysis.store.index import LIVE
from trace_analysis.store.journal import Journal
from trace_analysis.store.saved import own_checkpoints
from trace_jax import Trajectory
from trace_jax.checkpoints.trajectory import SavedTrajectory
from trace_jax.errors import require
from trace_jax.models.model import Variables

Warn = Callable[[str], None]
_IF_ONE = "If the two are one training, give continues=True."


def _span(steps: Collection[int]) -> str:
    first, last = min(steps), max(steps)
    return (
        f"step {first:,}" if first == last else f"{len(steps):,} steps from {first:,} to {last:,}"
    )


def _set_aside(journal: Journal, steps: Collection[int], cause: str, warn: Warn) -> None:
    if steps:
        if set(steps) >= journal.index.weights.keys():
            journal.note_caveats("training", [])
        journal.set_aside(steps)
        warn(
            f"{journal.folder.path} held {_span(steps)} {cause}. They are set aside, not deleted: "
            "`open_run(folder).superseded` has their values."
        )


def _note_unproven_join(journal: Journal, last: int, first: int) -> None:
    text = (
        f"Step {first:,} is taken to be of the same training as step {last:,}, but no step was "
        "seen both times to confirm it. If it is another training, use a new folder."
    )
    journal.note_caveats("training", [*journal.index.caveats.get("training", ()), text][-3:])


def _source(trajectory: Trajectory) -> str:
    saved = isinstance(trajectory, SavedTrajectory)
    return f"{trajectory.folder}:{trajectory.subtree}" if saved else ""  # type: ignore[attr-defined]


def check_own(checkpoints: Checkpoints, like: Variables) -> None:
    """A run that was trained here takes no weights but its own."""
    folder, given = checkpoints.journal.folder, checkpoints.trajectory
    if isinstance(given, SavedTrajectory) and given.folder == folder.checkpoints.resolve():
        return
    own = Checkpoints(own_checkpoints(folder, like), checkpoints.journal)
    for step in checkpoints.steps:
        require(
            step in own.steps and checkpoints.peek(step) == own.peek(step),
            f"{folder.path} holds a run that trace-jax trained, and step {step:,} of these "
            "checkpoints is not of that run. Nothing was changed. Give a new folder.",
        )


def _compare(checkpoints: Checkpoints) -> tuple[float, list[int]]:
    """The last step whose weights are the known ones, and the steps whose weights are not."""
    known = checkpoints.journal.index.weights
    found = {step: checkpoints.peek(step) for step in checkpoints.steps if step in known}
    agreeing = [step for step, weights in found.items() if weights == known[step]]
    conflicts = [step for step, weights in found.items() if weights not in (None, known[step])]
    return max(agreeing, default=-float("inf")), conflicts


def _check_overwritten(journal: Journal, steps: Collection[int], agreed: float) -> None:
    """A second training into one checkpoint folder replaces the first one's steps one by one."""
    fact = f"The checkpoints have new weights at {_span(steps)}, but the old ones at {agreed:,}"
    require(
        len(steps) == 1,
        f"{fact}, so they seem to be of two trainings. Nothing was changed. Remove the earlier "
        f"training's checkpoints. {_IF_ONE}",
    )
    journal.note_caveats("overwritten", [f"{fact}. They may be of two trainings."])


def take_up(checkpoints: Checkpoints, continues: bool | None, warn: Warn) -> None:
    """Make a user's checkpoints the folder's training. The caller holds its `claiming` lock.

    `continues` is the user's word on the known steps that the weights leave in doubt.
    """
    journal, source = checkpoints.journal, _source(checkpoints.trajectory)
    index, (agreed, changed) = journal.index, _compare(checkpoints)
    if continues:
        journal.note_caveats("overwritten", [])
    elif overwritten := [step for step in changed if step < agreed]:
        _check_overwritten(journal, overwritten, agreed)
    conflicts = [step for step in changed if step > agreed]
    doubtful = {step for step in index.weights if step > agreed}
    new = [step for step in checkpoints.steps if step > agreed and step not in index.weights]
    aside, cause = set[int](), "of another training"
    if conflicts:
        aside = {step for step in doubtful if not continues or step >= min(conflicts)}
    elif new and (absent := doubtful.difference(checkpoints.steps)) and not continues:
        # A trainer that keeps only its last few checkpoints leaves no step to compare.
        if continues is None and source and source == index.source and min(new) > max(absent):
            _note_unproven_join(journal, max(absent), min(new))
        else:
            require(
                continues is False or not any(index.stamps[step] == LIVE for step in absent),
                f"{journal.folder.path} holds {_span(absent)} measured during a training, and "
                f"these checkpoints do not show that it is theirs. Nothing was changed. {_IF_ONE} "
                "If not, give a new folder.",
            )
            aside = doubtful
            cause = "that these checkpoints do not vouch for (continues=True would keep them)"
    if aside:
        with journal.folder.training():
            _set_aside(journal, aside, cause, warn)
        if conflicts and not any(step < agreed for step in changed):
            journal.note_caveats("overwritten", [])
    journal.note_source(source)
    # Noted before the lock is let go, so that the next worker has something to compare.
    next((step for step in reversed(checkpoints.steps) if checkpoints.is_sound(step)), None)


class Follower:
    """Notes a training's weights as they come. The caller holds the folder's `training` lock.

    `checked` says that the settings, data and code are known to be the folder's own.
    """

    def __init__(
        self, journal: Journal, warn: Warn, *, continues: bool | None = None, checked: bool = False
    ) -> None:
        self._journal, self._warn = journal, warn
        self._continues, self._checked = continues, checked
        self._last: int | None = None

    def _outdated_by(self, step: int) -> tuple[set[int], str]:
        """The known steps that new weights at `step` put in doubt, and why."""
        known = self._journal.index.weights
        ahead = {other for other in known if other >= step}
        if self._checked:
            return ahead if step in known else set(), "of an attempt that rounded differently"
        if self._last is not None and step >= self._last:
            return ahead | {other for other in known if other > self._last}, "of another training"
        if self._continues:
            return ahead, "of an earlier attempt"
        if self._continues is None and known and not ahead:
            _note_unproven_join(self._journal, max(known), step)
            return set(), ""
        return set(known), "of another training (continues=True would keep the earlier ones)"

    def arrive(self, step: int, weights: str) -> None:
        if self._journal.index.weights.get(step) != weights:
            _set_aside(self._journal, *self._outdated_by(step), self._warn)
            self._journal.note_weights(step, weights, LIVE)
        self._last = step
