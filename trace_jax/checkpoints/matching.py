"""Finding a model's variables in whatever else was saved with them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.files import STEP_NAMES
from trace_jax.errors import TraceError, require, unknown
from trace_jax.models.model import Variables
from trace_jax.trees import Tree, by_parts, name_parts

Parts = tuple[str, ...]
_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|average|teacher|target)(?![a-z])")


def listed(names: Iterable[Parts | str]) -> str:
    texts = [name if isinstance(name, str) else "/".join(name) or "/" for name in names]
    return ", ".join(texts[:6]) + (f" and {len(texts) - 6} more" if len(texts) > 6 else "")


def widened(leaf: Any) -> np.ndarray:
    """Half precision is measured in float32, and so is float64, which JAX narrows by default."""
    array = np.asarray(leaf)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    dtype = jax.dtypes.canonicalize_dtype(np.float64) if array.itemsize == 8 else np.float32
    return array.astype(dtype, copy=False)


def roots_of(saved: Mapping[Parts, Any], params: Tree) -> list[Parts]:
    """The places under which the most parameters are found."""
    wanted, hits = set(by_parts(params)), dict[Parts, int]()
    for name in saved:
        for cut in range(len(name) + 1):
            if name[cut:] in wanted:
                hits[name[:cut]] = hits.get(name[:cut], 0) + 1
    return [root for root, count in hits.items() if count == max(hits.values())]


def _params_root(saved: Mapping[Parts, Any], params: Tree, subtree: Parts) -> Parts:
    roots = roots_of({n: v for n, v in saved.items() if n[: len(subtree)] == subtree}, params)
    require(
        roots,
        f"it holds none of the model's parameters. It has {listed(saved)}; the model has "
        f"{listed(by_parts(params))}. Give the model that saved it (--model), or the subtree.",
    )
    weights = [root for root in roots if not {"mu", "nu", "opt_state"} & set(root[len(subtree) :])]
    named = [
        root
        for root in weights
        if root[-1:] == ("params",) and not _COPY.search("/".join(root).lower())
    ]
    roots = named or weights or roots
    require(
        len(roots) == 1, f"it holds the parameters at {listed(roots)}. Name one as the subtree."
    )
    return roots[0]


def _kind(dtype: Any) -> list[bool]:
    return [jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.complexfloating)]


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


def require_match(
    missing: Sequence[str], extra: Sequence[Parts | str], misshapen: Sequence[str]
) -> None:
    faults = {
        "lacks": missing,
        "has, beyond the model's,": extra,
        "has another shape or type for": misshapen,
    }
    require(
        not any(faults.values()),
        "it is of another model: it "
        + "; it ".join(f"{fault} {listed(names)}" for fault, names in faults.items() if names)
        + ". Give the model that saved it (--model).",
    )


def find_variables(tree: Tree, like: Variables | None, subtree: str) -> Variables:
    """The saved arrays in the structure of `like`, or a refusal that names the leaves at fault."""
    if like is None:
        return jax.tree.map(widened, _as_variables(tree, name_parts(subtree)))
    saved = by_parts(tree)
    root = _params_root(saved, like["params"], name_parts(subtree))
    found, used, missing, misshapen = {}, set(), [], []
    for name, leaf in trees.named_leaves(like).items():
        collection, inner = name_parts(name)[:1], name_parts(name)[1:]
        beside = [root[:cut] + collection + inner for cut in range(len(root), -1, -1)]
        places = [root + inner] if collection == ("params",) else [*beside, root + inner]
        if (place := next((place for place in places if place in saved), None)) is None:
            missing.append(name)
            continue
        used.add(place)
        array = found[name] = widened(saved[place])
        if array.shape != leaf.shape or _kind(array.dtype) != _kind(leaf.dtype):
            misshapen.append(
                f"{name} ({array.dtype}{list(array.shape)}, not {leaf.dtype}{list(leaf.shape)})"
            )
    extra = [n for n in saved if n[: len(root)] == root and n not in used and "rngs" not in n]
    extra = [name for name in extra if "/".join(name) not in STEP_NAMES]
    require_match(missing, extra, misshapen)
    return trees.with_leaves(like, found)


def rearranged(variables: Variables, like: Variables) -> Variables:
    """Variables that were read without `like`, in its structure if they hold all its leaves."""
    if jax.tree.structure(variables) == jax.tree.structure(like):  # type: ignore[operator]
        return variables
    try:
        return find_variables(variables, like, "")
    except TraceError:  # the model may read them all the same, and the preflight will tell
        return variables
