"""How the noise of a series grows and dies down, read from its roughness. N is the points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.special

from trace_analysis.findings.landmarks.noise import FLOOR, tents


class Size(NamedTuple):
    """How the noise grows and dies down, up to a constant factor."""

    relative: np.ndarray  # [N]
    doubt: np.ndarray  # [N], the variance of its logarithm


_ROBUST_DOF = 4  # the size is fitted as that of a Student's t, which a few jumps hardly move
_DRIFT = 2.5  # the prior deviation of the size's logarithm from one corner to the next
# Neighbouring bends share their points. So each gives only this much information on that logarithm,
# and counts for only this share of an observation when shapes are compared.
_INFORMATION, _OVERLAP = 0.7, 0.55
_PIECE_COST, _POINTS_FOR_A_PIECE = 1.3, 25  # the cost is in units of log N
_EARLY_SHAPES = ((0, 0.12, 1), (0, 0.3, 1))  # training is often roughest at its start
_MOST_DOUBT = 0.035  # more would let one wild stretch silence every test in the series
_DEEPEST_CALM = 30  # no stretch counts as quieter than the series by more than this factor
_BURST_POINTS, _BURST_SHARE = 15, 0.7
# Differencing a random walk's bends twice, and twice again, multiplies their size by these.
_GROWTH_OF_NOISE = (3.2, 3.6)
_SIGNAL_SHARE = 0.35  # bends that shrink below this share of that are not noise


def _log_size(bends: np.ndarray, joints: Sequence[float]) -> tuple[float, Size]:
    """A broken line through the logarithm of the size of `bends` [N], and its cost.

    `joints` are its corners, as shares of the series.
    """
    count, pieces = len(bends), len(joints) - 1
    basis = tents(np.linspace(0, 1, count), np.array(joints))
    steps = np.diff(np.eye(pieces + 1), axis=0) / _DRIFT
    stiffness = steps.T @ steps
    pull = 2 * _ROBUST_DOF / (_ROBUST_DOF + 3)  # the likelihood's expected curvature at each point
    solver = np.linalg.inv(pull * basis @ basis.T + stiffness)
    corners = np.full(pieces + 1, np.log(np.quantile(bends, 0.7)))
    for _ in range(30):
        squares = (bends / np.exp(corners @ basis)) ** 2
        slope = (_ROBUST_DOF + 1) * squares / (_ROBUST_DOF + squares) - 1
        corners += (move := solver @ (basis @ slope - stiffness @ corners))
        if np.abs(move).max() < 0.02:
            break
    cost = np.sum(corners @ basis + (_ROBUST_DOF + 1) / 2 * np.log1p(squares / _ROBUST_DOF))
    centred = basis - basis.mean(1, keepdims=True)
    covariance = np.linalg.inv(_INFORMATION * basis @ basis.T + stiffness)
    doubt = np.sum(centred * (covariance @ centred), axis=0)
    return float(cost + _PIECE_COST * pieces * np.log(count)), Size(np.exp(corners @ basis), doubt)


def _bends(axis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[N - 2]: each point's distance to the line through its neighbours, which is nearly all noise.

    Where a clean curve turns, bends follow each other closely. Their own bends are taken there.
    """
    share = (axis[1:-1] - axis[:-2]) / (axis[2:] - axis[:-2])
    signed = values[1:-1] - (1 - share) * values[:-2] - share * values[2:]
    bends = np.abs(signed)
    for growth in _GROWTH_OF_NOISE:
        signed = np.pad(np.diff(signed, 2), 1, mode="edge") / growth
        finer, coarser = scipy.ndimage.uniform_filter1d(np.abs([signed, bends]), 5, mode="mirror")
        bends = np.where(finer < _SIGNAL_SHARE * coarser, np.abs(signed), bends)
    return bends


def _spacing_effects(steps: np.ndarray, axis: np.ndarray) -> list[np.ndarray]:
    """Logarithms of size [N - 2]: the same at each checkpoint, or that of a walk in the steps."""
    usual = np.log(np.diff(steps) / np.diff(axis))
    walking = np.maximum(usual[1:], usual[:-1]) / 2
    return [0 * walking, *[walking - walking.mean()] * bool(np.ptp(walking) > 0.2)]


def size_of(steps: np.ndarray, axis: np.ndarray, values: np.ndarray) -> Size:
    """The mean of several shapes, from a constant upward, weighed by how well each fits."""
    bends = _bends(axis, values)
    bends = np.maximum(bends, max(FLOOR, np.quantile(bends, 0.7) / _DEEPEST_CALM))
    choices = [2**k for k in range(6) if not k or 2**k * _POINTS_FOR_A_PIECE <= len(bends)]
    shapes = [*_EARLY_SHAPES, *(np.linspace(0, 1, pieces + 1).tolist() for pieces in [0, *choices])]
    fitted = [
        (cost, np.log(fit.relative) + effect, fit.doubt)
        for effect in _spacing_effects(steps, axis)
        for cost, fit in (_log_size(bends / np.exp(effect), joints) for joints in shapes)
    ]
    costs, logs, doubts = map(np.array, zip(*fitted, strict=True))
    weights = scipy.special.softmax(-_OVERLAP * costs)
    mean = weights @ logs
    smooth = Size(np.exp(mean), np.minimum(weights @ (doubts + (logs - mean) ** 2), _MOST_DOUBT))
    # Noise also comes in bursts, too short for a piece of their own.
    bursts = _BURST_SHARE * scipy.ndimage.median_filter(bends, _BURST_POINTS, mode="mirror")
    relative = np.pad(np.maximum(smooth.relative, bursts), 1, mode="edge")
    # A series has longer to wander across a hole in its grid.
    relative *= np.sqrt(np.maximum(1, np.diff(axis, prepend=axis[0])))
    return Size(relative / np.median(relative), np.pad(smooth.doubt, 1, mode="edge"))
