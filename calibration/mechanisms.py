"""How many groups are found among simulated tokens whose true groups are known."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import scipy.signal
import scipy.special

from calibration.page import Table, percent
from trace_analysis.findings import tokens

STEPS, TOKENS, EXAMPLE = np.arange(0, 610, 10), 2000, 20
_TRIALS = 100
Random = np.random.Generator


def curves(times: np.ndarray, rng: Random, width: float = 15, noise: float = 0.2) -> np.ndarray:
    """[steps, tokens], with heavy-tailed noise that lasts and that an example's tokens share."""
    own = rng.standard_t(3, (len(STEPS), TOKENS))
    shared = rng.standard_t(3, (len(STEPS), TOKENS // EXAMPLE)).repeat(EXAMPLE, axis=1)
    wander = scipy.signal.lfilter([0.25], [1, -0.7], own + shared, axis=0)
    gains = rng.lognormal(1, 0.4, TOKENS) * scipy.special.expit((STEPS[:, None] - times) / width)
    return 5 - gains + noise * wander


def grouped(losses: np.ndarray) -> list[np.ndarray]:
    falls = tokens.falls_of(losses)
    learned = np.flatnonzero(tokens.are_learned(losses, falls))
    return [learned[i] for i in tokens.groups_of(STEPS, falls[:, learned], learned // EXAMPLE)]


def _planted(times: list[int], shares: list[float]) -> Callable[[Random], np.ndarray]:
    return lambda rng: curves(rng.normal(rng.choice(times, TOKENS, p=shares), 15), rng)


ONE_GROUP: dict[str, Callable[[Random], np.ndarray]] = {
    "All at once": lambda rng: curves(np.full(TOKENS, 305), rng, width=0.1, noise=0),
    "Normal times": lambda rng: curves(rng.normal(300, 60, TOKENS), rng),
    "Uniform times": lambda rng: curves(rng.uniform(50, 550, TOKENS), rng),
    "Skewed times": lambda rng: curves(rng.lognormal(5, 0.6, TOKENS), rng),
    "One time for each example": lambda rng: curves(
        rng.uniform(50, 550, TOKENS // EXAMPLE).repeat(EXAMPLE), rng
    ),
    "Each token in the same two stages": lambda rng: (
        curves(np.full(TOKENS, 100), rng) + curves(np.full(TOKENS, 400), rng)
    ),
}
_CASES = {name: (1, draw) for name, draw in ONE_GROUP.items()} | {
    "Halves, 5 checkpoints apart": (2, _planted([275, 325], [0.5, 0.5])),
    "Halves, 10 apart": (2, _planted([250, 350], [0.5, 0.5])),
    "A twentieth, 20 after the rest": (2, _planted([200, 400], [0.95, 0.05])),
    "Quarters, 12 apart": (4, _planted([120, 240, 360, 480], [0.25] * 4)),
}


def tables(work: Path) -> Iterator[Table]:
    rows = []
    for name, (true, draw) in _CASES.items():
        counts = np.array([len(grouped(draw(np.random.default_rng(i)))) for i in range(_TRIALS)])
        shares = (percent(x.mean()) for x in (counts < true, counts == true, counts > true))
        rows.append([name, str(true), *shares])
    yield Table("groups", ["Tokens", "Groups", "Too few", "Right", "Too many"], rows)
