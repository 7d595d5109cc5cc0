"""How a user's checkpoints join the training that a folder knows. Nothing is written here.

Equal weights at one step prove that two trajectories are one training up to that step, and so does
an equal entry in a Trainer's log. A base model proves nothing, since anyone may have named it.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from trace_analysis.replay.checkpoints import Checkpoints
from trace_analysis.store.index import LIVE, Index
from trace_jax.checkpoints import base_model
from trace_jax.checkpoints.steps import step_called
from trace_jax.checkpoints.trainer import History
from trace_jax.checkpoints.trajectory import SavedTrajectory
from trace_jax.errors import TraceError, require

IF_ONE = "If they are one training, give --continues (continues=True from Python)."
_NO_HISTORY = History({}, 0, "")


def span(steps: Collection[int]) -> str:
    first, last = min(steps), max(steps)
    return (
        f"step {first:,}" if first == last else f"{len(steps):,} steps from {first:,} to {last:,}"
    )


class Arrivals(NamedTuple):
    """The checkpoints that have come."""

    steps: list[int]  # without a base model
    has_base: bool
    peek: Callable[[int], str | None]  # the digest of a step's weights, or None if it is damaged
    history: History  # the Trainer's, at the last of them
    source: str


def arrivals_of(checkpoints: Checkpoints) -> Arrivals:
    given, steps = checkpoints.trajectory, checkpoints.steps
    has_base = steps[0] == 0 and checkpoints.stamp(0).startswith(base_model.STAMP)
    return Arrivals(
        steps[1:] if has_base else steps,
        has_base,
        functools.cache(checkpoints.peek),
        next(filter(None, map(checkpoints.history, reversed(steps))), _NO_HISTORY),
        f"{given.folder}:{given.subtree}" if isinstance(given, SavedTrajectory) else "",
    )


def _own_steps(known: Index) -> set[int]:
    return {step for step, stamp in known.stamps.items() if not stamp.startswith(base_model.STAMP)}


class _Evidence(NamedTuple):
    """What new checkpoints show about the steps of a known training."""

    agreed: float  # the two are one training up to this step
    other: float  # and two from this step on
    overwritten: list[int]  # steps before `agreed` whose weights differ all the same


def _compare(known: Index, new: Arrivals) -> _Evidence:
    found = {step: new.peek(step) for step in _own_steps(known).intersection(new.steps)}
    same = [step for step, weights in found.items() if weights == known.weights[step]]
    changed = [step for step, weights in found.items() if weights and step not in same]
    proven = max(same, default=-math.inf)
    changed += [s for s, x in known.logged.items() if s > proven and new.history.contradicts(x)]
    other = min((step for step in changed if step > proven), default=math.inf)
    # A checkpoint's last entry may be older than it is, and vouches for no later step.
    logged = [x[0] for x in known.logged.values() if x[0] < other and new.history.confirms(x)]
    return _Evidence(max([proven, *logged]), other, [step for step in changed if step < proven])


def _check_one_log(checkpoints: Checkpoints, new: Arrivals) -> None:
    """A second training into one checkpoint folder replaces the first one's steps one by one."""
    entries = {step: checkpoints.logged(step) for step in new.steps} if new.history.log else {}
    if others := [step for step, x in entries.items() if x and new.history.contradicts(x)]:
        raise TraceError(
            "The checkpoints are of two trainings: the last one's trainer_state.json has another "
            f"log than that at {span(others)}. Nothing was changed. Move one training's "
            "checkpoints out of the folder, or wait until a resumed one has replaced the other's."
        )


def _check_not_a_final_copy(checkpoints: Checkpoints, new: Arrivals) -> None:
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


def _doubtful(known: Index, new: Arrivals, evidence: _Evidence) -> set[int]:
    """The known steps that new checkpoints would be joined to, with nothing to show for it."""
    between = {step for step in _own_steps(known) if evidence.agreed < step < evidence.other}
    if evidence.other < math.inf:
        return between
    is_growing = any(step > evidence.agreed and step not in known.weights for step in new.steps)
    return between if is_growing and between.difference(new.steps) else set()


def _is_same_trainer(known: Index, new: Arrivals) -> bool:
    if known.arguments and new.history.arguments:
        return known.arguments == new.history.arguments
    is_same_folder = bool(known.source) and known.source == new.source
    return is_same_folder or any(map(new.history.confirms, known.logged.values()))


def _gap_of_rotation(known: Index, new: Arrivals, doubtful: set[int]) -> tuple[int, int] | None:
    """Its two ends, if only later steps come from one trainer, as when it keeps its last few."""
    last = max(doubtful.difference(new.steps))
    first = min(step for step in new.steps if step not in known.weights)
    return (last, first) if last < first and _is_same_trainer(known, new) else None


class Plan(NamedTuple):
    known: Index  # the training that the checkpoints are closest to: today's, or one set aside
    others: set[int]  # its steps that are of another training
    doubted: set[int]  # and those that go though nothing shows that they are
    gap: tuple[int, int] | None = None  # two steps that are joined without proof


def _for_own_steps(known: Index, new: Arrivals, continues: bool | None) -> Plan:
    evidence = _compare(known, new)
    others = {step for step in known.weights if step >= evidence.other}
    if continues:
        return Plan(known, others.union(evidence.overwritten), set())
    if evidence.overwritten:
        raise TraceError(
            f"The checkpoints have new weights at {span(evidence.overwritten)}, but old ones after "
            "that, so they seem to be of two trainings. Nothing was changed. Move one training's "
            f"checkpoints out of the folder. {IF_ONE}"
        )
    doubtful = _doubtful(known, new, evidence)
    if continues is False:
        joined = {step for step in _own_steps(known) if step <= known.last_join}
        return Plan(known, others, doubtful or joined.difference(new.steps))
    if not doubtful:
        return Plan(known, others, set())
    if not others and (gap := _gap_of_rotation(known, new, doubtful)):
        return Plan(known, set(), set(), gap)
    # A Trainer deletes its checkpoints, and a live step had none, so these are often all there is.
    was_live = not others and any(known.stamps[step] == LIVE for step in doubtful)
    require(
        new.history is _NO_HISTORY and not was_live,
        f"The run folder holds {span(doubtful)}, and these checkpoints do not show whether they "
        f"are of the same training. Nothing was changed. {IF_ONE} If not, give --nocontinues "
        "(continues=False) or a new folder.",
    )
    return Plan(known, others, doubtful)


def _with_step_0(plan: Plan, new: Arrivals) -> Plan:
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


def plan_for(checkpoints: Checkpoints, new: Arrivals, continues: bool | None) -> Plan:
    """`continues` is the user's word on the known steps that the evidence leaves in doubt."""
    _check_one_log(checkpoints, new)
    if continues is not False:
        _check_not_a_final_copy(checkpoints, new)
    index = checkpoints.journal.index
    known = max([index, *index.set_aside], key=lambda known: _compare(known, new).agreed)
    return _with_step_0(_for_own_steps(known, new, continues), new)
