"""A trajectory, with what the folder knows of each step, and what each step is compared with."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from trace_analysis.shards import ALONE, Shard
from trace_analysis.signals.signal import Earlier, Signal
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Record, Result
from trace_analysis.store.schemas import LIVE, earlier_read_by
from trace_jax import Trajectory, devices, trees
from trace_jax.checkpoints.trainer import Entry, History, history_at
from trace_jax.checkpoints.trajectory import SavedTrajectory, load_sound
from trace_jax.errors import DamagedCheckpoint
from trace_jax.models.model import Variables

_MOST_OF_MEMORY = 1 / 8  # for each of the two earlier checkpoints that are held


class AnchorLost(Exception):
    """Its damage is noted, so another replay will choose other anchors."""


class Read(NamedTuple):
    variables: Variables
    digest: str
    stamp: str
    logged: Entry | None


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    trajectory: Trajectory
    journal: Journal
    shard: Shard = ALONE

    @property
    def steps(self) -> list[int]:
        return [int(step) for step in self.trajectory.steps]

    @property
    def share(self) -> Sequence[int]:
        """The steps that this worker measures."""
        return self.shard.stretch(self.steps)

    def stamp(self, step: int) -> str:
        return str(self.trajectory.stamp(step)) if self.trajectory.stamp else ""

    def unchanged(self, step: int) -> bool:
        """Whether the index's digest is known to be that of the checkpoint, without loading it."""
        index = self.journal.index
        if self.trajectory.stamp is None or step in index.damaged or step not in index.stamps:
            return False
        return index.stamps[step] == self.stamp(step)

    def peek(self, step: int) -> str | None:
        """The digest of its weights, or None if it is damaged. Nothing is noted."""
        if self.unchanged(step):
            return self.journal.index.weights[step]
        try:
            return trees.digest(load_sound(self.trajectory, step))
        except DamagedCheckpoint:
            return None

    def history(self, step: int) -> History | None:
        return history_at(self.trajectory, step)

    def logged(self, step: int) -> Entry | None:
        """The last entry of its Trainer's log. Nothing is noted."""
        if step in self.journal.index.logged and self.unchanged(step):
            return self.journal.index.logged[step]
        return history.last if (history := self.history(step)) else None

    def read(self, step: int) -> Read:
        """Nothing is noted, so any thread may call it."""
        stamp, logged = self.stamp(step), self.logged(step)
        variables = load_sound(self.trajectory, step)
        known = isinstance(self.trajectory, SavedTrajectory) and self.trajectory.digest(step)
        return Read(variables, known or trees.digest(variables), stamp, logged)

    def load(self, step: int, begun: Future[Read] | None = None) -> Variables | None:
        """Notes its digest, or its damage."""
        try:
            variables, digest, stamp, logged = begun.result() if begun else self.read(step)
        except DamagedCheckpoint as error:
            self.journal.note_damage(step, str(error))
            return None
        self.journal.note_weights(step, digest, stamp)
        self.journal.note_logged(step, logged)
        return variables

    def load_anchor(self, step: int) -> Variables:
        """One that was sound when it was chosen. A trainer may have deleted it since."""
        if (variables := self.load(step)) is None:
            raise AnchorLost
        return variables

    def is_sound(self, step: int) -> bool:
        return self.unchanged(step) or self.load(step) is not None

    def look_before_share(self) -> None:
        """At the first checkpoint and the two before this worker's, as one replay would have."""
        before = self.steps[: self.steps.index(self.share[0])] if self.share else []
        for steps, count in ((before, 1), (before[::-1], 2)):
            list(itertools.islice(filter(self.is_sound, steps), count))

    def anchors(self, signal: Signal) -> list[int]:
        """The other checkpoints that a signal reads: its choice among those that can be read."""
        sound = self.steps
        while signal.anchors is not None and sound:
            chosen = [int(step) for step in signal.anchors(sound, signal.settings)]
            if not (damaged := {step for step in chosen if not self.is_sound(step)}):
                return chosen
            sound = [step for step in sound if step not in damaged]
        return []


class Compared(NamedTuple):
    """The digests of the weights that a result was compared with. One that was missing is empty."""

    start: str
    previous: str


