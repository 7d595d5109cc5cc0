"""Which training a checkpoint is of. A folder shows one, and the steps of any other are set aside.

Equal weights at one step prove that two trajectories are one training up to that step, and so does
an equal entry in a Trainer's log. A base model proves nothing, since anyone may have named it.
The results of steps that are set aside stay in the logs, out of sight, and can be brought back.

Saved checkpoints come in through `take_up`, or `check_own` for a run that was trained here, and
live weights through a `Follower`.
"""

import functools
import math
import shlex
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from trace_analysis.replay.checkpoints import Checkpoints
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Index, Journal
from trace_analysis.store.schemas import LIVE
from trace_analysis.store.weights import own_checkpoints
from trace_jax.checkpoints.discover import step_called
from trace_jax.checkpoints.trainer import BASE_STAMP, History
from trace_jax.checkpoints.trajectory import SavedTrajectory
from trace_jax.errors import TraceError, require
from trace_jax.models.model import Variables

Warn = Callable[[str], None]
_JOINS = ("training", "overwritten")  # the topics of cautions about how the steps were joined
_IF_ONE = "If they are one training, give --continues (continues=True from Python)."
_NO_HISTORY = History({}, 0, "")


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


def take_up(checkpoints: Checkpoints, continues: bool | None, warn: Warn) -> None:
    """Make a user's checkpoints the folder's training. The caller holds its `claiming` lock."""
    journal, new = checkpoints.journal, _arrivals_of(checkpoints)
    known, others, doubted, gap = _plan_for(checkpoints, new, continues)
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


class _Arrivals(NamedTuple):
    """The checkpoints that have come."""

    steps: list[int]  # without a base model
    has_base: bool
    peek: Callable[[int], str | None]  # the digest of a step's weights, or None if it is damaged
    history: History  # the Trainer's, at the last of them
    source: str


def _arrivals_of(checkpoints: Checkpoints) -> _Arrivals:
    given, steps = checkpoints.trajectory, checkpoints.steps
    has_base = steps[0] == 0 and checkpoints.stamp(0).startswith(BASE_STAMP)
    return _Arrivals(
        steps[1:] if has_base else steps,
        has_base,
        functools.cache(checkpoints.peek),
        next(filter(None, map(checkpoints.history, reversed(steps))), _NO_HISTORY),
        f"{given.folder}:{given.subtree}" if isinstance(given, SavedTrajectory) else "",
    )


class _Plan(NamedTuple):
    known: Index  # the training that the checkpoints are closest to: today's, or one set aside
    others: set[int]  # its steps that are of another training
    doubted: set[int]  # and those that go though nothing shows that they are
    gap: tuple[int, int] | None = None  # two steps that are joined without proof


def _plan_for(checkpoints: Checkpoints, new: _Arrivals, continues: bool | None) -> _Plan:
    """Nothing is written. `continues` is the user's word on the steps that are left in doubt."""
    _check_one_log(checkpoints, new)
    if continues is not False:
        _check_not_a_final_copy(checkpoints, new)
    index = checkpoints.journal.index
    compared = [(known, _compare(known, new)) for known in (index, *index.set_aside)]
    known, evidence = max(compared, key=lambda pair: pair[1].agreed)
    return _with_step_0(_for_own_steps(known, new, evidence, continues), new)


def _check_one_log(checkpoints: Checkpoints, new: _Arrivals) -> None:
    """A second training into one checkpoint folder replaces the first one's steps one by one."""
    entries = {step: checkpoints.logged(step) for step in new.steps} if new.history.log else {}
    if others := [step for step, x in entries.items() if x and new.history.contradicts(x)]:
        raise TraceError(
            "The checkpoints are of two trainings: the last one's trainer_state.json has another "
            f"log than that at {_span(others)}. Nothing was changed. Move one training's "
            "checkpoints out of the folder, or wait until a resumed one has replaced the other's."
        )


