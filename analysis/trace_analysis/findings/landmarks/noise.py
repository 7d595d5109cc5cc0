"""The noise that a landmark must stand out from: its memory, how to undo that, and its size.

An innovation is the part of a value's noise that earlier values do not predict. To whiten a series
is to turn it into its innovations, each in units of the local size of the noise. That size may
grow and die down, and is read from the roughness of the series.

Shapes: N points, M kinds of memory, C columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.special

# As a share of the series' range. Without it, rounding would count as evidence in a clean curve.
FLOOR = 3e-4
MIN_POINTS = 6  # fewer cannot show their own noise
_SMOOTHEST = 0.4  # the mean product of the signs of neighbouring innovations
# So many equal moves show a unit: fewer, all one way or both ways, may be a clean curve's steps.
_UNIT_STAIRS, _UNIT_BLIPS, _STILL_SHARE = 5, 3, 0.2
_PARTS, _SWING = 30, 0.02  # a swing moves the mean of one such part by this share of the range
_KEPT_ENDS = 3  # points at each end of a constant stretch, which make a landmark's flank
_NOISY_MOVES = 12  # a broken line can follow fewer exactly, and they show no noise

_FLIPS, _FLIP_SLACK, _FLIP_SHARE = 3, 0.25, 0.1
_LANDMARK_BENDS, _ROUGHER = 3, 1.6

_FEW_BENDS = 14  # so few cannot tell a change in the noise from a landmark
_ROBUST_DOF = 4  # the size is fitted as that of a Student's t, which a few jumps hardly move
_DRIFT = 2.5  # the prior deviation of the size's logarithm from one corner to the next
# Neighbouring bends share their points. So each gives only this much information on that logarithm,
# and counts for only this share of an observation when shapes are compared.
_INFORMATION, _OVERLAP = 0.7, 0.55
_PIECE_COST, _POINTS_FOR_A_PIECE = 1.3, 25  # the cost is in units of log N
# Training is often roughest at its start, or quietest, at chance. So a corner there costs nothing.
_EARLY_SHAPES = ((0, 0.04, 0.1, 1), (0, 0.12, 1), (0, 0.3, 1))
_MOST_DOUBT = 0.035  # more would let one wild stretch silence every test in the series
_DEEPEST_CALM = 30  # no stretch counts as quieter than the series by more than this factor
_BURST_POINTS, _BURST_SHARE = 15, 0.7
# Differencing a random walk's bends twice, and twice again, multiplies their size by these.
_GROWTH_OF_NOISE = (3.2, 3.6)
_SIGNAL_SHARE = 0.35  # bends that shrink below this share of that are not noise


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
    *(Memory(rho) for rho in (0.25, 0.5, 0.7, 0.82, 0.89, 0.93, 0.96, 0.985)),
    *(Memory(1.0, undo=undo, prior=0.3) for undo in (0.3, 0.55, 0.75, 0.88, 0.96)),
    *(Memory(1.0, carry=carry, prior=0.1) for carry in (0.3, 0.55)),
    # These two are under a moving average, and come last.
    Memory(0.9, carry=0.8, prior=0.1),
    Memory(1.0, carry=0.85, prior=0.003),
)


def _first_weight(memory: Memory) -> float:
    """The first value of a stationary series holds all earlier innovations, so it counts less."""
    return float(np.sqrt(1 - memory.rho**2)) or 1.0


# For each memory: the log of its prior and of its whitening's determinant.
_LOG_WEIGHTS = np.log([memory.prior * _first_weight(memory) for memory in MEMORIES])


def log_weights(values: np.ndarray) -> np.ndarray:
    """[M]. Smoothed noise can mimic any clean S or U, so it counts only in a series that swings."""
    moves = np.diff([part.mean() for part in np.array_split(values, min(len(values), _PARTS))])
    ways = np.sign(moves[np.abs(moves) > _SWING * np.ptp(values)])
    swings = np.count_nonzero(np.diff(ways)) > 1
    return _LOG_WEIGHTS if swings else np.append(_LOG_WEIGHTS[:-2], [-np.inf] * 2)


def whiten(columns: np.ndarray, memory: Memory, size: np.ndarray) -> np.ndarray:
    """Along the last axis of `columns` [..., N], where the noise has `size` [N]."""
    rho, undo, carry, _ = memory
    white = columns.astype(float)
    white[..., 1:] -= (rho + carry) * columns[..., :-1]
    if carry:
        white[..., 2:] += rho * carry * columns[..., :-2]
    if undo:  # a recursive filter, without scipy.signal, which takes seconds to import
        band = np.broadcast_to([[1], [-undo]], (2, len(size)))
        white = scipy.linalg.lapack.dtbtrs(band, white.T, uplo="L")[0].T
    white /= size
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

    So do a few noisy points after a constant. Noise of their size, or of half a unit, is added to
    such a series, from a fixed seed.
    """
    moves = np.diff(values)
    if np.mean(moves == 0) < _STILL_SHARE:
        return values
    size = max(_unit(moves) / 2, _zigzag(moves))
    return values + size * np.random.default_rng(0).standard_normal(len(values))


