"""One signal's part of a replay."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from trace_analysis.replay import identity
from trace_analysis.replay.checkpoints import AnchorLost, Checkpoints
from trace_analysis.replay.earlier import Past
from trace_analysis.replay.forward import Shared
from trace_analysis.replay.meter import Meter, adam_at, adam_digest, snapshot_for
from trace_analysis.replay.meters import Meters, example_for, is_tiny
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.metrics import Result
from trace_jax import devices
from trace_jax.models.model import Variables
from trace_jax.models.state_dict import is_built_in


class Place(NamedTuple):
    """What a result is stored under, beside its signal's key."""

    step: int
    weights: str
    adam: str | None
    compared: str | None


class Job:
    """One signal's part of a replay, with the checkpoints that wait to fill its next chunk.

    Its settings become the folder's own only with their first result. Settings that cannot be
    measured therefore leave the earlier ones standing.
    """

    def __init__(
        self, signal: Signal, study: Study, checkpoints: Checkpoints, meters: Meters
    ) -> None:
        self.signal, self._journal = signal, checkpoints.journal
        self._trajectory, self._results = checkpoints.trajectory, self._journal.results(signal.name)
        self.waiting: dict[Place, tuple[Variables, Shared]] = {}
        self.meter: Meter | None = None
        self._meters, self._count = meters, len(checkpoints.share)
        self._declared, self._checkpoints = False, checkpoints
        compares = signal.needs_earlier
        self._past = Past(self._journal, study.like, signal.name) if compares else None
        self.anchors = anchors = checkpoints.anchors(signal)
        loaders = {step: functools.partial(checkpoints.load_anchor, step) for step in anchors}
        self._study = dataclasses.replace(study, anchors=loaders)
        digests = {str(step): self._journal.index.weights[step] for step in anchors}
        self._declaration = identity.declaration_for(
            self._journal, signal, self._meter_for, self._trajectory, digests
        )
        measured = {r.step for r in self._results if r.key == self._declaration.key}
        self.has_results = bool(measured)
        self._count = len(set(checkpoints.share) - measured) or self._count

    def begin(self) -> None:
        if self._past:
            self._checkpoints.look_before_share()
        if self.has_results:
            self._declare()

    def _declare(self) -> None:
        if not self._declared:
            self._journal.declare(self._declaration)
            self._declared = True

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If it fails with no result, the settings that the run was begun with are dropped."""
        try:
            yield
        except AnchorLost:
            raise
        except Exception:
            if not self._declared:
                requested, prefix = self._journal.index.requested.items(), f"{self.signal.name}."
                self._journal.note_requested(
                    {k: v for k, v in requested if not k.startswith(prefix)}
                )
            raise

    def _meter_for(self, snapshot: Variables) -> Meter:
        with self.attempt():
            self.meter = self.meter or self._meters.of(
                self.signal, self._study, snapshot, self._count
            )
        return self.meter

    def check_fits(self) -> None:
        """Raises `DoesNotFit`. A small program is left to be compiled beside the others."""
        # Tracing every signal before any compiles would leave a core idle through a short run.
        is_compiled = is_ours(self.signal) and self.signal.jit
        if is_compiled and not (is_tiny(self._study) and is_built_in(self._study.model)):
            meter = self._meter_for(example := example_for(self.signal, self._study))
            if 2 * meter.rough_bytes(example) > devices.free_memory():
                meter.compile(example)

    def lacks(self, step: int) -> bool:
        record = self._results.find(self._declaration.key, step, self._journal.index.weights[step])
        if record is None:
            return True
        outdated = identity.needs_correcting(self._journal, record, self.signal, self._declaration)
        if self._past:
            return outdated or self._past.outdates(record, self._checkpoints.sound_before(step))
        if not self.signal.needs_adam or (record.adam is None and not outdated):
            return outdated
        # A state that is gone since, as older ones are, leaves the result standing.
        try:
            adam = adam_at(self.signal, self._trajectory, step, self._study.like)
        except Unavailable:
            # `train` probed the optimiser, which a later replay does not have. If the result is
            # outdated, `enqueue` meets this again, and has the signal skipped with the reason.
            return outdated
        return adam is not None and (outdated or adam_digest(self.signal, adam) != record.adam)

    def enqueue(self, step: int, variables: Variables, shared: Shared) -> bool:
        """Returns whether the chunk is full."""
        adam = adam_at(self.signal, self._trajectory, step, variables)
        snapshot = snapshot_for(self.signal, variables, step, adam)
        chunk, weights = self._meter_for(snapshot).chunk, self._journal.index.weights[step]
        compared = None
        if self._past:
            at_hand = self._checkpoints.sound_before(step)
            earlier, compared = self._past.of(step, variables, at_hand, self._checkpoints.load)
            snapshot = {**snapshot, "earlier": earlier}
        place = Place(step, weights, adam_digest(self.signal, adam), compared)
        self.waiting[place] = snapshot, shared
        return len(self.waiting) >= chunk

    def store(self, place: Place, result: Result) -> None:
        writer, key = self._journal.writer, self._declaration.key
        step, weights, adam, compared = place
        if self._past and compared:
            old = self._results.find(key, step, weights)
            result, compared = self._past.completed(result, compared, old)
        version = identity.version_of(self.signal)
        self._results.add(
            writer, key, step, weights, result, version=version, adam=adam, compared=compared
        )
        self._declare()

    def finish(self) -> None:
        if self._declared:
            identity.declare_after_use(self._journal, self.signal, self._declaration)
