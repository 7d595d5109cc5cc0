"""How often `timing` is right, on simulated skills and logs."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.special

from calibration import series
from calibration.landmarks import seeded
from calibration.page import Table, percent
from trace_analysis.findings.timing import Timing, timing

EXAMPLES, LAST_STEP, TRIALS, COUNTS = 200, 6000, 400, (6, 12, 25)
Curve = Callable[[np.ndarray], np.ndarray]  # the true accuracy, of the share of the run
GIVEN = ("scores", "errors", "neither")


def s_curve(rng: series.Rng, width: float, size: float = 0.5) -> Curve:
    """From a tenth to nine tenths in `width` of the run."""
    middle = rng.uniform(0.25, 0.75)
    return lambda time: 0.25 + size * scipy.special.expit(4.4 * (time - middle) / width)


def power_law(rng: series.Rng) -> Curve:
    rate, power = 10 ** rng.uniform(0.5, 2.5), rng.uniform(0.3, 1)
    return lambda time: 0.9 - 0.65 * (1 + rate * time) ** -power


CURVES: dict[str, Callable[[series.Rng], Curve]] = {
    "Flat": lambda rng: lambda time: np.full_like(time, 0.5),
    "A jump of 0.5": functools.partial(s_curve, width=0.02),
    "An S of 0.5, over a fifth of the run": functools.partial(s_curve, width=0.2),
    "An S of 0.15, over a fifth of the run": functools.partial(s_curve, width=0.2, size=0.15),
    "A ramp of 0.5": lambda rng: lambda time: 0.25 + 0.5 * time,
    "A power law": power_law,
}


def true_half(curve: Curve) -> float:
    middle = curve(np.array([0.0, 1.0])).mean()
    return LAST_STEP * scipy.optimize.brentq(lambda time: curve(time) - middle, 0, 1)


def measured(curve: Curve, count: int, given: str, rng: series.Rng) -> Timing:
    """With `scores`, each example keeps most of its difficulty. Otherwise it is drawn anew."""
    steps = np.linspace(0, LAST_STEP, count).round().astype(int)
    kept = 0.8 if given == "scores" else 0.0
    difficulty = np.sqrt(kept) * rng.standard_normal(EXAMPLES)
    difficulty = difficulty + np.sqrt(1 - kept) * rng.standard_normal((count, EXAMPLES))
    hits = scipy.special.ndtr(difficulty) < curve(steps / LAST_STEP)[:, None]
    values = hits.mean(1)
    if given == "scores":
        return timing(steps, values, scores=hits)
    errors = np.sqrt(values * (1 - values) / EXAMPLES)
    return timing(steps, values, errors if given == "errors" else None)


def rates(name: str, count: int, given: str, trials: int = TRIALS) -> tuple[float, float, float]:
    """The share called changed; of those, the share whose interval holds; and that of abrupt."""
    rng, held, abrupt = seeded("timing", name, count, given), [], 0
    for _ in range(trials):
        curve = CURVES[name](rng)
        found = measured(curve, count, given, rng)
        if found.low is not None and found.high is not None:
            held.append(np.nan if name == "Flat" else found.low <= true_half(curve) <= found.high)
        abrupt += bool(found.abrupt)
    return len(held) / trials, float(np.mean(held)) if held else np.nan, abrupt / trials


def _of_logs(name: str, count: int, size: float) -> tuple[float, float]:
    """A decay of `size` deviations of the noise: how often it is changed, and its half is held."""
    rng, steps, held = seeded("logs", name, count, size), np.arange(count), []
    decay = np.exp(-5 * steps / count)
    half = np.interp(-(decay[0] + decay[-1]) / 2, -decay, steps)
    for _ in range(TRIALS // 4):
        noise = LOG_NOISE[name](rng, count)
        found = timing(steps, 100 + size * decay + noise / noise.std(), logarithmic=False)
        if found.low is not None and found.high is not None:
            held.append(found.low <= half <= found.high)
    return len(held) / (TRIALS // 4), float(np.mean(held)) if held and size else np.nan


LOG_NOISE: dict[str, Callable[[series.Rng, int], np.ndarray]] = {
    "Normal": series.INNOVATIONS["Normal"],
    "Heavy tails (t₃)": series.INNOVATIONS["Heavy tails (t₃)"],
    "ρ = 0.9": lambda rng, count: series.correlated(rng.standard_normal(count), 0.9),
}


def _cell(shares: tuple[float, ...]) -> str:
    return " / ".join(percent(share) if share == share else "–" for share in shares)


def tables(work: Path) -> Iterator[Table]:
    yield Table(
        "timing",
        ["Accuracy", "Given", *(f"{count} checkpoints" for count in COUNTS)],
        [
            [name, given, *(_cell(rates(name, count, given)) for count in COUNTS)]
            for name in CURVES
            for given in GIVEN
        ],
    )
    columns = [(count, size) for size in (0, 10) for count in (100, 1000)]
    yield Table(
        "timing-of-logs",
        ["Noise", *(f"{n:,} points, {'a decay' if size else 'flat'}" for n, size in columns)],
        [[name, *(_cell(_of_logs(name, *column)) for column in columns)] for name in LOG_NOISE],
    )
