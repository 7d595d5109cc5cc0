"""A model's parts as slices of its parameters: layers, components, blocks and heads.

A leaf is one array of the parameters, named by its path, such as `blocks/0/attn/kernel`. A model
declares its groups as patterns of paths. A pattern may end in indices of leading axes: where layers
are stacked, `blocks@2` is the third.

Layers and components each divide all the parameters into pieces, which are whole leaves or entries
of their leading axes, such as `blocks/kernel@2`. Where a model does not declare them, they are
guessed from the names. Blocks (one layer's attention or feed-forward network) and heads are those
that it declares, and their indices may be ranges, as in `qkv@:,0:16`. Only `blocks_of` guesses.
"""

import fnmatch
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.settings import JOINED
from trace_jax.trees import Tree

KINDS = ("component", "layer")  # those that every model has
DECLARABLE = (*KINDS, "block", "head", "key_value")
Groups = Mapping[str, Mapping[str, Sequence[str]]]  # kind, then group, to patterns of leaves
Shape = tuple[int, ...]
_AXIS = r"(?:\d+|\d*:\d*)"
_COMPONENT_HINTS = {
    "norm": r"norm|(^|[/.])ln",
    "attention": r"attention|attn",
    "feed_forward": r"feed_forward|ffn|mlp",
    "embedding": r"embed|wte|wpe",
    "head": r"head|output",
}


def check_declaration(groups: Groups) -> None:
    example = "{'layer': {'embedding': ['wte', 'wpe'], 'block_0': ['h/0']}}"
    require(isinstance(groups, Mapping), f"Give groups as a dict, such as {example}.")
    for kind, members in groups.items():
        if kind not in DECLARABLE:
            raise unknown("kind of group", kind, DECLARABLE)
        require(
            isinstance(members, Mapping)
            and all(isinstance(patterns, list | tuple) for patterns in members.values()),
            f"Give each {kind} a list of parameter paths, as in {example}.",
        )


class Slice(NamedTuple):
    name: str  # such as `attention/kernel@:,0:16`
    leaf: str  # or, in a pattern, its path
    selection: tuple[int | slice, ...]

    @property
    def has_range(self) -> bool:
        return any(isinstance(axis, slice) for axis in self.selection)


Part = list[Slice]


def slice_named(name: str) -> Slice:
    def axis(text: str) -> int | slice:
        ends = [int(end) if end else None for end in text.split(":")]
        return slice(*ends) if ":" in text else int(text)

    found = re.fullmatch(rf"(.*)@({_AXIS}(?:,{_AXIS})*)", name)
    if not found:
        return Slice(name, name, ())
    return Slice(name, found[1], tuple(map(axis, found[2].split(","))))


def spans_of(selection: Iterable[int | slice]) -> list[slice]:
    """The same entries, with no axis dropped."""
    return [axis if isinstance(axis, slice) else slice(axis, axis + 1) for axis in selection]


def overlap(first: Iterable[Slice], second: Iterable[Slice]) -> bool:
    return any(
        one.leaf == other.leaf
        and all(
            max(a.start or 0, b.start or 0) < min(a.stop or math.inf, b.stop or math.inf)
            for a, b in zip(spans_of(one.selection), spans_of(other.selection), strict=False)
        )
        for one, other in itertools.product(first, second)
    )


def entries_of(part: Part, params: Tree) -> Tree:
    """Booleans shaped like the parameters."""
    inside = {name: np.zeros(np.shape(x), bool) for name, x in trees.named_leaves(params).items()}
    for piece in part:
        inside[piece.leaf][piece.selection] = True
    return trees.with_leaves(params, inside)


def parts_of(groups: Groups, kind: str, params: Tree) -> dict[str, Part]:
    if kind not in KINDS:
        return _declared_parts(groups, kind, params)
    parts: dict[str, Part] = {}
    for piece, owner in owners_of(groups, kind, params).items():
        parts.setdefault(owner, []).append(slice_named(piece))
    return parts


