"""Finding a PyTorch model's weights, and Adam's state for them, in what was saved."""

import collections
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trace_jax.checkpoints.adam import AdamState, NotAdam
from trace_jax.checkpoints.matching import Parts, listed, require_match
from trace_jax.checkpoints.torch_files import as_plain
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.models.outputs import is_array
from trace_jax.models.state_dict import PyTorchModel, StateDict
from trace_jax.trees import Tree, named_leaves

# What `torch.compile`, activation checkpointing and FSDP put into a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def _parts(name: str) -> Parts:
    return tuple(part for part in re.split(r"[./]", name) if part and part not in _WRAPPERS)


def _spellings(spec: StateDict) -> Iterator[dict[Parts, str]]:
    names = {name: name for name in (*spec.parameters, *spec.buffers, *spec.aliases)}
    yield {_parts(name): name for name in names}
    if spec.body:
        yield {_parts(name.removeprefix(f"{spec.body}.")): name for name in names}


def _located(
    saved: Mapping[Parts, Any], spec: StateDict, subtree: Parts
) -> tuple[Parts, dict[Parts, str]] | None:
    """The place under which the most of the model's names are found, and their spelling there."""
    best: tuple[int, list[Parts], dict[Parts, str]] = 0, [], {}
    for wanted in _spellings(spec):
        hits = collections.Counter(
            name[:cut]
            for name in saved
            for cut in range(len(name))
            if name[cut:] in wanted and name[: len(subtree)] == subtree
        )
        if (most := max(hits.values(), default=0)) > best[0]:
            best = most, [root for root in hits if hits[root] == most], wanted
    _, roots, wanted = best
    require(len(roots) < 2, f"it holds the weights at {listed(roots)}. Name one as the subtree.")
    return (roots[0], wanted) if roots else None


def read_live(state: Any, model: Model) -> Any:
    """A module's or an optimiser's `state_dict()` as the model reads it. All else is unchanged."""
    if not (isinstance(model, PyTorchModel) and isinstance(state, Mapping)) or "params" in state:
        return state
    tree, spec = as_plain(state), model.state_dict
    found = adam_in_torch(tree, spec) if "param_groups" in state else variables_in(tree, spec, "")
    require(
        found or "param_groups" in state,
        "These are neither the model's variables nor its module's state_dict(). Give one of those.",
    )
    return found


def variables_in(tree: Tree, spec: StateDict, subtree: str) -> Variables | None:
    """None if the tree holds nothing under PyTorch's names."""
    saved = {_parts(name): leaf for name, leaf in named_leaves(tree).items() if is_array(leaf)}
    if (place := _located(saved, spec, _parts(subtree))) is None:
        return None
    root, wanted = place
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
    shapes, others = {**spec.parameters, **spec.buffers}, map(".".join, inside.keys() - wanted)
    require_match(
        missing=[name for name in shapes if name not in found],
        extra=sorted(name for name in others if not re.fullmatch(spec.ignored, name)),
        misshapen=[
            f"{name} ({x.dtype}{list(x.shape)}, not {list(shapes[name])})"
            for name, x in found.items()
            # Integer weights are quantised, and mean nothing without their scales.
            if x.shape != shapes[name] or (name in spec.parameters and x.dtype.kind in "iu")
        ],
    )
    return spec.assemble(found)


def _optimisers(node: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(node, Mapping) and node.keys() >= {"state", "param_groups"}:
        yield node
    elif isinstance(node, Mapping | list):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _optimisers(child)


def _orders(groups: Sequence[Any], spec: StateDict) -> Iterator[list[list[str]]]:
    """The names that each group may hold. An optimiser's state seldom records them.

    The usual two groups each keep the model's order. One has the weights that decay.
    """
    names = list(spec.parameters)
    if all("param_names" in group for group in groups):
        ours = {_parts(name): spec.aliases.get(name, name) for name in (*names, *spec.aliases)}

        def own(name: Parts) -> str:
            return next((ours[name[i:]] for i in range(len(name)) if name[i:] in ours), "")

        yield [[own(_parts(name)) for name in group["param_names"]] for group in groups]
        return
    yield [names]
    matrices = [name for name in names if len(spec.parameters[name]) > 1]
    for decayed in (matrices, [name for name in names if not name.endswith("bias")]):
        others = [name for name in names if name not in decayed]
        yield from ([decayed, others], [others, decayed])


def _states_by_name(optimiser: Mapping[str, Any], spec: StateDict) -> dict[str, Any]:
    groups = [group for group in optimiser["param_groups"] if group["params"]]
    states = [optimiser["state"].get(str(i), {}) for group in groups for i in group["params"]]
    for order in _orders(groups, spec):
        if [len(names) for names in order if names] == [len(g["params"]) for g in groups]:
            named = dict(zip((name for names in order for name in names), states, strict=True))
            shapes = {name: np.shape(state.get("exp_avg_sq")) for name, state in named.items()}
            if shapes == dict(spec.parameters):
                return named
    raise NotAdam(
        "it needs Adam's second moment of every parameter, and the optimiser's numbered states "
        "cannot be matched to them. Make the optimiser from named_parameters(), which records names"
    )


def adam_in_torch(tree: Tree, spec: StateDict) -> AdamState | None:
    """None if the tree holds no optimiser that has made a step. Raises `NotAdam`."""
    if not (found := [optimiser for optimiser in _optimisers(tree) if optimiser["state"]]):
        return None
    groups = [group for group in found[0]["param_groups"] if group["params"]]
    fields = {name for state in found[0]["state"].values() for name in state}
    if len(found) > 1 or fields != {"step", "exp_avg", "exp_avg_sq"}:
        raise NotAdam(
            f"it is defined for one Adam, and the checkpoint holds {len(found)} with the state "
            f"{', '.join(sorted(fields))}"
        )
    states = _states_by_name(found[0], spec)
    constants = {(*map(float, group["betas"]), float(group["eps"])) for group in groups}
    counts = {int(state["step"]) for state in states.values()}
    if len(constants) > 1 or len(counts) > 1:
        raise NotAdam("the optimiser's groups of parameters differ in Adam's constants or counts")
    rates, (beta_1, beta_2, epsilon) = {float(group["lr"]) for group in groups}, constants.pop()
    return AdamState(
        spec.assemble({name: state["exp_avg_sq"] for name, state in states.items()})["params"],
        # A schedule that has run out leaves a rate of 0, which has no threshold.
        learning_rate=(rates.pop() if len(rates) == 1 else 0) or math.nan,
        updates=counts.pop(),
        beta_1=beta_1,
        beta_2=beta_2,
        epsilon=epsilon,
        certain=all("amsgrad" in group for group in groups),  # RAdam keeps the same state
    )
