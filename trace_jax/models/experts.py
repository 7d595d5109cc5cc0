"""A mixture of experts: gated feed-forward blocks, of which a router picks a few for each token.

Shapes must be static, and no token may be dropped however unevenly the router picks. So each
expert's tokens fill as many equal tiles as they need, and each tile is multiplied by its expert's
weights. That takes at most twice the arithmetic of the chosen experts alone, and only gathers and
products, which every transformation of JAX handles exactly.

Shapes: N tokens of width D, E experts of U units, C chosen for a token, T tiles of B tokens.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.errors import require
from trace_jax.models.decoder import ACTIVATIONS, FeedForward, Holds, Layer, Shapes, read_from
from trace_jax.models.model import StateDict, Variables
from trace_jax.trees import Tree

ROUTER = {"mlp.gate": Holds(["feed_forward/router"])}


def _tiled(chosen_NC: jax.Array, experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each tile's expert [T] and tokens [T, B], and each choice's place among all those [N, C]."""
    choices, count = chosen_NC.reshape(-1), chosen_NC.size
    size = -(-count // experts)
    tiles = (count + min(experts, count) * (size - 1)) // size  # if every last tile has one token
    so_far = jnp.cumsum(choices[:, None] == jnp.arange(experts), axis=0)
    filled = -(-so_far[-1] // size)
    ends = jnp.cumsum(filled)
    places = (ends - filled)[choices] * size + so_far[jnp.arange(count), choices] - 1
    # Spare places take the first token, and spare tiles the last expert. Nothing reads those.
    owners = jnp.sum(jnp.arange(tiles)[:, None] >= ends[:-1], axis=1)
    asking = jnp.arange(count) // chosen_NC.shape[1]
    tokens = jnp.zeros(tiles * size, asking.dtype).at[places].set(asking, unique_indices=True)
    return owners, tokens.reshape(tiles, size), places.reshape(chosen_NC.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """`units` are those of one expert."""

    experts: int
    chosen: int
    renormalised: bool  # the chosen experts' shares are scaled to sum to 1

    def __post_init__(self) -> None:
        require(
            self.chosen <= self.experts,
            f"it picks {self.chosen} of {self.experts} experts for each token. Mend it.",
        )

    def __call__(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        shares_NE = jax.nn.softmax(read_from(x_ND, weights["router"]))
        shares_NC, chosen_NC = jax.lax.top_k(shares_NE, self.chosen)
        if self.renormalised:
            shares_NC /= shares_NC.sum(-1, keepdims=True)
        # A backward pass would else keep the tiles' copies of the weights, for every layer.
        outputs_NCD = jax.checkpoint(self.outputs, prevent_cse=False)(weights, x_ND, chosen_NC)
        return jnp.sum(shares_NC[:, :, None] * outputs_NCD, axis=1)

    def outputs(self, weights: Tree, x_ND: jax.Array, chosen_NC: jax.Array) -> jax.Array:
        """[N, C, D]."""
        owners_T, tokens_TB, places_NC = _tiled(chosen_NC, self.experts)
        gate, up, down = (weights[name]["kernel"][owners_T] for name in ("gate", "up", "down"))
        x_TBD = x_ND[tokens_TB]
        inner_TBU = ACTIVATIONS[self.activation](x_TBD @ gate.mT) * (x_TBD @ up.mT)
        return (inner_TBU @ down).reshape(-1, x_ND.shape[1])[places_NC]

    def shapes(self, width: int) -> dict[str, Shapes]:
        each: Shapes = {"kernel": (self.experts, self.units, width)}
        return {"router": {"kernel": (self.experts, width)}, "gate": each, "up": each, "down": each}

    def identity(self) -> dict[str, Any]:
        routing = {"chosen": self.chosen, "renormalised": self.renormalised}
        return super().identity() | {"gated": True, "experts": self.experts, **routing}

    def modules(self) -> dict[str, Holds]:
        """As `save_pretrained` writes them, an expert at a time."""
        return {
            f"mlp.experts.{i}.{name}_proj": Holds([f"feed_forward/{name}@{i}"], name == "down")
            for i in range(self.experts)
            for name in ("gate", "up", "down")
        }


def with_joined_experts(apart: StateDict) -> StateDict:
    """A module of transformers 5 holds a layer's experts in two tensors, and so does its optimiser.

    They are `gate_up_proj` [E, 2 U, D] and `down_proj` [E, D, U]. Any other model is left as it is.
    """
    members: dict[str, list[str]] = {}
    for name in apart.parameters:
        joined = re.sub(r"(?<=\.experts\.)\d+\.(gate|up)_proj\.weight$", "gate_up_proj", name)
        joined = re.sub(r"(?<=\.experts\.)\d+\.down_proj\.weight$", "down_proj", joined)
        members.setdefault(joined, []).append(name)
    if members.keys() == apart.parameters.keys():
        return apart

    def shape_of(name: str) -> tuple[int, ...]:
        if name in apart.parameters:
            return apart.parameters[name]
        each = 2 if name.endswith("gate_up_proj") else 1
        rows, columns = apart.parameters[members[name][0]]
        return len(members[name]) // each, each * rows, columns

    def assemble(saved: Mapping[str, np.ndarray]) -> Variables:
        pieces: dict[str, np.ndarray] = {}
        for name, own in members.items():
            pieces |= zip(own, saved[name].reshape(-1, *apart.parameters[own[0]]), strict=True)
        return apart.assemble(pieces)

    def take_apart(variables: Variables) -> dict[str, np.ndarray]:
        pieces = apart.take_apart(variables)
        return {
            name: np.stack([pieces[piece] for piece in own]).reshape(shape_of(name))
            for name, own in members.items()
        }

    shapes = {name: shape_of(name) for name in members}
    return dataclasses.replace(
        apart, parameters=shapes, assemble=assemble, take_apart=take_apart, exported=apart
    )
