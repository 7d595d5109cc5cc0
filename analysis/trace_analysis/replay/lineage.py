"""A folder shows one training. The steps of any other are set aside.

Their results stay in the logs, out of sight, and can be brought back.
"""

import math
import shlex
from collections.abc import Callable, Collection, Iterable

from trace_analysis.replay import joining
from trace_analysis.replay.checkpoints import Checkpoints
from trace_analysis.replay.joining import IF_ONE, span
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import LIVE, Index
from trace_analysis.store.journal import Journal
from trace_analysis.store.saved import own_checkpoints
from trace_jax.checkpoints.trainer import History
from trace_jax.checkpoints.trajectory import SavedTrajectory
from trace_jax.errors import require
from trace_jax.models.model import Variables

Warn = Callable[[str], None]
_JOINS = ("training", "overwritten")  # the topics of cautions about how the steps were joined


def _clear_cautions(journal: Journal) -> None:
    for topic in _JOINS:
        journal.note_caveats(topic, [])
    journal.note_join(-1)


def _set_aside(
    journal: Journal, steps: Collection[int], cause: str, warn: Warn, doubted: Collection[int] = ()
) -> None:
    if not steps:
        return
    journal.set_aside(steps, doubted)
    if min(journal.index.weights.keys() - {0}, default=math.inf) > journal.index.last_join:
        _clear_cautions(journal)
    folder = journal.folder
    remedy = f"`trace-jax restore {shlex.quote(str(folder.path))}` shows them again."
    if folder.manifest().trained_here:
        remedy = "`open_run(folder).superseded` has their values."
    if doubted:
        remedy += f" These checkpoints may yet follow on from {span(doubted)}. {IF_ONE}"
    warn(f"{folder.path} held {span(steps)} {cause}. They are set aside, not deleted: {remedy}")


def _bring_back(journal: Journal, earlier: Index, steps: Iterable[int]) -> None:
    for step in steps:
        journal.note_weights(step, earlier.weights[step], earlier.stamps[step])
        journal.note_logged(step, earlier.logged.get(step))


def _go_back(journal: Journal, earlier: Index, warn: Warn) -> None:
    """Show a training that was set aside, as it was shown then."""
    others = dict(journal.index.weights.items() - earlier.weights.items())
    _set_aside(journal, others, "of another training", warn)
    _bring_back(journal, earlier, earlier.weights)
    journal.note_source(earlier.source, earlier.arguments)
    for topic in _JOINS:
        journal.note_caveats(topic, earlier.caveats.get(topic, []))
    journal.note_join(earlier.last_join)
    if earlier.model:
        journal.note_model(earlier.model)
    for declaration in earlier.latest.values():
        journal.declare(declaration)


def restore(folder: RunFolder, number: int, warn: Warn) -> None:
    """Show the `number`th latest of the trainings that were set aside, in place of today's."""
    require(
        not folder.manifest().trained_here,
        f"trace-jax trained {folder.path}, so its own checkpoints say which training it shows.",
    )
    with folder.claiming(), folder.training():
        journal = Journal(folder)
        trainings = journal.index.set_aside
        require(trainings, f"Nothing was set aside in {folder.path}.")
        choices = "; ".join(f"{n} has {span(x.weights)}" for n, x in enumerate(trainings, 1))
        require(
            1 <= number <= len(trainings),
            f"There is no training {number} in {folder.path}. Of those set aside, {choices}.",
        )
        _go_back(journal, trainings[number - 1], warn)


def _note_unproven_join(journal: Journal, last: int, first: int) -> None:
    text = (
        f"Step {first:,} is taken to be of the same training as step {last:,}, but no step was "
        "seen both times to confirm it. If it is another, give --nocontinues (continues=False)."
    )
    journal.note_join(last)
    journal.note_caveats("training", [*journal.index.caveats.get("training", ()), text][-3:])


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


def _rejoin(journal: Journal, history: History, warn: Warn) -> None:
    """Bring back the steps that went on a doubt, up to the first of those that came after."""
    for earlier in journal.index.set_aside:
        since = dict(journal.index.weights.items() - earlier.weights.items())
        others = [step for step, entry in earlier.logged.items() if history.contradicts(entry)]
        end = min([*since, *others], default=math.inf)
        gone = earlier.weights.keys() - journal.index.weights.keys()
        if steps := [step for step in earlier.doubted if step < end and step in gone]:
            _bring_back(journal, earlier, steps)
            warn(f"{journal.folder.path} shows {span(steps)} again, as part of this training.")


def take_up(checkpoints: Checkpoints, continues: bool | None, warn: Warn) -> None:
    """Make a user's checkpoints the folder's training. The caller holds its `claiming` lock."""
    journal, new = checkpoints.journal, joining.arrivals_of(checkpoints)
    known, others, doubted, gap = joining.plan_for(checkpoints, new, continues)
    if known is not journal.index:
        with journal.folder.training():
            _go_back(journal, known, warn)
    if others or doubted:
        cause = "of another training" if others else "that these checkpoints do not vouch for"
        with journal.folder.training():
            _set_aside(journal, others | doubted, cause, warn, doubted)
    if gap:
        _note_unproven_join(journal, *gap)
    if continues:
        _clear_cautions(journal)
        _rejoin(journal, new.history, warn)
    journal.note_source(new.source, new.history.arguments)
    for step in filter(checkpoints.unchanged, new.steps):
        journal.note_logged(step, checkpoints.logged(step))
    # Noted before the lock is let go, so that the next worker has something to compare.
    next((step for step in reversed(new.steps) if checkpoints.is_sound(step)), None)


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