def _unit(moves: np.ndarray) -> float:
    """Of a series that moves by whole units, or 0."""
    unit = np.abs(moves[moves != 0]).min()
    smallest = moves[(moves != 0) & (np.abs(moves) < 1.5 * unit)]
    enough = _UNIT_STAIRS if np.ptp(np.sign(smallest)) == 0 else _UNIT_BLIPS
    return float(unit) if len(smallest) >= enough else 0.0


def _zigzag(moves: np.ndarray) -> float:
    """Its size, in a series whose few moves go up and down in a row; or 0."""
    turns = np.flatnonzero(moves[1:] * moves[:-1] < 0)
    stretches = np.cumsum(moves == 0)[turns]
    if np.count_nonzero(moves) >= _NOISY_MOVES or np.all(np.diff(stretches)):
        return 0.0
    return float(np.median(np.abs(moves[np.union1d(turns, turns + 1)])))


def flips(values: np.ndarray) -> bool:
    """Whether a series only goes back and forth between two levels. Its last flip is no event.

    Unlike one with a few spikes, it spends a fair share of that time at each level.
    """
    is_high = values > values.min() + np.ptp(values) / 2
    crossings = np.flatnonzero(np.diff(is_high))
    if len(crossings) < _FLIPS or min(is_high.sum(), (~is_high).sum()) < _FLIPS:
        return False
    low, high = np.median(values[~is_high]), np.median(values[is_high])
    is_tight = np.abs(values - np.where(is_high, high, low)).max() < _FLIP_SLACK * (high - low)
    share = is_high[crossings[0] : crossings[-1] + 2].mean()
    return bool(is_tight and _FLIP_SHARE <= share <= 1 - _FLIP_SHARE)


def jitter_against(errors: np.ndarray, axis: np.ndarray, values: np.ndarray) -> float:
    """How many times its errors a series jitters by, or 1 if it is not clearly more than that.

    A sharp landmark bends it in a few places, so the larger bends are not heeded. A smooth one
    bends it steadily, and the changes of the bends are then far smaller than noise makes them.
    """
    bends = _signed_bends(axis, values) / errors[1:-1] / np.sqrt(1.5)
    plain, steady = _lower_size(bends), _lower_size(np.diff(bends) / np.sqrt(10 / 3))
    jitter = steady if 0 < steady < plain / 2 else plain
    return jitter if jitter > _ROUGHER else 1.0


def _lower_size(noise: np.ndarray) -> float:
    """The deviation of normal `noise`, from a lower quantile; 0 if there is too little of it."""
    middle = (len(noise) - _LANDMARK_BENDS) // 2
    usual = scipy.special.ndtri(0.5 + (middle + 1) / (len(noise) + 1) / 2)
    return float(np.sort(np.abs(noise))[middle] / usual) if middle > 0 else 0.0


def tents(axis: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """[C, N]: lines that are 1 at one of the `corners` [C] and 0 at the others."""
    return np.stack([np.interp(axis, corners, row) for row in np.eye(len(corners))])


class Size(NamedTuple):
    """How the noise grows and dies down, up to a constant factor."""

    relative: np.ndarray  # [N]
    doubt: np.ndarray  # [N], the variance of its logarithm


def size_of(steps: np.ndarray, axis: np.ndarray, values: np.ndarray) -> Size:
    """The mean of several shapes, from a constant upward, weighed by how well each fits."""
    # A series has longer to wander across a hole in its grid.
    holes = np.sqrt(np.maximum(1, np.diff(axis, prepend=axis[0])))
    bends = _bends(axis, values)
    bends = np.maximum(bends, max(FLOOR, np.quantile(bends, 0.7) / _DEEPEST_CALM))
    choices = [2**k for k in range(6) if not k or 2**k * _POINTS_FOR_A_PIECE <= len(bends)]
    shapes = [*_EARLY_SHAPES, *(np.linspace(0, 1, pieces + 1).tolist() for pieces in [0, *choices])]
    if is_few := len(bends) < _FEW_BENDS:
        shapes = [[0.0]]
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
    share = 0 if is_few else _BURST_SHARE
    bursts = share * scipy.ndimage.median_filter(bends, _BURST_POINTS, mode="mirror")
    relative = np.pad(np.maximum(smooth.relative, bursts), 1, mode="edge") * holes
    return Size(relative / np.median(relative), np.pad(smooth.doubt, 1, mode="edge"))


def _signed_bends(axis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[N - 2]: how far each point lies above the line through its neighbours."""
    share = (axis[1:-1] - axis[:-2]) / (axis[2:] - axis[:-2])
    return values[1:-1] - (1 - share) * values[:-2] - share * values[2:]


def _bends(axis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[N - 2]: the sizes of the bends, which are nearly all noise.

    Where a clean curve turns, bends follow each other closely. Their own bends are taken there.
    """
    signed = _signed_bends(axis, values)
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
    if np.ptp(walking) > 0.2:
        return [np.zeros_like(walking), walking - walking.mean()]
    return [np.zeros_like(walking)]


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
    paid = pieces - (joints in _EARLY_SHAPES)
    return float(cost + _PIECE_COST * paid * np.log(count)), Size(np.exp(corners @ basis), doubt)
