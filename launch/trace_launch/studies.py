"""The flags of `freeze` and `sweep`, as the library's typed values."""

import dataclasses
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
from trace_jax.settings import Settings, parse_like, setting
from trace_launch import building
from trace_launch.config import Config, listed, make_config
from trace_launch.planning import Request, plan
from trace_launch.presets import preset


@dataclasses.dataclass(frozen=True)
class FreezeFlags(Settings):
    """Times are in the run's unit: epochs for Alchemy, else steps."""

    at: str = setting(
        "", "Times to freeze at: 5,20,40 or start:stop:stride. Default: 5 across the stages."
    )
    frozen: str = setting(
        "",
        "Layers, components, blocks or heads to freeze, one to a fork. L0H0+L0H1 freezes both, and "
        "'none' nothing. Default: every layer but the head.",
    )
    stages: str = setting(
        "", "Thresholds to time in place of the run's own; the first is the anchor."
    )
    tolerance: float = setting(
        0.0, "A delay that does not count. 0 is 10 epochs, or one measuring interval.", least=0
    )
    replicates: int = setting(
        1,
        "Pairs of forks on new orders of batches. 3 or more test a delay; 1 is untested.",
        least=1,
    )
    max_delay: int = setting(
        0, "Give a fork up this long after its twin's last stage; 0 is the run's budget.", least=0
    )


@dataclasses.dataclass(frozen=True)
class SweepFlags(Settings):
    sizes: str = setting("", "TRACE's sizes to run, such as small,medium,large.")
    ablations: str = setting("", "Ablations to run, such as none,no_ffn,single_head.")
    seeds: str = setting("", "Seeds to run, such as 0,1,2.")
    shard: str = setting(
        "0/1", "I/N: take every N-th piece of the grid from piece I, as in a job array."
    )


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


def shard_of(flags: SweepFlags) -> tuple[int, int]:
    if (parts := re.fullmatch(r"(\d+)/(\d+)", flags.shard)) is None:
        raise TraceError(f"--shard is {flags.shard!r}. Give I/N with I from 0 to N - 1.")
    return int(parts[1]), int(parts[2])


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
        if (recipe := (config.data, config.run.model)) not in last_built:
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
