"""False alarms, power and coverage of `landmarks` on simulated series."""

import functools
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from calibration import series
from calibration.page import Table, percent
from trace_analysis import landmarks

RHOS = (0.0, 0.5, 0.9, 1.0)
Noise = Callable[[series.Rng, int], np.ndarray]


def seeded(*names: object) -> series.Rng:
    """Each cell of a table has series of its own."""
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def ar1(innovations: str, rho: float) -> Noise:
    return lambda rng, count: series.correlated(series.INNOVATIONS[innovations](rng, count), rho)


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
        if found := [mark for mark in found if mark.kind == planted.kind]:
            best, truth = min(found, key=lambda mark: mark.p_value), np.interp(0, since, steps)
            held.append(best.before < truth < best.after)
    return len(held) / trials, float(np.mean(held)) if held else np.nan


def _trials(count: int) -> int:
    return {20: 400, 60: 400, 200: 200, 2000: 50}[count]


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
        return percent(false_alarms(ar1("Normal", rho), steps, 200, rng, drift))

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
    yield Table("speed", ["20,000 points of", "Seconds"], list(_timings()))


def _timings() -> Iterator[list[str]]:
    steps, rng = np.arange(20_000), seeded("speed")
    for name, values in (
        ("A random walk", series.walk(rng, len(steps))),
        ("Heavy tails", ar1("Heavy tails (t₃)", 0.9)(rng, len(steps))),
        ("A clean wave with 13 turns", np.sin(steps / 500)),
    ):
        start = time.perf_counter()
        landmarks(steps, values)
        yield [name, f"{time.perf_counter() - start:.1f}"]
