"""Signals measured while a model trains, into the same logs that replay fills."""

from collections.abc import Sequence

import jax
import numpy as np

from trace_analysis.replay.meter import Meter, signal_key, snapshot_for
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index, Row, SignalLog
from trace_analysis.store.metrics import Key
from trace_jax import trees
from trace_jax.checkpoints.trajectory import AdamState
from trace_jax.errors import require
from trace_jax.models.model import Variables


class LiveSignals:
    """Signals compiled for one checkpoint at a time. Seeds and forks of a study share them."""

    def __init__(self, study: Study, signals: Sequence[Signal]) -> None:
        self._zeros = zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), study.like)
        for signal in signals:
            require(
                signal.anchors is None or not signal.anchors([0], signal.settings),
                f"The signal {signal.name!r} reads other checkpoints, so it cannot be measured "
                "during training. Replay it afterwards.",
            )
        self.meters = {signal_key(s, study): Meter(s, study, zeros, chunk=1) for s in signals}

    def metric_keys(self) -> list[Key]:
        """The series without labels that these signals will give."""
        return [
            Key(meter.signal.name, reading.metric, reading.split, reading.layer)
            for meter in self.meters.values()
            for reading in meter.outline(snapshot_for(meter.signal, self._zeros, 0, None))
            if not reading.labels
        ]


class LiveLog:
    """Where one run's live measurements go. The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder, signals: LiveSignals) -> None:
        index = Index.read(folder)
        for key, meter in signals.meters.items():
            index.register(meter.signal, key)
        index.write(folder)
        self._logs = [
            (m, SignalLog(folder, m.signal.name, key)) for key, m in signals.meters.items()
        ]

    def measure(
        self, step: int, variables: Variables, adam: AdamState | None = None
    ) -> list[tuple[str, Row]]:
        """Measure and store. Returns each row with its signal's name."""
        weights, found = trees.digest(variables), []
        for meter, log in self._logs:
            (rows,) = meter.rows([snapshot_for(meter.signal, variables, step, adam)])
            log.add(step, weights, rows, live=True)
            found += [(meter.signal.name, row) for row in rows]
        return found
