"""A grid of runs. Finished ones are skipped, and a failed one does not stop the rest."""

import dataclasses
import itertools
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_analysis.report import write_comparison
from trace_analysis.store.files import read_json, write_json
from trace_analysis.store.folder import RunFolder
from trace_data import DataError
from trace_experiments import pipeline
from trace_experiments.experiment import Experiment
from trace_jax import TraceError
from trace_jax.errors import require
from trace_jax.settings import Settings, setting
from trace_launch.config import listed, make_config
from trace_launch.console import say, warn
from trace_launch.planning import Request, plan
from trace_launch.presets import preset


@dataclasses.dataclass(frozen=True)
class SweepConfig(Settings):
    sizes: str = setting("", "TRACE's sizes to run, such as small,medium,large.")
    ablations: str = setting("", "Ablations to run, such as none,no_ffn,single_head.")
    seeds: str = setting("", "Seeds to run, such as 0,1,2.")
    shard: str = setting(
        "0/1", "I/N: take every N-th piece of the grid from piece I, as in a job array."
    )


class _Point(NamedTuple):
    folder: RunFolder
    request: Request

    @property
    def asked(self) -> dict[str, Any]:
        """The request as JSON holds it."""
        request = self.request
        return request._asdict() | {"signals": request.signals and list(request.signals)}

    @property
    def done(self) -> bool:
        return (
            read_json(self.folder.path / "sweep.json") == self.asked
            and (self.folder.path / "report.html").exists()
        )


def _points(
    out: Path, request: Request, settings: SweepConfig, grid: Mapping[str, str]
) -> list[list[_Point]]:
    """The seeds of each combination of the other axes. Every one's settings are checked."""
    named = {"size": settings.sizes, "ablation": settings.ablations, **grid}
    seeds = listed(named.pop("seed", "") or settings.seeds) or [str(request.changes.get("seed", 0))]
    axes = {
        name: list(dict.fromkeys(listed(values)))
        for name, values in named.items()
        if listed(values)
    }
    groups = []
    for values in itertools.product(*axes.values()):
        group = []
        for seed in dict.fromkeys(seeds):
            changes = {**request.changes, **dict(zip(axes, values, strict=True)), "seed": seed}
            base = changes.pop("preset", request.preset or "quick")
            make_config(preset(base).config, changes)
            parts = [
                v if k in ("size", "ablation", "preset") else f"{k}={v}"
                for k, v in zip(axes, values, strict=True)
            ]
            name = re.sub(r"[^\w=.+-]", "_", "-".join([*parts, f"seed{seed}"]))
            group.append(
                _Point(RunFolder(out / name), request._replace(preset=base, changes=changes))
            )
        groups.append(group)
    return groups


def _run_together(points: Sequence[_Point]) -> dict[str, str]:
    """Returns what went wrong, by run."""
    failures: dict[str, str] = {}

    def attempt(affected: Sequence[_Point], work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except Exception as error:  # noqa: BLE001 - it is printed, listed at the end, and sets the exit status
            expected = isinstance(error, TraceError | DataError | OSError)
            warn(str(error) if expected else traceback.format_exc())
            failures.update({point.folder.path.name: str(error) for point in affected})
            return None

    planned: dict[Experiment, _Point] = {e: p for p in points if (e := attempt([p], plan, *p))}
    diverged = attempt(list(planned.values()), pipeline.train, list(planned)) if planned else None
    if diverged is None:
        return failures
    for experiment, point in planned.items():
        if experiment in diverged:
            failures[point.folder.path.name] = str(diverged[experiment])
        elif result := attempt([point], pipeline.replay_and_report, experiment):
            if result[1]:
                write_json(point.folder.path / "sweep.json", point.asked)
            else:
                failures[point.folder.path.name] = "Some checkpoints are damaged."
    return failures


def sweep(
    out: Path, request: Request, settings: SweepConfig, grid: Mapping[str, str], together: int
) -> tuple[Path | None, dict[str, str]]:
    """Returns the comparison's report, once this was the last shard to finish, and the failures."""
    require(
        not RunFolder(out).exists, f"{out} is a run folder. Give the sweep a folder of its own."
    )
    shard = re.fullmatch(r"(\d+)/(\d+)", settings.shard)
    index, count = (int(shard[1]), int(shard[2])) if shard else (0, 0)
    require(index < count, f"--shard is {settings.shard!r}. Give I/N with I from 0 to N - 1.")
    groups = _points(out, request, settings, grid)
    pieces = [
        group[start : start + together]
        for group in groups
        for start in range(0, len(group), together)
    ]
    failures: dict[str, str] = {}
    for piece in pieces[index::count]:
        todo = [point for point in piece if not point.done]
        names = ", ".join(point.folder.path.name for point in todo or piece)
        say(names if todo else f"{names}: already finished")
        failures |= _run_together(todo)
    every = list(itertools.chain(*groups))
    done = [point.folder for point in every if point.done]
    if not done or (count > 1 and len(done) < len(every)):
        return None, failures
    return write_comparison(done, out), failures
