"""Each signal's stated error against its spread over disjoint samples of the data."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from calibration.page import Table, percent
from calibration.real import command
from trace_analysis.replay.meter import Meter, adam_at, snapshot_for
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Key
from trace_data import Split, Task
from trace_experiments.training import trajectory_of
from trace_jax import Trajectory
from trace_launch.planning import Request, plan

SAMPLES, STEPS = 8, (300, 2400, 3000)
# Each is a signal's name, with settings after a comma.
CASES = (
    "performance",
    "curvature,tolerance=0.01",
    "curvature_detail,tolerance=0.01",
    "sharpness",
    "density",
    "learning_coefficient",
    "refined_coefficient,parts=attention",
    "heads",
    "tokens",
    "dimension",
    "dimension,points=token",
    "scales",
    "similarity",
    "probes",
    "paper_probes,fit_tokens=4096",
    "information",
)
_COVER_A_BIAS = (("density", "effective_rank"), ("density", "negative_mass"))


class Drawn(NamedTuple):
    """One series on every sample. Each array is [samples, steps, ...]."""

    values: np.ndarray
    errors: np.ndarray
    parts: np.ndarray | None


def _part(split: Split, part: int, count: int) -> Split:
    """Of a split whose arrays all have a row for each example."""

    def cut(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: cut(array) for name, array in value.items()}
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        return value[part::count] if isinstance(value, np.ndarray) else value

    return Split(**{f.name: cut(getattr(split, f.name)) for f in dataclasses.fields(split)})


def disjoint_tasks(task: Task, count: int) -> Iterator[Task]:
    for part in range(count):
        splits = {name: _part(split, part, count) for name, split in task.splits.items()}
        yield dataclasses.replace(task, splits=splits)


def _reseeded(signal: Signal, seed: int) -> Signal:
    """An error covers the signal's random vectors and restarts too, so those must differ."""

    def measure(model: Any, variables: Any, batch: Any, context: Any, key: jax.Array) -> Any:
        return signal.measure(model, variables, batch, context, jax.random.fold_in(key, seed))

    return dataclasses.replace(signal, measure=measure)


def draw(
    case: str, study: Study, trajectory: Trajectory, steps: Sequence[int], samples: int
) -> dict[Key, Drawn]:
    name, *changes = case.split(",")
    settings = dict(f"{name}.{change}".split("=") for change in changes)
    anchors = {step: lambda step=step: trajectory.load(step) for step in (0, steps[-1])}
    found: dict[Key, list[Any]] = {}
    for sample, task in enumerate(disjoint_tasks(study.task, samples)):
        (signal,), _ = registry.resolve([name], task, settings)
        signal = _reseeded(signal, sample)
        snapshots = [
            snapshot_for(signal, variables, step, adam_at(signal, trajectory, step, variables))
            for step in steps
            for variables in [trajectory.load(step)]
        ]
        meter = Meter(signal, Study(study.model, task, study.like, anchors), snapshots[0], chunk=1)
        for snapshot in snapshots:
            (result,) = meter.results([snapshot])
            for index, row in enumerate(result.rows):
                entry = row.value, row.stderr, result.parts.get(index)
                found.setdefault(row.key(name), []).append(entry)

    def stacked(column: Sequence[Any]) -> Any:
        if any(cell is None for cell in column):
            return None
        return np.reshape(column, (samples, len(steps), *np.shape(column[0])))

    whole = {key: rows for key, rows in found.items() if len(rows) == samples * len(steps)}
    return {key: Drawn(*map(stacked, zip(*rows, strict=True))) for key, rows in whole.items()}


def _ratio(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Along the first axis, the typical error over the spread; NaN where either is missing."""
    spread = values.std(0, ddof=1)
    varies = spread > 1e-5 * np.abs(values).max(0)
    return np.sqrt(np.mean(errors**2, 0)) / np.where(varies, spread, np.nan)


def error_over_spread(drawn: Drawn) -> np.ndarray:
    """[steps]."""
    return _ratio(drawn.values, drawn.errors)


def paired_over_spread(drawn: Drawn) -> float:
    """For the change between the last two steps."""
    if drawn.parts is None:
        return np.nan
    moved = drawn.parts[:, -1] - drawn.parts[:, -2]
    errors = np.sqrt(moved.shape[1] * moved.var(1, ddof=1))
    return float(_ratio(drawn.values[:, -1] - drawn.values[:, -2], errors))


def _median(ratios: Any) -> str:
    known = np.asarray(ratios)[np.isfinite(ratios)]
    return f"{np.median(known):.2f}" if len(known) else ""


def rows(case: str, found: Mapping[Key, Drawn]) -> Iterator[list[str]]:
    """One for each metric that has an error, over its splits, layers and labels."""
    by_metric: dict[str, list[Drawn]] = {}
    for key, drawn in found.items():
        is_left_out = key.metric.startswith("floor_") or (key.signal, key.metric) in _COVER_A_BIAS
        if not is_left_out and np.isfinite(error_over_spread(drawn)).any():
            by_metric.setdefault(key.metric.rpartition("/")[2], []).append(drawn)
    for metric, group in by_metric.items():
        ratios = np.array([error_over_spread(drawn) for drawn in group])
        known = ratios[np.isfinite(ratios)]
        yield [
            f"`{case.replace(',', '`, `')}`",
            f"`{metric}`",
            _median(ratios[:, 0]),
            _median(ratios[:, 1:]),
            f"{percent(np.mean((known >= 0.5) & (known <= 2)))} of {len(known)}",
            _median([paired_over_spread(drawn) for drawn in group]),
        ]


def trained(work: Path) -> tuple[Study, Trajectory]:
    """The `quick` preset, on enough sentences for the samples."""
    run = work / "errors"
    command("train", "--preset=quick", f"--sentences={25_000 * SAMPLES}", f"--out={run}")
    experiment = plan(RunFolder(run), Request())
    return experiment.study, trajectory_of(experiment)


def tables(work: Path) -> Iterator[Table]:
    study, trajectory = trained(work)
    header = ["Signal", "Metric", "Step 300", "Late steps", "Within a factor of 2", "Paired"]
    found = {case: draw(case, study, trajectory, STEPS, SAMPLES) for case in CASES}
    yield Table("errors", header, [row for case in CASES for row in rows(case, found[case])])
