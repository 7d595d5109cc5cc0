"""What the learning coefficients share: their settings, and one step size for a trajectory."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from trace_analysis.signals.signal import evenly_spread
from trace_analysis.signals.study import Study
from trace_jax import Batch, Model
from trace_jax.estimators import learning_coefficient as sgld
from trace_jax.models.model import Variables
from trace_jax.settings import Settings, setting
from trace_jax.trees import Tree

_CALIBRATION_CHECKPOINTS = 5
UNMIXED = "the chains disagree or still drift: raise steps or localisation"
NEGATIVE = "negative: the checkpoint is not near a minimum"
DIVERGED = "the chains diverged: lower step_size or n_beta"


@dataclasses.dataclass(frozen=True)
class CoefficientSettings(Settings):
    examples: int = setting(2048, "Training examples that minibatches are drawn from.", least=1)
    batch_tokens: int = setting(512, "Tokens in a minibatch.", least=1)
    n_beta: float = setting(30.0, "Inverse temperature times the number of examples.", above=0)
    localisation: float = setting(300.0, "Strength of the pull back to the checkpoint.", above=0)
    chains: int = setting(4, "Chains.", least=2)
    steps: int = setting(200, "Steps of a chain; the first half is discarded.", least=8)
    step_size: float = setting(0.0, "0 calibrates one size for the whole trajectory.", least=0)


def minibatch_loss(
    model: Model, variables: Variables, batches: Batch, params: Tree, batch: Batch
) -> jax.Array:
    # Over the mean weight of a batch, not its own, so that the minibatch gradient is unbiased.
    total, _ = model.loss({**variables, "params": params}, batch)
    return total * len(batches.weights) / batches.weights.sum()


def calibration_steps(steps: Sequence[int], settings: CoefficientSettings) -> list[int]:
    count = 0 if settings.step_size else _CALIBRATION_CHECKPOINTS
    return evenly_spread(steps, count)


def step_size_for(study: Study, batches: Batch, settings: CoefficientSettings) -> np.ndarray:
    """One step size serves all checkpoints: a change of size would pass for a change of value."""

    @jax.jit
    def calibrate(variables: Variables, batches: Batch) -> jax.Array:
        return sgld.calibrate_step(
            functools.partial(minibatch_loss, study.model, variables, batches),
            variables["params"],
            batches,
            key=jax.random.key(0),
            n_beta=settings.n_beta,
            localisation=settings.localisation,
        )

    sizes = [calibrate(load(), batches) for load in study.anchors.values()]
    return np.asarray(settings.step_size or np.nanmin(sizes), np.float32)
