"""The parts of a decoder that hold no attention. Shapes: R rows of L tokens, N = R * L, width D."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(("gelu", "gelu_python"), _exact_gelu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "tanh": jnp.tanh,
}
# More logits than this are made a tile of the vocabulary at a time, and made again when needed.
MOST_LOGITS = 2**25
_TILE_LOGITS = 2**22


class Rotary(NamedTuple):
    base: float
    width: int  # how many of a head's features turn
    stretch: float = 1.0  # wavelengths are this many times longer
    # Llama 3 stretches fully below the first frequency, in turns a position, and not at all above
    # the second.
    blend: tuple[float, ...] = ()

    def angles(self, length: int) -> np.ndarray:
        """[length, width / 2]."""
        rates = self.base ** (-np.arange(0, self.width, 2) / self.width)
        unstretched = np.interp(rates / (2 * np.pi), self.blend, (0, 1)) if self.blend else 0
        return np.arange(length)[:, None] * rates * (unstretched + (1 - unstretched) / self.stretch)


def rotated(x_RLHK: jax.Array, positions_RL: jax.Array, rotary: Rotary) -> jax.Array:
    """Feature i of the turning part is paired with feature i + width / 2."""
    angles = rotary.angles(positions_RL.shape[1])
    cos, sin = (
        jnp.asarray(wave(angles), x_RLHK.dtype)[positions_RL][:, :, None]
        for wave in (np.cos, np.sin)
    )
    first, second, still = jnp.split(x_RLHK, [rotary.width // 2, rotary.width], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], -1)


def normed(x_ND: jax.Array, weights: Mapping[str, jax.Array], epsilon: float) -> jax.Array:
    """A layer norm, or with no bias an RMS norm."""
    if "bias" in weights:
        x_ND = x_ND - x_ND.mean(-1, keepdims=True)
    x_ND = x_ND * jax.lax.rsqrt(jnp.mean(x_ND**2, -1, keepdims=True) + epsilon)
    return x_ND * weights["scale"] + weights.get("bias", 0)


def read_from(x_ND: jax.Array, weights: Mapping[str, jax.Array]) -> jax.Array:
    """Through a kernel [..., D], to [N, the product of its other axes]."""
    result = x_ND @ weights["kernel"].reshape(-1, x_ND.shape[1]).T
    return result + weights["bias"].reshape(-1) if "bias" in weights else result


def written_back(inner: jax.Array, weights: Mapping[str, jax.Array]) -> jax.Array:
    """The other way through a kernel [..., D], to [N, D]."""
    return inner @ weights["kernel"].reshape(inner.shape[1], -1) + weights.get("bias", 0)


def _tile_count(classes: int, least: int) -> int:
    """One that divides the vocabulary if there is one near, since padding copies the head."""
    return next((count for count in range(least, 2 * least) if classes % count == 0), least)


def token_losses(states_SD: jax.Array, head_VD: jax.Array, targets_S: jax.Array) -> jax.Array:
    """[S]: cross-entropy, with the logits [S, V] never all in memory if they are many."""
    classes, logits = len(head_VD), len(states_SD) * len(head_VD)
    if logits <= MOST_LOGITS:
        scores = states_SD @ head_VD.T
        picked = jnp.take_along_axis(scores, targets_S[:, None], axis=1)[:, 0]
        return jax.nn.logsumexp(scores, axis=1) - picked
    size = math.ceil(classes / _tile_count(classes, math.ceil(logits / _TILE_LOGITS)))
    tiles = jnp.pad(head_VD, ((0, -classes % size), (0, 0))).reshape(-1, size, head_VD.shape[1])

    @jax.checkpoint
    def of_tile(tile: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rows, first = tile
        ids = first + jnp.arange(size, dtype=first.dtype)
        scores = jnp.where(ids < classes, states_SD @ rows.T, -1e30)
        picked = jnp.where(ids == targets_S[:, None], scores, 0).sum(1)
        return jax.nn.logsumexp(scores, axis=1), picked

    masses, picked = jax.lax.map(of_tile, (tiles, size * jnp.arange(len(tiles))))
    return jax.nn.logsumexp(masses, axis=0) - picked.sum(0)
