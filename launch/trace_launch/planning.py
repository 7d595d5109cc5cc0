"""What the command line asked for, checked against the run folder and made an experiment."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_analysis.findings.stages import parse_stages
from trace_analysis.heartbeat import doing
from trace_analysis.selection import FOR_PRETRAINED, scaled_settings, select, with_those_of
from trace_analysis.signals import registry
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import read_index
from trace_analysis.store.schemas import FROM_PYTHON, names_code
from trace_data import Task
from trace_data.token_ids import SAMPLED, STREAMED
from trace_experiments.experiment import (
    Experiment,
    Host,
    epoch_steps,
    remembered_settings,
    select_for_training,
    study_of,
)
from trace_experiments.manifest import check_record
from trace_experiments.spec import listed
from trace_jax import devices
from trace_jax.buckets import is_bucket
from trace_jax.checkpoints.huggingface import is_hub
from trace_jax.checkpoints.trainer import with_base
from trace_jax.checkpoints.trajectory import open_for
from trace_jax.errors import require
from trace_jax.settings import parse_like
from trace_launch import building, pretrained, process
from trace_launch.config import FIELDS, OF_SKILLS, Config, DataConfig, make_config, preset
from trace_launch.data import source_of

TERMINAL = Host(process.say, process.warn, process.say, process.stopping_after_a_save)
_OF_WORDS = ("objective", "max_words", "max_vocabulary", "tokens")


class Request(NamedTuple):
    """The command line's part in a run. Only code that is named here is ever imported."""

    preset: str | None = None
    changes: Mapping[str, Any] = {}
    signals: Sequence[str] | None = None
    signal_settings: Mapping[str, str] = {}


class _Start(NamedTuple):
    """What the request changes: a preset, or an existing run."""

    config: Mapping[str, Any]
    signals: Sequence[str]
    signal_settings: Mapping[str, Any]


