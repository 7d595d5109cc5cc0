"""Running statistics, such as BatchNorm's: the variables outside `params` that training changes.

A statistic belongs to the nearest module around it that has parameters, and stops with them.
"""

from collections.abc import Iterable

import jax
import numpy as np

from trace_jax import trees
from trace_jax.batches.layout import Batch
from trace_jax.models.model import Model, Variables, training_loss
from trace_jax.models.parts import KINDS, piece_shapes
from trace_jax.trees import Tree, is_free


def beside_params(variables: Variables) -> Variables:
    return {name: tree for name, tree in variables.items() if name != "params"}


def running_statistics(model: Model, like: Variables, batch: Batch) -> list[str]:
    """Their names, such as `batch_stats/norm/mean`. A constant, such as a mask, is none."""
    names: list[str] = []

    def note_changed(variables: Variables, batch: Batch) -> None:
        before = trees.named_leaves(variables)
        _, updated = training_loss(model, variables, batch, jax.random.key(0))
        names.extend(n for n, x in trees.named_leaves(updated).items() if x is not before[n])

    jax.eval_shape(note_changed, like, batch)
    return names


def parameters_with(statistic: str, parameters: Iterable[str]) -> list[str]:
    """Of `batch_stats/block/norm/mean`, those in `block/norm`, or else in `block`, or else all."""
    path, paths = trees.name_parts(statistic)[1:], {n: trees.name_parts(n) for n in parameters}
    for depth in range(len(path) - 1, -1, -1):
        # Linen's SpectralNorm lies beside the layer that it wraps, and names that layer's kernel.
        wrapped = [n for n, own in paths.items() if own == path[:depth] + path[depth + 1 : -1]]
        if found := wrapped or [n for n, own in paths.items() if own[:depth] == path[:depth]]:
            return found
    return list(paths)


def moving_statistics(model: Model, variables: Variables, trainable: Tree) -> Variables:
    """For the other collections, a mask like `trainable`. Stacked layers stop one by one."""
    if not (others := beside_params(variables)):
        return {}
    params, flags = trees.named_leaves(variables["params"]), trees.named_leaves(trainable)
    stacks = piece_shapes(model.groups, variables["params"], (*KINDS, "block"))
    free = [name for name, leaf in params.items() if is_free(leaf)]

    def mask(name: str, shape: tuple[int, ...]) -> np.ndarray:
        owners = parameters_with(name, free)
        stack = min((stacks[owner] for owner in owners), key=len)
        if any(own[: len(stack)] != stack for own in (shape, *(stacks[x] for x in owners))):
            stack = ()
        by_layer = np.zeros(stack, bool)
        for flag in (flags[owner] for owner in owners):
            by_layer |= flag.any(tuple(range(len(stack), flag.ndim)))
        return np.reshape(by_layer, stack + (1,) * (len(shape) - len(stack)))

    leaves = trees.named_leaves(others).items()
    return trees.with_leaves(others, {name: mask(name, np.shape(leaf)) for name, leaf in leaves})