def _check_not_a_final_copy(checkpoints: Checkpoints, new: _Arrivals) -> None:
    """What a Trainer's folder holds once its checkpoints are deleted would pass for a step."""
    given, folder = checkpoints.trajectory, checkpoints.journal.folder
    if isinstance(given, SavedTrajectory) and (lone := given.paths.get(new.steps[0])):
        is_copy = lone == given.folder and step_called(lone.name) is None
        require(
            not (is_copy and _own_steps(checkpoints.journal.index).difference(new.steps)),
            f"{lone} holds one model and no checkpoints, so it adds no step to {folder.path}. "
            "Nothing was changed, and `trace-jax report` still works. To measure that model, give "
            "a new folder.",
        )


def _own_steps(known: Index) -> set[int]:
    return {step for step, stamp in known.stamps.items() if not stamp.startswith(BASE_STAMP)}


class _Evidence(NamedTuple):
    """What new checkpoints show about the steps of a known training."""

    agreed: float  # the two are one training up to this step
    other: float  # and two from this step on
    overwritten: list[int]  # steps before `agreed` whose weights differ all the same


def _compare(known: Index, new: _Arrivals) -> _Evidence:
    found = {step: new.peek(step) for step in _own_steps(known).intersection(new.steps)}
    same = [step for step, weights in found.items() if weights == known.weights[step]]
    changed = [step for step, weights in found.items() if weights and step not in same]
    proven = max(same, default=-math.inf)
    changed += [s for s, x in known.logged.items() if s > proven and new.history.contradicts(x)]
    other = min((step for step in changed if step > proven), default=math.inf)
    # A checkpoint's last entry may be older than it is, and vouches for no later step.
    logged = [x[0] for x in known.logged.values() if x[0] < other and new.history.confirms(x)]
    return _Evidence(max([proven, *logged]), other, [step for step in changed if step < proven])


def _for_own_steps(
    known: Index, new: _Arrivals, evidence: _Evidence, continues: bool | None
) -> _Plan:
    others = {step for step in known.weights if step >= evidence.other}
    if continues:
        return _Plan(known, others.union(evidence.overwritten), set())
    if evidence.overwritten:
        raise TraceError(
            f"The checkpoints have new weights at {_span(evidence.overwritten)}, but old ones "
            "after that, so they seem to be of two trainings. Nothing was changed. Move one "
            f"training's checkpoints out of the folder. {_IF_ONE}"
        )
    doubtful = _doubtful(known, new, evidence)
    if continues is False:
        joined = {step for step in _own_steps(known) if step <= known.last_join}
        return _Plan(known, others, doubtful or joined.difference(new.steps))
    if not doubtful:
        return _Plan(known, others, set())
    if not others and (gap := _gap_of_rotation(known, new, doubtful)):
        return _Plan(known, set(), set(), gap)
    # A Trainer deletes its checkpoints, and a live step had none, so these are often all there is.
    was_live = not others and any(known.stamps[step] == LIVE for step in doubtful)
    require(
        new.history is _NO_HISTORY and not was_live,
        f"The run folder holds {_span(doubtful)}, and these checkpoints do not show whether they "
        f"are of the same training. Nothing was changed. {_IF_ONE} If not, give --nocontinues "
        "(continues=False) or a new folder.",
    )
    return _Plan(known, others, doubtful)


def _doubtful(known: Index, new: _Arrivals, evidence: _Evidence) -> set[int]:
    """The known steps that new checkpoints would be joined to, with nothing to show for it."""
    between = {step for step in _own_steps(known) if evidence.agreed < step < evidence.other}
    if evidence.other < math.inf:
        return between
    is_growing = any(step > evidence.agreed and step not in known.weights for step in new.steps)
    return between if is_growing and between.difference(new.steps) else set()


def _is_same_trainer(known: Index, new: _Arrivals) -> bool:
    if known.arguments and new.history.arguments:
        return known.arguments == new.history.arguments
    is_same_folder = bool(known.source) and known.source == new.source
    return is_same_folder or any(map(new.history.confirms, known.logged.values()))


