"""The noise that a landmark must stand out from: its memory, and how to undo that.

An innovation is the part of a value's noise that earlier values do not predict. To whiten a series
is to turn it into its innovations, each in units of the local size of the noise.

Shapes: N points, M kinds of memory, C columns.
"""

from typing import NamedTuple

import numpy as np
import scipy.signal

# As a share of the series' range. Without it, rounding would count as evidence in a clean curve.
FLOOR = 3e-4
_SMOOTHEST = 0.4  # the mean product of the signs of neighbouring innovations
# So many equal moves show a unit: fewer, all one way or both ways, may be a clean curve's steps.
_UNIT_STAIRS, _UNIT_BLIPS, _STILL_SHARE = 5, 3, 0.2
_KEPT_ENDS = 3  # points at each end of a constant stretch, which make a landmark's flank
_NOISY_MOVES = 12  # a broken line can follow fewer exactly, and they show no noise


class Memory(NamedTuple):
    """noise[i] = rho noise[i-1] + move[i], with move[i] = carry move[i-1] + e[i] - undo e[i-1]."""

    rho: float
    undo: float = 0.0  # above 0: a random walk seen through independent errors
    carry: float = 0.0  # above 0: a random walk with momentum, or one that was smoothed
    prior: float = 1.0


INDEPENDENT, RANDOM_WALK = Memory(0.0), Memory(1.0, prior=3.0)
MEMORIES = (
    INDEPENDENT,
    RANDOM_WALK,
    *(Memory(rho) for rho in (0.25, 0.5, 0.7, 0.85, 0.95, 0.985)),
    *(Memory(1.0, undo=undo, prior=0.3) for undo in (0.3, 0.55, 0.75, 0.88, 0.96)),
    *(Memory(1.0, carry=carry, prior=0.1) for carry in (0.3, 0.55)),
)


def _first_weight(memory: Memory) -> float:
    """The first value of a stationary series holds all earlier innovations, so it counts less."""
    return float(np.sqrt(1 - memory.rho**2)) or 1.0


# For each memory: the log of its prior and of its whitening's determinant.
LOG_WEIGHTS = np.log([memory.prior * _first_weight(memory) for memory in MEMORIES])


def whiten(columns: np.ndarray, memory: Memory, size: np.ndarray) -> np.ndarray:
    """Along the last axis of `columns` [..., N], where the noise has `size` [N]."""
    rho, undo, carry, _ = memory
    white = scipy.signal.lfilter([1, -rho - carry, rho * carry], [1, -undo], columns) / size
    white[..., 0] *= _first_weight(memory)
    return white


def whiten_all(columns: np.ndarray, size: np.ndarray) -> np.ndarray:
    """[..., N] to [M, ..., N]."""
    return np.stack([whiten(columns, memory, size) for memory in MEMORIES])


def is_too_smooth(innovations: np.ndarray) -> bool:
    """Innovations that follow each other this closely are trend that the fit has yet to follow."""
    agreement = np.sign(innovations[1:-1] * innovations[2:])
    return bool(agreement.mean() > max(_SMOOTHEST, 2.5 / np.sqrt(len(agreement))))


def is_informative(values: np.ndarray) -> np.ndarray:
    """[N]: every point but those deep inside a stretch that is exactly constant.

    Such a stretch tells nothing of the noise. Left whole, it would make the noise elsewhere look
    smaller than it is, and its tails heavier. A series that hardly moves at all may be a clean
    curve, and is kept whole.
    """
    if np.count_nonzero(np.diff(values)) < _NOISY_MOVES:
        return np.ones(len(values), bool)
    around = np.lib.stride_tricks.sliding_window_view(values, 2 * _KEPT_ENDS + 1)
    return np.pad(np.ptp(around, axis=1) > 0, _KEPT_ENDS, constant_values=True)


def dithered(values: np.ndarray) -> np.ndarray:
    """Counts and rounded values stand still between moves of one unit, which pass for events.

    If a series looks like that, noise of half a unit is added, from a fixed seed.
    """
    moves = np.diff(values)
    unit = np.abs(moves[moves != 0]).min()
    smallest = moves[(moves != 0) & (np.abs(moves) < 1.5 * unit)]
    enough = _UNIT_STAIRS if np.ptp(np.sign(smallest)) == 0 else _UNIT_BLIPS
    if len(smallest) < enough or np.mean(moves == 0) < _STILL_SHARE:
        return values
    return values + unit / 2 * np.random.default_rng(0).standard_normal(len(values))


def tents(axis: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """[C, N]: lines that are 1 at one of the `corners` [C] and 0 at the others."""
    return np.stack([np.interp(axis, corners, row) for row in np.eye(len(corners))])
