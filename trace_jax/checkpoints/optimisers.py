"""What is read from an optimiser's state: the weights to evaluate, and Adam's second moment.

A state is read by its fields' names, so it may be nested in any way, and may be live or restored as
plain dicts and lists.
"""

import collections
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from trace_jax import trees
from trace_jax.checkpoints.matching import Parts, best_roots, torch_parts, widened
from trace_jax.errors import TraceError, require
from trace_jax.models.model import StateDict, Variables
from trace_jax.trees import Tree, free_part

# The weights to evaluate
#
# Some optimisers take their gradients elsewhere, and keep a second copy of the parameters. A
# schedule-free one trains at y, keeps z, and is evaluated at the average x, where
# y = b1 x + (1 - b1) z. SAM steps uphill between its real updates, and meanwhile keeps the real
# weights as its `cache`.

# The field that holds the copy, and the scalars beside it. The first says how to read the copy.
_KEPT = {"z": ("b1", "weight_sum", "max_lr"), "cache": ("steps_since_sync",)}


class Copy(NamedTuple):
    """Of one parameter. `leaf` and `scalar` are names in the optimiser's state."""

    parameter: str
    field: str
    leaf: str
    scalar: str


def copies_in(optimiser_state: Tree, params: Tree) -> list[Copy]:
    """Those of an outer optimiser come first. Only shapes are read."""
    leaves, weights, copies = trees.named_leaves(optimiser_state), trees.named_leaves(params), []
    names = {trees.name_parts(name): name for name in leaves}
    owners = [
        (parts[:-1], field)
        for parts in sorted(names, key=len)
        for field, scalars in _KEPT.items()
        if parts[-1:] == scalars[:1] and all((*parts[:-1], x) in names for x in scalars)
    ]
    for owner, field in owners:
        start, scalar = (*owner, field), names[*owner, _KEPT[field][0]]
        held = {at[len(start) :]: name for at, name in names.items() if at[: len(start)] == start}
        found = [
            Copy(name, field, leaf, scalar)
            for name, leaf in _by_parameter(held, params).items()
            if np.shape(leaves[leaf]) == np.shape(weights[name])
        ]
        require(
            found or not held,
            f"The optimiser keeps the weights to evaluate in {'/'.join(start)}, which is not "
            "shaped like the parameters. Leave out what reshapes them, such as optax.flatten.",
        )
        copies += found
    return copies


def evaluated(params: Tree, optimiser_state: Tree) -> Tree:
    """On the host. With any other optimiser, they are `params` themselves."""
    weights, state = trees.named_leaves(params), trees.named_leaves(optimiser_state)
    for parameter, field, leaf, scalar in copies_in(optimiser_state, params):
        arrays = np.asarray(weights[parameter]), np.asarray(state[leaf])
        weights[parameter] = _evaluated(field, *arrays, state[scalar])
    return trees.with_leaves(params, weights)


def _evaluated(field: str, weights: np.ndarray, copy: np.ndarray, scalar: Any) -> np.ndarray:
    if field == "cache":
        return copy if scalar else weights
    y, z, b1 = widened(weights), widened(copy), float(scalar)
    # A z of lower precision may differ from y by its rounding alone, as it does at the start.
    is_same = weights.astype(copy.dtype) == copy
    return np.where(is_same, y, y + (1 - b1) / b1 * (y - z)).astype(weights.dtype)


def with_frozen_copies(optimiser_state: Tree, params: Tree, trainable: Tree) -> Tree:
    """Each copy equals `params` where they are not `trainable`, so no average moves there."""
    state = trees.named_leaves(optimiser_state)
    weights, moving = trees.named_leaves(params), trees.named_leaves(trainable)
    for parameter, _, leaf, _ in copies_in(optimiser_state, params):
        fixed = weights[parameter].astype(state[leaf].dtype)
        state[leaf] = jnp.where(moving[parameter], state[leaf], fixed)
    return jax.tree.unflatten(jax.tree.structure(optimiser_state), list(state.values()))


def _by_parameter(saved: Mapping[Parts, Any], params: Tree) -> dict[str, Any]:
    """What is saved for each parameter, by its name. Under `multi_transform` only some have any."""
    roots, _ = best_roots(saved, trees.by_parts(params))
    if not roots:
        return {}
    places = {name: (*roots[0], *trees.name_parts(name)) for name in trees.named_leaves(params)}
    return {name: saved[place] for name, place in places.items() if place in saved}


# Adam in optax
#
# Yogi, Adamax, RAdam and Nadam keep the very state that Adam does, and a step that scales the
# update keeps none. So an optax state can show that it is not Adam's, but never that it is.

_INJECTED = {"learning_rate": "learning_rate", "beta_1": "b1", "beta_2": "b2", "epsilon": "eps"}
_STEPS_AFTER_ADAMW = 2  # weight decay and the rate


class NotAdam(TraceError):
    """The state is another optimiser's. The message completes "Skipped sharpness: "."""


