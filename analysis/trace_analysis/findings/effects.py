"""The test of a delay: frozen forks against their unfrozen twins, pair by pair.

A fork that never completed a stage enters at the earliest time that it still could have. That
bounds the mean delay on one side only, so the interval's other end is left open.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trace_analysis.findings.records import Effect, Verdict
from trace_analysis.findings.seeds import interval


class Time(NamedTuple):
    """When a stage was complete. If `censored` it never was, and `step` is a lower bound."""

    step: float
    censored: bool


class Pair(NamedTuple):
    frozen: Time
    twin: Time


def _verdict(low: float | None, high: float | None, tolerance: float) -> Verdict:
    if low is not None and low > tolerance:
        return "delayed"
    return "no_effect" if high is not None and high <= tolerance else "unresolved"


def effect(layer: str, step: int, stage: str, pairs: Sequence[Pair], tolerance: float) -> Effect:
    found = interval([pair.frozen.step - pair.twin.step for pair in pairs])
    censored = sum(pair.frozen.censored for pair in pairs)
    twins_censored = sum(pair.twin.censored for pair in pairs)
    low, high = None if twins_censored else found.low, None if censored else found.high
    return Effect(
        layer=layer,
        step=step,
        stage=stage,
        delay=found.mean,
        low=low,
        high=high,
        verdict=_verdict(low, high, tolerance),
        replicates=len(pairs),
        censored=censored,
        twins_censored=twins_censored,
    )
