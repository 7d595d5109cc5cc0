"""A study's meters, kept for the replays that follow and compiled before they are needed."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from trace_analysis.replay.forward import Forwards
from trace_analysis.replay.meter import Meter, snapshot_for
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_jax import TraceError, devices, trees
from trace_jax.models.model import Variables
from trace_jax.models.state_dict import is_built_in

_TINY = 1000  # copies of its parameters fit in memory
_MOST_THREADS = 8


def is_tiny(study: Study) -> bool:
    return _TINY * trees.size_in_bytes(study.like) < devices.free_memory()


def example_for(signal: Signal, study: Study) -> Variables:
    """The shapes of a snapshot."""
    zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), study.like)
    return trees.shapes(snapshot_for(signal, zeros, 0, None))


def in_this_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread, since a `with jax.enable_x64()` holds only for the caller's."""
    wide = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def wrapped(*arguments: Any) -> Any:
        with jax.enable_x64(wide):
            return function(*arguments)

    return wrapped


def _is_compiled_by_us(signal: Signal) -> bool:
    return is_ours(signal) and signal.jit


class Meters:
    """Use it in a `with` block. Seeds of one model and task can share it.

    Work in the background only saves time. If it fails, the replay does it again and raises.
    """

    def __init__(self, study: Study) -> None:
        self._study, self._forwards = study, Forwards(study.model)
        self._kept: dict[str, Meter] = {}
        self._locks: Callable[[str], Any] = functools.cache(lambda name: threading.Lock())
        threads = int(np.clip(devices.cores(), 1, _MOST_THREADS))
        self._pool = concurrent.futures.ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def of(self, signal: Signal, study: Study, example: Variables, count: int) -> Meter:
        """For `count` checkpoints. `study` has the signal's anchors."""
        if not _is_compiled_by_us(signal) or study.anchors:
            return Meter(signal, study, example, count=count, forwards=self._forwards)
        with self._locks(signal.name):
            if (kept := self._kept.get(signal.name)) is None or kept.signal != signal:
                kept = Meter(signal, study, example, count=count, forwards=self._forwards)
                self._kept[signal.name] = kept
            return kept

    def compile_soon(self, meter: Meter, example: Variables) -> None:
        if _is_compiled_by_us(meter.signal):
            self._pool.submit(in_this_precision(meter.compile), trees.shapes(example))

    def compile_ahead(self, signals: Sequence[Signal], count: int) -> None:
        """While a training goes on. A model that may not fit is left to the replay's planning."""
        study = self._study

        def prepare(signal: Signal) -> None:
            example = example_for(signal, study)
            self.compile_soon(self.of(signal, study, example, count), example)

        for signal in signals if is_tiny(study) else ():
            if not _is_compiled_by_us(signal) or signal.anchors:
                continue
            if is_built_in(study.model):
                self._pool.submit(in_this_precision(prepare), signal)
            else:  # a user's code may not be safe beside itself
                with contextlib.suppress(TraceError):
                    prepare(signal)
