"""`heads@habit`: a built-in signal that reads a skill's right answers in place of the splits.

It is a signal of its own, `heads_on_habit`, so it stands beside the one that reads the splits. Its
readings have the skill's name as their split.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_data.skill_tasks import answers_of, skills_named
from trace_data.storage import skills_digest
from trace_jax.errors import require, unknown

_SPLIT_WORD = re.compile(r"\b(validation|training) (?=loss|accuracy|curvature|examples)", re.I)


def _task_of(task: Task, name: str) -> Task:
    skills = skills_named(task, name)
    answers, _ = answers_of(skills)
    splits = {"train": answers, "val": answers}
    return Task(splits, name=name, token_names=task.token_names, skills=skills)


def _prepare(inner: Callable[..., Any], name: str, study: Study, settings: Any) -> Any:
    return inner(dataclasses.replace(study, task=_task_of(study.task, name)), settings)


def _measure(inner: Callable[..., Any], name: str, *arguments: Any) -> Iterator[Reading]:
    """Both splits are the skill, so a metric that is read on both is given once."""
    readings = list(inner(*arguments))
    on_val = {reading.metric for reading in readings if reading.split == "val"}
    for reading in readings:
        if not (reading.split == "train" and reading.metric in on_val):
            yield dataclasses.replace(reading, split=name if reading.split else "")


def _unsplit(text: str) -> str:
    rest = _SPLIT_WORD.sub("", text)
    return rest[:1].upper() + rest[1:]


def _in_ascii(name: str) -> str:
    """Letters of other scripts are spelled by their codes, so that such names stay apart."""
    return re.sub(r"[^A-Za-z0-9]", lambda x: f"u{ord(x[0]):x}" if x[0].isalnum() else "_", name)


def on_skill(make: Callable[[Task], Signal], name: str, task: Task) -> Signal:
    require(task.skills, f"There is no skill for @{name} to name. Give it with --skill=FILE.")
    if not (skills := skills_named(task, name)):
        raise unknown("skill", name, [x for s in task.skills for x in (s.name, s.group) if x])
    signal = make(_task_of(task, name))
    watch = {
        one.metric: dataclasses.replace(
            one, title=f"{_unsplit(one.title)} on {name}", split=name if one.split else ""
        )
        for one in signal.watch
    }
    plots = [
        dataclasses.replace(x, title=f"{_unsplit(x.title)} on {name}", y_label=_unsplit(x.y_label))
        for x in signal.plots
    ]
    # Findings would look such tokens up in the task's own validation split.
    metrics = [metric for metric in signal.metrics if metric.role != "token_losses"]
    return dataclasses.replace(
        signal,
        name=f"{signal.name}_on_{_in_ascii(name)}",
        measure=functools.partial(_measure, signal.measure, name),
        prepare=functools.partial(_prepare, signal.prepare, name),
        data=skills_digest(skills),
        watch=list(watch.values()),
        plots=plots,
        metrics=metrics,
    )
