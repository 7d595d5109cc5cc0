"""What the weights say about which of an optimiser's numbered states belongs to which parameter.

Shapes cannot tell two layers apart. But Adam's momentum is the way that a matrix has lately moved,
so it resembles that matrix's change between two checkpoints more than it does another's.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from trace_jax.models.model import Variables
from trace_jax.models.state_dict import StateDict

_SIDE = 256  # of the sample of a matrix that is compared
_DECISIVE = 4  # in standard deviations, beyond what the search for another order finds by chance


class Witness(NamedTuple):
    variables: Variables  # at the optimiser's step
    span: tuple[Variables, Variables] | None = None  # earlier and later ones, with those at one end


def is_misplaced(scores: Iterable[np.ndarray]) -> bool:
    """Whether another pairing fits clearly better than that of each diagonal.

    Each square holds how well each row fits each column, in standard deviations of chance.
    """
    gain = 0.0
    for square in scores:
        by_chance = 1 + np.sqrt(2 * np.log(len(square)))
        # Related tensors fit each other too, so one that fits half as well as any is in its place.
        gains = square - by_chance - 2 * np.abs(square.diagonal())[:, None]
        np.fill_diagonal(gains, 0)
        gain += gains[scipy.optimize.linear_sum_assignment(gains, maximize=True)].sum()
    return gain > _DECISIVE


def _sample(array: np.ndarray) -> np.ndarray:
    """A matrix of evenly spread rows and columns."""
    matrix = array.reshape(len(array), -1)
    rows, columns = (-(-size // _SIDE) for size in matrix.shape)
    return matrix[::rows, ::columns].astype(np.float64)


def _resemblance(changes: Sequence[np.ndarray], updates: Sequence[np.ndarray]) -> np.ndarray:
    """[change, update]: their product, over its spread if their rows or columns were shuffled."""

    def products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first.reshape(len(first), -1) @ second.reshape(len(second), -1).T

    a, b = (x - x.mean((1, 2), keepdims=True) for x in map(np.stack, (changes, updates)))
    variance = np.maximum(
        products(a.mT @ a, b.mT @ b) / a.shape[1], products(a @ a.mT, b @ b.mT) / a.shape[2]
    )
    return np.nan_to_num(products(a, b) / np.sqrt(np.where(variance > 0, variance, np.inf)))


def contradicts(witness: Witness, states: Mapping[str, Any], spec: StateDict) -> bool:
    """Whether the weights show that some of Adam's states are not under their own names."""
    momentum = {name: state["exp_avg"] for name, state in states.items()}
    if spec.has_mixed_layers and spec.has_mixed_layers(witness.variables, spec.assemble(momentum)):
        return True
    if witness.span is None:
        return False
    # Vectors are left out: the biases of one residual stream all move much alike.
    alike = collections.defaultdict(list)
    for name, shape in spec.parameters.items():
        if len(shape) > 1 and all(shape):
            alike[shape].append(name)
    before, after = map(spec.take_apart, witness.span)

    def update(name: str) -> np.ndarray:
        scale = np.sqrt(_sample(states[name]["exp_avg_sq"]))
        return -_sample(momentum[name]) / np.where(scale > 0, scale, 1)

    return is_misplaced(
        _resemblance([_sample(after[n]) - _sample(before[n]) for n in names], [*map(update, names)])
        for names in alike.values()
        if len(names) > 1
    )
