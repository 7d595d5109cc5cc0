"""The test of a delay: forks against their twins, pair by pair.

A fork that never completed a stage enters at the earliest time that it still could have. That
bounds the mean delay on one side only, so the interval's other end is left open.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import scipy.special

from trace_analysis.findings.records import Effect, Verdict
from trace_analysis.findings.seeds import Interval, interval

_TAIL = 0.025  # on each side of a 95% interval


class Time(NamedTuple):
    """When a stage was complete. If `censored` it never was, and `step` is a lower bound."""

    step: float
    censored: bool


class Pair(NamedTuple):
    fork: Time
    twin: Time


def _verdict(low: float | None, high: float | None, tolerance: float) -> Verdict:
    if low is not None and low > tolerance:
        return "delayed"
    if high is not None and high < -tolerance:
        return "hastened"
    return "no_effect" if high is not None and high <= tolerance else "unresolved"


def _no_finer_than(found: Interval, resolution: float) -> Interval:
    """Delays that were rounded to the same measuring step agree better than the true ones do."""
    if found.low is None:
        return found
    rounding = resolution / math.sqrt(6 * found.seeds)  # the error of two even roundings' mean
    by_rounding = min(resolution, scipy.special.stdtrit(found.seeds - 1, 0.975) * rounding)
    reach = float(max(found.mean - found.low, by_rounding))
    return Interval(found.seeds, found.mean, found.mean - reach, found.mean + reach)


def _hidden_luck(others: Sequence[Time]) -> float:
    """How far short of a bound the true delay may be, although every fork went past that bound.

    Forks that were all given up at one delay show no spread, so it is read from the `others`.
    """
    count = len(others)
    past = _TAIL ** (1 / count)  # the chance for each, if that for all is _TAIL
    spread = math.sqrt(2) * statistics.stdev(float(time.step) for time in others)
    return float(scipy.special.stdtrit(count - 1, 1 - past) * spread)


def effect(
    layer: str, step: int, stage: str, pairs: Sequence[Pair], tolerance: float, resolution: float
) -> Effect:
    """`resolution` is the number of steps between two measurements of the stage."""
    delays = [pair.fork.step - pair.twin.step for pair in pairs]
    found = _no_finer_than(interval(delays), resolution)
    censored = sum(pair.fork.censored for pair in pairs)
    twins_censored = sum(pair.twin.censored for pair in pairs)
    low, high = None if twins_censored else found.low, None if censored else found.high
    if censored and low is not None:
        low = min(low, found.mean - _hidden_luck([pair.twin for pair in pairs]))
    if twins_censored and high is not None:
        high = max(high, found.mean + _hidden_luck([pair.fork for pair in pairs]))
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