class AdamState(NamedTuple):
    """A constant is NaN where the state does not record it."""

    second_moment: Tree  # shaped like the free part of the parameters
    learning_rate: float = math.nan  # of the last update
    updates: int | None = None  # in the moment, which under accumulation is not the step
    beta_1: float = math.nan
    beta_2: float = math.nan
    epsilon: float = math.nan
    epsilon_root: float = 0.0
    certain: bool = True  # that it is Adam's, with these constants


def adam_in(optimiser_state: Any, params: Tree) -> AdamState | None:
    """None if the tree holds no second moment of these parameters. Raises `NotAdam`."""
    if optimiser_state is None or isinstance(optimiser_state, AdamState):
        return optimiser_state
    free = jax.eval_shape(free_part, trees.shapes(params))
    nodes = [(node, _moment(node, free)) for node in _with_moments(optimiser_state, 0, {})]
    if not (nodes := [(node, moment) for node, moment in nodes if moment]):
        return None
    constants = [_constants(node) for node, _ in nodes]
    # The rate is not part of the preconditioner, so groups may differ in it.
    if len({str(found["learning_rate"]) for found in constants}) > 1:
        constants = [found | {"learning_rate": math.nan} for found in constants]
    if len(set(map(str, constants))) > 1:
        raise NotAdam("the optimiser's groups of parameters differ in Adam's constants or counts")
    leaves = {}
    for name, like in trees.named_leaves(free).items():
        held = [moment[name] for _, moment in nodes if name in moment]
        if like.size and [np.shape(leaf) for leaf in held] != [like.shape]:
            raise NotAdam(
                "it needs one second moment of Adam for every parameter, and this optimiser has "
                f"{'none' if not held else 'several, or one of another shape,'} for {name}"
            )
        leaves[name] = held[0] if like.size else np.zeros(like.shape, like.dtype)
    return AdamState(trees.with_leaves(free, leaves), **constants[0], certain=False)


class _Node(NamedTuple):
    """A part of the state that has a second moment."""

    fields: Mapping[str, Any]
    kind: str  # the name of its type
    following: int  # how many states come after it, in its chain and in those around that
    injected: Mapping[str, Any]  # the hyperparameters around it


def _with_moments(node: Any, following: int, injected: Mapping[str, Any]) -> Iterator[_Node]:
    children = _children(node)
    if children.keys() & {"nu", "second_moment"}:
        yield _Node(children, type(node).__name__, following, injected)
        return
    injected = _children(children.get("hyperparams")) or injected
    for place, (name, child) in enumerate(children.items()):
        if name.isdecimal():  # a restored chain may be in any order
            place = int(name)
        is_chain = name.isdecimal() or isinstance(node, collections.OrderedDict)
        after = max(0, len(children) - 1 - place) if is_chain else 0
        yield from _with_moments(child, following + after, injected)


def _children(node: Any) -> dict[str, Any]:
    if hasattr(node, "_asdict"):
        return node._asdict()
    if isinstance(node, Mapping):
        return {str(name): child for name, child in node.items()}
    if isinstance(node, list | tuple):
        return {str(index): child for index, child in enumerate(node)}
    return {name: getattr(node, name) for name in getattr(node, "__dataclass_fields__", ())}


def _moment(node: _Node, free: Tree) -> dict[str, np.ndarray]:
    saved = trees.by_parts(node.fields.get("nu", node.fields.get("second_moment")))
    return {name: widened(leaf) for name, leaf in _by_parameter(saved, free).items()}


def _constants(node: _Node) -> dict[str, Any]:
    others = sorted(node.fields.keys() - {"count", "mu", "nu"})
    if "nu" in node.fields and (others or len(node.fields) < 3):
        raise NotAdam(
            f"it is defined for Adam, and this optimiser's state has {', '.join(node.fields)} "
            "where Adam's has count, mu, nu"
        )
    if node.kind.startswith("ScaleBy") and node.kind != "ScaleByAdamState":
        raise NotAdam(f"it is defined for Adam, and this optimiser's state is a {node.kind}")
    found: dict[str, Any] = {ours: _scalar(node.injected.get(x)) for ours, x in _INJECTED.items()}
    if node.following > (_STEPS_AFTER_ADAMW if "weight_decay" in node.injected else 1):
        found["learning_rate"] = math.nan  # it is scaled again, as by LAMB's trust ratio
    count = _scalar(node.fields.get("count"))
    return found | {
        "updates": None if math.isnan(count) else int(count),
        "epsilon_root": _scalar(node.injected.get("eps_root", 0.0)),
    }


def _scalar(value: Any) -> float:
    return float(jax.tree.leaves(value)[0]) if jax.tree.leaves(value) else math.nan


# Adam in PyTorch
#
# An optimiser numbers its parameters and seldom names them, and shapes cannot tell two layers
# apart. But Adam's momentum is the way that a matrix has lately moved, so it resembles that
# matrix's change between two checkpoints more than it does another's.

# The names that transformers' Trainers and example scripts have spared from weight decay.
SPARED = r"bias|norm|\.ln_"  # today's, for the families that are built in
_SPARED = (
    r"bias$",
    r"bias|layer_norm\.weight",
    r"bias|layernorm|rmsnorm",
    r"bias|layernorm|rmsnorm|(^|[._])norm\.",
    SPARED,
)
_NAME_THEM = "Make the optimiser from named_parameters(), which records names"
_SIDE = 256  # of the sample of a matrix that is compared
_DECISIVE = 4  # in standard deviations, beyond what the search for another order finds by chance


