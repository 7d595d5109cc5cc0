"""Finding a model's variables in whatever else was saved with them.

Arrays are matched by name and never by order. A name is a tuple of parts, and a root is the parts
that come before the model's own names, such as `("state", "params")` or `("module",)`.
"""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.discover import STEP_NAMES
from trace_jax.errors import require, unknown
from trace_jax.models.model import StateDict, Variables, is_array
from trace_jax.trees import Tree, by_parts, name_parts

Parts = tuple[str, ...]
_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|average|teacher|target)(?![a-z])")
# What `torch.compile`, activation checkpointing and FSDP put into a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def widened(leaf: Any) -> np.ndarray:
    """Half precision is measured in float32, and so is float64, which JAX narrows by default."""
    array = np.asarray(leaf)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    dtype = jax.dtypes.canonicalize_dtype(np.float64) if array.itemsize == 8 else np.float32
    return array.astype(dtype, copy=False)


def best_roots(
    saved: Iterable[Parts], wanted: Collection[Parts], subtree: Parts = ()
) -> tuple[list[Parts], int]:
    """The roots in `subtree` under which most of the wanted names are saved, and how many are."""
    hits = collections.Counter(
        name[:cut]
        for name in saved
        for cut in range(len(name) + 1)
        if name[cut:] in wanted and name[: len(subtree)] == subtree
    )
    most = max(hits.values(), default=0)
    return [root for root in hits if hits[root] == most], most


def _require_match(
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
        + "; it ".join(f"{fault} {_listed(names)}" for fault, names in faults.items() if names)
        + ". Give the model that saved it (--model).",
    )


def _listed(names: Iterable[Parts | str]) -> str:
    texts = [name if isinstance(name, str) else "/".join(name) or "/" for name in names]
    return ", ".join(texts[:6]) + (f" and {len(texts) - 6} more" if len(texts) > 6 else "")


# Under JAX's names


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
    _require_match(missing, extra, misshapen)
    return trees.with_leaves(like, found)


def _params_root(saved: Mapping[Parts, Any], params: Tree, subtree: Parts) -> Parts:
    """Of several copies, the one called `params` that is no average and no optimiser's."""
    roots, _ = best_roots(saved, by_parts(params), subtree)
    require(
        roots,
        f"it holds none of the model's parameters. It has {_listed(saved)}; the model has "
        f"{_listed(by_parts(params))}. Give the model that saved it (--model), or the subtree.",
    )
    weights = [root for root in roots if not {"mu", "nu", "opt_state"} & set(root[len(subtree) :])]
    named = [
        root
        for root in weights
        if root[-1:] == ("params",) and not _COPY.search("/".join(root).lower())
    ]
    roots = named or weights or roots
    require(
        len(roots) == 1, f"it holds the parameters at {_listed(roots)}. Name one as the subtree."
    )
    return roots[0]


def _kind(dtype: Any) -> list[bool]:
    return [jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.complexfloating)]


def _as_variables(tree: Tree, subtree: Parts) -> Variables:
    """With no model to match: the collections beside `params`, or else all as parameters."""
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


# Under PyTorch's names


def torch_parts(name: str) -> Parts:
    return tuple(part for part in re.split(r"[./]", name) if part and part not in _WRAPPERS)


def find_state_dict(
    tree: Tree, spec: StateDict, subtree: str = "", exported: bool = False
) -> Variables | None:
    """None if it holds nothing under PyTorch's names. `save_pretrained` wrote an `exported` one."""
    if (found := find_tensors(tree, spec, subtree, exported)) is None:
        return None
    spec, tensors, others = found
    require_tensors(spec, tensors, others)
    return spec.assemble(tensors)


def find_tensors(
    tree: Tree, spec: StateDict, subtree: str = "", exported: bool = False
) -> tuple[StateDict, dict[str, np.ndarray], list[str]] | None:
    """The spelling that it is in, those of the model's tensors that it has, and its other names."""
    saved = {torch_parts(name): x for name, x in trees.named_leaves(tree).items() if is_array(x)}
    # The spelling that finds the most names is taken, and of equal ones the first.
    specs = (spec.exported, spec) if exported else (spec, spec.exported)
    spec, wanted = max(
        _spellings(filter(None, specs)),
        key=lambda spelling: best_roots(saved, spelling[1], torch_parts(subtree))[1],
    )
    roots, _ = best_roots(saved, wanted, torch_parts(subtree))
    if not roots:
        return None
    require(len(roots) == 1, f"it holds the weights at {_listed(roots)}. Name one as the subtree.")
    root = roots[0]
    inside = {name[len(root) :]: x for name, x in saved.items() if name[: len(root)] == root}
    found = {wanted[name]: array for name, array in inside.items() if name in wanted}
    for alias, name in spec.aliases.items():
        if (copy := found.pop(alias, None)) is not None:
            require(
                found.setdefault(name, copy) is copy
                or np.array_equal(found[name], copy, equal_nan=True),
                f"its {alias} differs from {name}, and in the model they are one. Give the model "
                "that saved it, or mend tie_word_embeddings in its config.json.",
            )
    others = map(".".join, inside.keys() - wanted)
    return spec, found, sorted(name for name in others if not re.fullmatch(spec.ignored, name))


def require_tensors(
    spec: StateDict, found: Mapping[str, np.ndarray], extra: Sequence[str], whole: bool = True
) -> None:
    shapes = {**spec.parameters, **spec.buffers}
    _require_match(
        missing=[name for name in shapes if whole and name not in found],
        extra=extra,
        misshapen=[
            f"{name} ({x.dtype}{list(x.shape)}, not {list(shapes[name])})"
            for name, x in found.items()
            # Integer weights are quantised, and mean nothing without their scales.
            if x.shape != shapes[name] or (name in spec.parameters and x.dtype.kind in "iu")
        ],
    )


def _spellings(specs: Iterable[StateDict]) -> Iterator[tuple[StateDict, dict[Parts, str]]]:
    """Each one's names by how a file may spell them: in full, or without their first part."""
    for spec in specs:
        names = (*spec.parameters, *spec.buffers, *spec.aliases)
        yield spec, {torch_parts(name): name for name in names}
        if spec.body:
            yield spec, {torch_parts(name.removeprefix(f"{spec.body}.")): name for name in names}
