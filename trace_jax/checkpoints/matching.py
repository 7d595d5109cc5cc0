"""Finding a model's variables in whatever else was saved with them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.models.model import Variables
from trace_jax.trees import Tree

Parts = tuple[str, ...]


def _parts(name: str) -> Parts:
    parts = tuple(part for part in name.replace(".", "/").split("/") if part)
    return parts[:-1] if parts[-1:] == ("value",) else parts  # NNX wraps each array in `value`


def _by_parts(tree: Tree) -> dict[Parts, Any]:
    return {_parts(name): leaf for name, leaf in trees.named_leaves(tree).items()}


def _listed(names: Iterable[Parts | str]) -> str:
    texts = [name if isinstance(name, str) else "/".join(name) or "/" for name in names]
    return ", ".join(texts[:6]) + (f" and {len(texts) - 6} more" if len(texts) > 6 else "")


def widened(leaf: Any) -> np.ndarray:
    """Half precision is measured in float32, and so is float64, which JAX narrows by default."""
    array = np.asarray(leaf)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    dtype = jax.dtypes.canonicalize_dtype(np.float64) if array.itemsize == 8 else np.float32
    return array.astype(dtype, copy=False)


def _roots(saved: Mapping[Parts, Any], params: Tree) -> list[Parts]:
    """The places under which the most parameters are found."""
    wanted, hits = set(_by_parts(params)), dict[Parts, int]()
    for name in saved:
        for cut in range(len(name) + 1):
            if name[cut:] in wanted:
                hits[name[:cut]] = hits.get(name[:cut], 0) + 1
    return [root for root, count in hits.items() if count == max(hits.values())]


def _params_root(saved: Mapping[Parts, Any], params: Tree, subtree: Parts) -> Parts:
    roots = _roots({n: v for n, v in saved.items() if n[: len(subtree)] == subtree}, params)
    require(
        roots,
        f"it holds none of the model's parameters. It has {_listed(saved)}; the model has "
        f"{_listed(_by_parts(params))}. Give the model that saved it (--model), or the subtree.",
    )
    weights = [root for root in roots if not {"mu", "nu", "opt_state"} & set(root[len(subtree) :])]
    named = [root for root in weights if root[-1:] == ("params",)]
    roots = named or weights or roots
    require(
        len(roots) == 1, f"it holds the parameters at {_listed(roots)}. Name one as the subtree."
    )
    return roots[0]


def _as_variables(tree: Tree, subtree: Parts) -> Variables:
    for part in subtree:
        children = tree if isinstance(tree, Mapping) else {}
        children = {str(i): x for i, x in enumerate(tree)} if isinstance(tree, list) else children
        if part not in children:
            raise unknown("subtree", part, children)
        tree = children[part]
    if not (isinstance(tree, Mapping) and "params" in tree):
        return {"params": tree}
    others = {k: v for k, v in tree.items() if isinstance(v, Mapping) and k != "opt_state"}
    return others | _as_variables(tree["params"], ())


def find_variables(tree: Tree, like: Variables | None, subtree: str) -> Variables:
    """The saved arrays in the structure of `like`, or a refusal that names the leaves at fault."""
    if like is None:
        return jax.tree.map(widened, _as_variables(tree, _parts(subtree)))
    saved = _by_parts(tree)
    root = _params_root(saved, like["params"], _parts(subtree))
    found, used, missing, misshapen = {}, set(), [], []
    for name, leaf in trees.named_leaves(like).items():
        collection, inner = _parts(name)[:1], _parts(name)[1:]
        beside = [root[:cut] + collection + inner for cut in range(len(root), -1, -1)]
        places = [root + inner] if collection == ("params",) else [*beside, root + inner]
        if (place := next((place for place in places if place in saved), None)) is None:
            missing.append(name)
            continue
        used.add(place)
        array = found[name] = widened(saved[place])
        if array.shape != leaf.shape or (array.dtype.kind == "f") != jnp.issubdtype(
            leaf.dtype, jnp.floating
        ):
            misshapen.append(
                f"{name} ({array.dtype}{list(array.shape)}, not {leaf.dtype}{list(leaf.shape)})"
            )
    extra = [n for n in saved if n[: len(root)] == root and n not in used and "rngs" not in n]
    faults = {
        "lacks": missing,
        "has, beyond the model's,": extra,
        "has another shape or type for": misshapen,
    }
    require(
        not any(faults.values()),
        "it is of another model: it "
        + "; it ".join(f"{fault} {_listed(names)}" for fault, names in faults.items() if names)  # type: ignore[arg-type]
        + ". Give the model that saved it (--model).",
    )
    return trees.with_leaves(like, found)


def find_second_moment(tree: Tree, params: Tree) -> tuple[Tree, int | None] | None:
    """Adam's running mean of squared gradients, under optax's name or ours, if it was saved.

    With it comes the count of updates that lies beside it, if one does.
    """
    saved, names = _by_parts(tree), trees.named_leaves(params)
    roots = [root for root in _roots(saved, params) if {"nu", "second_moment"} & set(root)]
    if len(roots) != 1:
        return None
    (root,) = roots
    moment = trees.with_leaves(params, {n: widened(saved[root + _parts(n)]) for n in names})
    beside = [(*root[:cut], "count") for cut, part in enumerate(root) if part == "nu"]
    return moment, next((int(saved[place]) for place in beside if place in saved), None)
