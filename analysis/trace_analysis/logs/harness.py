"""Results of lm-evaluation-harness, which come in a file or more to each checkpoint."""

import collections
import functools
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trace_analysis.logs.log import Log
from trace_analysis.logs.table import listed, parsed
from trace_analysis.store.results import Series
from trace_data.errors import require

_MARK = r"(?:global[-_]?)?(?:steps?|checkpoint|ckpt|iter(?:ation)?)"
_MARKED = re.compile(rf"(?<![a-z]){_MARK}[-_= ]{{0,2}}(\d+(?:_\d{{3}}\b)*k?)(?![a-z\d]|\.\d)", re.I)
_BARE = re.compile(r"(?<![a-z\d.])(?<!seed[-_=])(\d+k?)(?![a-z\d]|\.\d|[-_]shot)", re.I)
_DATE = re.compile(r"_?\d{4}-\d\d-\d\d([T_ ]\d\d[-:]\d\d[-:]\d\d(\.\d+)?)?")
# What else changes from one checkpoint's name to the next.
_PROGRESS = re.compile(
    r"tokens?[-_=]?[\d.]+[kmbt]?|[\d.]+[mbt][-_]?tokens|(epoch|\w*loss)=[\d.]+", re.I
)
_MODEL_ARGUMENTS = ("peft", "delta", "pretrained", "model", "path")  # in the harness's own order
_NO_METRICS = {"alias", "name", "sample_len", "sample_count", "samples"}
_REMEDY = "Put `step` before the step in each file's name, as in results_step1000.json."


class Score(NamedTuple):
    task: str
    shots: str
    metric: str
    value: float
    stderr: float


class Results(NamedTuple):
    path: Path
    model: str
    revision: str
    date: str  # in a form that sorts, or empty
    scores: list[Score]


def is_results(content: Any) -> bool:
    tasks = content.get("results") if isinstance(content, dict) else None
    return isinstance(tasks, dict) and any(isinstance(task, dict) for task in tasks.values())


def results_of(path: Path, content: Mapping[str, Any]) -> Results:
    config = _mapping(content.get("config"))
    arguments = config.get("model_args")
    if isinstance(arguments, str):
        arguments = dict(re.findall(r"(\w+)=([^,]*)", arguments))
    arguments = _mapping(arguments)
    names = [*(arguments.get(name) for name in _MODEL_ARGUMENTS), content.get("model_name")]
    shots = _mapping(content.get("n-shot"))
    scores = [
        Score(task, str(shots.get(task, config.get("num_fewshot")) or 0), *score)
        for task, own in content["results"].items()
        for score in _scores(_mapping(own))
    ]
    date = _DATE.search(path.name)
    return Results(
        path,
        str(next(filter(None, names), "")),
        str(arguments.get("revision") or config.get("model_revision") or ""),
        date[0] if date else "",
        scores,
    )


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _scores(task: Mapping[str, Any]) -> Iterable[tuple[str, float, float]]:
    """Since version 0.4 a key is `METRIC,FILTER`, and the usual filter is `none`."""
    for key, cell in task.items():
        metric, comma, filter_ = key.partition(",")
        value, error = parsed(key, cell), parsed(key, task.get(f"{metric}_stderr{comma}{filter_}"))
        if isinstance(value, float) and key not in _NO_METRICS and "_stderr" not in metric:
            yield key.removesuffix(",none"), value, error if isinstance(error, float) else np.nan


def logs_of(files: Sequence[Results]) -> list[Log]:
    """One for each model. There are none if no file says its step."""
    steps = _steps(files)
    stepless = [file.path.name for file in files if file.path not in steps]
    notes = [f"No step is named for {listed(stepless)}: left out. {_REMEDY}"] if stepless else []
    dated = sorted((x for x in files if x.path in steps), key=lambda x: (x.date, x.path))
    return [_log(run, own, steps, notes) for run, own in _by_run(dated, steps).items()]


def lack_of_steps(files: Sequence[Results]) -> str:
    return (
        f"{listed(file.path for file in files)}: no step is named by the file, its folders or its "
        f"model_args. {_REMEDY}"
    )


def _stem(path: Path) -> str:
    return _DATE.sub("", re.sub(r"\.json(\.\w+)?$", "", path.name, flags=re.I))


def _number(text: str) -> int:
    return int(text.lower().replace("k", "000"))


def _places(file: Results) -> tuple[str, ...]:
    """Where its step may be named, the surest first."""
    return file.revision, file.model, _stem(file.path), _DATE.sub("", str(file.path.parent))


