"""Pytrees: their leaves by name, and the real numbers in them that a loss is differentiated in.

A tree of parameters may also hold masks and counters, which are fixed, and complex weights, which
are two real numbers each. Its free part has the same leaves, all of them real floats: a fixed leaf
is empty there, and a complex one has its real and imaginary parts along a new first axis.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.errors import require

Tree = Any
T = TypeVar("T")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Leaves by their path, such as `params/layer_0/attention/out/kernel`, in tree order."""
    leaves, _ = jax.tree_util.tree_flatten_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def with_leaves(template: Tree, leaves: dict[str, Any]) -> Tree:
    return jax.tree.unflatten(
        jax.tree.structure(template), [leaves[name] for name in named_leaves(template)]
    )


def name_parts(name: str) -> tuple[str, ...]:
    """The same for each way in which a saver may have spelled a leaf's path."""
    parts = tuple(part for part in name.replace(".", "/").split("/") if part)
    return parts[:-1] if parts[-1:] == ("value",) else parts  # NNX wraps each array in `value`


def by_parts(tree: Tree) -> dict[tuple[str, ...], Any]:
    return {name_parts(name): leaf for name, leaf in named_leaves(tree).items()}


def arranged_as(template: Tree, tree: Tree) -> Tree:
    """By name and never by order: a restored list has the keys "0", "1", "10", "2" and so on."""
    given, names = by_parts(tree), named_leaves(template)
    odd = sorted("/".join(parts) for parts in given.keys() ^ set(map(name_parts, names)))
    require(
        not odd,
        f"The variables are not the model's: only one of the two has {', '.join(odd[:4])}. Give "
        "them in the structure that `model.init` returns.",
    )
    return with_leaves(template, {name: given[name_parts(name)] for name in names})


def digest(tree: Tree) -> str:
    """A hash of every leaf's name, type, shape and bits."""
    hasher = hashlib.sha256()
    for name, leaf in sorted(named_leaves(tree).items()):
        array = np.asarray(leaf)
        hasher.update(f"{name}:{array.dtype}:{array.shape}".encode())
        hasher.update(array.ravel().view(np.uint8).data)
    return hasher.hexdigest()[:32]


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(tree: Tree) -> Tree:
    """With each typed random key as its integers, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), tree)


def count(tree: Tree) -> int:
    return sum(int(np.prod(np.shape(leaf))) for leaf in jax.tree.leaves(tree))


def size_in_bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes(tree)))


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


def _is(leaf: Any, kind: type) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), kind)


def is_free(leaf: Any) -> bool:
    return _is(leaf, jnp.inexact)


def free_part(params: Tree) -> Tree:
    def free(leaf: Any) -> Any:
        if _is(leaf, jnp.complexfloating):
            return jnp.stack([leaf.real, leaf.imag])
        return leaf if is_free(leaf) else jnp.zeros(0, jnp.float32)

    return jax.tree.map(free, params)


def with_free_part(params: Tree, free: Tree) -> Tree:
    def joined(leaf: Any, part: Any) -> Any:
        if _is(leaf, jnp.complexfloating):
            return jax.lax.complex(part[0], part[1])
        return part if is_free(leaf) else leaf

    return jax.tree.map(joined, params, free)


def of_free_part(function: Callable[..., T], params: Tree) -> Callable[..., T]:
    """`function(params, ...)` as a function of the free part, to be differentiated."""
    return lambda free, *rest: function(with_free_part(params, free), *rest)
