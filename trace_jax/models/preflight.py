"""Checks of a user's model that take seconds, before work that takes hours."""

import flax.errors
import jax
import numpy as np

from trace_jax.batches.packing import Batch
from trace_jax.errors import TraceError, require
from trace_jax.estimators import full_precision
from trace_jax.estimators.derivative_check import check_second_derivative
from trace_jax.models.groups import owners_of
from trace_jax.models.model import Model, Variables, cross_entropy, is_packed

_EVAL_MODE = "Put it in evaluation mode, as with from_linen(..., eval_kwargs={'train': False})."


def _check_shapes(model: Model, variables: Variables, batch: Batch, classes: int) -> None:
    try:
        result = jax.eval_shape(lambda v, x: model.apply(v, x, None), variables, batch.inputs)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        cause = str(error).partition(" (http")[0]
        raise TraceError(f"The model is in training mode ({cause}). {_EVAL_MODE}") from error
    except jax.errors.JAXTypeError as error:
        cause = str(error).partition("\n")[0]
        raise TraceError(
            f"The model cannot be traced ({cause}). Use jax.numpy throughout."
        ) from error
    require(
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict),
        "apply must return (outputs, hidden states by name). trace_jax.from_function "
        "adds the second.",
    )
    outputs, hidden = result
    if model.criterion is cross_entropy:
        require(
            outputs.shape[:-1] == batch.weights.shape and outputs.shape[-1] >= classes > 0,
            f"The outputs have shape {outputs.shape}, and cross-entropy on these targets needs "
            f"logits of shape {(*batch.weights.shape, classes or 'classes')}. Change the model's "
            "head or the task's targets, or give the model another criterion.",
        )
    losses = jax.eval_shape(model.criterion, outputs, batch.targets)
    require(
        losses.shape == batch.weights.shape,
        f"The criterion returns shape {losses.shape}. Return one loss for each weight, "
        f"{batch.weights.shape}, with no mean.",
    )
    for name, state in hidden.items():
        require(
            state.shape[: batch.real.ndim] == batch.real.shape and state.ndim > batch.real.ndim,
            f"The hidden state {name!r} has shape {state.shape}. It must start with "
            f"{batch.real.shape} and end with its features; choose another, or reshape it.",
        )


def _predicts_next_token(batch: Batch) -> bool:
    inputs, targets = np.asarray(batch.inputs), np.asarray(batch.targets)
    if inputs.ndim != 2 or inputs.shape != targets.shape:
        return False
    scored = (np.asarray(batch.weights)[:, :-1] > 0) & np.asarray(batch.real)[:, 1:]
    return bool(scored.any() and np.all((targets[:, :-1] == inputs[:, 1:])[scored]))


def _check_causal(model: Model, variables: Variables, batch: Batch) -> None:
    inputs = np.asarray(batch.inputs)
    forward = jax.jit(lambda v, x: model.apply(v, x, None)[0])
    before, length = np.asarray(forward(variables, inputs)), inputs.shape[1]
    for cut in sorted({1, length // 2, length - 1} - {0}):
        changed = inputs.copy()
        changed[:, cut:] = np.where(inputs[:, cut:] == inputs.max(), inputs.min(), inputs.max())
        moved = np.abs(np.asarray(forward(variables, changed)) - before)[:, :cut].max()
        require(
            moved <= 1e-5 * np.abs(before).max(),
            f"The model sees the future: changing the tokens from position {cut} on moved earlier "
            f"outputs by {moved:.2g}. Make its attention mask causal, or pass causal=False if this "
            "is meant.",
        )


@full_precision
def preflight(model: Model, variables: Variables, batch: Batch, classes: int = 0) -> list[str]:
    """Raise `TraceError`, saying what to change, unless the model can be measured on `batch`.

    Checks groups, shapes, determinism, causality and one Hessian-vector product. Returns caveats.
    """
    require(
        isinstance(variables, dict) and "params" in variables,
        "Variables must be a dict with the key 'params'. Pass {'params': your_parameters}.",
    )
    for kind in model.groups:
        owners_of(model.groups, kind, variables["params"])
    _check_shapes(model, variables, batch, classes)
    variables = jax.device_put(variables)
    # Each call is traced afresh, so that randomness on the Python side shows.
    first, second = (
        jax.jit(lambda v: model.apply(v, batch.inputs, None)[0])(variables) for _ in "12"
    )
    require(np.isfinite(first).all(), "The model's outputs are not finite. Check its weights.")
    require(
        np.allclose(first, second, rtol=1e-5, atol=1e-6),
        f"The model gives different outputs for the same input, as dropout does. {_EVAL_MODE}",
    )
    if not is_packed(model) and (
        _predicts_next_token(batch) if model.causal is None else model.causal
    ):
        _check_causal(model, variables, batch)

    @jax.jit
    def loss(params: Variables) -> jax.Array:
        total, weight = model.loss({**variables, "params": params}, batch)
        return total / weight

    if check_second_derivative(loss, variables["params"]):
        return []
    return ["Finite differences were too noisy to confirm this model's Hessian-vector products."]
