"""Stones, potions and the 1,536 chemistries.

A chemistry puts a stone on each corner of a cube. A corner is three bits, one for each axis, and
each axis a has two potions: potion 2a clears bit a, and potion 2a + 1 sets it. So GREEN (1) leads
from corner 0b100 to 0b101, and RED (0) leads back. As corners are numbered by what the potions do,
they can be read off any episode.
"""

import functools
import itertools

import numpy as np

FEATURES = {
    "color": ("red", "purple", "blue"),
    "size": ("small", "medium", "large"),
    "roundness": ("pointy", "medium_round", "round"),
    "reward": ("-3", "-1", "1", "3"),
}
STONE_SHAPE = tuple(len(values) for values in FEATURES.values())
STONES = int(np.prod(STONE_SHAPE))
POTIONS = ("RED", "GREEN", "YELLOW", "ORANGE", "PINK", "CYAN")  # opposites are neighbours
CORNERS, AXES = 8, 3


def reward_level(stones: np.ndarray) -> np.ndarray:
    return stones % STONE_SHAPE[-1]


def _looks(corners: np.ndarray) -> list[np.ndarray]:
    """The four ways in which latent coordinates [8, 3] show as colour, size and roundness."""
    looks = [corners]
    for a, b in itertools.combinations(range(AXES), 2):
        look = corners.copy()
        look[:, a] = (corners[:, a] + corners[:, b]) // 2
        look[:, b] = (corners[:, a] - corners[:, b]) // 2
        looks.append(look)
    return looks


@functools.cache
def chemistries() -> np.ndarray:
    """[1536, 8]: the stone at each corner."""
    signs = 2 * (np.arange(CORNERS)[:, None] >> np.arange(AXES) & 1) - 1
    found = []
    for axes, directions in itertools.product(itertools.permutations(range(AXES)), signs):
        latent = (signs * directions)[:, axes]
        for look, best in itertools.product(_looks(latent), signs):
            found.append(
                np.ravel_multi_index((*(look + 1).T, (latent @ best + 3) // 2), STONE_SHAPE)
            )
    return np.array(found)


@functools.cache
def walks(hops: int) -> np.ndarray:
    """[W, hops + 2]: start corner, potions and end corner of every walk that revisits no stone."""
    found = []
    for start, axes in itertools.product(
        range(CORNERS), itertools.product(range(AXES), repeat=hops)
    ):
        path = list(itertools.accumulate(axes, lambda at, axis: at ^ 1 << axis, initial=start))
        if len(set(path)) == len(path):
            potions = [2 * axis + (at >> axis & 1) for axis, at in zip(axes, path[1:], strict=True)]
            found.append([start, *potions, path[-1]])
    return np.array(found)
