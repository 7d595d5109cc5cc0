"""Which layer and which component each parameter belongs to.

A leaf is one array of the parameters, named by its path, such as `blocks/0/attn/kernel`. A model
may declare its groups. For a kind of group that it does not declare, they are guessed from names.
"""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.trees import Tree

KINDS = ("component", "layer")
Groups = Mapping[str, Mapping[str, Sequence[str]]]  # kind, then group, to patterns of leaves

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
        if kind not in KINDS:
            raise unknown("kind of group", kind, KINDS)
        require(
            isinstance(members, Mapping)
            and all(isinstance(patterns, list | tuple) for patterns in members.values()),
            f"Give each {kind} a list of parameter paths, as in {example}.",
        )


def _matches(leaf: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for path in (leaf, *_enclosing(leaf)))


def _declared_owners(
    members: Mapping[str, Sequence[str]], kind: str, leaves: Sequence[str]
) -> dict[str, str]:
    owners: dict[str, str] = {}
    for group, patterns in members.items():
        for pattern in patterns:
            matched = [leaf for leaf in leaves if _matches(leaf, pattern)]
            if not matched:
                paths = dict.fromkeys(p for leaf in leaves for p in (*_enclosing(leaf), leaf))
                raise unknown(f"parameter path (in the {kind} {group!r})", pattern, paths)
            for leaf in matched:
                require(
                    owners.setdefault(leaf, group) == group,
                    f"The parameter {leaf} is in the {kind}s {owners[leaf]!r} and {group!r}. "
                    "Put it in one.",
                )
    return {leaf: owners.get(leaf, "other") for leaf in leaves}


def owners_of(groups: Groups, kind: str, params: Tree) -> dict[str, str]:
    """For each leaf, in tree order, its group of one kind."""
    leaves = list(trees.named_leaves(params))
    if kind in groups:
        return _declared_owners(groups[kind], kind, leaves)
    return guess_layers(leaves) if kind == "layer" else {n: guess_component(n) for n in leaves}


def layer_names(groups: Groups, params: Tree) -> list[str]:
    return list(dict.fromkeys(owners_of(groups, "layer", params).values()))


def _coarse_layer(leaf: str) -> str:
    """The first release's guess: the path up to the first numbered part, else its root."""
    parts = leaf.split("/")
    numbered = [index for index, part in enumerate(parts[:-1]) if _is_numbered(part)]
    return "/".join(parts[: numbered[0] + 1 if numbered else 1])


def leaves_of_layer(groups: Groups, params: Tree, layer: str) -> set[str]:
    """Released scripts and stored forks may name a layer as the first release guessed it."""
    owners = owners_of(groups, "layer", params)
    leaves = {leaf for leaf, owner in owners.items() if owner == layer}
    if not leaves and "layer" not in groups:
        leaves = {leaf for leaf in owners if _coarse_layer(leaf) == layer}
    if not leaves:
        raise unknown("layer", layer, layer_names(groups, params))
    return leaves
