"""Finding a PyTorch model's weights, and Adam's state for them, in what was saved."""

import collections
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_jax.checkpoints.adam import AdamState, NotAdam
from trace_jax.checkpoints.evidence import Witness, contradicts
from trace_jax.checkpoints.matching import Parts, listed, require_match
from trace_jax.checkpoints.torch_files import as_plain
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.models.outputs import is_array
from trace_jax.models.state_dict import PyTorchModel, StateDict
from trace_jax.trees import Tree, named_leaves

# What `torch.compile`, activation checkpointing and FSDP put into a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# The names that transformers' Trainers and example scripts have spared from weight decay.
_SPARED = (
    r"bias$",
    r"bias|layer_norm\.weight",
    r"bias|layernorm|rmsnorm",
    r"bias|layernorm|rmsnorm|(^|[._])norm\.",
)
_NAME_THEM = "Make the optimiser from named_parameters(), which records names"


def _parts(name: str) -> Parts:
    return tuple(part for part in re.split(r"[./]", name) if part and part not in _WRAPPERS)


class _Place(NamedTuple):
    spec: StateDict
    root: Parts
    wanted: dict[Parts, str]  # its names, by their spelling under the root


def _spellings(specs: Iterable[StateDict]) -> Iterator[tuple[StateDict, dict[Parts, str]]]:
    for spec in specs:
        names = (*spec.parameters, *spec.buffers, *spec.aliases)
        yield spec, {_parts(name): name for name in names}
        if spec.body:
            yield spec, {_parts(name.removeprefix(f"{spec.body}.")): name for name in names}


def _located(
    saved: Mapping[Parts, Any], specs: Iterable[StateDict], subtree: Parts
) -> _Place | None:
    """Where the most of the model's names are found. Of equal specs, the first is taken."""
    most, places = 0, list[_Place]()
    for spec, wanted in _spellings(specs):
        hits = collections.Counter(
            name[:cut]
            for name in saved
            for cut in range(len(name))
            if name[cut:] in wanted and name[: len(subtree)] == subtree
        )
        if max(hits.values(), default=0) > most:
            most = max(hits.values())
            places = [_Place(spec, root, wanted) for root in hits if hits[root] == most]
    roots = [place.root for place in places]
    require(len(roots) < 2, f"it holds the weights at {listed(roots)}. Name one as the subtree.")
    return places[0] if places else None


def read_live(state: Any, model: Model, witness: Callable[[], Witness] | None = None) -> Any:
    """A module's or an optimiser's `state_dict()` as the model reads it. All else is unchanged."""
    if not (isinstance(model, PyTorchModel) and isinstance(state, Mapping)) or "params" in state:
        return state
    tree, spec = as_plain(state), model.state_dict
    if "param_groups" in state:
        return adam_in_torch(tree, spec, witness)
    found = variables_in(tree, spec, "")
    require(
        found,
        "These are neither the model's variables nor its module's state_dict(). Give one of those.",
    )
    return found


def variables_in(
    tree: Tree, spec: StateDict, subtree: str, exported: bool = False
) -> Variables | None:
    """None if it holds nothing under PyTorch's names. `save_pretrained` wrote an `exported` one."""
    specs = filter(None, (spec.exported, spec) if exported else (spec, spec.exported))
    saved = {_parts(name): leaf for name, leaf in named_leaves(tree).items() if is_array(leaf)}
    if (place := _located(saved, specs, _parts(subtree))) is None:
        return None
    spec, root, wanted = place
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


def _recorded_names(groups: Sequence[Any], spec: StateDict) -> list[str]:
    ours = {
        _parts(name): spec.aliases.get(name, name) for name in (*spec.parameters, *spec.aliases)
    }

    def own(name: Parts) -> str:
        return next((ours[name[i:]] for i in range(len(name)) if name[i:] in ours), "")

    return [own(_parts(name)) for group in groups for name in group["param_names"]]


def _usual_orders(groups: Sequence[Any], spec: StateDict) -> set[tuple[str, ...]]:
    """The model's own order, in one group or in two of which one is spared from weight decay."""
    names = list(spec.parameters)
    spared = [[], [name for name in names if len(spec.parameters[name]) < 2]]
    spared += [[name for name in names if re.search(words, name.lower())] for words in _SPARED]
    splits = [([name for name in names if name not in some], some) for some in spared]
    return {
        (*first, *second)
        for first, second in (*splits, *(split[::-1] for split in splits))
        if len(first) == len(groups[0]["params"]) and len(groups) == 1 + bool(second)
    }


def _states_by_name(
    optimiser: Mapping[str, Any], spec: StateDict, witness: Callable[[], Witness] | None
) -> dict[str, Any]:
    """An optimiser numbers its parameters, and seldom names them."""
    groups = [group for group in optimiser["param_groups"] if group["params"]]
    states = [optimiser["state"].get(str(i), {}) for group in groups for i in group["params"]]
    if (held := sum(map(bool, states))) != len(spec.parameters):
        raise NotAdam(
            f"it needs Adam's second moment of every parameter, and the optimiser has {held} for "
            f"the model's {len(spec.parameters)}, as when some are frozen"
        )
    shapes = [np.shape(state.get("exp_avg_sq")) for state in states]
    by_shape = {shape: name for name, shape in spec.parameters.items()}
    orders: Iterable[Sequence[str]]
    if all("param_names" in group for group in groups):
        orders, witness = [_recorded_names(groups, spec)], None
    elif len(by_shape) == len(states):
        orders, witness = [[by_shape.get(shape, "") for shape in shapes]], None
    else:
        orders = _usual_orders(groups, spec)
    fitting = [
        dict(zip(order, states, strict=True))
        for order in orders
        if dict(zip(order, shapes, strict=False)) == dict(spec.parameters)
    ]
    if fitting and witness:
        seen = witness()
        fitting = [named for named in fitting if not contradicts(seen, named, spec)]
        if not fitting:
            raise NotAdam(
                "the weights show that the optimiser does not hold its parameters in the model's "
                f"order, so its numbered states cannot be matched to them. {_NAME_THEM}"
            )
    if len(fitting) != 1:
        raise NotAdam(
            f"the optimiser's numbered states cannot be matched to the parameters. {_NAME_THEM}"
        )
    return fitting[0]


def adam_in_torch(
    tree: Tree, spec: StateDict, witness: Callable[[], Witness] | None = None
) -> AdamState | None:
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
    try:
        constants = {(*map(float, group["betas"]), float(group["eps"])) for group in groups}
    except (KeyError, TypeError):
        raise NotAdam("the optimiser does not record Adam's betas and eps as numbers") from None
    states = _states_by_name(found[0], spec, witness)
    counts = {int(state["step"]) for state in states.values()}
    if len(constants) > 1 or len(counts) > 1:
        raise NotAdam("the optimiser's groups of parameters differ in Adam's constants or counts")
    rates, (beta_1, beta_2, epsilon) = {float(g["lr"] or 0) for g in groups}, constants.pop()
    return AdamState(
        spec.assemble({name: state["exp_avg_sq"] for name, state in states.items()})["params"],
        # A schedule that has run out leaves a rate of 0, which has no threshold.
        learning_rate=(rates.pop() if len(rates) == 1 else 0) or math.nan,
        updates=counts.pop(),
        beta_1=beta_1,
        beta_2=beta_2,
        epsilon=epsilon,
        # RAdam keeps the same state, and what an optimiser maximises need not be minus the loss.
        certain=all("amsgrad" in group and not group.get("maximize") for group in groups),
    )
