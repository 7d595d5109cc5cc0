"""The local learning coefficient: how many parameters the loss effectively uses at a checkpoint."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.built_in import _langevin
from trace_analysis.signals.built_in._langevin import CoefficientSettings
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Batch, Model
from trace_jax.estimators import learning_coefficient as sgld
from trace_jax.models.model import Variables


def _prepare(study: Study, settings: CoefficientSettings) -> tuple[Batch, Any]:
    batches = study.batches("train", settings.examples, tokens=settings.batch_tokens)
    return batches, (settings, _langevin.step_size_for(study, batches, settings))


def _measure(
    model: Model, variables: Variables, batches: Batch, context: Any, key: jax.Array
) -> list[Reading]:
    settings, step_size = context
    result = sgld.learning_coefficient(
        functools.partial(_langevin.minibatch_loss, model, variables, batches),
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
        _langevin.UNMIXED: result.r_hat > sgld.MAX_R_HAT,
        _langevin.NEGATIVE: result.value < 0,
        "the step size had to be cut here": result.step_size < step_size,
    }
    diverged = _langevin.DIVERGED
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
        anchors=_langevin.calibration_steps,
        plots=[plot],
        watch=[Watch("Learning coefficient", "llc", "train")],
        version="2",
    )
