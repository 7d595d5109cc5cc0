"""Across seeds: an interval for each transition, and for the lead of one signal over another."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special


def seed_error(values: Any) -> Any:
    """The standard error of the mean over the leading axis; NaN for a single seed."""
    return np.std(values, 0, ddof=1) / len(values) ** 0.5 if len(values) > 1 else np.nan


def interval(values: Sequence[float]) -> dict[str, Any]:
    """The mean and its 95% t interval, which takes at least two values."""
    mean = float(np.mean(values)) if len(values) else None
    if mean is None or len(values) < 2:
        return {"seeds": len(values), "mean": mean, "low": None, "high": None}
    reach = float(scipy.special.stdtrit(len(values) - 1, 0.975) * seed_error(values))
    return {"seeds": len(values), "mean": mean, "low": mean - reach, "high": mean + reach}


def _turns(findings: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Middle and half-width of each series' largest rise and fall, and of each stage."""
    turns = {}
    for series in findings["transitions"]:
        for change in sorted(series["changes"], key=lambda change: abs(change["size"])):
            name = f"{series['title']} {'rises' if change['size'] > 0 else 'falls'}"
            turns[name] = (
                (change["before"] + change["after"]) / 2,
                (change["after"] - change["before"]) / 2,
            )
    stages = {
        f"{name} is complete": (step, 0)
        for name, step in findings["stages"].items()
        if step is not None
    }
    return turns | stages


def across_seeds(findings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """In steps. A lag is paired within each seed, and is positive when `second` comes later.

    Seeds share one grid of checkpoints, so their agreement says nothing about where in a gap a
    change lies. `resolution` is the mean half-width of the gaps; a lag is `clear` only if its
    interval excludes 0 and its mean exceeds that.
    """
    turns = [_turns(one) for one in findings]
    names = list(dict.fromkeys(itertools.chain(*turns)))
    times = {
        name: interval([t[name][0] for t in turns if name in t])
        | {"resolution": float(np.mean([t[name][1] for t in turns if name in t]))}
        for name in names
    }
    names.sort(key=lambda name: times[name]["mean"])
    lags = []
    for first, second in itertools.combinations(names, 2):
        lag = interval([t[second][0] - t[first][0] for t in turns if first in t and second in t])
        if lag["seeds"] >= 2:
            resolution = max(times[first]["resolution"], times[second]["resolution"])
            clear = lag["low"] * lag["high"] > 0 and abs(lag["mean"]) > resolution
            lags.append({"first": first, "second": second, **lag, "clear": bool(clear)})
    return {"runs": len(findings), "times": {name: times[name] for name in names}, "lags": lags}
