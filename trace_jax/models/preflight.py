"""Checks of a user's model that take seconds, before work that takes hours."""

import functools
import re
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import numpy as np

from trace_jax import devices, trees
from trace_jax.batches.layout import Batch
from trace_jax.errors import NotFinite, TraceError, first_line, require
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.layout import for_measuring, resized
from trace_jax.models.model import (
    Model,
    Variables,
    cross_entropy,
    described,
    is_packed,
    logits_in,
    required_logits,
)
from trace_jax.models.parts import parts_of
from trace_jax.trees import is_free

_EVAL_MODE = "Put it in evaluation mode, as with from_linen(..., eval_kwargs={'train': False})."
_MIXES = "An example's loss depends on the other examples' targets or inputs, or on their number."
# More than another size of batch changes an output: of the part in which examples differ, where
# rounding adds up through the layers, and of any offset that they share.
_ROUNDING, _OFFSET_ROUNDING = 1e-3, 1e-5
Forward = Callable[[Any], Any]  # inputs to outputs


def _output_shapes(model: Model, variables: Variables, inputs: Any) -> Any:
    try:
        result = jax.eval_shape(lambda v, x: model.apply(v, x, None), variables, inputs)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        cause = first_line(error)
        raise TraceError(f"The model is in training mode ({cause}). {_EVAL_MODE}") from error
    except jax.errors.JAXTypeError as error:
        cause = first_line(error)
        raise TraceError(
            f"The model cannot be traced ({cause}). Use jax.numpy throughout."
        ) from error
    except TypeError as error:
        if not re.search("missing .* argument|unexpected keyword", str(error)):
            raise
        raise TraceError(
            f"The model cannot be called with the task's inputs ({first_line(error)}). Make them "
            "a dict of its arrays by argument name, and give other arguments as eval_kwargs."
        ) from error
    require(
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict),
        "apply must return (outputs, hidden states by name). trace_jax.from_function "
        "adds the second.",
    )
    return result[0]


def _check_shapes(model: Model, variables: Variables, batch: Batch, classes: int) -> None:
    outputs, wanted = _output_shapes(model, variables, batch.inputs), batch.weights.shape
    if model.criterion is cross_entropy:
        shape = required_logits(outputs, wanted).shape
        require(
            shape[:-1] == wanted == batch.targets.shape and shape[-1] >= classes > 0,
            f"The outputs have shape {shape}, and cross-entropy on these targets needs "
            f"logits of shape {(*wanted, classes or 'classes')}. Change the model's "
            "head or the task's targets, or give the model another criterion.",
        )
        require(
            shape[-1] > 1,
            "The model has one logit, so its cross-entropy is always 0. Give it a criterion, such "
            "as optax.sigmoid_binary_cross_entropy.",
        )
    try:
        losses = jax.eval_shape(model.criterion, outputs, batch.targets)
    except (TypeError, ValueError) as error:
        raise TraceError(
            f"The criterion fails on outputs {described(outputs)} and targets "
            f"{list(batch.targets.shape)} ({first_line(error)}). Match it to those shapes."
        ) from error
    require(
        losses.shape == wanted,
        f"The criterion returns shape {losses.shape} for outputs {described(outputs)} and targets "
        f"{list(batch.targets.shape)}. Return one loss for each weight, {wanted}, with no mean.",
    )


