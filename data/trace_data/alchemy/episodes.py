"""Stones, potions, the 1,536 chemistries, and the episodes that show one and ask about it.

A chemistry puts a stone on each corner of a cube. A corner is three bits, one for each axis, and
each axis a has two potions: potion 2a clears bit a, and potion 2a + 1 sets it. So GREEN (1) leads
from corner 0b100 to 0b101, and RED (0) leads back. As corners are numbered by what the potions do,
they can be read off any episode.
"""

import dataclasses
import functools
import itertools

import numpy as np

from trace_data.errors import require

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
KINDS = ("withheld", "composition", "decomposition")
MAX_HOPS = 5
_QUERIES_PER_START = 6


def reward_level(stones: np.ndarray) -> np.ndarray:
    return stones % STONE_SHAPE[-1]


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


@dataclasses.dataclass(frozen=True, eq=False)
class Episodes:
    """E episodes. A transition is its start corner, its potions and its end corner."""

    stones: np.ndarray  # [E, 8], by corner
    support: np.ndarray  # [E, M, hops + 2]
    queries: np.ndarray  # [E, Q, hops + 2]

    @property
    def hops(self) -> tuple[int, int]:
        """Of the support and of the queries."""
        return self.support.shape[2] - 2, self.queries.shape[2] - 2

    @property
    def kind(self) -> str:
        support, query = self.hops
        return "composition" if query > 1 else "decomposition" if support > 1 else "withheld"


def generate_episodes(kind: str, hops: int = 2, *, seed: int = 0) -> tuple[Episodes, Episodes]:
    """Generate an Alchemy episode for each of the 1,536 chemistries, and split them 90/10.

    A chemistry puts 8 stones on the corners of a cube, and three pairs of opposite potions move a
    stone along its edges. A hop is one such move. An episode shows transitions of one chemistry,
    the support, and its queries ask which stone some potions turn another into.

    Args:
        kind: The task. `withheld` shows the 16 single hops of two potion pairs, and asks for the 8
            of the third. `composition` shows all 24 single hops, and asks for 48 walks of `hops`
            hops. `decomposition` shows every walk of `hops` hops, and asks for the 24 single ones.
        hops: The length of a walk, from 2 to 5; no walk visits a stone twice. `withheld` ignores
            it. The support of `decomposition` grows with it, from 48 walks to 240.
        seed: Decides the split, the order of each support, and which pair or walks are asked for.

    Returns:
        The 1,382 training and 154 validation episodes, for `alchemy_task`. They share no chemistry.
        Each set has `stones` [episodes, 8], the stone on each corner, and `support` and `queries`
        [episodes, transitions, hops + 2], whose rows are a start corner, potions and an end corner.

    Raises:
        DataError: If `kind` is unknown or `hops` is out of range.

    Examples:
        >>> from trace_data import generate_episodes
        >>> train, val = generate_episodes("composition", hops=3)
        >>> len(train.stones), val.support.shape, val.queries.shape
        (1382, (154, 24, 3), (154, 48, 5))
    """
    require(kind in KINDS, f"Unknown Alchemy task {kind!r}. Choose from {KINDS}.")
    require(kind == "withheld" or 2 <= hops <= MAX_HOPS, f"hops is {hops}; give 2 to {MAX_HOPS}.")
    rng = np.random.default_rng([seed, 3])
    stones = rng.permutation(chemistries())
    support, queries = map(np.array, zip(*(_episode(kind, hops, rng) for _ in stones), strict=True))
    cut = round(0.9 * len(stones))
    return (
        Episodes(stones[:cut], support[:cut], queries[:cut]),
        Episodes(stones[cut:], support[cut:], queries[cut:]),
    )


def _episode(kind: str, hops: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    single = walks(1)
    if kind == "withheld":
        _, potion, _ = single.T
        withheld = potion // 2 == rng.integers(AXES)
        return rng.permutation(single[~withheld]), single[withheld]
    if kind == "composition":
        return rng.permutation(single), _spread_queries(hops, rng)
    # As in the published files, the walks from one stone stay together.
    shuffled = rng.permutation(walks(hops))
    return shuffled[np.argsort(rng.permutation(CORNERS)[shuffled[:, 0]], kind="stable")], single


def _spread_queries(hops: int, rng: np.random.Generator) -> np.ndarray:
    """Six walks from each corner, taking each reachable end in turn."""
    every = rng.permutation(walks(hops))
    start, end = every[:, 0], every[:, -1]
    pair = start * CORNERS + end
    turn = np.tril(pair[:, None] == pair, -1).sum(1)  # how many earlier walks have the same ends
    order = np.lexsort((turn, start)).reshape(CORNERS, -1)
    return every[order[:, :_QUERIES_PER_START].reshape(-1)]
