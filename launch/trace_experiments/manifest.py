"""An experiment's manifest: writing it, and refusing a folder whose manifest is of another.

Settings are compared by their values and data by its hash. A user's model and optimiser are
compared by what they compute, for which each is made a `Program` here.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from trace_analysis.replay.provenance import PROBE_EXAMPLES, contradicts_stored_loss
from trace_analysis.signals.registry import BUILT_IN, is_ours
from trace_analysis.signals.study import Study, bounded_batch
from trace_analysis.store.folder import Changed
from trace_analysis.store.journal import Journal
from trace_analysis.store.schemas import (
    FROM_PYTHON,
    LOCATIONS,
    OF_CHECKPOINTS,
    Manifest,
    names_code,
)
from trace_analysis.store.weights import has_checkpoints, own_checkpoints
from trace_experiments.spec import Schedule
from trace_jax import Batch, trees
from trace_jax.computation import Program
from trace_jax.computation_record import Computation, changed_parts, declared, describe_change
from trace_jax.models.model import Variables, is_built_in, starts_saved, training_loss
from trace_jax.training.optimiser import Updater
from trace_jax.training.recipe import OptimiserConfig
from trace_jax.training.statistics import beside_params, running_statistics
from trace_jax.trees import Tree, free_part, of_free_part

if TYPE_CHECKING:
    from trace_experiments.experiment import Experiment

_NEW_FOLDER = "Nothing was changed. Go back to it, or give a new --out folder."
_TRIAL_COUNTS = np.array([0, 30, 1000, 30_000], np.int32)  # the steps that an optimiser is tried at


def claim(experiment: Experiment) -> None:
    """Create the run, or take up the one that is there. The caller holds the `training` lock."""
    check_training(experiment)
    folder, trains = experiment.folder, experiment.checkpoints is None
    if not folder.exists:
        _create(experiment)
    elif (manifest := folder.manifest()).config and manifest.trained_here == trains:
        new = _config(experiment)
        movable = {"steps", *LOCATIONS}.difference(OF_CHECKPOINTS)
        moved = {name: value for name, value in new.items() if name in movable}
        folder.amend(config=manifest.config | moved, trained_by=_trained_by(experiment))
    folder.keep_task(experiment.study.task)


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
    manifest, computations = folder.manifest(), _computations(experiment)
    for name, new in computations.items():
        old = manifest.computation(name)
        if old and (parts := changed_parts(old, new)):
            raise Changed(
                f"{folder.path} was trained with another {name}: "
                f"{describe_change(old, new, parts)}. {_NEW_FOLDER}"
            )
    unrecorded = "model" in computations and "model" not in manifest.trained_by
    if unrecorded and has_checkpoints(folder):
        saved = own_checkpoints(folder, study.like)
        if contradicts_stored_loss(Journal(folder), study, saved):
            raise Changed(
                f"{folder.path} was trained with another model: on its saved weights, this one "
                f"does not give the loss that it stored. {_NEW_FOLDER}"
            )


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


def _create(experiment: Experiment) -> None:
    study, selection = experiment.study, experiment.selection
    names = [*(signal.name for signal in selection.signals if is_ours(signal)), *selection.skipped]
    users = {signal.name for signal in selection.signals if not is_ours(signal)}
    manifest = Manifest.new(
        study.task,
        trees.count(study.like["params"]),
        _config(experiment),
        epoch_steps=experiment.unit if experiment.schedule.time_unit == "epoch" else None,
        defaults=_defaults(experiment),
        trained_by=_trained_by(experiment),
        signals=[name for name in names if name in BUILT_IN],
        signal_settings=_settings_of(BUILT_IN, experiment.safe_settings),
    )
    experiment.folder.create(manifest)
    given = _settings_of(set(BUILT_IN) - users, selection.settings).items()
    Journal(experiment.folder).note_requested(dict(given - manifest.signal_settings.items()))


def _settings_of(signals: Collection[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name.partition(".")[0] in signals}


def _trained_by(experiment: Experiment) -> dict[str, dict[str, Any]]:
    computations = {} if experiment.checkpoints else _computations(experiment)
    return {name: dataclasses.asdict(computation) for name, computation in computations.items()}


def remember_checkpoints(experiment: Experiment) -> None:
    """Where a user's checkpoints lie now, for the commands that come later."""
    config = experiment.folder.manifest().config
    if experiment.checkpoints is not None and config.get("checkpoints"):
        where = {name: experiment.described[name] for name in OF_CHECKPOINTS}
        experiment.folder.amend(config=config | where)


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


def model_program(study: Study, shapes: Variables) -> Program:
    def parts(variables: Variables, batch: Batch) -> Mapping[str, Any]:
        model, key = study.model, jax.random.key(0)
        assert model.init is not None

        def loss_at(params: Tree) -> tuple[jax.Array, Variables]:
            return training_loss(model, {**variables, "params": params}, batch, key)

        differentiated = jax.value_and_grad(
            of_free_part(loss_at, variables["params"]), has_aux=True
        )
        (loss, updated), gradient = differentiated(free_part(variables["params"]))
        return {
            "initial weights": () if starts_saved(model) else model.init(key),
            "loss": loss,
            "gradient": gradient,
            "running statistics": updated,
        }

    return Program(parts, shapes, bounded_batch(study, "train", PROBE_EXAMPLES))


def statistics_of(study: Study, shapes: Variables) -> list[str]:
    if not beside_params(shapes):
        return []
    return running_statistics(study.model, shapes, bounded_batch(study, "train", PROBE_EXAMPLES))


def optimiser_program(updater: Updater, params: Tree) -> Program:
    def parts(made_up: Mapping[str, Tree], counts: jax.Array) -> Mapping[str, Any]:
        return {"updates": updater.trial_updates(made_up["params"], made_up["gradient"], counts)}

    return Program(parts, {"params": params, "gradient": params}, _TRIAL_COUNTS)
