"""Making an experiment's folder, or making sure that the one there holds this very experiment."""

import dataclasses
from typing import Any

from trace_analysis.replay.identity import contradicts_format_1
from trace_analysis.signals.registry import BUILT_IN, is_ours
from trace_analysis.store.folder import Changed
from trace_analysis.store.journal import Journal
from trace_analysis.store.saved import has_checkpoints, own_checkpoints
from trace_analysis.store.schemas import (
    FROM_PYTHON,
    LOCATIONS,
    OF_CHECKPOINTS,
    Manifest,
    names_code,
)
from trace_experiments.experiment import Experiment, of_built_in
from trace_experiments.schedule import Schedule
from trace_jax import trees
from trace_jax.computation import Computation, changed_parts, declared, describe_change
from trace_jax.models.state_dict import is_built_in, starts_saved
from trace_jax.training.recipe import OptimiserConfig

_NEW_FOLDER = "Nothing was changed. Go back to it, or give a new --out folder."


def _config(experiment: Experiment) -> dict[str, Any]:
    recipe = dataclasses.asdict(experiment.recipe)
    if experiment.recipe.optimiser.startswith(FROM_PYTHON):
        recipe = {"optimiser": experiment.recipe.optimiser}  # the rest would not be true of it
    stages = ",".join(stage.name for stage in experiment.thresholds)
    return {
        **experiment.described,
        **dataclasses.asdict(experiment.schedule),
        **recipe,
        "stages": stages,
    }


def _defaults(experiment: Experiment) -> dict[str, Any]:
    ours = dataclasses.asdict(Schedule()) | dataclasses.asdict(OptimiserConfig())
    return {**experiment.defaults, **ours}


def _computations(experiment: Experiment) -> dict[str, Computation]:
    """Of the model, its saved start and the optimiser, where settings do not say all about them."""
    folder, model, found = experiment.folder, experiment.study.model, {}
    if model.identity and not is_built_in(model):
        found["model"] = declared(model.identity)
    if starts_saved(model):
        found["start"] = declared(experiment.start_digest)
    for name, program in experiment.programs.items():
        old = folder.manifest().computation(name) if folder.exists else None
        found[name] = old if old and old.hashes == program.traced.hashes else program.sampled
    return found


def _check_settings(experiment: Experiment, manifest: Manifest) -> None:
    new, old = _config(experiment), _defaults(experiment) | manifest.config
    old["stages"] = ",".join(filter(None, map(str.strip, old["stages"].split(","))))
    # Code is compared by what it computes and data by its hash, not by their names.
    ignored = {*LOCATIONS, "epochs"}
    ignored |= {
        name for name in new if names_code(name, new[name]) and names_code(name, old.get(name, ""))
    }
    if names_code("task", new["task"]) or names_code("task", old["task"]):
        ignored.add("task")
    if "optimiser" in ignored and old["optimiser"].startswith(FROM_PYTHON):
        ignored |= dataclasses.asdict(experiment.recipe).keys()
    if extended := new["steps"] > old["steps"]:
        ignored.add("steps")
    changed = [name for name in new if name not in ignored and old.get(name) != new[name]]
    if not changed:
        return
    remedy = "Repeat its settings, or give a new --out folder."
    if extended and "decay_steps" in changed:
        remedy = (
            f"More steps would stretch its schedule; add --decay_steps={old['decay_steps']} to "
            "keep it."
        )
    differences = "; ".join(f"{n} is {old.get(n)!r} there and {new[n]!r} here" for n in changed)
    raise Changed(
        f"{experiment.folder.path} holds a run with other settings: {differences}. "
        f"Nothing was changed. {remedy}"
    )


def check_record(experiment: Experiment) -> None:
    """Refuse a folder of other settings or data. Nothing is written."""
    folder = experiment.folder
    folder.check_free()
    if not folder.exists:
        return
    manifest = folder.manifest()
    if manifest.parent:
        raise Changed(f"{folder.path} is a fork. Give the run that it came from.")
    if experiment.checkpoints is None and not manifest.trained_here:
        raise Changed(
            f"{folder.path} holds measurements of a model that was trained elsewhere. Nothing was "
            "changed. Train into a new --out folder."
        )
    if manifest.config:
        _check_settings(experiment, manifest)
    folder.check_task(experiment.study.task)


def check_training(experiment: Experiment) -> None:
    """Also refuse a folder that another model or optimiser trained. Nothing is written."""
    check_record(experiment)
    folder, study = experiment.folder, experiment.study
    if not folder.exists or experiment.checkpoints is not None:
        return
    manifest = folder.manifest()
    for name, new in _computations(experiment).items():
        old = manifest.computation(name)
        if old and (parts := changed_parts(old, new)):
            raise Changed(
                f"{folder.path} was trained with another {name}: "
                f"{describe_change(old, new, parts)}. {_NEW_FOLDER}"
            )
    unrecorded = "model" in _computations(experiment).keys() - manifest.trained_by.keys()
    if unrecorded and has_checkpoints(folder):
        saved = own_checkpoints(folder, study.like)
        if contradicts_format_1(Journal(folder), study, saved):
            raise Changed(
                f"{folder.path} was trained with another model: on its saved weights, this one "
                f"does not give the loss that it stored. {_NEW_FOLDER}"
            )


def _create(experiment: Experiment) -> None:
    study, selection = experiment.study, experiment.selection
    names = [*(signal.name for signal in selection.signals if is_ours(signal)), *selection.skipped]
    others = tuple(f"{signal.name}." for signal in selection.signals if not is_ours(signal))
    manifest = Manifest.new(
        study.task,
        trees.count(study.like["params"]),
        _config(experiment),
        epoch_steps=experiment.unit if experiment.schedule.time_unit == "epoch" else None,
        defaults=_defaults(experiment),
        trained_by=_trained_by(experiment),
        signals=[name for name in names if name in BUILT_IN],
        signal_settings=of_built_in(experiment.safe_settings),
    )
    experiment.folder.create(manifest)
    given = {
        k: v for k, v in of_built_in(selection.settings).items() if not k.startswith(others)
    }.items()
    Journal(experiment.folder).note_requested(dict(given - manifest.signal_settings.items()))


def _trained_by(experiment: Experiment) -> dict[str, dict[str, Any]]:
    computations = {} if experiment.checkpoints else _computations(experiment)
    return {name: dataclasses.asdict(computation) for name, computation in computations.items()}


def claim(experiment: Experiment) -> None:
    """Create the run, or take up the one that is there. The caller holds the `training` lock."""
    check_training(experiment)
    folder = experiment.folder
    if not folder.exists:
        _create(experiment)
    elif (manifest := folder.manifest()).config and manifest.trained_here == (
        experiment.checkpoints is None
    ):
        new = _config(experiment)
        movable = {"steps", *LOCATIONS}.difference(OF_CHECKPOINTS)
        moved = {name: value for name, value in new.items() if name in movable}
        folder.amend(config=manifest.config | moved, trained_by=_trained_by(experiment))
    folder.keep_task(experiment.study.task)


def remember_checkpoints(experiment: Experiment) -> None:
    """Where a user's checkpoints lie now, for the commands that come later."""
    config = experiment.folder.manifest().config
    if experiment.checkpoints is not None and config.get("checkpoints"):
        where = {name: experiment.described[name] for name in OF_CHECKPOINTS}
        experiment.folder.amend(config=config | where)
