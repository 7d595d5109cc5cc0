"""The arithmetic that our own models share: attention masks, dropout and the vocabulary's loss.

Dropout draws from a counter-based hash. Threefry bits cost more than the matrix products of a small
model on a CPU, and a 32-bit integer mixer fuses into the surrounding elementwise work. A mask
depends only on the key and the flat index, so appending padding rows or sharding the batch leaves
it as it was.

The loss is tiled in two ways: `head_loss` makes a small model fast, and `token_losses` makes a
large one fit in memory. Shapes: R rows of L tokens, S scored positions, width D, V classes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from trace_jax.batches.layout import Packed
from trace_jax.devices import current_hardware, split_evenly
from trace_jax.models.model import cross_entropy

TILE_LOGITS = 2**20  # in a tile that must stay in a CPU's cache
# More logits than this are made a tile of the vocabulary at a time, and made again when needed.
MOST_LOGITS = 2**24
VOCABULARY_TILE_LOGITS = 2**22
Capped = Callable[[jax.Array], jax.Array]  # from each product to its logit


def visibility(inputs: Packed, inverted: bool) -> jax.Array:
    """[R, L, L]: whether a query (middle axis) sees a key. Every token sees itself."""
    index = jnp.arange(inputs.segments.shape[1])
    ordered = index[:, None] <= index if inverted else index[:, None] >= index
    together = inputs.segments[:, :, None] == inputs.segments[:, None, :]
    branch = inputs.branches[:, None, :]
    return ordered & together & ((branch == 0) | (branch == inputs.branches[:, :, None]))


def softmax(scores: jax.Array, sees: jax.Array) -> jax.Array:
    """Its derivatives make fewer passes over the scores than with a `where` and a division."""
    scores += jnp.where(sees, 0, -1e30)
    odds = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    return odds * (1 / odds.sum(-1, keepdims=True))


def mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection of uint32 in which every bit affects every other."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def hashed_bits(key: jax.Array, shape: tuple[int, ...], site: int = 0) -> jax.Array:
    """Uniform uint32 of `shape`. `site` tells apart the places that share one key."""
    words = jax.random.key_data(key)
    offset, scramble = mix(words[0] + jnp.uint32(site)), mix(words[1] - jnp.uint32(site))
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return mix((index * jnp.uint32(0x9E3779B1) + offset) ^ scramble)


def dropout(x: jax.Array, rate: float, key: jax.Array | None, site: int = 0) -> jax.Array:
    if key is None or rate == 0:
        return x
    keep = hashed_bits(key, x.shape, site) >= jnp.uint32(round(rate * 2**32))
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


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
    """The weighted loss sum of `states` [S, D] under `kernel` [D, V] and `bias` [V].

    With a large vocabulary the logits outweigh the rest of a small model, and moving them to and
    from memory is most of a step. Here each tile of tokens gives its loss and its gradient while
    its logits are still in cache.
    """
    return jnp.sum(cross_entropy(states @ kernel + bias, targets) * weights)


def _forward(
    states: jax.Array, kernel: jax.Array, bias: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    slots, classes = len(states), kernel.shape[1]
    # Each tile goes through the whole kernel three times, which outweighs the nearest caches.
    tiles, size = split_evenly(slots, max(32, 8 * TILE_LOGITS // classes))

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


def _tile_count(classes: int, least: int) -> int:
    """One that divides the vocabulary if there is one near, since padding copies the head."""
    return next((count for count in range(least, 2 * least) if classes % count == 0), least)


def _odds(logits_VS: jax.Array, counts_VS: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Of the logits that count: a softmax that is not yet divided, its sum, and their logsumexp."""
    logits_VS = jnp.where(counts_VS, logits_VS, -1e30)
    peak = jax.lax.stop_gradient(logits_VS).max(0)  # it cancels
    odds = jnp.exp(logits_VS - peak)
    mass = odds.sum(0)
    return odds, mass, peak + jnp.log(mass)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_mass(
    capped: Capped, rows_VD: jax.Array, states_DS: jax.Array, counts_VS: jax.Array
) -> jax.Array:
    return _odds(capped(rows_VD @ states_DS), counts_VS)[2]


def _log_mass_tangent(capped: Capped, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The odds multiply the rows and their tangent, so the logits' own tangent is never made."""
    (rows_VD, states_DS, counts_VS), (d_rows, d_states, _) = primals, tangents
    products = rows_VD @ states_DS
    logits, slopes = jax.jvp(capped, (products,), (jnp.ones_like(products),))
    odds, mass, log_mass = _odds(logits, counts_VS)
    d_mass = sum(
        jnp.sum(rows.T @ (odds * slopes) * states, 0)
        for rows, states in ((rows_VD, d_states), (d_rows, states_DS))
        if SymbolicZero not in (type(rows), type(states))  # as a frozen head's tangent is
    )
    return log_mass, d_mass / mass


_log_mass.defjvp(_log_mass_tangent, symbolic_zeros=True)


def token_losses(
    states_SD: jax.Array, head_VD: jax.Array, targets_S: jax.Array, capped: Capped
) -> jax.Array:
    """[S]: cross-entropy, with the logits [S, V] never all in memory if they are many."""
    (classes, width), count = head_VD.shape, len(targets_S) * len(head_VD)
    if count <= MOST_LOGITS:
        return cross_entropy(capped(states_SD @ head_VD.T), targets_S)
    tiles = math.ceil(count / VOCABULARY_TILE_LOGITS)
    if current_hardware().tiles_head:  # a tile with fewer rows than columns would gain nothing
        tiles = max(tiles, min(count // TILE_LOGITS, classes // width))
    size = math.ceil(classes / _tile_count(classes, tiles))
    padded = jnp.pad(head_VD, ((0, -classes % size), (0, 0))).reshape(-1, size, width)
    states_DS = states_SD.T

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_tile(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, first = tile
        ids = first + jnp.arange(size, dtype=first.dtype)[:, None]
        return _log_mass(capped, rows, states_DS, (ids < classes) & (ids != targets_S))

    # With the target's logit apart from its rivals', a loss near 0 keeps its digits.
    rivals = jax.nn.logsumexp(jax.lax.map(of_tile, (padded, size * jnp.arange(len(padded)))), 0)
    return jax.nn.softplus(rivals - capped(jnp.sum(states_SD * head_VD[targets_S], 1)))
