"""Each weight array as matrices, told from how the model uses it and never from its shape."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.models.model import Model, Variables
from trace_jax.tracing.axes import Source, follow_axes

_VECTORS = ("bias", "scale")  # these may have several axes, one for the heads


class Kernel(NamedTuple):
    """An array's axes. It holds a matrix for each index of those that are on neither side."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


NO_MATRIX = Kernel((), ())


def _by_leaf(found: frozenset[Source] | set[Source]) -> dict[str, set[int]]:
    axes = collections.defaultdict(set)
    for source in found:
        if source.kind == "weight":
            axes[source.leaf].add(source.axis)
    return axes


def kernels_of(model: Model, like: Variables, inputs: Any) -> dict[str, Kernel | None]:
    """By leaf of the parameters. None where no use tells its sides, or two uses disagree."""
    _, uses = follow_axes(lambda variables, x: model.apply(variables, x, None)[0], like, inputs)
    seen, indexed = collections.defaultdict(set), _by_leaf(uses.indexed)
    one_sided = collections.defaultdict(list)
    for product in uses.products:
        summed, kept, shared = map(_by_leaf, (product.summed, product.kept, product.shared))
        both = summed.keys() & kept.keys()
        for leaf in summed.keys() ^ kept.keys():
            one_sided[leaf].append(summed[leaf] | kept[leaf] | shared[leaf])
        for leaf in both:
            if not summed[leaf] & kept[leaf] and not shared[leaf] & (summed[leaf] | kept[leaf]):
                # A matrix has the singular values of its transpose, as which it may be used too.
                sides = sorted(tuple(sorted(side[leaf])) for side in (summed, kept))
                seen[leaf].add(Kernel(*sides))

    def kernel(leaf: str, shape: tuple[int, ...]) -> Kernel | None:
        if len(seen[leaf]) == 1:
            return next(iter(seen[leaf]))
        own = [axis for axis, size in enumerate(shape) if size > 1 and axis not in indexed[leaf]]
        # An axis of length 1 has no source, so a product with one output shows only its inputs.
        is_vector = 1 in shape and any(side.issuperset(own) for side in one_sided[leaf])
        is_vector |= trees.name_parts(leaf)[-1].endswith(_VECTORS)
        if len(own) < 2 or (is_vector and not seen[leaf]):
            return NO_MATRIX
        return Kernel((own[0],), (own[1],)) if len(own) == 2 else None

    leaves = trees.named_leaves({"params": like["params"]})
    names = trees.named_leaves(like["params"])
    return {
        name: kernel(leaf, np.shape(leaves[leaf])) for name, leaf in zip(names, leaves, strict=True)
    }


def matrices_of(array: np.ndarray, kernel: Kernel) -> np.ndarray:
    """[count, rows, columns], of the array or of a slice that keeps its axes. Vectors give none."""
    rows, columns = (math.prod(array.shape[axis] for axis in side) for side in kernel)
    if min(rows, columns) < 2:
        return np.zeros((0, 1, 1))
    sides = [*kernel.rows, *kernel.columns]
    return np.moveaxis(array, sides, range(-len(sides), 0)).reshape(-1, rows, columns)
