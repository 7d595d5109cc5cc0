"""The forward pass of every pretrained family.

The layers' weights are stacked along a first axis and run by one `scan`, so compiling takes no
longer for a deep model. Shapes: R rows of L tokens, N = R * L, width D, G groups of Q heads that
share a key and a value, K features of a head.
"""

from typing import Any

import jax
import jax.numpy as jnp

from trace_jax.batches.packing import Packed
from trace_jax.errors import require
from trace_jax.models.dropout import dropout
from trace_jax.models.pretrained.architecture import Architecture
from trace_jax.models.pretrained.layers import ACTIVATIONS, normed, read_from, rotated, written_back
from trace_jax.models.transformer import visibility
from trace_jax.tracing.sites import site
from trace_jax.trees import Tree

# If a backward pass would keep more numbers than this, it computes each layer again instead.
MOST_KEPT = 2**25


def _centred(keys_RLGK: jax.Array, sees_RLL: jax.Array) -> jax.Array:
    """Less the first key of each one's own sequence, which changes no softmax.

    Trained keys can share an offset so large that scores reach 100,000. Float32 then keeps too few
    digits of their differences for a second derivative.
    """
    first = sees_RLL.argmax(-1)
    return keys_RLGK - jnp.take_along_axis(keys_RLGK, first[:, :, None, None], axis=1)


def _attention(
    arch: Architecture, weights: Tree, x_ND: jax.Array, inputs: Packed, depth: jax.Array, key: Any
) -> jax.Array:
    (rows, length), sees_RLL = inputs.positions.shape, visibility(inputs, inverted=False)

    def by_head(name: str) -> jax.Array:
        found = read_from(x_ND, weights[name])
        if f"{name}_norm" in weights:
            found = normed(found, weights[f"{name}_norm"], arch.epsilon)
        found = found.reshape(rows, length, -1, arch.head_width)
        turns = arch.rotary is not None and name != "value"
        return rotated(found, inputs.positions, arch.rotary) if turns else found  # type: ignore[arg-type]

    queries = by_head("query").reshape(rows, length, arch.key_heads, -1, arch.head_width)
    queries *= arch.head_width**-0.5 if arch.scaled else 1
    queries /= depth + 1 if arch.scaled_by_depth else 1
    scores = jnp.einsum("rigqk,rjgk->rgqij", queries, _centred(by_head("key"), sees_RLL))
    shares = jax.nn.softmax(jnp.where(sees_RLL[:, None, None], scores, -1e30))
    shares = site(shares.reshape(rows, -1, length, length), "attention").reshape(shares.shape)
    shares = dropout(shares, arch.attention_dropout, key)
    mixed = jnp.einsum("rgqij,rjgk->rigqk", shares, by_head("value"))
    mixed = site(mixed.reshape(rows, length, -1, arch.head_width), "heads")
    return written_back(mixed.reshape(rows * length, -1), weights["out"])


def _feed_forward(arch: Architecture, weights: Tree, x_ND: jax.Array) -> jax.Array:
    activation, inner = ACTIVATIONS[arch.activation], read_from(x_ND, weights["up"])
    inner = (
        activation(read_from(x_ND, weights["gate"])) * inner if arch.gated else activation(inner)
    )
    return written_back(inner, weights["down"])


def _block(
    arch: Architecture, weights: Tree, x_ND: jax.Array, inputs: Packed, depth: jax.Array, key: Any
) -> jax.Array:
    def update(name: str, branch: Any, x: jax.Array, place: int) -> jax.Array:
        def norm(y: jax.Array) -> jax.Array:
            return normed(y, weights[f"{name}_norm"], arch.epsilon)

        change = norm(branch(x)) if arch.norms_updates else branch(norm(x))
        change = site(change, name) if name == "feed_forward" else change
        return dropout(change, arch.update_dropout, key, place)

    def attend(x: jax.Array) -> jax.Array:
        return _attention(arch, weights["attention"], x, inputs, depth, key)

    def feed(x: jax.Array) -> jax.Array:
        return _feed_forward(arch, weights["feed_forward"], x)

    attended = x_ND + update("attention", attend, x_ND, 1)
    return attended + update("feed_forward", feed, x_ND if arch.parallel else attended, 2)


def _kept(arch: Architecture, rows: int, length: int) -> int:
    """Roughly how many numbers the layers' backward pass reads."""
    return arch.layers * rows * length * (10 * arch.width + 3 * arch.ffn + 2 * arch.heads * length)


def states_of(
    arch: Architecture, params: Tree, inputs: Packed, key: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What the head reads at `inputs.readout`, the embedding [N, D] and each layer's state."""
    rows, length = inputs.positions.shape
    tables = params["embedding"]
    # JAX would read the nearest row for an id that is out of range. NaN cannot pass unnoticed.
    embedded = jnp.take(tables["tokens"], inputs.tokens.reshape(-1), axis=0, mode="fill")
    if arch.padding is not None:
        is_padding = inputs.tokens.reshape(-1, 1) == arch.padding % arch.vocabulary
        if arch.padding_in_doubt and key is None:
            # A module that was built with a padding token drew its row as zeros, and left it so.
            is_padding = ~embedded.any(-1, keepdims=True)
        embedded = jnp.where(is_padding, jax.lax.stop_gradient(embedded), embedded)
    if arch.rotary is None:
        embedded += jnp.take(tables["positions"], inputs.positions.reshape(-1), axis=0, mode="fill")
    require(len(embedded) == rows * length, "The model reads one token id for each position.")

    def layer(x_ND: jax.Array, part: tuple[Tree, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weights, depth = part
        own_key = None if key is None else jax.random.fold_in(key, depth)
        x_ND = _block(arch, weights, x_ND, inputs, depth.astype(x_ND.dtype), own_key)
        return x_ND, x_ND

    if _kept(arch, rows, length) > MOST_KEPT:
        layer = jax.checkpoint(layer, prevent_cse=False)
    first = dropout(embedded, arch.embedding_dropout, key)
    last, states = jax.lax.scan(layer, first, (params["layers"], jnp.arange(arch.layers)))
    return normed(last[inputs.readout], params["final_norm"], arch.epsilon), embedded, states