def blocks_of(groups: Groups, params: Tree) -> dict[str, Part]:
    """Those that are declared, or else a guess, which finds none unless it finds attention.

    Of a numbered layer that has attention, all but that and the norms is its feed-forward block.
    """
    if "block" in groups:
        return _declared_parts(groups, "block", params)
    layers, components = (owners_of(groups, kind, params) for kind in ("layer", "component"))
    attending = {layers[piece] for piece in layers if components[piece] == "attention"}
    depths = {x: re.split(r"\D", x)[-1] for x in attending if _is_numbered(x)}
    if len(set(depths.values())) < len(depths):  # as with an encoder and a decoder
        return {}
    blocks: dict[str, Part] = {}
    for piece, layer in layers.items():
        if layer in depths and components[piece] != "norm":
            kind = "attention" if components[piece] == "attention" else "feed_forward"
            blocks.setdefault(f"{kind}_{depths[layer]}", []).append(slice_named(piece))
    return blocks


def part_named(groups: Groups, params: Tree, name: str) -> Part:
    """Of any kind, or several with `+` between them. A layer's name comes first."""
    if layer := leaves_of_layer(groups, params, name):
        return list(map(slice_named, sorted(layer)))
    known = {n: p for kind in DECLARABLE for n, p in parts_of(groups, kind, params).items()}
    if name in known:
        return known[name]
    if JOINED not in name:
        raise unknown("layer, component, block or head", name, known)
    return [piece for one in name.split(JOINED) for piece in part_named(groups, params, one)]


def _declared_parts(groups: Groups, kind: str, params: Tree) -> dict[str, Part]:
    leaves, parts = trees.named_leaves(params), dict[str, Part]()
    matches = functools.cache(lambda path: _leaves_under(path, leaves))  # all heads share a few
    for name, patterns in groups.get(kind, {}).items():
        for pattern, path, selection in map(slice_named, dict.fromkeys(patterns)):
            if not matches(path):
                raise unknown(f"parameter path (in the {kind} {name!r})", pattern, leaves)
            for leaf in matches(path):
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


def _lies_within(selection: Iterable[int | slice], shape: tuple[int, ...]) -> bool:
    spans = spans_of(selection)
    return len(spans) <= len(shape) and all(
        (span.start or 0) < (size if span.stop is None else span.stop) <= size
        for span, size in zip(spans, shape, strict=False)
    )


def _leaves_under(path: str, leaves: Iterable[str]) -> list[str]:
    return [
        leaf
        for leaf in leaves
        if any(fnmatch.fnmatchcase(own, path) for own in (leaf, *_enclosing(leaf)))
    ]


def _enclosing(leaf: str) -> list[str]:
    """`a/b.c` lies in `a` and in `a/b`."""
    return [leaf[: separator.start()] for separator in re.finditer(r"[/.]", leaf)]


def owners_of(groups: Groups, kind: str, params: Tree) -> dict[str, str]:
    """For each piece, in tree order, its group of one kind. Layers and components share pieces."""
    shapes = piece_shapes(groups, params, KINDS if kind in KINDS else (kind,))
    if kind in groups:
        return _declared_owners(groups[kind], kind, shapes)
    leaves = list(shapes)
    guessed = guess_layers(leaves) if kind == "layer" else {n: guess_component(n) for n in leaves}
    return {piece: guessed[leaf] for leaf in leaves for piece in pieces_of(leaf, shapes[leaf])}


def _declared_owners(
    members: Mapping[str, Sequence[str]], kind: str, shapes: Mapping[str, Shape]
) -> dict[str, str]:
    owners: dict[str, str] = {}
    for group, patterns in members.items():
        for pattern, path, index in map(slice_named, patterns):
            leaves = _leaves_under(path, shapes)
            if not (matched := [p for x in leaves for p in pieces_of(x, shapes[x], index)]):
                paths = dict.fromkeys(p for leaf in shapes for p in (*_enclosing(leaf), leaf))
                raise unknown(f"parameter path (in the {kind} {group!r})", pattern, paths)
            for piece in matched:
                require(
                    owners.setdefault(piece, group) == group,
                    f"The parameter {piece} is in the {kind}s {owners[piece]!r} and {group!r}. "
                    "Put it in one.",
                )
    return {p: owners.get(p, "other") for leaf in shapes for p in pieces_of(leaf, shapes[leaf])}


