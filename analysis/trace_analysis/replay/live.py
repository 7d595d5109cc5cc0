"""Signals measured while a model trains, into the same store that replay fills."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trace_analysis.replay import identity
from trace_analysis.replay.earlier import Past
from trace_analysis.replay.forward import Forwards, Shared
from trace_analysis.replay.lineage import Follower
from trace_analysis.replay.meter import Meter, adam_digest, adam_for, snapshot_for
from trace_analysis.signals.signal import Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Key, Measured
from trace_analysis.store.schemas import Declaration
from trace_jax import Trajectory, hardware, trees
from trace_jax.errors import require
from trace_jax.models.model import Variables


def reads_other_checkpoints(signal: Signal) -> bool:
    return signal.anchors is not None and bool(signal.anchors([0], signal.settings))


class LiveSignals:
    """Signals compiled for one checkpoint at a time. Seeds and forks of a study share them."""

    def __init__(self, study: Study, signals: Sequence[Signal], repeatable: bool = False) -> None:
        for signal in signals:
            require(
                not reads_other_checkpoints(signal),
                f"The signal {signal.name!r} reads other checkpoints, so it cannot be measured "
                "during training. Replay it afterwards.",
            )
        self.study = study
        self._zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), study.like)
        forwards = Forwards(study.model, 1, hardware.current().repeatable if repeatable else {})
        self.meters = {
            s.name: Meter(s, study, self._zeros, chunk=1, forwards=forwards, repeatable=repeatable)
            for s in signals
        }

    def compile_again(self, signal: Signal) -> None:
        """A compiled signal keeps the values that it first read, and the user has changed one."""
        self.meters[signal.name] = Meter(signal, self.study, self._zeros, chunk=1)

    def metric_keys(self) -> list[Key]:
        """The series without labels that these signals will give."""
        return [
            Key(name, reading.metric, reading.split, reading.layer)
            for name, meter in self.meters.items()
            for reading in meter.outline(snapshot_for(meter.signal, self._zeros, 0, None))
            if not reading.labels and not reading.dims
        ]

    def declarations(self, journal: Journal, at_hand: Trajectory) -> dict[str, Declaration]:
        """Notes the model. `at_hand` has the weights on which old results can be checked."""
        journal.note_model(identity.identify_model(journal, self.study, at_hand))
        return {
            name: identity.declaration_for(journal, meter.signal, lambda _, m=meter: m, at_hand, {})  # type: ignore[misc]
            for name, meter in self.meters.items()
        }


class LiveLog:
    """Where one run's live measurements go. The caller holds the folder's `training` lock."""

    def __init__(
        self,
        journal: Journal,
        follower: Follower,
        signals: LiveSignals,
        declarations: Mapping[str, Declaration],
    ) -> None:
        self._journal, self._follower = journal, follower
        self._meters, self._declarations = signals.meters, declarations
        self._declared: set[str] = set()
        self._pasts = {
            name: Past(journal, signals.study.like, name)
            for name, meter in self._meters.items()
            if meter.signal.needs_earlier
        }
        self._seen: dict[int, str] = {}  # the weights at each step that was measured here

    def measure(
        self, step: int, variables: Variables, optimiser_state: Any, *, reuse: bool = False
    ) -> list[Measured]:
        """Measure and store. With `reuse`, a result that is already stored stands as it is."""
        journal, weights, found = self._journal, trees.digest(variables), []
        self._follower.arrive(step, weights)
        shared: Shared = {}
        for name, meter in self._meters.items():
            try:
                adam = adam_for(meter.signal, optimiser_state, variables)
            except Unavailable as reason:
                journal.note_skip(name, str(reason))
                continue
            results, key = journal.results(name), self._declarations[name].key
            snapshot, compared = snapshot_for(meter.signal, variables, step, adam), None
            if name in self._pasts:
                known = journal.index.weights
                at_hand = [s for s, digest in self._seen.items() if known.get(s) == digest]
                earlier, compared = self._pasts[name].of(step, variables, at_hand)
                snapshot, self._seen[step] = {**snapshot, "earlier": earlier}, weights
            record = results.find(key, step, weights)
            signal, declared = meter.signal, self._declarations[name]
            if (
                reuse
                and record
                and not identity.needs_correcting(journal, record, signal, declared)
            ):
                rows = record.rows()
            else:
                (result,) = meter.results([snapshot], [shared])
                if compared:
                    result, compared = self._pasts[name].completed(result, compared, record)
                state, rows = adam_digest(meter.signal, adam), result.rows
                results.add(
                    journal.writer,
                    key,
                    step,
                    weights,
                    result,
                    version=identity.version_of(meter.signal),
                    adam=state,
                    compared=compared,
                    live=True,
                )
            if name not in self._declared:
                journal.declare(self._declarations[name])
                self._declared.add(name)
            found += [Measured(step, name, row) for row in rows]
        return found

    def close(self, edited: Collection[str] = ()) -> None:
        """`edited` names the signals that read something which the user changed meanwhile."""
        for name in self._declared.difference(edited):
            signal = self._meters[name].signal
            identity.declare_after_use(self._journal, signal, self._declarations[name])
