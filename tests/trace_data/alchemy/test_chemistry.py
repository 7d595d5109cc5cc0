import numpy as np

from trace_data import (
    generate_episodes,
)
from trace_data.alchemy.episodes import STONE_SHAPE, chemistries, walks


def test_chemistries():
    stones = chemistries()
    assert len(np.unique(stones, axis=0)) == 1536
    assert len(np.unique(stones)) == 80
    *looks, reward = np.unravel_index(stones, STONE_SHAPE)
    assert np.all(np.sort(reward) == [0, 1, 1, 1, 2, 2, 2, 3])
    for axis in range(3):
        starts = np.array([corner for corner in range(8) if not corner >> axis & 1])
        assert np.all(abs(reward[:, starts] - reward[:, starts | 1 << axis]) == 1)
        change = np.stack(looks)[:, :, starts | 1 << axis] - np.stack(looks)[:, :, starts]
        assert np.all(change == change[..., :1])  # a potion does the same to every stone
    train, val = generate_episodes("withheld")
    assert (len(train.stones), len(val.stones)) == (1382, 154)
    assert len(np.unique(np.vstack([train.stones, val.stones]), axis=0)) == 1536


def test_walks():
    assert [len(walks(hops)) for hops in range(1, 6)] == [24, 48, 96, 144, 240]
    assert [len({w[-1] for w in walks(hops) if w[0] == 0}) for hops in range(1, 6)] == [
        3,
        3,
        4,
        3,
        4,
    ]
