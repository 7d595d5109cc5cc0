"""The commands. Each takes the parsed flags and its arguments, and returns the exit status."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from trace_analysis import write_tensorboard
from trace_analysis.replay import lineage
from trace_analysis.report import write_comparison, write_report
from trace_analysis.store.folder import Changed, RunFolder, distinct_names
from trace_experiments import driver, pipeline
from trace_experiments.claiming import remember_checkpoints
from trace_experiments.experiment import Experiment
from trace_experiments.explaining import run_test
from trace_experiments.freezing import run_forks
from trace_experiments.question import Question
from trace_experiments.sweeping import run_sweep
from trace_jax import trees
from trace_jax.checkpoints.hub import is_hub
from trace_jax.errors import require
from trace_jax.paths import local_path
from trace_launch import studies
from trace_launch.config import FIELDS, listed
from trace_launch.console import TERMINAL, say, warn
from trace_launch.given import DAMAGED, FAILED, OK, REFUSED, Flags, out_of, shard_of
from trace_launch.planning import Request, plan
from trace_launch.study_flags import FreezeFlags, SweepFlags

T = TypeVar("T")


def _pairs(flags: Flags, name: str, example: str) -> dict[str, str]:
    items = flags.get(name, ())
    for item in items:
        require("=" in item, f"--{name}={item} must read --{name}={example}.")
    return dict(item.split("=", 1) for item in items)


def _request(flags: Flags, without: Sequence[str] = ()) -> Request:
    changes = {
        name: value for name, value in flags.items() if name in FIELDS and name not in without
    }
    for name in ("checkpoints", "base", "tokenizer"):
        if changes.get(name) and not is_hub(changes[name]):
            changes[name] = str(local_path(changes[name]))
    signals = listed(flags["signals"]) if "signals" in flags else None
    require(signals != [], "--signals is empty. Name some, or use `trace-jax train`.")
    settings = _pairs(
        {"set": [part for item in flags.get("set", ()) for part in listed(item)]},
        "set",
        "curvature.k=5",
    )
    return Request(flags.get("preset"), changes, signals, settings)


def _settings(kind: type[T], flags: Flags) -> T:
    return kind(**{f.name: flags[f.name] for f in dataclasses.fields(kind) if f.name in flags})  # type: ignore[arg-type]


def _lanes(flags: Flags) -> int:
    return pipeline.lanes(flags.get("together"))


def _existing(path: str) -> RunFolder:
    folder = RunFolder.at(path)
    folder.manifest()
    return folder


def _planned(flags: Flags) -> Experiment:
    experiment = plan(RunFolder(out_of(flags)), _request(flags))
    task = experiment.study.task
    if driver.is_writer():
        size = trees.count(experiment.study.like["params"])
        count = len(task.splits["train"])
        kind = "training examples" if experiment.checkpoints is None else "examples in `train`"
        say(f"{task.name}: {count:,} {kind}, {size:,} parameters.")
        for note in task.notes:
            say(note)
    return experiment


def run(flags: Flags) -> int:
    measured = pipeline.train_and_measure(_planned(flags), flags.get("continues"))
    assert measured is not None  # this command has one host
    print(write_report(measured.folder))
    return DAMAGED if measured.index.damaged else OK


def train(flags: Flags) -> int:
    experiment = _planned(flags)
    for error in pipeline.train([experiment]).values():
        raise error
    remember_checkpoints(experiment)
    print(experiment.folder.path)
    return OK


def replay(flags: Flags, folder: str) -> int:
    shard, experiment = shard_of(flags), plan(_existing(folder), _request(flags), trains=False)
    measured = pipeline.measure(experiment, shard=shard, continues=flags.get("continues"))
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


def freeze(flags: Flags, folder: str) -> int:
    freezes = studies.freezes_of(_settings(FreezeFlags, flags))
    experiment = plan(_existing(folder), _request(flags, without=["stages"]))
    if page := run_forks(experiment, freezes, _lanes(flags), shard_of(flags)):
        print(page)
    return OK


def explain(flags: Flags, folder: str) -> int:
    experiment = plan(_existing(folder), _request(flags))
    if page := run_test(experiment, _settings(Question, flags), _lanes(flags), shard_of(flags)):
        print(page)
    return OK


def sweep(flags: Flags) -> int:
    out, settings = out_of(flags), _settings(SweepFlags, flags)
    groups = studies.sweep_points(out, _request(flags), settings, _pairs(flags, "grid", "hops=2,3"))
    comparison, failures = run_sweep(out, groups, shard_of(flags), _lanes(flags), TERMINAL)
    for name, cause in failures.items():
        say(f"failed: {name}: {cause}")
    if comparison:
        print(comparison)
    if not failures:
        return OK
    return REFUSED if all(isinstance(error, Changed) for error in failures.values()) else FAILED
