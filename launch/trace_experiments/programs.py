"""A model's training and an optimiser's updates as programs, to compare with a folder's record."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from trace_analysis.replay.identity import PROBE_EXAMPLES
from trace_analysis.signals.study import Study, bounded_batch
from trace_jax import Batch
from trace_jax.computation import Program
from trace_jax.models.model import Variables, training_loss
from trace_jax.models.state_dict import starts_saved
from trace_jax.parameters import free_part, of_free_part
from trace_jax.training.statistics import beside_params, running_statistics
from trace_jax.training.updates import Updater
from trace_jax.trees import Tree

_TRIAL_COUNTS = np.array([0, 30, 1000, 30_000], np.int32)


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
