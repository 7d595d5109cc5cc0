"""Going on with a run that an earlier release trained.

A change of rounding only needs saying. A change of method must not be spliced into a curve, so a
run or a fork that one affects says so in its config. One that does not say so is older.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from trace_analysis.findings.plasticity import STOPPED_STATISTICS
from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.weights import read_state, state_steps, state_tree
from trace_experiments.experiment import Experiment
from trace_jax import trees
from trace_jax.batches import sampling
from trace_jax.batches.layout import make_layout
from trace_jax.checkpoints.optimisers import copies_in
from trace_jax.computation import library_versions
from trace_jax.errors import DamagedCheckpoint
from trace_jax.models.model import is_packed
from trace_jax.models.parts import leaves_of_layer
from trace_jax.training.statistics import parameters_with
from trace_jax.trees import free_part, is_free

EVALUATED_WEIGHTS = {"saved_weights": "evaluated"}
WHOLE_BATCHES = {"batch_statistics": "whole batch"}
_NEW_FOLDER = "Nothing was changed, and its report still opens. Train again into a new folder."

_TRAINING_CODE = "code hash"  # among a manifest's versions


def warn_of_rounding(experiment: Experiment) -> None:
    """Call before training on from a saved state."""
    folder = experiment.folder
    if folder.progress() and folder.manifest().versions.get(_TRAINING_CODE) != library_versions():
        experiment.host.warn(
            f"Another release of trace-jax or of its libraries began {folder.path}. The steps "
            "that are trained now follow the same method, but their rounding may differ."
        )


def in_optax_names(saved_state: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Formats 1 and 2 saved a named Adam's state as `count`, `first_moment` and `second_moment`.

    `names` are those of today's state.
    """
    if not any(name.startswith("optimiser_state/first_moment/") for name in saved_state):
        return dict(saved_state)
    fields = {"count": "count", "mu": "first_moment", "nu": "second_moment"}

    def saved_as(name: str) -> str:
        found = re.fullmatch(r"optimiser_state/(?:\d+/)+(count|mu|nu)(/.*)?", name)
        return f"optimiser_state/{fields[found[1]]}{found[2] or ''}" if found else name

    renamed = {name: saved_as(name) for name in names}
    unused = saved_state.keys() - renamed.values()
    return {name: saved_state[name] for name in unused} | {
        name: saved_state[old] for name, old in renamed.items() if old in saved_state
    }


def _lacks(folder: RunFolder, method: dict[str, str]) -> bool:
    return bool(folder.progress()) and not method.items() <= folder.manifest().config.items()


def _has_other_weights(experiment: Experiment) -> bool:
    """A replay has no optimiser, so there a state must show it."""
    if experiment.recipe.is_named:
        return False
    if experiment.optimiser is not None:
        return experiment.updater.has_other_weights
    for step in state_steps(experiment.folder):
        with contextlib.suppress(DamagedCheckpoint):  # another state will do
            state = state_tree(read_state(experiment.folder, step))
            return bool(copies_in(state, free_part(state["variables"]["params"])))
    return False


def _has_large_batch_statistics(experiment: Experiment) -> bool:
    if not experiment.statistics:
        return False
    study, schedule = experiment.study, experiment.schedule
    examples, packed = study.task.splits["train"], is_packed(study.model)
    layout = make_layout(examples, packed=packed, share=schedule.share_support)
    return min(schedule.batch_size, len(layout)) > layout.chunk_rows(sampling.TRAINING_CHUNK_TOKENS)


def check_saved_weights(experiment: Experiment) -> None:
    if _lacks(experiment.folder, EVALUATED_WEIGHTS) and _has_other_weights(experiment):
        raise Changed(
            f"An earlier release trained {experiment.folder.path}, and saved the weights that this "
            f"optimiser takes its gradients at, which are not those to evaluate. {_NEW_FOLDER}"
        )


def check_methods(experiment: Experiment) -> None:
    """Refuse to train on from a run that was trained in an earlier way."""
    check_saved_weights(experiment)
    if _lacks(experiment.folder, WHOLE_BATCHES) and _has_large_batch_statistics(experiment):
        raise Changed(
            f"An earlier release trained {experiment.folder.path}, and took its batch statistics "
            f"over pieces of each batch, not over the whole. {_NEW_FOLDER}"
        )


def note_methods(experiment: Experiment) -> None:
    folder = experiment.folder
    config, versions = folder.manifest().config, folder.manifest().versions
    if not folder.progress():
        versions |= {_TRAINING_CODE: library_versions()}
    if _has_other_weights(experiment):
        config |= EVALUATED_WEIGHTS
    if _has_large_batch_statistics(experiment):
        config |= WHOLE_BATCHES
    folder.amend(config=config, versions=versions)


def let_statistics_run(experiment: Experiment, fork: RunFolder) -> bool:
    """Whether running statistics of its frozen part went on moving."""
    if not (experiment.statistics and _lacks(fork, STOPPED_STATISTICS)):
        return False
    change, params = fork.manifest().intervention, experiment.shapes["params"]
    groups = experiment.study.model.groups
    pieces = change["covers"] or leaves_of_layer(groups, params, change["name"])
    frozen = {piece.partition("@")[0] for piece in pieces}
    free = [name for name, leaf in trees.named_leaves(params).items() if is_free(leaf)]
    return any(frozen.issuperset(parameters_with(name, free)) for name in experiment.statistics)
