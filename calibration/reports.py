"""The false discoveries of a whole report, and the verdicts of a freezing study."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from calibration import series
from calibration.landmarks import ar1, seeded
from calibration.page import Table, percent
from trace_analysis.findings.changes import changes, controlled
from trace_analysis.findings.effects import Pair, Time, effect
from trace_analysis.findings.records import Effect, Watched
from trace_analysis.store.results import Key, Series

PLAIN, LABELLED, _POINTS = 12, 24, 60
TOLERANCE, _MAX_DELAY = 10, 25
# How far luck moves one fork's stage, in epochs.
LUCK: dict[str, Callable[[series.Rng, int], np.ndarray]] = {
    "Normal, 6": lambda rng, count: rng.normal(0, 6, count),
    "Skewed, 6": lambda rng, count: rng.exponential(6, count),
    "Skewed, 20": lambda rng, count: rng.exponential(20, count),
}


def report(rng: series.Rng, real: int) -> tuple[int, int, int]:
    """False series before and after control, and true ones after. `real` have an S-curve."""
    steps, watched = series.GRIDS["even"](_POINTS), []
    for index in range(PLAIN + LABELLED):
        noise = ar1(str(rng.choice(list(series.INNOVATIONS)[:2])), rng.choice([0, 0.5, 0.9, 1]))
        shape = series.PLANTED["S-curve of 20 over 7 points"].shape(np.arange(_POINTS) - 29.5)
        values = noise(rng, _POINTS) + shape * (index < real)
        found = changes(Series(steps, values, np.nan * values, {}), lambda step: None)
        key = Key("", str(index), label="label" * (index >= PLAIN))
        watched.append(Watched("", key, _POINTS, found))
    kept = controlled(watched, {watched[0].key: "the loss"})
    before, after = ([bool(s.landmarks) for s in every] for every in (watched, kept))
    return sum(before[real:]), sum(after[real:]), sum(after[:real])


def study(rng: series.Rng, luck: str, delay: float, replicates: int) -> Effect:
    twins, frozen = (LUCK[luck](rng, replicates).round() for _ in range(2))
    pairs = [
        Pair(Time(min(late, twin + _MAX_DELAY), late > twin + _MAX_DELAY), Time(twin, False))
        for twin, late in zip(twins, frozen + delay, strict=True)
    ]
    return effect("layer", 0, "stage", pairs, TOLERANCE, resolution=1)


def covers(found: Effect, delay: float) -> bool:
    return (found.low is None or found.low <= delay) and (found.high is None or delay <= found.high)


def tables(work: Path) -> Iterator[Table]:
    rows = []
    for real in (0, 4):
        rng = seeded("report", real)
        before, false, true = np.array([report(rng, real) for _ in range(150)]).T
        share = np.mean(false / np.maximum(1, false + true))
        rates = (
            np.mean(before > 0),
            np.mean(false > 0),
            share,
            true.mean() / real if real else np.nan,
        )
        rows.append([str(real), *map(percent, rates)])
    header = ["Series with an S-curve", "Reports with a false series, uncontrolled", "Controlled"]
    yield Table("reports", [*header, "False share of discoveries", "True ones found"], rows)

    rows = []
    for luck in LUCK:
        for replicates in (3, 4, 8):
            rng, row = seeded("forks", luck, replicates), [luck, str(replicates)]
            found = {
                d: [study(rng, luck, d, replicates) for _ in range(2000)] for d in (0, 10, 20, 40)
            }
            for effects in found.values():
                verdicts = [[e.verdict == v for e in effects] for v in ("delayed", "no_effect")]
                row.append(" / ".join(map(percent, np.mean(verdicts, axis=1))))
            held = min(np.mean([covers(e, delay) for e in found[delay]]) for delay in found)
            rows.append([*row, percent(float(held))])
    delays = [f"Delay of {delay}" for delay in found]
    yield Table("forks", ["Luck", "Replicates", *delays, "Lowest coverage"], rows)
