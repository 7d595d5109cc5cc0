"""Adam's part of an optimiser's state, which may be live or restored as plain dicts and lists.

Yogi, Adamax, RAdam and Nadam keep the very state that Adam does, and a step that scales the update
keeps none. So an optax state can show that it is not Adam's, but never that it is.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.matching import roots_of, widened
from trace_jax.errors import TraceError
from trace_jax.parameters import free_part
from trace_jax.trees import Tree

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


class _Node(NamedTuple):
    fields: Mapping[str, Any]
    kind: str  # the name of its type
    following: int  # how many states come after it, in its chain and in those around that
    injected: Mapping[str, Any]  # the hyperparameters around it


def _children(node: Any) -> dict[str, Any]:
    if hasattr(node, "_asdict"):
        return node._asdict()
    if isinstance(node, Mapping):
        return {str(name): child for name, child in node.items()}
    if isinstance(node, list | tuple):
        return {str(index): child for index, child in enumerate(node)}
    return {name: getattr(node, name) for name in getattr(node, "__dataclass_fields__", ())}


def _with_moments(node: Any, following: int, injected: Mapping[str, Any]) -> Iterator[_Node]:
    children = _children(node)
    if children.keys() & {"nu", "second_moment"}:
        yield _Node(children, type(node).__name__, following, injected)
        return
    injected = _children(children.get("hyperparams")) or injected
    for place, (name, child) in enumerate(children.items()):
        if name.isdecimal():  # a restored chain may be in any order
            place = int(name)
        is_chain = name.isdecimal() or isinstance(node, OrderedDict)
        after = max(0, len(children) - 1 - place) if is_chain else 0
        yield from _with_moments(child, following + after, injected)


def _moment(node: _Node, free: Tree) -> dict[str, np.ndarray]:
    """By the names of those parameters that it has. Under `multi_transform` that is only some."""
    saved = trees.by_parts(node.fields.get("nu", node.fields.get("second_moment")))
    roots = roots_of(saved, free)
    places = {
        name: (*roots[0], *trees.name_parts(name)) for name in trees.named_leaves(free) if roots
    }
    return {name: widened(saved[place]) for name, place in places.items() if place in saved}


def _scalar(value: Any) -> float:
    return float(jax.tree.leaves(value)[0]) if jax.tree.leaves(value) else math.nan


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
