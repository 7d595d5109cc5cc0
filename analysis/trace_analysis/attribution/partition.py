"""The parts that a change is divided among, as masks over the leaves of the variables.

One set of them is a partition: the blocks, the embedding, the head, the norms and what remains, or
else the layers of a model that has no blocks. Heads lie within those, and layers and components
such as `feed_forward` join several.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.models.model import Variables
from trace_jax.models.parts import Groups, Part, Shape, blocks_of, parts_of

# By leaf, booleans that broadcast to it. Only the axes along which it is divided are longer than 1.
Mask = dict[str, np.ndarray]
DISCRETE = "discrete"
_BESIDE_BLOCKS = ("embedding", "head", "norm")


class Region(NamedTuple):
    kind: str  # as in `findings.parts.PartRow`
    mask: Mask
    within: str = ""


class Regions(NamedTuple):
    """By names, none of which is used twice."""

    partition: dict[str, Region]
    inner: dict[str, Region]  # heads, and the keys and values that they share
    joined: dict[str, Region]

    @property
    def every(self) -> dict[str, Region]:
        return self.partition | self.inner | self.joined


def union(masks: Iterable[Mask]) -> Mask:
    joined: Mask = {}
    for mask in masks:
        joined |= {leaf: joined.get(leaf, False) | inside for leaf, inside in mask.items()}
    return joined


def common(mask: Mask, other: Mask) -> Mask:
    both = {leaf: mask[leaf] & other[leaf] for leaf in mask if leaf in other}
    return {leaf: inside for leaf, inside in both.items() if inside.any()}


def _less(mask: Mask, other: Mask) -> Mask:
    return common(mask, {leaf: np.logical_not(other.get(leaf, False)) for leaf in mask})


def _mask_of(part: Part, leaves: Mapping[str, tuple[str, Shape]]) -> Mask:
    """`leaves` has, for each of the parameters, its name among the variables and its shape."""
    masks = []
    for _, leaf, selection in part:
        name, shape = leaves[leaf]
        divided = [axis for axis, index in enumerate(selection) if index != slice(None)]
        inside = np.zeros([size if axis in divided else 1 for axis, size in enumerate(shape)], bool)
        inside[selection] = True
        masks.append({name: inside})
    return union(masks)


def _whole(leaves: Mapping[str, np.ndarray], names: Iterable[str]) -> Mask:
    return {name: np.ones([1] * np.ndim(leaves[name]), bool) for name in names}


def regions_of(groups: Groups, variables: Variables, discrete: Collection[str]) -> Regions:
    """The `discrete` leaves, which have no values between two of theirs, are a part of their own.

    So is each collection beside the parameters, such as running statistics.
    """
    params, every = variables["params"], trees.named_leaves(variables)
    names = zip(trees.named_leaves(params), trees.named_leaves({"params": params}), strict=True)
    leaves = {leaf: (name, np.shape(every[name])) for leaf, name in names}
    jumping = _whole(every, discrete)

    def of(kind: str) -> dict[str, Region]:
        parts = blocks_of(groups, params) if kind == "block" else parts_of(groups, kind, params)
        return {
            name or "params": Region(kind, _less(_mask_of(part, leaves), jumping))
            for name, part in parts.items()
        }

    layers, components, blocks = of("layer"), of("component"), of("block")
    partition = _partition(blocks, components) if blocks else dict(layers)
    for collection in sorted(variables.keys() - {"params"}):
        own = trees.named_leaves({collection: variables[collection]})
        partition[collection] = Region("state", _less(_whole(every, own), jumping))
    partition[DISCRETE] = Region("state", jumping)
    partition = {name: region for name, region in partition.items() if region.mask}
    holder = functools.partial(_holder, partition)
    inner = {
        name: region._replace(within=holder(region.mask))
        for name, region in (of("head") | of("key_value")).items()
        if region.mask and name not in partition
    }
    joined = {
        name: region
        for name, region in (layers | components if blocks else {}).items()
        if name not in partition and name not in inner
    }
    return Regions(partition, inner, joined)


def _holder(partition: Mapping[str, Region], mask: Mask) -> str:
    return next(name for name, region in partition.items() if common(mask, region.mask))


def _partition(blocks: Mapping[str, Region], components: Mapping[str, Region]) -> dict[str, Region]:
    """Weights that a model declares in several of these belong to the first."""
    named = {name: components[name] for name in _BESIDE_BLOCKS if name in components}
    named["other"] = Region("component", union(region.mask for region in components.values()))
    partition: dict[str, Region] = {}
    taken: Mask = {}
    for name, region in (*blocks.items(), *named.items()):
        if name not in partition:
            partition[name] = region._replace(mask=_less(region.mask, taken))
            taken = union([taken, region.mask])
    return partition