def piece_shapes(groups: Groups, params: Tree, kinds: Sequence[str] = KINDS) -> dict[str, Shape]:
    """For each leaf, the leading axes along which any group of these kinds divides it."""
    leaves = trees.named_leaves(params)
    patterns = (p for kind in kinds for group in groups.get(kind, {}).values() for p in group)
    shapes: dict[str, Shape] = dict.fromkeys(leaves, ())
    indexed = (x for x in map(slice_named, patterns) if x.selection and not x.has_range)
    for path, depth in {(pattern.leaf, len(pattern.selection)) for pattern in indexed}:
        for leaf in _leaves_under(path, leaves):
            require(
                depth <= np.ndim(leaves[leaf]) and leaves[leaf].dtype.kind in "fV",
                f"A group indexes {depth} axes of {leaf}, which is no array of floats with so "
                "many. Mend its path.",
            )
            shapes[leaf] = max(shapes[leaf], leaves[leaf].shape[:depth], key=len)
    return shapes


def pieces_of(leaf: str, shape: Shape, start: tuple[int | slice, ...] = ()) -> list[str]:
    """Of a leaf that is divided along `shape`, in order: those whose indices open with `start`."""
    indices = (index for index in np.ndindex(shape) if index[: len(start)] == start)
    return [f"{leaf}@{','.join(map(str, index))}" if index else leaf for index in indices]


def layer_names(groups: Groups, params: Tree) -> list[str]:
    return list(dict.fromkeys(owners_of(groups, "layer", params).values()))


def leaves_of_layer(groups: Groups, params: Tree, layer: str) -> set[str]:
    """Its pieces, if any. Scripts and stored forks may name a layer as the first release did."""
    owners = owners_of(groups, "layer", params)
    leaves = {leaf for leaf, owner in owners.items() if owner == layer}
    if not leaves and "layer" not in groups:
        leaves = {leaf for leaf in owners if _coarse_layer(leaf) == layer}
    return leaves


def guess_component(name: str) -> str:
    """From the words that most transformers use."""
    matches = (kind for kind, hint in _COMPONENT_HINTS.items() if re.search(hint, name.lower()))
    return next(matches, "other")


def guess_layers(leaves: Sequence[str]) -> dict[str, str]:
    """A layer is a numbered module, or an unnumbered one that does not merely hold others.

    Of `net/h/0/attn/w`, `net/wte/w` and `net/ln_f/w`, the layers are `net/h/0`, `net/wte` and
    `net/ln_f`.
    """
    modules = {leaf: _enclosing(leaf) for leaf in leaves}
    # A module that holds every leaf, all of them in submodules, is the network and no layer of it.
    wrappers = set.intersection(*(set(paths[:-1]) for paths in modules.values()))
    numbered = {
        leaf: next((p for p in paths if _is_numbered(p) and p not in wrappers), None)
        for leaf, paths in modules.items()
    }
    holders = wrappers.union(*(_enclosing(layer) for layer in numbered.values() if layer))
    return {
        leaf: numbered[leaf] or next((path for path in paths if path not in holders), leaf)
        for leaf, paths in modules.items()
    }


def _coarse_layer(leaf: str) -> str:
    """The first release's guess: the path up to the first numbered part, else its root."""
    parts = leaf.split("/")
    numbered = [index for index, part in enumerate(parts[:-1]) if _is_numbered(part)]
    return "/".join(parts[: numbered[0] + 1 if numbered else 1])


def _is_numbered(path: str) -> bool:
    return re.search(r"(^|[_./])\d+$", path) is not None