def _with_length(config: Config, epoch_steps: int) -> Config:
    """With the number of steps and the schedule's length written out, as they are stored."""
    steps, recipe = config.schedule.steps or config.run.epochs * epoch_steps, config.recipe
    if recipe.schedule != "constant" and not recipe.decay_steps:
        cycles = 4 if recipe.schedule == "cosine_restarts" else 1
        decay_steps = max(1, (steps - recipe.warmup_steps) // cycles)
        recipe = dataclasses.replace(recipe, decay_steps=decay_steps)
    return dataclasses.replace(
        config,
        run=dataclasses.replace(config.run, epochs=0),
        schedule=dataclasses.replace(config.schedule, steps=steps),
        recipe=recipe,
    )


def _require_given(
    folder: RunFolder, name: str, config: Mapping[str, Any], request: Request
) -> None:
    stored = config.get(name, "")
    made = f"from Python. Give --{name} as module:function, or go on from Python"
    if not stored.startswith(FROM_PYTHON):
        made = (
            f"with --{name}={stored}. A folder is never trusted to name code, "
            "so give that flag again"
        )
    require(
        not names_code(name, stored) or name in request.changes, f"{folder.path} was made {made}."
    )


def _start(folder: RunFolder, request: Request) -> _Start:
    bare = {"steps": 1}
    is_new = not (request.preset or folder.exists)
    if is_new and pretrained.is_pretrained(make_config(bare, request.changes).run):
        return _Start(bare, FOR_PRETRAINED, {})
    if request.preset or not folder.exists:
        chosen = preset(request.preset or "quick")
        further = {} if devices.current_hardware().is_host else chosen.on_accelerator
        return _Start(chosen.config, chosen.signals, {**chosen.signal_settings, **further})
    manifest = folder.manifest()
    require(not manifest.parent, f"{folder.path} is a fork. Give the run that it came from.")
    require(
        manifest.config or {"model", "checkpoints"} <= request.changes.keys(),
        f"{folder.path} was made from Python. Call analyse again, or give --model and "
        "--checkpoints.",
    )
    _require_given(folder, "model", manifest.config, request)
    saved = request.changes.get("checkpoints", manifest.config.get("checkpoints"))
    require(
        not saved or is_hub(saved) or is_bucket(saved) or Path(saved).exists(),
        f"There is no folder {saved}. Say where the checkpoints are now, with --checkpoints.",
    )
    measured = [name for name, declared in read_index(folder).latest.items() if declared.built_in]
    names = dict.fromkeys([*manifest.signals, *measured])
    config = {k: v for k, v in manifest.config.items() if k in FIELDS}
    if saved != config.get("checkpoints"):
        config.pop("base", None)  # other checkpoints may be of another base
    return _Start(config or bare, [name for name in names if name in registry.BUILT_IN], {})


def _examples_asked(request: Request) -> int:
    """The most that any signal has been told to read of the corpus."""
    settings = {name: x for name, x in request.signal_settings.items() if name != "skills.examples"}
    told = [str(x) for name, x in settings.items() if name.endswith(".examples")]
    return max((parse_like(0, "examples", count) for count in told), default=0)


def _with_sample(folder: RunFolder, config: Config, request: Request) -> Config:
    """Where nothing is trained, a new run keeps only as much text as its signals can read."""
    if "max_examples" in request.changes:
        return config
    most = 0
    if folder.exists:
        most = folder.manifest().config.get("max_examples", 0)
    elif (
        config.run.checkpoints
        and (config.data.corpus or config.data.skill)
        and not pretrained.reads_words(config)
    ):
        most = max(registry.default_settings("performance").examples, _examples_asked(request))
    return dataclasses.replace(config, data=dataclasses.replace(config.data, max_examples=most))


def _task(
    folder: RunFolder, config: Config, request: Request, build: Callable[[Config], Task]
) -> Task:
    about_data = {field.name for field in dataclasses.fields(DataConfig)} & request.changes.keys()
    if folder.exists and folder.has_task and not request.preset and about_data <= {*OF_SKILLS}:
        return folder.task()
    _require_given(folder, "task", config.flat(), request)
    asked = {name for name in _OF_WORDS if request.changes.get(name, "next_token") != "next_token"}
    require(
        not asked or pretrained.reads_words(config),
        f"--{' and --'.join(sorted(asked))} would be ignored, since this corpus is not read as "
        "words. Leave that out; --window sets the length.",
    )
    if folder.exists and config.data.max_examples and STREAMED not in folder.manifest().notes:
        return building.build_task(config, streams=False)  # as its own sample was drawn
    return build(config)


def _with_skills(
    task: Task, folder: RunFolder, config: Config, request: Request, *, adds: bool
) -> Task:
    """Those that are given now, else the folder's. If it `adds`, the folder's others stay."""
    if "skill" not in request.changes:
        require("skill_columns" not in request.changes, "--skill_columns needs a --skill.")
        return dataclasses.replace(task, skills=folder.skills() or task.skills)
    if task.skills and not config.data.corpus and source_of(config.data) == "language":
        return task  # it was made of them
    tokenizer = task.tokenizer if pretrained.reads_words(config) else None
    if pretrained.reads_words(config) and not tokenizer and ":" not in config.data.task:
        tokenizer = building.build_task(config).tokenizer  # a folder does not store it
    given = pretrained.build_skills(config, tokenizer or pretrained.chat_tokenizer(config))
    names = {skill.group or skill.name for skill in given}
    kept = [
        s for s in (folder.skills() if adds else task.skills) if (s.group or s.name) not in names
    ]
    return dataclasses.replace(task, skills=[*kept, *given])


def _signal_names(start: _Start, request: Request, task: Task) -> list[str]:
    """Whoever gives a skill wants it measured."""
    if not request.signals:
        return with_those_of(task, ["events", *start.signals] if task.events else start.signals)
    wants_skills = request.changes.get("skill") and "skills" not in request.signals
    return ["skills", *request.signals] if wants_skills else list(request.signals)


@doing("Reading the model and the data")
def plan(
    folder: RunFolder,
    request: Request,
    *,
    trains: bool = True,
    build_task: Callable[[Config], Task] = building.build_task,
) -> Experiment:
    """Nothing is written. Unless the experiment `trains`, its optimiser is not built."""
    folder.check_free()
    start = _start(folder, request)
    config = _with_sample(folder, make_config(start.config, request.changes), request)
    for name in request.signals or ():
        registry.find(name)
    task = _task(folder, config, request, build_task)
    task = _with_skills(task, folder, config, request, adds=not trains)
    require(
        SAMPLED not in task.notes or _examples_asked(request) <= config.data.max_examples,
        f"This run keeps a sample of {config.data.max_examples:,} examples of its corpus, and a "
        "signal is set to read more. Give a larger --max_examples, and a new --out folder.",
    )
    model, run = building.build_model(config, task), config.run
    task, checkpoints = building.with_model_noted(task, model), None
    if run.checkpoints:
        where = run.subtree, run.step_pattern, listed(run.revisions)
        checkpoints = open_for(model, run.checkpoints, TERMINAL.warn, *where)
        stamps = read_index(folder).stamps
        checkpoints = with_base(checkpoints, model, run.base, TERMINAL.warn, stamps)
    require(checkpoints or not run.revisions, "--revisions needs --checkpoints=hf://ORG/NAME.")
    require(checkpoints or not run.base, "--base needs the --checkpoints trained from it.")
    safe_settings = {**start.signal_settings, **scaled_settings(model, task)}
    optimiser, thresholds = None, parse_stages(run.stages)
    names = _signal_names(start, request, task)
    timed = thresholds if trains else []
    given, inherited = request.signal_settings, remembered_settings(folder, safe_settings)
    if checkpoints is None:
        recipe = config.recipe
        selection = select_for_training(model, task, names, given, inherited, recipe, thresholds)
    else:
        selection = select(task, names, given, model, inherited)
    selection = (selection if request.signals else selection.unnamed()).into(folder)
    if checkpoints is not None:
        selection = selection.with_stages(task, timed)
    measured = selection.with_stages(task, timed).signals
    study, caveats = study_of(model, task, config.schedule.seed, measured, checkpoints)
    config = _with_length(config, epoch_steps(study, config.schedule))
    if trains and checkpoints is None:
        _require_given(folder, "optimiser", config.flat(), request)
        optimiser = building.build_optimiser(config.recipe, request.changes.keys())
    sections = ("data", "run") if pretrained.is_pretrained(run) else ("data", "run", "transformer")
    described = config.flat(sections)
    experiment = Experiment(
        folder=folder,
        study=study,
        schedule=config.schedule,
        selection=selection,
        thresholds=thresholds,
        recipe=config.recipe,
        optimiser=optimiser,
        checkpoints=checkpoints,
        caveats=caveats,
        described=described,
        defaults={name: FIELDS[name].default for name in described},
        safe_settings=safe_settings,
        host=TERMINAL,
    )
    check_record(experiment)
    if not (folder.exists and folder.manifest().config):
        selection.check_stages(study, thresholds)
    return experiment
