import collections

import pytest

from trace_data import (
    alchemy_task,
    generate_episodes,
)
from trace_jax.batches.layout import make_layout


@pytest.mark.parametrize(
    ("kind", "hops", "length", "queries"),
    [
        ("withheld", 2, 181, 8),
        ("composition", 2, 270, 48),
        ("composition", 5, 273, 48),
        ("decomposition", 2, 581, 24),
        ("decomposition", 5, 3605, 24),
    ],
)
def test_sequences_have_the_papers_lengths(kind, hops, length, queries):
    _, val = generate_episodes(kind, hops)
    layout = make_layout(alchemy_task(val, val).splits["val"], packed=False)
    assert (layout.row_length, len(layout)) == (length, 154 * queries)


def test_composition_queries_are_spread_over_the_ends():
    queries = generate_episodes("composition", 3)[1].queries[0]
    for start in range(8):
        assert sorted(collections.Counter(queries[queries[:, 0] == start, -1]).values()) == [
            1,
            1,
            2,
            2,
        ]
