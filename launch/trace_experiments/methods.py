"""Ways of training that have changed between releases. No curve may be spliced from two of them.

A run or a fork that one of them affects says so in its config. One that does not say so is older.
"""

import contextlib

from trace_analysis.store import saved
from trace_analysis.store.folder import Changed, RunFolder
from trace_experiments.experiment import Experiment
from trace_jax import trees
from trace_jax.batches import sampling
from trace_jax.batches.packing import make_layout
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.checkpoints.iterates import copies_in
from trace_jax.models.groups import leaves_of_layer
from trace_jax.models.model import is_packed
from trace_jax.parameters import free_part, is_free
from trace_jax.training.statistics import parameters_with

EVALUATED_WEIGHTS = {"saved_weights": "evaluated"}
WHOLE_BATCHES = {"batch_statistics": "whole batch"}
STOPPED_STATISTICS = {"frozen_statistics": "stopped"}
_NEW_FOLDER = "Nothing was changed, and its report still opens. Train again into a new folder."


def _lacks(folder: RunFolder, method: dict[str, str]) -> bool:
    return bool(folder.progress()) and not method.items() <= folder.manifest().config.items()


def _has_other_weights(experiment: Experiment) -> bool:
    """A replay has no optimiser, so there a state must show it."""
    if experiment.recipe.is_named:
        return False
    if experiment.optimiser is not None:
        return experiment.updater.has_other_weights
    for step in saved.state_steps(experiment.folder):
        with contextlib.suppress(DamagedCheckpoint):  # another state will do
            state = saved.state_tree(saved.read_state(experiment.folder, step))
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
    config = experiment.folder.manifest().config
    if _has_other_weights(experiment):
        config |= EVALUATED_WEIGHTS
    if _has_large_batch_statistics(experiment):
        config |= WHOLE_BATCHES
    experiment.folder.amend(config=config)


def let_statistics_run(experiment: Experiment, fork: RunFolder) -> bool:
    """Whether running statistics of its frozen part went on moving."""
    if not (experiment.statistics and _lacks(fork, STOPPED_STATISTICS)):
        return False
    manifest, params = fork.manifest(), experiment.shapes["params"]
    groups = experiment.study.model.groups
    pieces = manifest.frozen_leaves or leaves_of_layer(groups, params, manifest.frozen)
    frozen = {piece.partition("@")[0] for piece in pieces}
    free = [name for name, leaf in trees.named_leaves(params).items() if is_free(leaf)]
    return any(frozen.issuperset(parameters_with(name, free)) for name in experiment.statistics)
