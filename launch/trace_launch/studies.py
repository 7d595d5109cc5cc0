"""The flags of `freeze` and `sweep`, as the library's typed values."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from trace_analysis.findings.stages import parse_stages
from trace_analysis.store.folder import RunFolder
from trace_data import Task
from trace_experiments import sweeping
from trace_experiments.fork_plan import Freezes
from trace_jax import TraceError
from trace_jax.errors import require
from trace_jax.settings import parse_like
from trace_launch import building
from trace_launch.config import Config, listed, make_config
from trace_launch.planning import Request, plan
from trace_launch.presets import preset
from trace_launch.study_flags import FreezeFlags, SweepFlags


def _times(text: str) -> list[int]:
    times: list[int] = []
    for item in listed(text):
        if (parts := re.fullmatch(r"(\d+)(?::(\d+):([1-9]\d*))?", item)) is None:
            raise TraceError(f"--at holds {item!r}. Give whole numbers, or start:stop:stride.")
        start, stop, stride = parts.groups()
        times += range(int(start), int(stop or start) + 1, int(stride or 1))
    require(
        times or not text, f"--at={text} holds no time. Give a start that is not past the stop."
    )
    return times


def freezes_of(flags: FreezeFlags) -> Freezes:
    stages = parse_stages(flags.stages)
    limits = flags.tolerance, flags.max_delay, flags.replicates
    return Freezes(_times(flags.at), listed(flags.frozen), stages, *limits)


def sweep_points(
    out: Path, request: Request, flags: SweepFlags, grid: Mapping[str, str]
) -> list[list[sweeping.Point]]:
    """Every point's settings are checked before the first is run."""
    named = {"size": flags.sizes, "ablation": flags.ablations, **grid}
    seeds = listed(named.pop("seed", "") or flags.seeds) or [request.changes.get("seed", 0)]
    axes = {name: listed(values) for name, values in named.items() if listed(values)}
    last_built: dict[object, Task] = {}

    def build_task(config: Config) -> Task:
        """The seeds of a combination share their data, which is slow to make."""
        run = config.run
        if (recipe := (config.data, run.model, run.checkpoints, run.revisions)) not in last_built:
            last_built.clear()
            last_built[recipe] = building.build_task(config)
        return last_built[recipe]

    def point(folder: RunFolder, choice: sweeping.Choice, seed: int) -> sweeping.Point:
        changes = {**request.changes, **choice, "seed": str(seed)}
        base = changes.pop("preset", request.preset or "quick")
        make_config(preset(base).config, changes)
        own = request._replace(preset=base, changes=changes)
        planner = functools.partial(plan, folder, own, build_task=build_task)
        return sweeping.Point(folder, own._asdict(), planner)

    return sweeping.grid_points(out, axes, [parse_like(0, "seed", seed) for seed in seeds], point)