class Witness(NamedTuple):
    """The weights against which unnamed states are held."""

    variables: Variables  # at the optimiser's step
    span: tuple[Variables, Variables] | None = None  # earlier and later ones, with those at one end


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
    states = states_by_name(found[0], spec, witness)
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


def _optimisers(node: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(node, Mapping) and node.keys() >= {"state", "param_groups"}:
        yield node
    elif isinstance(node, Mapping | list):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _optimisers(child)


def states_by_name(
    optimiser: Mapping[str, Any], spec: StateDict, witness: Callable[[], Witness] | None
) -> dict[str, Any]:
    """By their recorded names, by shapes that all differ, or else in one of the usual orders."""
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
        fitting = [named for named in fitting if not _contradicts(seen, named, spec)]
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


def _recorded_names(groups: Sequence[Any], spec: StateDict) -> list[str]:
    ours = {
        torch_parts(name): spec.aliases.get(name, name)
        for name in (*spec.parameters, *spec.aliases)
    }

    def own(name: Parts) -> str:
        return next((ours[name[i:]] for i in range(len(name)) if name[i:] in ours), "")

    return [own(torch_parts(name)) for group in groups for name in group["param_names"]]


def _usual_orders(groups: Sequence[Any], spec: StateDict) -> set[tuple[str, ...]]:
    """The model's own order, in one group or in two of which one is spared from weight decay."""
    names = list(spec.parameters)
    spared = [[], [name for name in names if len(spec.parameters[name]) < 2]]
    spared += [[name for name in names if re.search(words, name.lower())] for words in _SPARED]
    splits = [([name for name in names if name not in some], some) for some in spared]
    return {
        (*first, *second)
        for first, second in (*splits, *(split[::-1] for split in splits))
        if len(first) == len(groups[0]["params"]) and len(groups) == (2 if second else 1)
    }


def _contradicts(witness: Witness, states: Mapping[str, Any], spec: StateDict) -> bool:
    """Whether the weights show that some of Adam's states are not under their own names."""
    momentum = {name: state["exp_avg"] for name, state in states.items()}
    if spec.has_mixed_layers and spec.has_mixed_layers(witness.variables, spec.assemble(momentum)):
        return True
    if witness.span is None:
        return False
    # Vectors are left out: the biases of one residual stream all move much alike.
    alike = collections.defaultdict(list)
    for name, shape in spec.parameters.items():
        if len(shape) > 1 and all(shape):
            alike[shape].append(name)
    before, after = map(spec.take_apart, witness.span)

    def update(name: str) -> np.ndarray:
        scale = np.sqrt(_sample(states[name]["exp_avg_sq"]))
        return -_sample(momentum[name]) / np.where(scale > 0, scale, 1)

    return is_misplaced(
        _resemblance([_sample(after[n]) - _sample(before[n]) for n in names], [*map(update, names)])
        for names in alike.values()
        if len(names) > 1
    )


def is_misplaced(scores: Iterable[np.ndarray]) -> bool:
    """Whether another pairing fits clearly better than that of each diagonal.

    Each square holds how well each row fits each column, in standard deviations of chance.
    """
    gain = 0.0
    for square in scores:
        by_chance = 1 + np.sqrt(2 * np.log(len(square)))
        # Related tensors fit each other too, so one that fits half as well as any is in its place.
        gains = square - by_chance - 2 * np.abs(square.diagonal())[:, None]
        np.fill_diagonal(gains, 0)
        gain += gains[scipy.optimize.linear_sum_assignment(gains, maximize=True)].sum()
    return gain > _DECISIVE


def agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Fisher's transform of how alike their last axes are, in units of its spread by chance."""
    sizes = np.sum(first**2 + second**2, -1)
    balance = 2 * np.sum(first * second, -1) / np.where(sizes > 0, sizes, 1)
    return np.arctanh(balance.clip(-0.999, 0.999)) * max(first.shape[-1] - 3, 0) ** 0.5


def _resemblance(changes: Sequence[np.ndarray], updates: Sequence[np.ndarray]) -> np.ndarray:
    """[change, update]: their product, over its spread if their rows or columns were shuffled."""

    def products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first.reshape(len(first), -1) @ second.reshape(len(second), -1).T

    a, b = (x - x.mean((1, 2), keepdims=True) for x in map(np.stack, (changes, updates)))
    variance = np.maximum(
        products(a.mT @ a, b.mT @ b) / a.shape[1], products(a @ a.mT, b @ b.mT) / a.shape[2]
    )
    return np.nan_to_num(products(a, b) / np.sqrt(np.where(variance > 0, variance, np.inf)))


def _sample(array: np.ndarray) -> np.ndarray:
    """A matrix of evenly spread rows and columns."""
    matrix = array.reshape(len(array), -1)
    rows, columns = (-(-size // _SIDE) for size in matrix.shape)
    return matrix[::rows, ::columns].astype(np.float64)
