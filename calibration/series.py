"""Simulated series: grids, noise whose innovations have a deviation of 1, and planted shapes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.signal
import scipy.special

Rng = np.random.Generator
GRIDS: dict[str, Callable[[int], np.ndarray]] = {
    "even": lambda count: 50 * np.arange(count),
    "logarithmic": lambda count: np.geomspace(1, 2e4, count).round().astype(int).cumsum(),
}
INNOVATIONS: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "Normal": lambda rng, count: rng.standard_normal(count),
    "Heavy tails (t₃)": lambda rng, count: rng.standard_t(3, count) / np.sqrt(3),
    "Growing tenfold": lambda rng, count: rng.standard_normal(count) * np.geomspace(1, 10, count),
    "Dying tenfold": lambda rng, count: rng.standard_normal(count) * np.geomspace(10, 1, count),
}


def correlated(innovations: np.ndarray, rho: float) -> np.ndarray:
    """AR(1) noise, which is stationary from its first point unless it is a random walk."""
    first = innovations[0] / (np.sqrt(1 - rho**2) or 1)
    return scipy.signal.lfilter([1], [1, -rho], [first, *innovations[1:]])


def walk(rng: Rng, count: int) -> np.ndarray:
    return rng.standard_normal(count).cumsum()


def _in_bursts(rng: Rng, count: int) -> np.ndarray:
    sizes = np.exp(0.5 * np.sqrt(1 - 0.9**2) * correlated(rng.standard_normal(count), 0.9))
    return correlated(rng.standard_normal(count) * sizes, 0.8)


def _changing(factor: float) -> Callable[[Rng, int], np.ndarray]:
    def draw(rng: Rng, count: int) -> np.ndarray:
        sizes = np.where(np.arange(count) < rng.uniform(0.3, 0.7) * count, 1, factor)
        return correlated(rng.standard_normal(count) * sizes, 0.8)

    return draw


def _flipping(rng: Rng, count: int) -> np.ndarray:
    levels = rng.integers(2, size=count)
    return np.where(np.arange(count) < count // 2, levels, levels[count // 2]).astype(float)


# Noise that real runs have, beyond the family that the targets were set for.
OTHER_NOISE: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "A walk seen through errors 3 times its step": lambda rng, count: (
        walk(rng, count) + 3 * rng.standard_normal(count)
    ),
    "A walk with momentum 0.5": lambda rng, n: correlated(rng.standard_normal(n), 0.5).cumsum(),
    "ρ = 0.8, falling fivefold at once": _changing(0.2),
    "ρ = 0.8, rising fivefold at once": _changing(5),
    "ρ = 0.8, in bursts": _in_bursts,
    "An accuracy near 98% on 200 examples": lambda rng, count: rng.binomial(200, 0.98, count) / 200,
    "ρ = 0.8, smoothed by a moving average of 0.9": lambda rng, count: correlated(
        correlated(rng.standard_normal(count), 0.8), 0.9
    ),
    "A walk, smoothed by the same": lambda rng, count: correlated(walk(rng, count), 0.9),
    "Log-normal": lambda rng, count: rng.lognormal(size=count),
    "Flips between two levels, which stop halfway": _flipping,
    "A constant, and then 5 noisy points": lambda rng, count: np.append(
        np.zeros(count - 5), rng.standard_normal(5)
    ),
}
# Of the share of the run that has passed. Each has a range of about 1.
DRIFTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Ramp": lambda time: time,
    "Exponential decay": lambda time: np.exp(-8 * time),
    "Power law": lambda time: (1 + 100 * time) ** -0.5,
}

# Accuracies of the share of the run that has passed. None has a landmark.
GRADUAL: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Flat": lambda time: 0.3 + 0 * time,
    "Ramp": lambda time: 0.05 + 0.85 * time,
    "Exponential decay": lambda time: 0.95 - 0.9 * np.exp(-8 * time),
    "Power law": lambda time: 0.95 - 0.9 * (1 + 100 * time) ** -0.5,
}
SPARSE_GRIDS: dict[str, Callable[[int], np.ndarray]] = {
    "even": GRIDS["even"],
    "logarithmic": lambda count: np.geomspace(100, 1e5, count).round().astype(int),
}


def measured(rng: Rng, truth: np.ndarray, examples: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """An accuracy and its standard errors: half the time, on the same examples at every step."""
    hardness = rng.random((examples, rng.choice([1, len(truth)])))
    accuracy = np.mean(hardness < truth, axis=0)
    return accuracy, np.sqrt(accuracy * (1 - accuracy) / examples)


class Planted(NamedTuple):
    kind: str
    shape: Callable[[np.ndarray], np.ndarray]  # of the number of points since it happened
    from_end: int = 0  # how many points follow it; 0 puts it anywhere in the middle 60%


def _s_curve(scale: float) -> Planted:
    return Planted("transition", lambda since: 20 * scipy.special.expit(since / scale))


PLANTED = {
    "Jump of 8": Planted("transition", lambda since: 8.0 * (since > 0)),
    "S-curve of 20 over 4 points": _s_curve(1),
    "S-curve of 20 over 7 points": _s_curve(1.5),
    "S-curve of 20 over 13 points": _s_curve(3),
    "Peak of 20, 9 points wide": Planted("peak", lambda since: 20 * np.exp(-(since**2) / 32)),
    "Trough of 20, 9 points wide": Planted("trough", lambda since: -20 * np.exp(-(since**2) / 32)),
    "Spike of 20 that halves every 3 points": Planted(
        "spike", lambda since: 20 * (since > 0) * 0.5 ** (abs(since - 0.5) / 3)
    ),
    "Spike of 10": Planted("spike", lambda since: 10.0 * (since == 0.5)),
    "Onset of 2.5 a point, 10 from the end": Planted("onset", lambda x: 2.5 * x.clip(0), 10),
    "Onset of 8 a point, 2 from the end": Planted("onset", lambda x: 8 * (x + 0.5).clip(0), 2),
    "Step of 12 in the last gap": Planted("onset", lambda since: 12.0 * (since > 0), 1),
}
