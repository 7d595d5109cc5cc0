"""Positions as turns of queries and keys, and the ways of stretching them for a longer context.

Shapes: R rows of L tokens, H heads of K features, of which P pairs turn.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


def turned(x_RLHK: jax.Array, waves_2RLP: jax.Array) -> jax.Array:
    """Feature i is paired with feature i + P. Those after the last pair stay as they are."""
    (cos, sin), pairs = waves_2RLP[:, :, :, None], waves_2RLP.shape[-1]
    first, second, still = jnp.split(x_RLHK, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], -1)


def _waves(rates: np.ndarray, positions_RL: jax.Array, dtype: np.dtype) -> jax.Array:
    angles = np.arange(positions_RL.shape[1])[:, None] * rates
    return jnp.asarray(np.stack([np.cos(angles), np.sin(angles)]), dtype)[:, positions_RL]


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Its `repr` is in stored keys, so a new field belongs in a subclass."""

    base: float
    width: int  # how many of a head's features turn
    stretch: float = 1.0  # wavelengths are this many times longer
    # Llama 3 stretches fully below the first frequency, in turns a position, and not at all above
    # the second.
    blend: tuple[float, ...] = ()

    def waves(self, positions_RL: jax.Array, sequences_RL: jax.Array, dtype: np.dtype) -> jax.Array:
        """[2, R, L, P]: cosines and sines. Tokens of one sequence agree in `sequences_RL`."""
        return _waves(self.rates(), positions_RL, dtype)

    def rates(self) -> np.ndarray:
        """[P], in radians a position."""
        rates = self.base ** (-np.arange(0, self.width, 2) / self.width)
        unstretched = self.unstretched(rates)
        return rates * (unstretched + (1 - unstretched) / self.stretch)

    def unstretched(self, rates: np.ndarray) -> np.ndarray | float:
        """For each pair, from 0 if it is stretched fully to 1 if it keeps its rate."""
        return np.interp(rates / (2 * np.pi), self.blend, (0, 1)) if self.blend else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn(Rotary):
    ramp: tuple[float, float]  # the last pair that keeps its rate, and the first stretched fully
    gain: float  # of the turned features

    def waves(self, positions_RL: jax.Array, sequences_RL: jax.Array, dtype: np.dtype) -> jax.Array:
        return self.gain * super().waves(positions_RL, sequences_RL, dtype)

    def unstretched(self, rates: np.ndarray) -> np.ndarray:
        start, end = self.ramp
        return 1 - np.clip((np.arange(len(rates)) - start) / (end - start or 0.001), 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(Rotary):
    """Each pair has a stretch of its own, and another at every position of a long sequence."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    longest_short: int  # in tokens
    gain: float  # of the turned features

    def waves(self, positions_RL: jax.Array, sequences_RL: jax.Array, dtype: np.dtype) -> jax.Array:
        short, long = (
            _waves(self.rates() / stretches, positions_RL, dtype)
            for stretches in (self.short, self.long)
        )
        together = sequences_RL[:, :, None] == sequences_RL[:, None]
        is_long = jnp.any(together & (positions_RL[:, None] >= self.longest_short), -1)
        return self.gain * jnp.where(is_long[:, :, None], long, short)