class Past:
    """The first and the previous checkpoint, for a signal that `needs_earlier`.

    It holds the parameters that it last saw, so that a replay in order loads none twice.
    """

    def __init__(
        self,
        journal: Journal,
        signal: Signal,
        like: Variables,
        is_at_hand: Callable[[int], bool],
        load: Callable[[int], Variables | None] = lambda step: None,
    ) -> None:
        self._journal, self._metrics = journal, signal.needs_earlier
        self._is_at_hand, self._load = is_at_hand, load
        fits = trees.size_in_bytes(like) < _MOST_OF_MEMORY * devices.free_memory()
        self._reads = set(signal.needs_earlier.values()) if fits else set()
        if journal.folder.manifest().parent:  # a fork's first step is no start
            self._reads.discard("start")
        self._held: dict[str, Any] = {}  # by digest

    @property
    def _weights(self) -> dict[int, str]:
        return self._journal.index.weights

    def _before(self, step: int) -> Iterator[int]:
        """The folder's steps, the nearest first."""
        known = self._journal.index.steps
        return (known[at] for at in reversed(range(bisect.bisect_left(known, step))))

    def _start(self, step: int) -> int | None:
        """The folder's first step, though its weights may be gone.

        A later step is no start of its own: the weights had already moved by then.
        """
        start = self._journal.index.steps[0]
        is_usable = step == 0 or (start < step and self._is_at_hand(start))
        return start if is_usable and "start" in self._reads else None

    def _previous(self, step: int) -> int | None:
        """None if the checkpoint before has been deleted, since it is still on the curve."""
        index = self._journal.index
        for other in self._before(step) if "previous" in self._reads else ():
            if self._is_at_hand(other):
                return other
            if index.stamps[other] != LIVE and other not in index.damaged:
                break
        return None

    def _step_of(self, digest: str, before: int) -> int | None:
        steps = self._before(before) if digest else ()
        return next((step for step in steps if self._weights[step] == digest), None)

    def _standing(self, record: Record, previous: int | None) -> Compared:
        """Those of its two that are still the start, and at least as near as `previous`."""
        old = Compared(*(record.compared or ":").split(":"))
        is_first = old.start == self._weights[self._journal.index.steps[0]]
        is_start = is_first and (record.step == 0 or old.start != record.weights)
        step = self._step_of(old.previous, record.step)
        is_near = step is not None and step >= (previous or 0)
        return Compared(old.start if is_start else "", old.previous if is_near else "")

    def outdates(self, record: Record) -> bool:
        """Whether another start or a nearer previous checkpoint is at hand."""
        steps = self._start(record.step), self._previous(record.step)
        standing = self._standing(record, steps[1])
        return any(step is not None and not old for step, old in zip(steps, standing, strict=True))

    def completed(self, result: Result, new: Compared, old: Record) -> tuple[Result, Compared]:
        """With what the step's `old` record measured against checkpoints that have gone since."""
        standing = self._standing(old, self._step_of(new.previous, old.step))
        both = Compared(standing.start or new.start, standing.previous or new.previous)
        gone = {which for which in Compared._fields if getattr(both, which) != getattr(new, which)}

        def is_lost(metric: str) -> bool:
            return earlier_read_by(metric, self._metrics) in gone

        stored = old.result()
        kept = {row.key(""): row for row in stored.rows if is_lost(row.metric)}
        rows = [kept.get(row.key(""), row) for row in result.rows]
        arrays = [array for array in result.arrays if not is_lost(array.metric)]
        arrays += [array for array in stored.arrays if is_lost(array.metric)]
        return result._replace(rows=rows, arrays=arrays), both

    def _digest_held(self, step: int | None) -> str:
        """Loads it if need be. Empty if it cannot be had."""
        if step is None:
            return ""
        if self._weights[step] not in self._held and (found := self._load(step)):
            self._held[self._weights[step]] = found["params"]
        return self._weights[step] if self._weights[step] in self._held else ""

    def of(
        self, step: int, variables: Variables, is_measured: Callable[[int], Any]
    ) -> tuple[Earlier, Compared]:
        """What to compare `step` with. Its series also has the steps that were measured before."""
        held, own, previous = self._held, self._weights[step], self._previous(step)
        held[own] = variables["params"]
        compared = Compared(self._digest_held(self._start(step)), self._digest_held(previous))
        self._held = {d: held[d] for d in (compared.start, own) if d and self._reads}
        shown = (s for s in self._before(step) if self._is_at_hand(s) or is_measured(s))
        last = sorted([step, *itertools.islice(shown, 2)])
        gaps = [] if previous is None else [step - previous]
        gaps += [later - sooner for sooner, later in itertools.pairwise(last)]
        return Earlier(held.get(compared.start), held.get(compared.previous), tuple(gaps)), compared
