"""False alarms, power and coverage of `landmarks` on simulated series."""

import functools
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import scipy.special

from calibration import series
from calibration.page import Table, percent
from trace_analysis import landmarks

RHOS = (0.0, 0.5, 0.9, 1.0)
ABRUPT = {"transition", "setback", "onset"}
S_GAPS = {"S-curve over one gap": 1, "S-curve over two gaps": 2}
Noise = Callable[[series.Rng, int], np.ndarray]


def seeded(*names: object) -> series.Rng:
    """Each cell of a table has series of its own."""
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def ar1(innovations: str, rho: float) -> Noise:
    return lambda rng, count: series.correlated(series.INNOVATIONS[innovations](rng, count), rho)


LONG: dict[str, Noise] = {
    "A random walk": series.walk,
    "Heavy tails": ar1("Heavy tails (t₃)", 0.9),
    "A spike in 200 points": lambda rng, n: rng.standard_normal(n) + 100 * (rng.random(n) < 0.005),
    "A clean wave with 13 turns": lambda rng, count: np.sin(np.linspace(0, 40, count)),
}


def false_alarms(
    noise: Noise, steps: np.ndarray, trials: int, rng: series.Rng, drift: np.ndarray | float = 0.0
) -> float:
    """The share of series that get a landmark of any kind."""
    return float(
        np.mean([bool(landmarks(steps, drift + noise(rng, len(steps)))) for _ in range(trials)])
    )


def power_and_coverage(
    planted: series.Planted, noise: Noise, steps: np.ndarray, trials: int, rng: series.Rng
) -> tuple[float, float]:
    """How often its kind is found, and how often the clearest of those holds the truth."""
    count, held = len(steps), []
    for _ in range(trials):
        follow = planted.from_end or int(rng.uniform(0.2, 0.8) * count)
        since = np.arange(count) - (count - follow - 0.5)
        found = landmarks(steps, planted.shape(since) + noise(rng, count))
        kinds = {planted.kind, "setback"} if planted.kind == "transition" else {planted.kind}
        if found := [mark for mark in found if mark.kind in kinds]:
            best, truth = min(found, key=lambda mark: mark.p_value), np.interp(0, since, steps)
            held.append(best.before < truth < best.after)
    return len(held) / trials, float(np.mean(held)) if held else np.nan


def sparse_truth(name: str, steps: np.ndarray, rng: series.Rng) -> np.ndarray:
    """An accuracy that is one of `series.GRADUAL`, or rises from 0.1 to 0.85 in an S."""
    if name in series.GRADUAL:
        return series.GRADUAL[name](steps / steps[-1])
    since = np.arange(len(steps)) - rng.uniform(0.35, 0.65) * (len(steps) - 1)
    return 0.1 + 0.75 * scipy.special.expit(2 * np.log(9) * since / S_GAPS[name])


def called_abrupt(name: str, steps: np.ndarray, trials: int, has_errors: bool) -> float:
    """The share of such accuracies, measured on 200 examples, with a lasting move or an onset."""
    rng, called = seeded(name, steps.tolist()), []
    for _ in range(trials):
        values, errors = series.measured(rng, sparse_truth(name, steps, rng))
        found = landmarks(steps, values, errors if has_errors else None)
        called.append(any(mark.kind in ABRUPT for mark in found))
    return float(np.mean(called))


def _trials(count: int) -> int:
    return {20: 100, 60: 200, 200: 100, 2000: 25}[count]


def _null_cell(name: str, rho: float, count: int) -> str:
    """Half of the series lie on each grid."""
    rates = [
        false_alarms(ar1(name, rho), grid(count), _trials(count), seeded(name, rho, count, kind))
        for kind, grid in series.GRIDS.items()
    ]
    return percent(float(np.mean(rates)))


def tables(work: Path) -> Iterator[Table]:
    counts = (20, 60, 200, 2000)
    points = [f"{count:,} points" for count in counts]
    yield Table(
        "false-alarms",
        ["Innovations", "ρ", *points],
        [
            [name, f"{rho:g}", *(_null_cell(name, rho, count) for count in counts)]
            for name in series.INNOVATIONS
            for rho in RHOS
        ],
    )
    even = {count: series.GRIDS["even"](count) for count in counts[:3]}
    yield Table(
        "other-noise",
        ["Noise", *points[:3]],
        [
            [
                name,
                *(percent(false_alarms(noise, s, 200, seeded(name, n))) for n, s in even.items()),
            ]
            for name, noise in series.OTHER_NOISE.items()
        ],
    )
    settings = [(size, rho) for size in (20, 300) for rho in (0.0, 1.0)]

    def drifting(name: str, kind: str, size: int, rho: float) -> str:
        steps, rng = series.GRIDS[kind](60), seeded(name, kind, size, rho)
        drift = size * series.DRIFTS[name](steps / steps[-1])
        return percent(false_alarms(ar1("Normal", rho), steps, 150, rng, drift))

    yield Table(
        "drifts",
        ["Drift", "Grid", *(f"Range {size}, ρ = {rho:g}" for size, rho in settings)],
        [
            [name, kind, *(drifting(name, kind, *setting) for setting in settings)]
            for name in series.DRIFTS
            for kind in series.GRIDS
        ],
    )
    columns = [*((60, "even", rho) for rho in RHOS), (60, "logarithmic", 1.0), (200, "even", 1.0)]
    columns.append((2000, "even", 1.0))

    @functools.cache
    def found(name: str, count: int, kind: str, rho: float) -> tuple[float, float]:
        steps, rng = series.GRIDS[kind](count), seeded(name, count, kind, rho)
        planted = series.PLANTED[name]
        return power_and_coverage(planted, ar1("Normal", rho), steps, _trials(count), rng)

    yield Table(
        "power",
        ["Planted", *(f"{n:,} {kind[:4].rstrip('a')}, ρ = {rho:g}" for n, kind, rho in columns)],
        [
            [name, *(" / ".join(map(percent, found(name, *column))) for column in columns)]
            for name in series.PLANTED
        ],
    )
    sparse = [(kind, count) for kind in series.SPARSE_GRIDS for count in (6, 12, 25)]

    def abrupt(name: str, kind: str, count: int) -> str:
        steps = series.SPARSE_GRIDS[kind](count)
        return " / ".join(percent(called_abrupt(name, steps, 100, has)) for has in (True, False))

    yield Table(
        "sparse",
        ["Accuracy", *(f"{count} {kind[:4].rstrip('a')}" for kind, count in sparse)],
        [[name, *(abrupt(name, *grid) for grid in sparse)] for name in (*series.GRADUAL, *S_GAPS)],
    )
    yield Table(
        "speed",
        ["Series", "20,000 points", "200,000 points"],
        [[name, *(_seconds(draw, n) for n in (20_000, 200_000))] for name, draw in LONG.items()],
    )


def _seconds(draw: Noise, count: int) -> str:
    values, start = draw(seeded("speed"), count), time.process_time()
    landmarks(np.arange(count), values)
    return f"{time.process_time() - start:.1f}"
