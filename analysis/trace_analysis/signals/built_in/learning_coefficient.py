"""The local learning coefficient: how many parameters the loss effectively uses at a checkpoint."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal, evenly_spread
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Batch, Model
from trace_jax.estimators import learning_coefficient as sgld
from trace_jax.models.model import Variables
from trace_jax.settings import Settings, setting
from trace_jax.trees import Tree

_CALIBRATION_CHECKPOINTS = 5


@dataclasses.dataclass(frozen=True)
class CoefficientSettings(Settings):
    examples: int = setting(2048, "Training examples that minibatches are drawn from.", least=1)
    batch_tokens: int = setting(512, "Tokens in a minibatch.", least=1)
    n_beta: float = setting(30.0, "Inverse temperature times the number of examples.", above=0)
    localisation: float = setting(300.0, "Strength of the pull back to the checkpoint.", above=0)
    chains: int = setting(4, "Chains.", least=2)
    steps: int = setting(200, "Steps of a chain; the first half is discarded.", least=8)
    step_size: float = setting(0.0, "0 calibrates one size for the whole trajectory.", least=0)


def _loss(
    model: Model, variables: Variables, batches: Batch, params: Tree, batch: Batch
) -> jax.Array:
    # Over the mean weight of a batch, not its own, so that the minibatch gradient is unbiased.
    total, _ = model.loss({**variables, "params": params}, batch)
    return total * len(batches.weights) / batches.weights.sum()


def _anchors(steps: Sequence[int], settings: CoefficientSettings) -> list[int]:
    count = 0 if settings.step_size else _CALIBRATION_CHECKPOINTS
    return evenly_spread(steps, count)


def _prepare(study: Study, settings: CoefficientSettings) -> tuple[Batch, Any]:
    """One step size serves all checkpoints: a change of size would pass for a change of value."""
    batches = study.batches("train", settings.examples, tokens=settings.batch_tokens)

    @jax.jit
    def calibrate(variables: Variables, batches: Batch) -> jax.Array:
        return sgld.calibrate_step(
            functools.partial(_loss, study.model, variables, batches),
            variables["params"],
            batches,
            key=jax.random.key(0),
            n_beta=settings.n_beta,
            localisation=settings.localisation,
        )

    sizes = [calibrate(load(), batches) for load in study.anchors.values()]
    return batches, (settings, np.asarray(settings.step_size or np.nanmin(sizes), np.float32))


def _measure(
    model: Model, variables: Variables, batches: Batch, context: Any, key: jax.Array
) -> list[Reading]:
    settings, step_size = context
    result = sgld.learning_coefficient(
        functools.partial(_loss, model, variables, batches),
        variables["params"],
        jax.tree.map(jnp.asarray, batches),
        key=key,
        n_beta=settings.n_beta,
        localisation=settings.localisation,
        chains=settings.chains,
        steps=settings.steps,
        step_size=step_size,
    )
    flags = {
        "the chains disagree or still drift: raise steps or localisation": result.r_hat
        > sgld.MAX_R_HAT,
        "negative: the checkpoint is not near a minimum": result.value < 0,
        "the step size had to be cut here": result.step_size < step_size,
    }
    diverged = "the chains diverged: lower step_size or n_beta"
    return [
        Reading("llc", result.value, result.stderr, flags=flags, split="train", undefined=diverged),
        Reading("r_hat", result.r_hat, split="train", undefined=diverged),
        Reading("step_size", result.step_size, split="train"),
    ]


def learning_coefficient(task: Task) -> Signal:
    """The local learning coefficient by SGLD. 800 gradients on 512 tokens each."""
    plot = Plot(
        "Local learning coefficient",
        ("llc", "r_hat"),
        caption=f"Compare it along a run, not across settings. An R-hat above {sgld.MAX_R_HAT} "
        "means that the chains have not mixed.",
        panels=("metric",),
    )
    return Signal(
        "learning_coefficient",
        _measure,
        settings=CoefficientSettings(),
        prepare=_prepare,
        vectorise=False,
        anchors=_anchors,
        plots=[plot],
        watch=[Watch("Learning coefficient", "llc", "train")],
    )