def _gap_of_rotation(known: Index, new: _Arrivals, doubtful: set[int]) -> tuple[int, int] | None:
    """Its two ends, if only later steps come from one trainer, as when it keeps its last few."""
    last = max(doubtful.difference(new.steps))
    first = min(step for step in new.steps if step not in known.weights)
    return (last, first) if last < first and _is_same_trainer(known, new) else None


def _with_step_0(plan: _Plan, new: _Arrivals) -> _Plan:
    """A base model gives way to another step 0, and goes when all that was trained from it does."""
    known, own = plan.known, _own_steps(plan.known)
    # Reading it also refuses the base of another model, before anything is changed.
    start = new.peek(0) if new.has_base or (0 in new.steps and 0 in known.weights) else None
    if 0 not in known.weights or (0 in own and not new.has_base) or start == known.weights[0]:
        return plan
    if start or (own and own <= plan.others):
        return plan._replace(others=plan.others | {0}, doubted=plan.doubted - {0})
    if own and own <= plan.others | plan.doubted:
        return plan._replace(doubted=plan.doubted | {0})
    return plan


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
        choices = "; ".join(f"{n} has {_span(x.weights)}" for n, x in enumerate(trainings, 1))
        require(
            1 <= number <= len(trainings),
            f"There is no training {number} in {folder.path}. Of those set aside, {choices}.",
        )
        _go_back(journal, trainings[number - 1], warn)


def _set_aside(
    journal: Journal, steps: Collection[int], cause: str, warn: Warn, doubted: Collection[int] = ()
) -> None:
    if not steps:
        return
    journal.set_aside(steps, doubted)
    if not _may_hold_a_join(journal.index):
        _clear_cautions(journal)
    folder = journal.folder
    remedy = f"`trace-jax restore {shlex.quote(str(folder.path))}` shows them again."
    if folder.manifest().trained_here:
        remedy = "`open_run(folder).superseded` has their values."
    if doubted:
        remedy += f" These checkpoints may yet follow on from {_span(doubted)}. {_IF_ONE}"
    warn(f"{folder.path} held {_span(steps)} {cause}. They are set aside, not deleted: {remedy}")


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


def _rejoin(journal: Journal, history: History, warn: Warn) -> None:
    """Bring back the steps that went on a doubt, up to the first of those that came after."""
    for earlier in journal.index.set_aside:
        since = dict(journal.index.weights.items() - earlier.weights.items())
        others = [step for step, entry in earlier.logged.items() if history.contradicts(entry)]
        end = min([*since, *others], default=math.inf)
        gone = earlier.weights.keys() - journal.index.weights.keys()
        if steps := [step for step in earlier.doubted if step < end and step in gone]:
            _bring_back(journal, earlier, steps)
            warn(f"{journal.folder.path} shows {_span(steps)} again, as part of this training.")


def _note_unproven_join(journal: Journal, last: int, first: int) -> None:
    text = (
        f"Step {first:,} is taken to be of the same training as step {last:,}, but no step was "
        "seen both times to confirm it. If it is another, give --nocontinues (continues=False)."
    )
    journal.note_join(last)
    journal.note_caveats("training", [*journal.index.caveats.get("training", ()), text][-3:])


def _may_hold_a_join(index: Index) -> bool:
    """Whether steps are left that were joined without proof. Step 0 is often a base model."""
    if not (trained := index.weights.keys() - {0}):
        return False
    if index.last_join < 0:  # an earlier release cautioned of a join, and did not say where it was
        return True
    return index.last_join in index.weights or min(trained) <= index.last_join


def _clear_cautions(journal: Journal) -> None:
    for topic in _JOINS:
        journal.note_caveats(topic, [])
    journal.note_join(-1)


def _span(steps: Collection[int]) -> str:
    first, last = min(steps), max(steps)
    return (
        f"step {first:,}" if first == last else f"{len(steps):,} steps from {first:,} to {last:,}"
    )
