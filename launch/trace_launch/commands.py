"""The commands. Each takes the parsed flags and its arguments, and returns the exit status."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from trace_analysis import write_tensorboard
from trace_analysis.analysing import write_early_report
from trace_analysis.heartbeat import doing
from trace_analysis.replay import lineage
from trace_analysis.report import write_comparison, write_report
from trace_analysis.selection import time_limit
from trace_analysis.store.explained import last_data, note_data
from trace_analysis.store.folder import Changed, RunFolder, distinct_names
from trace_data import Skill, Task, TrainingData
from trace_experiments import explaining, forks, hosts, sweeps, trained_on, training
from trace_experiments.experiment import Experiment
from trace_experiments.manifest import remember_checkpoints
from trace_experiments.spec import (
    DataFile,
    Explaining,
    Forking,
    Freezing,
    Sweeping,
    Workers,
    listed,
    picked,
)
from trace_jax import trees
from trace_jax.buckets import is_bucket
from trace_jax.checkpoints.huggingface import is_hub
from trace_jax.errors import local_path, require
from trace_jax.settings import parse_like
from trace_launch import building, pretrained
from trace_launch.config import FIELDS, Config, make_config, preset
from trace_launch.flags import Flags, command_line, out_of
from trace_launch.planning import TERMINAL, Request, plan
from trace_launch.process import DAMAGED, FAILED, OK, REFUSED, say, warn


def _pairs(items: Sequence[str], name: str, example: str) -> dict[str, str]:
    for item in items:
        require("=" in item, f"--{name}={item} must read --{name}={example}.")
    return dict(item.split("=", 1) for item in items)


def _request(flags: Flags, without: Sequence[str] = ()) -> Request:
    changes = {
        name: value for name, value in flags.items() if name in FIELDS and name not in without
    }
    if "skill" in changes:  # the columns that a folder remembers are of its own skills' files
        changes.setdefault("skill_columns", "")
    for name in ("checkpoints", "base", "tokenizer"):
        if changes.get(name) and not (is_hub(changes[name]) or is_bucket(changes[name])):
            changes[name] = str(local_path(changes[name]))
    signals = listed(flags["signals"]) if "signals" in flags else None
    require(signals != [], "--signals is empty. Name some, or use `trace-jax train`.")
    settings = _pairs(listed(",".join(flags.get("set", ()))), "set", "curvature.k=5")
    return Request(flags.get("preset"), changes, signals, settings)


def _existing(path: str) -> RunFolder:
    folder = RunFolder.at(path)
    folder.manifest()
    return folder


def _about(skills: Sequence[Skill]) -> Iterator[str]:
    """A line for each skill, or for each folder of them, and each distinct note once."""
    for name in dict.fromkeys(skill.group or skill.name for skill in skills):
        own = [skill for skill in skills if (skill.group or skill.name) == name]
        kinds = " and ".join(dict.fromkeys(skill.kind for skill in own))
        files = f" in {len(own):,} files" if len(own) > 1 else ""
        yield f"The skill {name} has {sum(map(len, own)):,} examples{files} ({kinds})."
    yield from dict.fromkeys(note for skill in skills for note in skill.notes)


def _minutes(flags: Flags, experiment: Experiment) -> float | None:
    minutes = time_limit(flags.get("minutes"), experiment.study.model, experiment.selection)
    if minutes is not None and "shard" not in flags:
        say(f"Further signals follow the first results if they fit in {minutes:g} min (--minutes).")
    return minutes


def _planned(flags: Flags) -> Experiment:
    experiment = plan(RunFolder(out_of(flags)), _request(flags))
    task = experiment.study.task
    if hosts.is_writer():
        size = trees.count(experiment.study.like["params"])
        count = len(task.splits["train"])
        kind = "training examples" if experiment.checkpoints is None else "examples in `train`"
        say(f"{task.name}: {count:,} {kind}, {size:,} parameters.")
        for note in dict.fromkeys([*task.notes, *_about(task.skills)]):
            say(note)
    return experiment


def run(flags: Flags) -> int:
    experiment = _planned(flags)
    announce = functools.cache(functools.partial(print, flush=True))  # standard output has it once
    measured = training.train_and_measure(
        experiment,
        continues=flags.get("continues"),
        minutes=_minutes(flags, experiment),
        report=lambda: announce(write_early_report(experiment.folder)),
    )
    assert measured is not None  # this command has one host
    with doing("Writing the report"):
        path = write_report(measured.folder)
    announce(path)
    if announce.cache_info().hits:
        say(f"The finished report is {path}.")
    return DAMAGED if measured.index.damaged else OK


def train(flags: Flags) -> int:
    experiment = _planned(flags)
    for error in training.train([experiment]).values():
        raise error
    remember_checkpoints(experiment)
    print(experiment.folder.path)
    return OK


def replay(flags: Flags, folder: str) -> int:
    shard = picked(Workers, flags).shard
    experiment = plan(_existing(folder), _request(flags), trains=False)
    measured = training.measure(
        experiment,
        shard=shard,
        continues=flags.get("continues"),
        minutes=_minutes(flags, experiment),
    )
    say(f"`trace-jax report {shlex.quote(folder)}` draws these results.")
    print(measured.folder.metrics_csv)
    return DAMAGED if measured.index.damaged else OK


def report(flags: Flags, *folders: str) -> int:
    runs: list[RunFolder] = []
    for given in map(RunFolder.at, folders):
        runs += ([] if given.exists else given.runs_inside()) or [_existing(str(given.path))]
    runs = list(dict.fromkeys(runs))
    for one, name in distinct_names(runs).items() if flags.get("tensorboard") else ():
        board = write_tensorboard(one.path, local_path(flags["tensorboard"]) / name)
        say(f"The events of {name} are in {board}.")
    if len(runs) == 1:
        require("out" not in flags, "One run's report goes into its own folder; leave out --out.")
        print(write_report(runs[0]))
    else:
        parent = Path(os.path.commonpath([one.path for one in runs]))
        beside = parent if len(folders) == 1 else parent / "comparison"
        print(write_comparison(runs, out_of(flags) if "out" in flags else beside, warn))
    return OK


def restore(flags: Flags, folder: str) -> int:
    lineage.restore(run := _existing(folder), flags.get("training", 1), warn)
    print(write_report(run))
    return OK


def _printed(report: Path | None) -> int:
    """There is none while other shards are at work."""
    if report:
        print(report)
    return OK


def _training_data(experiment: Experiment, given: Flags) -> TrainingData | None:
    file = picked(DataFile, given)
    if not file.data:
        require(file == DataFile(), "Say which file to read that way, with --data=FILE.")
        return None
    config = make_config({"steps": 1, **experiment.described}, {})
    read = functools.partial(pretrained.training_data, config, experiment.study.task)
    data = trained_on.read_file(experiment, file, read)
    path = local_path(file.data)
    where = str(path) if path.is_file() else file.data
    note_data(experiment.folder, dataclasses.asdict(file) | {"data": where})
    return data


def fork(flags: Flags, folder: str) -> int:
    spec = picked(Forking, flags)
    experiment = plan(_existing(folder), _request(flags, without=["stages"]))
    # Our own runs hold their examples, and need a file only to say which are meant.
    remembers = "data" not in flags and experiment.checkpoints is not None
    data = _training_data(experiment, last_data(experiment.folder) | flags if remembers else flags)
    return _printed(forks.run_forks(experiment, spec, data))


def freeze(flags: Flags, folder: str) -> int:
    spec = picked(Freezing, flags)
    experiment = plan(_existing(folder), _request(flags, without=["stages"]))
    return _printed(forks.run_forks(experiment, forks.with_every_layer(experiment, spec)))


def explain(flags: Flags, folder: str) -> int:
    spec = picked(Explaining, flags)
    experiment = plan(_existing(folder), _request(flags, without=["skill"]))
    data, command = _training_data(experiment, flags), command_line("explain", folder, flags)
    return _printed(explaining.explain(experiment, spec, data, command))


def _sweep_points(flags: Flags) -> list[list[sweeps.Point]]:
    """Every point's settings are checked before the first is run."""
    request, grid = _request(flags), _pairs(flags.get("grid", ()), "grid", "hops=2,3")
    named = {"size": flags.get("sizes", ""), "ablation": flags.get("ablations", ""), **grid}
    seeds = [parse_like(0, "seed", seed) for seed in listed(named.pop("seed", ""))]
    seeds = seeds or flags.get("seeds") or [flags.get("seed", 0)]
    axes = {name: listed(values) for name, values in named.items() if listed(values)}
    last_built: dict[object, Task] = {}

    def build_task(config: Config) -> Task:
        """The seeds of a combination share their data, which is slow to make."""
        run = config.run
        if (recipe := (config.data, run.model, run.checkpoints, run.revisions)) not in last_built:
            last_built.clear()
            last_built[recipe] = building.build_task(config)
        return last_built[recipe]

    def point(folder: RunFolder, choice: sweeps.Choice, seed: int) -> sweeps.Point:
        changes = {**request.changes, **choice, "seed": str(seed)}
        base = changes.pop("preset", request.preset or "quick")
        make_config(preset(base).config, changes)
        own = request._replace(preset=base, changes=changes)
        planner = functools.partial(plan, folder, own, build_task=build_task)
        return sweeps.Point(folder, own._asdict(), planner)

    return sweeps.grid_points(out_of(flags), axes, seeds, point)


def sweep(flags: Flags) -> int:
    spec = picked(Sweeping, flags)
    comparison, failures = sweeps.run_sweep(out_of(flags), _sweep_points(flags), spec, TERMINAL)
    for name, cause in failures.items():
        say(f"failed: {name}: {cause}")
    _printed(comparison)
    if not failures:
        return OK
    return REFUSED if all(isinstance(error, Changed) for error in failures.values()) else FAILED