def _steps(files: Sequence[Results]) -> dict[Path, int]:
    """A number that is marked as a step, or else one that differs from file to file."""
    marked = {file.path: _MARKED.findall(" ".join(_places(file)[::-1])) for file in files}
    if not any(marked.values()):
        steps = _steps_that_differ(files, _BARE)
        # Llama-2 and Llama-3 are two models, not two steps of one.
        are_versions = max(steps.values(), default=0) < 10 and len({x.model for x in files}) > 1
        return {} if are_versions else steps
    alike = {path: _number(numbers[-1]) for path, numbers in marked.items() if numbers}
    return _steps_that_differ(files, _MARKED) or alike


def _steps_that_differ(files: Sequence[Results], form: re.Pattern[str]) -> dict[Path, int]:
    """A number that all files have in one place, such as that of a base model, is no step."""
    steps: dict[Path, int] = {}
    for texts in zip(*map(_places, files), strict=True):
        found = [collections.Counter(map(_number, form.findall(text))) for text in texts]
        common = functools.reduce(operator.and_, found)
        for file, text, numbers in zip(files, texts, found, strict=True):
            if file.path not in steps and (own := sorted(numbers - common)):
                require(
                    len(own) == 1,
                    f"{file.path}: by {text!r}, the step could be {' or '.join(map(str, own))}. "
                    f"{_REMEDY}",
                )
                steps[file.path] = own[0]
    return steps


def _without_step(text: str, step: int) -> str:
    def unless_step(match: re.Match[str]) -> str:
        return "" if _number(match[1]) == step else match[0]

    text = _BARE.sub(unless_step, _PROGRESS.sub("", _MARKED.sub(unless_step, text)))
    return "/".join(filter(None, (part.strip("-_. ") for part in re.split(r"/|\\|__", text))))


def _by_run(files: Sequence[Results], steps: Mapping[Path, int]) -> dict[str, list[Results]]:
    """By model; and by where the files lie, if a model often has two scores for one thing."""
    if not files:
        return {}
    root = os.path.commonpath([file.path.parent for file in files])
    groupings = []
    for depth in (2, 3, 4):
        runs = collections.defaultdict(list)
        for file in files:
            folder = str(file.path.parent.relative_to(root))
            # The stages of one training, such as OLMo's, may each count their steps from 0.
            stage = file.revision if _MARKED.search(file.revision) else ""
            places = (file.model, stage, folder, _stem(file.path))[:depth]
            parts = dict.fromkeys(_without_step(text, steps[file.path]) for text in places)
            runs[" ".join(filter(None, parts))].append(file)
        groupings.append(runs)
    return next((runs for runs in groupings if not _collide(runs, steps)), groupings[0])


def _collide(runs: Mapping[str, list[Results]], steps: Mapping[Path, int]) -> bool:
    """Whether one step of a run is scored twice so often that there must be two runs."""
    scores = [
        (run, steps[file.path], score.task, score.shots, score.metric)
        for run, files in runs.items()
        for file in files
        for score in file.scores
    ]
    return len(scores) >= 1.4 * len(set(scores))


def _log(run: str, files: list[Results], steps: Mapping[Path, int], notes: list[str]) -> Log:
    shots = collections.defaultdict(set)
    for file in files:
        for score in file.scores:
            shots[score.task].add(score.shots)
    scores: dict[str, dict[int, Score]] = collections.defaultdict(dict)
    repeated, misnamed = set(), []
    for file in files:
        step = steps[file.path]
        named = set(map(_number, _MARKED.findall(_stem(file.path))))
        if named and step not in named:
            misnamed.append(file.path.name)
        for score in file.scores:
            task = score.task + (f" ({score.shots}-shot)" if len(shots[score.task]) > 1 else "")
            own = scores[f"{task}/{score.metric}"]
            if step in own:
                repeated.add(step)
            own[step] = score
    if repeated:
        notes = [*notes, f"Step {listed(sorted(repeated))} was scored again. The last file stands."]
    if misnamed:
        notes = [*notes, f"{listed(misnamed)}: model_args names another step, which is taken."]
    source = os.path.commonpath([file.path for file in files])
    return Log(run, source, {name: _series(own) for name, own in scores.items()}, (), tuple(notes))


def _series(scores: Mapping[int, Score]) -> Series:
    steps = sorted(scores)
    values, errors = np.array([(scores[step].value, scores[step].stderr) for step in steps]).T
    return Series(np.array(steps), values, errors, {})
