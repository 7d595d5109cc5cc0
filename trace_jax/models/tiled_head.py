"""Cross-entropy through a vocabulary head, a tile of tokens at a time.

With a large vocabulary the logits outweigh the rest of a small model, and moving them to and from
memory is most of a step. Here each tile's logits give their loss and gradient while still in cache.
"""

from typing import Any

import jax
import jax.numpy as jnp

from trace_jax.batches.packing import split_evenly
from trace_jax.models.model import cross_entropy

TILE_LOGITS = 2**20


@jax.custom_jvp
def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return left @ right


@_product.defjvp
def _product_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """For Hessian-vector products: one product of twice the depth writes the logits only once."""
    (left, right), (d_left, d_right) = primals, tangents
    return left @ right, jnp.hstack([d_left, left]) @ jnp.vstack([right, d_right])


@jax.custom_vjp
def head_loss(
    states: jax.Array, kernel: jax.Array, bias: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """The weighted loss sum of `states` [S, D] under `kernel` [D, V] and `bias` [V]."""
    return jnp.sum(cross_entropy(states @ kernel + bias, targets) * weights)


def _forward(
    states: jax.Array, kernel: jax.Array, bias: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    slots, classes = len(states), kernel.shape[1]
    tiles, size = split_evenly(slots, max(32, TILE_LOGITS // classes))

    def tiled(array: jax.Array) -> jax.Array:
        padding = [(0, tiles * size - slots)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(tiles, size, *array.shape[1:])

    # The bias rides along as one more row of the kernel, which saves two passes over the logits.
    affine = jnp.concatenate([kernel, bias[None]])
    lifted = jnp.concatenate([states, jnp.ones((slots, 1), states.dtype)], axis=1)

    def tile(total: jax.Array, part: Any) -> Any:
        inputs, weight = part
        logits = _product(inputs, affine)
        peak = jax.lax.stop_gradient(logits).max(1, keepdims=True)  # it cancels
        odds = jnp.exp(logits - peak)
        mass = odds.sum(1, keepdims=True)
        scale = weight[:, None] / mass
        return total + (inputs * scale).T @ odds, ((odds @ kernel.T) * scale, peak + jnp.log(mass))

    d_affine, (d_states, normaliser) = jax.lax.scan(
        tile, jnp.zeros_like(affine), (tiled(lifted), tiled(weights))
    )
    picked = affine.T[targets]
    losses = normaliser.reshape(-1)[:slots] - jnp.sum(picked * lifted, axis=1)
    d_states = d_states.reshape(tiles * size, -1)[:slots] - picked[:, :-1] * weights[:, None]
    d_affine = d_affine.at[:, targets].add(-(lifted * weights[:, None]).T)
    return jnp.sum(losses * weights), (d_states, d_affine[:-1], d_affine[-1])


def _backward(gradients: tuple[jax.Array, ...], scale: jax.Array) -> tuple[jax.Array | None, ...]:
    return *(gradient * scale for gradient in gradients), None, None


head_loss.defvjp(_forward, _backward)
