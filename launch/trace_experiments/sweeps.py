"""A grid of runs. Finished ones are skipped, and a failed one does not stop the rest."""

import collections
import itertools
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_analysis.replay.meter import Meters
from trace_analysis.replay.run import has_measured
from trace_analysis.report import write_comparison, write_report
from trace_analysis.store.export import page_of
from trace_analysis.store.folder import RunFolder
from trace_data import DataError
from trace_experiments import training
from trace_experiments.experiment import Experiment, Host
from trace_experiments.manifest import check_training
from trace_experiments.spec import Workers
from trace_jax import TraceError, devices
from trace_jax.errors import require

Choice = Mapping[str, str]  # for each axis of the grid, the label of one of its values
_NAMED_BY_VALUE = ("size", "ablation", "preset")


class Point(NamedTuple):
    """One run. `request` is what is asked of it, as JSON holds it."""

    folder: RunFolder
    request: dict[str, Any]
    plan: Callable[[], Experiment]

    @property
    def done(self) -> bool:
        # Format 2 kept the fingerprints of the signals there too.
        stored = {k: v for k, v in self.folder.sweep_request().items() if k != "code"}
        return stored == self.request and page_of(self.folder.path).exists()

    @property
    def diverged(self) -> bool:
        return (progress := self.folder.progress()) is not None and progress.status == "diverged"


class Outcome(NamedTuple):
    report: Path | None  # the comparison, once the last shard is done
    failures: dict[str, Exception]  # by run


def grid_points(
    out: Path,
    axes: Mapping[str, Sequence[str]],
    seeds: Sequence[int],
    point: Callable[[RunFolder, Choice, int], Point],
) -> list[list[Point]]:
    """For each combination of the axes' labels, its seeds."""
    require(
        not RunFolder(out).exists, f"{out} is a run folder. Give the sweep a folder of its own."
    )
    groups, taken = [], collections.Counter[str]()
    for labels in itertools.product(*map(dict.fromkeys, axes.values())):
        choice = dict(zip(axes, labels, strict=True))
        parts = [
            label if axis in _NAMED_BY_VALUE else f"{axis}={label}"
            for axis, label in choice.items()
        ]
        stem = re.sub(r"[^\w=.+-]", "_", "".join(f"{part}-" for part in parts))
        # `a/b` and `a_b` are spelled alike in a folder's name.
        taken[stem] += 1
        if taken[stem] > 1:
            stem += f"{taken[stem]}-"
        folders = {seed: RunFolder(out / f"{stem}seed{seed}") for seed in seeds}
        groups.append([point(folder, choice, seed) for seed, folder in folders.items()])
    return groups


def _checked(point: Point) -> Experiment:
    """A finished run is checked too: its corpus or its code may have been edited since."""
    experiment = point.plan()
    check_training(experiment)
    return experiment


def _is_current(point: Point, experiment: Experiment) -> bool:
    """Whether it is finished, with results that its signals still give."""
    return point.done and has_measured(
        point.folder, experiment.study, training.trajectory_of(experiment), experiment.selection
    )


def _finish(point: Point, experiment: Experiment, meters: Meters) -> None:
    point.folder.write_sweep_request({})  # so that a kill leaves it unfinished
    damaged = training.measure(experiment, meters=meters).index.damaged
    write_report(point.folder)
    require(not damaged, "Some checkpoints are damaged.")
    point.folder.write_sweep_request(point.request)


def _run_together(points: Sequence[Point], host: Host) -> dict[str, Exception]:
    """Returns what went wrong, by run."""
    failures: dict[str, Exception] = {}

    def attempt(affected: Sequence[Point], work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except Exception as error:  # noqa: BLE001 - it is shown now, and is part of the outcome
            expected = isinstance(error, TraceError | DataError | OSError)
            host.say(f"error: {error if expected else traceback.format_exc()}")
            failures.update({point.folder.path.name: error for point in affected})
            return None

    checked, todo = dict[Experiment, Point](), dict[Experiment, Point]()

    def check(point: Point) -> None:
        experiment = _checked(point)
        # A user's checkpoints may have grown in number.
        if experiment.checkpoints is not None or not _is_current(point, experiment):
            todo[experiment] = point
        checked[experiment] = point

    for point in points:
        attempt([point], check, point)
    names = ", ".join(point.folder.path.name for point in (todo or checked).values())
    if checked:
        host.say(names if todo else f"{names}: already finished")
    if not todo:
        return failures
    with Meters(next(iter(todo)).study) as meters:
        diverged = attempt(list(todo.values()), training.train, list(todo), meters, len(points))
        for experiment, point in todo.items() if diverged is not None else ():
            if experiment in diverged:
                failures[point.folder.path.name] = diverged[experiment]
            else:
                attempt([point], _finish, point, experiment, meters)
    return failures


def _awaited(others: Sequence[Point]) -> list[Point]:
    """The runs that other shards have yet to finish. Planning is slow, so edits are sought last."""

    def is_stale(point: Point) -> bool:
        try:
            return not _is_current(point, _checked(point))
        except (TraceError, DataError, OSError):  # its own shard says why
            return True

    sound = [point for point in others if not point.diverged]
    return [point for point in sound if not point.done] or list(filter(is_stale, sound))


def _left_out(point: Point) -> str:
    what = "diverged" if point.diverged else "failed"
    return f"{point.folder.path.name} {what}, and is left out of the comparison."


def run_sweep(
    out: Path, groups: Sequence[Sequence[Point]], workers: Workers, host: Host
) -> Outcome:
    """Shard (I, N) takes every N-th piece from piece I. A piece is seeds that train together."""
    (index, count), together = workers.shard, workers.together or devices.current_hardware().lanes
    pieces = [
        group[start : start + together]
        for group in groups
        for start in range(0, len(group), together)
    ]
    failures: dict[str, Exception] = {}
    for piece in pieces[index::count]:
        failures |= _run_together(piece, host)
    every = list(itertools.chain(*groups))
    others = [point for at, piece in enumerate(pieces) if at % count != index for point in piece]
    if awaited := _awaited(others):
        host.say(
            f"{len(awaited):,} runs are left to the other shards, such as "
            f"{awaited[0].folder.path.name}. The last writes the comparison."
        )
        return Outcome(None, failures)
    for point in others:
        if point.diverged:
            host.warn(_left_out(point))
    lost = [p for p in every if p.diverged or not p.done or p.folder.path.name in failures]
    if not (done := [point.folder for point in every if point not in lost]):
        return Outcome(None, failures)
    return Outcome(write_comparison(done, out, host.warn, list(map(_left_out, lost))), failures)
