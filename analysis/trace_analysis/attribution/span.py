"""The weights at the two ends of a change, and the models that lie between them."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.attribution.partition import Mask, common, regions_of, union
from trace_analysis.attribution.score import Leaves
from trace_jax import devices, trees
from trace_jax.models.model import Variables
from trace_jax.models.parts import Groups, Shape

_COPIES = 7  # both ends, a point between them, two gradients, and room to work


def _axes_within(cells: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(cells) if size == 1)


@jax.jit
def _between(start: jax.Array, end: jax.Array, progress: float) -> jax.Array:
    return start + progress * (end - start)


@functools.partial(jax.jit, static_argnums=3)
def _cell_slopes(gradient: jax.Array, start: jax.Array, end: jax.Array, cells: Shape) -> jax.Array:
    terms = gradient * trees.free_part(end - start)
    terms = terms.sum(0) if jnp.iscomplexobj(start) else terms
    return terms.sum(_axes_within(cells), keepdims=True)


class Span:
    """A leaf's cells are the smallest pieces into which the parts divide it.

    The ends stay on the host if the device has no room for them. It then holds one copy of the
    weights, and a few leaves besides.
    """

    def __init__(self, groups: Groups, before: Variables, after: Variables) -> None:
        start, end = trees.named_leaves(before), trees.named_leaves(after)
        moved = [n for n in end if not trees.is_key(end[n]) and np.any(start[n] != end[n])]
        self.smooth = [
            name
            for name in moved
            if trees.is_free(end[name]) and all(np.isfinite(x[name]).all() for x in (start, end))
        ]
        self.regions = regions_of(groups, after, [n for n in moved if n not in self.smooth])
        masks = {name: region.mask for name, region in self.regions.every.items()}
        self._cells = {leaf: inside.shape for leaf, inside in union(masks.values()).items()}
        changed = {
            name: np.any(start[name] != end[name], _axes_within(self._cells[name]), keepdims=True)
            for name in moved
        }
        self.sizes = {
            name: round(sum(inside.mean() * np.size(end[leaf]) for leaf, inside in mask.items()))
            for name, mask in masks.items()
        }
        # Of the parts that moved, the cells that did.
        self.moved = {name: own for name, mask in masks.items() if (own := common(mask, changed))}
        self._like, ends = jax.tree.map(lambda _: 0, after), ({n: start[n] for n in moved}, end)
        fits = _COPIES * trees.size_in_bytes(trees.without_keys(after)) < devices.free_memory()
        self._end: Leaves
        start, self._end = jax.device_put(ends) if fits else ends
        self._start = self._end | start

    def _mixed(self, base: Leaves, donor: Leaves, parts: Iterable[str]) -> Leaves:
        mask: Mask = union(self.moved.get(part, {}) for part in parts)
        return base | {
            leaf: donor[leaf]
            if inside.all()
            else jnp.where(np.broadcast_to(inside, self._cells[leaf]), donor[leaf], base[leaf])
            for leaf, inside in mask.items()
        }

    def undone(self, parts: Iterable[str]) -> Variables:
        """The end, with these parts as they were at the start."""
        return trees.with_leaves(self._like, self._mixed(self._end, self._start, parts))

    def done(self, parts: Iterable[str]) -> Variables:
        """The start, with these parts as they are at the end."""
        return trees.with_leaves(self._like, self._mixed(self._start, self._end, parts))

    def at(self, progress: float) -> Variables:
        """On the straight path, from 0 to 1. Discrete leaves are as at the end all the way."""
        moving = {n: _between(self._start[n], self._end[n], progress) for n in self.smooth}
        return jax.device_put(trees.with_leaves(self._like, self._end | moving))

    def cell_slopes(self, leaf: str, gradient: jax.Array) -> jax.Array:
        """Each cell's term of a leaf's gradient times the whole move."""
        return _cell_slopes(gradient, self._start[leaf], self._end[leaf], self._cells[leaf])

    def slopes(self, cells: Leaves) -> np.ndarray:
        """For each part that `moved`, the sum of its `cell_slopes`."""
        return np.array(
            [
                sum(np.sum(cells[x], dtype=float, where=mask[x]) for x in mask if x in cells)
                for mask in self.moved.values()
            ],
            float,
        )
