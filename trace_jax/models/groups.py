"""Which layer and which component each parameter belongs to.

A leaf is one array of the parameters, named by its path, such as `blocks/0/attn/kernel`. A model
may declare its groups. For a kind of group that it does not declare, they are guessed from names.

A group may take part of a leaf by its leading indices: where layers are stacked, `blocks@2` is the
third. Such a part, or else a whole leaf, is a piece. Pieces are named as in `blocks/kernel@2`.
"""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.trees import Tree

KINDS = ("component", "layer")  # those that every model has
DECLARABLE = (*KINDS, "block", "head", "key_value")
Groups = Mapping[str, Mapping[str, Sequence[str]]]  # kind, then group, to patterns of leaves
Shape = tuple[int, ...]

_COMPONENT_HINTS = {
    "norm": r"norm|(^|[/.])ln",
    "attention": r"attention|attn",
    "feed_forward": r"feed_forward|ffn|mlp",
    "embedding": r"embed|wte|wpe",
    "head": r"head|output",
}


def guess_component(name: str) -> str:
    """From the words that most transformers use."""
    matches = (kind for kind, hint in _COMPONENT_HINTS.items() if re.search(hint, name.lower()))
    return next(matches, "other")


def _enclosing(leaf: str) -> list[str]:
    """`a/b.c` lies in `a` and in `a/b`."""
    return [leaf[: separator.start()] for separator in re.finditer(r"[/.]", leaf)]


def _is_numbered(path: str) -> bool:
    return re.search(r"(^|[_./])\d+$", path) is not None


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


def _parted(name: str) -> tuple[str, tuple[int, ...]]:
    """A piece's or a pattern's path, and its indices."""
    found = re.fullmatch(r"(.*)@(\d+(?:,\d+)*)", name)
    return (found[1], tuple(map(int, found[2].split(",")))) if found else (name, ())


def leaves_under(path: str, leaves: Iterable[str]) -> list[str]:
    return [
        leaf
        for leaf in leaves
        if any(fnmatch.fnmatchcase(own, path) for own in (leaf, *_enclosing(leaf)))
    ]


def piece_shapes(groups: Groups, params: Tree, kinds: Sequence[str] = KINDS) -> dict[str, Shape]:
    """For each leaf, the leading axes along which any group of these kinds divides it."""
    leaves = trees.named_leaves(params)
    patterns = (p for kind in kinds for group in groups.get(kind, {}).values() for p in group)
    shapes: dict[str, Shape] = dict.fromkeys(leaves, ())
    for path, depth in {(path, len(index)) for path, index in map(_parted, patterns) if index}:
        for leaf in leaves_under(path, leaves):
            require(
                depth <= np.ndim(leaves[leaf]) and leaves[leaf].dtype.kind in "fV",
                f"A group indexes {depth} axes of {leaf}, which is no array of floats with so "
                "many. Mend its path.",
            )
            shapes[leaf] = max(shapes[leaf], leaves[leaf].shape[:depth], key=len)
    return shapes


def pieces_of(leaf: str, shape: Shape, start: Shape = ()) -> list[str]:
    """Of a leaf that is divided along `shape`, in order: those whose indices open with `start`."""
    indices = (index for index in np.ndindex(shape) if index[: len(start)] == start)
    return [f"{leaf}@{','.join(map(str, index))}" if index else leaf for index in indices]


def _declared_owners(
    members: Mapping[str, Sequence[str]], kind: str, shapes: Mapping[str, Shape]
) -> dict[str, str]:
    owners: dict[str, str] = {}
    for group, patterns in members.items():
        for pattern in patterns:
            path, index = _parted(pattern)
            leaves = leaves_under(path, shapes)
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


def owners_of(groups: Groups, kind: str, params: Tree) -> dict[str, str]:
    """For each piece, in tree order, its group of one kind. Layers and components share pieces."""
    shapes = piece_shapes(groups, params, KINDS if kind in KINDS else (kind,))
    if kind in groups:
        return _declared_owners(groups[kind], kind, shapes)
    leaves = list(shapes)
    guessed = guess_layers(leaves) if kind == "layer" else {n: guess_component(n) for n in leaves}
    return {piece: guessed[leaf] for leaf in leaves for piece in pieces_of(leaf, shapes[leaf])}


def layer_names(groups: Groups, params: Tree) -> list[str]:
    return list(dict.fromkeys(owners_of(groups, "layer", params).values()))


def _coarse_layer(leaf: str) -> str:
    """The first release's guess: the path up to the first numbered part, else its root."""
    parts = leaf.split("/")
    numbered = [index for index, part in enumerate(parts[:-1]) if _is_numbered(part)]
    return "/".join(parts[: numbered[0] + 1 if numbered else 1])


def leaves_of_layer(groups: Groups, params: Tree, layer: str) -> set[str]:
    """Its pieces, if any. Scripts and stored forks may name a layer as the first release did."""
    owners = owners_of(groups, "layer", params)
    leaves = {leaf for leaf, owner in owners.items() if owner == layer}
    if not leaves and "layer" not in groups:
        leaves = {leaf for leaf in owners if _coarse_layer(leaf) == layer}
    return leaves
