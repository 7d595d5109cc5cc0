"""A trajectory, with what the folder already knows of each step."""

import dataclasses
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from trace_analysis.shards import ALONE, Shard
from trace_analysis.signals.signal import Signal
from trace_analysis.store.journal import Journal
from trace_jax import Trajectory, trees
from trace_jax.checkpoints.trainer import Entry, History, history_of
from trace_jax.checkpoints.trajectory import SavedTrajectory, load_sound, paths_of
from trace_jax.errors import DamagedCheckpoint
from trace_jax.models.model import Variables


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
        paths = paths_of(self.trajectory)
        return history_of(paths[step]) if step in paths else None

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
