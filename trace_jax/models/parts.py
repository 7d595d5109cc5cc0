"""A model's parts as slices of its parameters: layers, components, blocks and heads.

A block is one layer's attention or feed-forward network. Layers and components each divide all the
parameters; blocks and heads are only those that the model declares.
"""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.models.groups import (
    DECLARABLE,
    KINDS,
    Groups,
    leaves_of_layer,
    leaves_under,
    owners_of,
)
from trace_jax.trees import Tree

JOINED = "+"  # between the names of parts that are taken together
_AXIS = r"(?:\d+|\d*:\d*)"


class Slice(NamedTuple):
    name: str  # such as `attention/kernel@:,0:16`
    leaf: str
    selection: tuple[int | slice, ...]


Part = list[Slice]


def _axis(text: str) -> int | slice:
    return (
        slice(*(int(end) if end else None for end in text.split(":"))) if ":" in text else int(text)
    )


def _slice(name: str) -> Slice:
    found = re.fullmatch(rf"(.*)@({_AXIS}(?:,{_AXIS})*)", name)
    if not found:
        return Slice(name, name, ())
    return Slice(name, found[1], tuple(map(_axis, found[2].split(","))))


def spans_of(selection: Iterable[int | slice]) -> list[slice]:
    """The same entries, with no axis dropped."""
    return [axis if isinstance(axis, slice) else slice(axis, axis + 1) for axis in selection]


def _lies_within(selection: Iterable[int | slice], shape: tuple[int, ...]) -> bool:
    spans = spans_of(selection)
    return len(spans) <= len(shape) and all(
        (span.start or 0) < (size if span.stop is None else span.stop) <= size
        for span, size in zip(spans, shape, strict=False)
    )


def overlap(first: Iterable[Slice], second: Iterable[Slice]) -> bool:
    return any(
        one.leaf == other.leaf
        and all(
            max(a.start or 0, b.start or 0) < min(a.stop or math.inf, b.stop or math.inf)
            for a, b in zip(spans_of(one.selection), spans_of(other.selection), strict=False)
        )
        for one, other in itertools.product(first, second)
    )


def _declared(groups: Groups, kind: str, params: Tree) -> dict[str, Part]:
    leaves, parts = trees.named_leaves(params), dict[str, Part]()
    patterns = {name: list(map(_slice, texts)) for name, texts in groups.get(kind, {}).items()}
    paths = {pattern.leaf for own in patterns.values() for pattern in own}
    matches = {path: leaves_under(path, leaves) for path in paths}
    for name, own in patterns.items():
        for pattern in dict.fromkeys(p.name for p in own):
            _, path, selection = _slice(pattern)
            if not matches[path]:
                raise unknown(f"parameter path (in the {kind} {name!r})", pattern, leaves)
            for leaf in matches[path]:
                require(
                    _lies_within(selection, np.shape(leaves[leaf])),
                    f"The {kind} {name!r} takes {pattern}, but {leaf} has shape "
                    f"{list(np.shape(leaves[leaf]))}. Mend its indices.",
                )
                piece = Slice(leaf + pattern.removeprefix(path), leaf, selection)
                require(
                    not overlap(parts.setdefault(name, []), [piece]),
                    f"The {kind} {name!r} takes some of {piece.name} twice. Give it once.",
                )
                parts[name].append(piece)
    return parts


def parts_of(groups: Groups, kind: str, params: Tree) -> dict[str, Part]:
    if kind not in KINDS:
        return _declared(groups, kind, params)
    parts: dict[str, Part] = {}
    for piece, owner in owners_of(groups, kind, params).items():
        parts.setdefault(owner, []).append(_slice(piece))
    return parts


def part_named(groups: Groups, params: Tree, name: str) -> Part:
    """Of any kind, or several with `+` between them. A layer's name comes first."""
    if layer := leaves_of_layer(groups, params, name):
        return list(map(_slice, sorted(layer)))
    known = {n: p for kind in DECLARABLE for n, p in parts_of(groups, kind, params).items()}
    if name in known:
        return known[name]
    if JOINED not in name:
        raise unknown("layer, component, block or head", name, known)
    return [piece for one in name.split(JOINED) for piece in part_named(groups, params, one)]


def entries_of(part: Part, params: Tree) -> Tree:
    """Booleans shaped like the parameters."""
    inside = {name: np.zeros(np.shape(x), bool) for name, x in trees.named_leaves(params).items()}
    for piece in part:
        inside[piece.leaf][piece.selection] = True
    return trees.with_leaves(params, inside)
