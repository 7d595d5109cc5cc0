"""The time that a replay may take: what a signal will need of it, and whether that is left.

Before a signal is begun, its time is told from one timed forward pass and the passes that its
`Cost` declares. From then on, its own checkpoints are timed.
"""

import functools
import math
import shlex
import time
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np

from trace_analysis.replay.compile import refusing_when_out
from trace_analysis.signals.study import Study, Unavailable
from trace_analysis.store.folder import RunFolder
from trace_jax import Batch, Trajectory, devices, trees
from trace_jax.checkpoints.trajectory import last_sound
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.model import Variables

_COMPILING_SECONDS = 10
_WORTH_TIMING = 1e10  # parameters times tokens; less is over in a second
_EXAMPLES_TO_FILL_A_BATCH = 128


class Work(NamedTuple):
    """What a signal has left to do."""

    checkpoints: int
    tokens: float  # that go through the model at each, counted once for every pass


class _Speed(NamedTuple):
    """In seconds."""

    checkpoint: float  # to load
    token: float  # of a forward pass


def _timed_speed(study: Study, trajectory: Trajectory) -> _Speed:
    def loss(variables: Variables, batch: Batch) -> jax.Array:
        return study.model.loss(variables, batch)[0]

    batch = trees.take(study.batches("val", _EXAMPLES_TO_FILL_A_BATCH), 0)
    with refusing_when_out("the timing of a forward pass"):
        start = time.perf_counter()
        variables = jax.device_put(last_sound(trajectory), devices.home_of(study.like))
        jax.block_until_ready(variables)
        loading = time.perf_counter() - start
        lowered = jax.jit(full_precision(loss)).lower(variables, batch)
        program = lowered.compile(devices.quick_to_compile())
        for _ in ("to get its memory", "to be timed"):
            start = time.perf_counter()
            program(variables, batch).block_until_ready()
    return _Speed(loading, (time.perf_counter() - start) / max(1, int(np.sum(batch.real))))


def in_words(seconds: float) -> str:
    if seconds < 60:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:,.0f} hours"


class Clock:
    """It starts when it is made. Only the `optional` signals must keep within the `minutes`."""

    def __init__(
        self,
        folder: RunFolder,
        study: Study,
        trajectory: Trajectory,
        minutes: float | None = None,
        optional: Collection[str] = (),
    ) -> None:
        self._folder, self._parameters = folder, trees.count(study.like["params"])
        self._speed = functools.cache(lambda: _timed_speed(study, trajectory))
        self.optional = () if minutes is None else optional
        self._limit = 60 * (minutes or 0)
        self._end, self._booked = time.monotonic() + self._limit, 0.0

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def _seconds_for(self, work: Work, *, loading: bool = True) -> float:
        if self._parameters * max(1, work.tokens) * work.checkpoints < _WORTH_TIMING:
            return _COMPILING_SECONDS
        speed = self._speed()
        each = work.tokens * speed.token + (speed.checkpoint if loading else 0)
        return _COMPILING_SECONDS + work.checkpoints * each

    def begin_round(self) -> None:
        self._booked = 0

    def book(self, signal: str, work: Work) -> float:
        """Its seconds. Raises `Unavailable` unless it fits beside the others of its round."""
        seconds = self._seconds_for(work)
        if signal in self.optional and seconds > (free := self.left - self._booked):
            left = f"only {in_words(free)}" if free > 0 else "none"
            raise Unavailable(
                f"it would take roughly {in_words(seconds)}, and {left} of the "
                f"{self._limit / 60:g} min was left. {self._remedy(signal, seconds)}"
            )
        self._booked += self._seconds_for(work, loading=False)
        return seconds

    def why_stopped(self, signal: str, checkpoints: int, seconds: float) -> str:
        """For a signal that ran out of time with some `checkpoints` to go."""
        return (
            f"the {self._limit / 60:g} min ran out with {checkpoints:,} of its checkpoints to go, "
            f"which would take roughly {in_words(seconds)}. {self._remedy(signal, seconds)}"
        )

    def _remedy(self, signal: str, seconds: float) -> str:
        if self._folder.manifest().config:
            out = shlex.quote(str(self._folder.path))
            alone, more, again = f"`trace-jax run --out={out} --signals={signal}`", "--", "command"
        else:
            alone, more, again = f'`analyse` with signals=["{signal}"]', "", "call"
        if seconds < self._limit:
            return f"Repeat the {again} to go on. {alone} measures it however long it takes"
        return f"{alone} measures it, and so does a larger `{more}minutes`"
