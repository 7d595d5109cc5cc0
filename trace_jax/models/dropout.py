"""Dropout from a counter-based hash.

Threefry bits cost more than the matrix products of a small model on a CPU. A 32-bit integer mixer
fuses into the surrounding elementwise work. A mask depends only on the key and the flat index, so
appending padding rows or sharding the batch leaves it as it was.
"""

import jax
import jax.numpy as jnp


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
