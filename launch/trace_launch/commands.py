"""The commands. Each takes the parsed flags and its arguments, and returns the exit status."""

import dataclasses
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from trace_analysis import write_tensorboard
from trace_analysis.report import write_comparison, write_report
from trace_analysis.store.files import atomic_write
from trace_analysis.store.folder import Changed, RunFolder, distinct_names
from trace_data.alchemy import published
from trace_data.corpus import assign_splits, describe_corpus, json_lines
from trace_data.corpus_readers import is_parquet
from trace_data.files import read_document
from trace_experiments import driver, pipeline
from trace_experiments.experiment import Experiment
from trace_experiments.explaining import Question, run_test
from trace_experiments.freezing import run_forks
from trace_experiments.sweeping import run_sweep
from trace_jax import trees
from trace_jax.checkpoints.hub import is_hub
from trace_jax.errors import require
from trace_jax.paths import local_path
from trace_launch import building, studies
from trace_launch.config import FIELDS, DataConfig, listed, make_config
from trace_launch.console import TERMINAL, say, warn
from trace_launch.planning import Request, plan
from trace_launch.presets import preset

OK, FAILED, REFUSED, DAMAGED = range(4)
Flags = dict[str, Any]  # only those that the user gave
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
    for name in ("checkpoints", "tokenizer"):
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


def _out(flags: Flags) -> Path:
    require(flags.get("out"), "Say where to write, with --out=DIR.")
    return local_path(flags["out"])


def _existing(path: str) -> RunFolder:
    folder = RunFolder.at(path)
    folder.manifest()
    return folder


def _trained(flags: Flags) -> Experiment:
    experiment = plan(RunFolder(_out(flags)), _request(flags))
    task = experiment.study.task
    if driver.is_writer():
        size = trees.count(experiment.study.like["params"])
        say(f"{task.name}: {len(task.splits['train']):,} training examples, {size:,} parameters.")
        for note in task.notes:
            say(note)
    for error in pipeline.train([experiment]).values():
        raise error
    return experiment


def run(flags: Flags) -> int:
    """Make the data, train, replay and report. Run again, it goes on where it stopped."""
    experiment = _trained(flags)
    damaged = pipeline.measure(experiment).index.damaged
    print(write_report(experiment.folder))
    return DAMAGED if damaged else OK


def train(flags: Flags) -> int:
    """Make the data and train."""
    print(_trained(flags).folder.path)
    return OK


def replay(flags: Flags, folder: str) -> int:
    """Measure signals on a run's checkpoints; only what is missing is computed."""
    measured = pipeline.measure(plan(_existing(folder), _request(flags), trains=False))
    say(f"`trace-jax report {shlex.quote(folder)}` draws these results.")
    print(measured.folder.metrics_csv)
    return DAMAGED if measured.index.damaged else OK


def report(flags: Flags, *folders: str) -> int:
    """Write a run's report, or compare several runs. A sweep's folder stands for its runs."""
    runs: list[RunFolder] = []
    for given in map(RunFolder.at, folders):
        runs += ([] if given.exists else given.runs_inside()) or [_existing(str(given.path))]
    runs = list(dict.fromkeys(runs))
    for one, name in distinct_names(runs).items() if flags.get("tensorboard") else ():
        write_tensorboard(one.path, local_path(flags["tensorboard"]) / name)
    if len(runs) == 1:
        require("out" not in flags, "One run's report goes into its own folder; leave out --out.")
        print(write_report(runs[0]))
    else:
        parent = Path(os.path.commonpath([one.path for one in runs]))
        beside = parent if len(folders) == 1 else parent / "comparison"
        print(write_comparison(runs, _out(flags) if "out" in flags else beside, warn))
    return OK


def freeze(flags: Flags, folder: str) -> int:
    """Fork a finished run with one part frozen at a time, and report each part's window."""
    freezes = studies.freezes_of(_settings(studies.FreezeFlags, flags))
    experiment = plan(_existing(folder), _request(flags, without=["stages"]))
    run_forks(experiment, freezes, pipeline.lanes(flags.get("together")))
    print(write_report(experiment.folder))
    return OK


def explain(flags: Flags, folder: str) -> int:
    """Fork before a transition, and test whether it needed the heads that changed with it."""
    experiment = plan(_existing(folder), _request(flags))
    run_test(experiment, _settings(Question, flags), pipeline.lanes(flags.get("together")))
    print(write_report(experiment.folder))
    return OK


def sweep(flags: Flags) -> int:
    """Run a grid of sizes, ablations, seeds or any settings, and compare the runs."""
    out, settings = _out(flags), _settings(studies.SweepFlags, flags)
    groups = studies.sweep_points(out, _request(flags), settings, _pairs(flags, "grid", "hops=2,3"))
    together = pipeline.lanes(flags.get("together"))
    comparison, failures = run_sweep(out, groups, studies.shard_of(settings), together, TERMINAL)
    for name, cause in failures.items():
        say(f"failed: {name}: {cause}")
    if comparison:
        print(comparison)
    if not failures:
        return OK
    return REFUSED if all(isinstance(error, Changed) for error in failures.values()) else FAILED


def generate(flags: Flags) -> int:
    """Write the data only: corpus.jsonl, or Alchemy's train.json and val.json."""
    # Here there is only data to seed, so --seed does what --data_seed does.
    changes = {"data_seed": flags.get("seed", 0), **_request(flags).changes}
    out, data = _out(flags), make_config(preset(flags.get("preset", "quick")).config, changes).data
    require(
        building.source_of(data) in ("alchemy", "language"),
        "generate writes ABSynth or Alchemy data, not induction sequences or your own task.",
    )
    if building.source_of(data) == "alchemy":
        splits = zip(("train", "val"), building.build_episodes(data), strict=True)
        files = {
            out / f"{name}.json": published.episodes_json(episodes, name)
            for name, episodes in splits
        }
    else:
        sentences = building.build_sentences(data)
        sentences = sentences if sentences[0].split else assign_splits(sentences, data.data_seed)
        files = {out / "corpus.jsonl": "".join(json_lines(sentences))}
    for path, text in files.items():
        require(
            not path.exists() or path.read_bytes() == text.encode(),
            f"{path} holds other data. Nothing was changed. Give a new --out folder.",
        )
    for path, text in files.items():
        with atomic_write(path) as file:
            file.write(text)
        print(path)
    return OK


def inspect(flags: Flags, *files: str) -> int:
    """Print, as JSON, what is read from a corpus or an episode file."""
    data = DataConfig(corpus=",".join(files), **flags)
    is_text = building.corpus_files(data.corpus) == [*files[:1]] and not is_parquet(
        files[0], data.corpus_format
    )
    if is_text and published.holds_episodes(document := read_document(files[0])):
        facts = published.describe_episodes(published.episodes_of(document))
    else:
        facts = describe_corpus(building.build_sentences(data))
    print(json.dumps(facts, indent=1))
    return OK