def _differ(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    for a, b in ((np.asarray(a, complex), np.asarray(b, complex)) for a, b in pairs):
        floor = 1e-5 * np.abs(a[np.isfinite(a)]).max(initial=0)
        if not np.allclose(a, b, rtol=1e-5, atol=floor, equal_nan=True):
            return True
    return False


def _predicts_next_token(tokens: np.ndarray, batch: Batch) -> bool:
    targets = np.asarray(batch.targets)
    if tokens.ndim != 2 or tokens.shape != targets.shape or batch.weights.ndim != 2:
        return False
    scored = (np.asarray(batch.weights)[:, :-1] > 0) & np.asarray(batch.real)[:, 1:]
    return bool(scored.any() and np.all((targets[:, :-1] == tokens[:, 1:])[scored]))


def _token_leaves(model: Model, batch: Batch) -> list[str]:
    """The inputs whose later positions no output may see."""
    leaves = {name: np.asarray(leaf) for name, leaf in trees.named_leaves(batch.inputs).items()}
    if is_packed(model) or model.causal is False:
        return []
    shifted = [name for name, leaf in leaves.items() if _predicts_next_token(leaf, batch)]
    return shifted or [name for name in leaves if model.causal and len(leaves) == 1]


def _check_causal(forward: Forward, batch: Batch, leaf: str) -> None:
    """Padding is left as it is, and its outputs may be anything."""
    leaves = trees.named_leaves(batch.inputs)
    tokens = np.asarray(leaves[leaf])
    real = np.asarray(batch.real) if batch.real.ndim == 2 else np.ones(tokens.shape[:2], bool)
    low, high, place = tokens[real].min(), tokens[real].max(), real.cumsum(1) - 1

    def scores(tokens: np.ndarray) -> np.ndarray:
        outputs = forward(trees.with_leaves(batch.inputs, leaves | {leaf: tokens}))
        logits = logits_in(outputs, real.shape)
        chosen = np.asarray(jax.tree.leaves(outputs)[0] if logits is None else logits)
        return np.where(np.isfinite(chosen), chosen, 0)

    before, length = scores(tokens), int(real.sum(1).max())
    for cut in sorted({1, length // 2, length - 1} - {0}):
        changed, later = tokens.copy(), real & (place >= cut)
        changed[later] = np.where(tokens[later] == high, low, high)
        moved = np.abs(scores(changed) - before)[real & ~later].max()
        require(
            moved <= 1e-5 * np.abs(before[real]).max(),
            f"The model sees the future: changing the tokens from position {cut} on moved earlier "
            f"outputs by {moved:.2g}. Make its attention mask causal, or pass causal=False if this "
            "is meant.",
        )


def _unzeroed(variables: Variables) -> Variables:
    """Weights that start at zero, as a head's may, would hide all that comes before them."""
    random = np.random.default_rng(0)

    def filled(leaf: Any) -> Any:
        if not is_free(leaf) or np.asarray(leaf).any():
            return leaf
        return random.uniform(0, 0.1, np.shape(leaf)).astype(leaf.dtype)

    return {**variables, "params": jax.tree.map(filled, variables["params"])}


def _jittered(outputs: Any) -> Any:
    """Moved by more than rounding would move them."""
    random = np.random.default_rng(0)

    def moved(leaf: np.ndarray) -> np.ndarray:
        if not is_free(leaf):
            return leaf
        wide = np.atleast_1d(leaf).astype(complex if leaf.dtype.kind == "c" else float)
        finite = np.where(np.isfinite(wide), wide, 0)
        size, spread = np.abs(finite), np.abs(finite - finite[:1]).max(0, initial=0)
        doubt = _ROUNDING * np.minimum(size, spread) + _OFFSET_ROUNDING * size
        noise = doubt * random.standard_normal(wide.shape)
        return (wide + noise).reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(moved, jax.device_get(outputs))


def _check_independent(model: Model, forward: Forward, batch: Batch) -> None:
    """Each example's loss must be the same in a batch of another size, of copies of itself.

    Signals deal the examples into batches as they need, and their errors count examples.
    """
    outputs, targets = forward(batch.inputs), np.asarray(batch.targets)
    criterion, scored = jax.jit(model.criterion), np.asarray(batch.weights) > 0
    losses = np.asarray(criterion(outputs, targets))
    rounding = np.abs(criterion(_jittered(outputs), targets) - losses) + 1e-5 * np.abs(losses)
    allowed = np.asarray(rounding)[scored & np.isfinite(rounding)].max(initial=0)

    def moves(example: int, now: Any) -> bool:
        same = np.isclose(now, losses[example], rtol=0, atol=allowed, equal_nan=True)
        return bool(np.any(~same & scored[example]))

    def among_copies(example: int) -> jax.Array:
        copies = trees.take(batch, np.full(len(targets) + 1, example))
        return criterion(forward(copies.inputs), copies.targets)

    # So few examples may all have one target.
    others = targets / 2 + 0.3 if targets.dtype.kind == "f" else targets == 0
    changed = np.concatenate([targets[:1], others[1:].astype(targets.dtype)])
    if not moves(0, criterion(outputs, changed)[0]) and not any(
        moves(example, among_copies(example)) for example in range(len(targets))
    ):
        return
    shapes = {np.shape(leaf) for leaf in jax.tree.leaves(outputs)}
    has_column = targets.shape[-1:] == (1,) and targets.shape[:-1] in shapes
    require(
        not has_column and (*targets.shape, 1) not in shapes,
        f"{_MIXES} The outputs have shape {described(outputs)} and the targets "
        f"{list(targets.shape)}, so a criterion broadcasts them, and compares each output with "
        "every example's target. Give both the same shape.",
    )
    raise TraceError(
        f"{_MIXES} Use running statistics in place of the batch's, and check that no layer or "
        "criterion works along the axis of examples or divides by their number. Where examples "
        "are meant to be compared, as in a contrastive loss, make each group of them one example."
    )


@full_precision
def preflight(
    model: Model, variables: Variables, batch: Batch, classes: int = 0, padded_to: int = 0
) -> tuple[Model, list[str]]:
    """Raise `TraceError`, saying what to change, unless the model can be measured on `batch`.

    Checks groups, shapes, determinism, causality, and that examples do not affect each other.
    Returns the model in the form that signals read, and any caveats. `padded_to` is the length of
    examples that have padding and one target each.
    """
    require(
        isinstance(variables, dict) and "params" in variables,
        "Variables must be a dict with the key 'params'. Pass {'params': your_parameters}.",
    )
    require(
        any(map(is_free, jax.tree.leaves(variables["params"]))),
        "The parameters hold no floating-point array. Give the weights as floats.",
    )
    for kind in model.groups:
        parts_of(model.groups, kind, variables["params"])
    _check_shapes(model, variables, batch, classes)
    caveats: list[str] = []
    if not is_packed(model):
        # One size may equal another axis by chance, and so let a wrong order of axes pass.
        _check_shapes(model, variables, resized(batch, len(batch.weights) + 1), classes)
        model, caveats = for_measuring(model, variables, batch, padded_to)
    variables = jax.device_put(variables, devices.home_of(variables))

    # Each is traced afresh, so that randomness on the Python side shows.
    def compiled() -> Callable[[Variables, Any], Any]:
        return jax.jit(lambda v, x: model.apply(v, x, None)[0])

    apply = compiled()
    forward = functools.partial(apply, variables)
    outputs = forward(batch.inputs)
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(outputs)):
        raise NotFinite(
            "The model's outputs are not finite. Check its weights, that no id or position is "
            "beyond its tables (--tokenizer, --window), and that no position, even of padding, has "
            "all of its attention masked with -inf."
        )
    require(
        not _differ(outputs, compiled()(variables, batch.inputs)),
        f"The model gives different outputs for the same input, as dropout does. {_EVAL_MODE}",
    )
    for leaf in _token_leaves(model, batch):
        _check_causal(forward, batch, leaf)
    if not is_packed(model):
        _check_independent(model, functools.partial(apply, _unzeroed(variables)), batch)
    return model, caveats
