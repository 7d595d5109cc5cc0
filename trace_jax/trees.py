"""Pytrees by leaf name."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

Tree = Any


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Leaves by their path, such as `params/layer_0/attention/out/kernel`, in tree order."""
    leaves, _ = jax.tree_util.tree_flatten_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def with_leaves(template: Tree, leaves: dict[str, Any]) -> Tree:
    return jax.tree.unflatten(
        jax.tree.structure(template), [leaves[name] for name in named_leaves(template)]
    )


def digest(tree: Tree) -> str:
    """A hash of every leaf's name, type, shape and bits."""
    hasher = hashlib.sha256()
    for name, leaf in sorted(named_leaves(tree).items()):
        array = np.asarray(leaf)
        hasher.update(f"{name}:{array.dtype}:{array.shape}".encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:32]


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(tree: Tree) -> Tree:
    """With each typed random key as its integers, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x)), tree)


def count(tree: Tree) -> int:
    return sum(int(np.prod(np.shape(leaf))) for leaf in jax.tree.leaves(tree))


def stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def nested(leaves: Mapping[tuple[str, ...], Any]) -> Tree:
    """Dicts within dicts, from leaves by path."""
    tree: dict[str, Any] = {}
    for (*parents, last), leaf in leaves.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return tree
