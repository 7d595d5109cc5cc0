"""The sets of stones that factorise each task's accuracy (sections 3 to 5, appendices B and C)."""

import numpy as np

from trace_data.alchemy.chemistry import CORNERS, reward_level, walks
from trace_data.alchemy.episodes import Episodes
from trace_data.task import Event, nested_events

_BY_REWARD, _ADJACENCY = "Exact match by the query's reward", "Adjacency by the query's reward"
_NEIGHBOURHOOD = "Extended neighbourhood and its refinement"
EVENTS = {
    "withheld": (
        *nested_events("A", "B"),
        Event("wrong_half|A", "wrong_half", "A"),
        Event("C|B", "C", "B", by="reward", figure=_BY_REWARD),
        Event("C|A", "C", "A", by="reward", figure=_BY_REWARD),
        Event("reward_adjacent|A", "reward_adjacent", "A", by="reward", figure=_ADJACENCY),
        Event("adjacent|A", "adjacent", "A", by="reward", figure=_ADJACENCY),
        Event("C|reward_adjacent", "C", "reward_adjacent", by="reward", figure=_ADJACENCY),
        Event("wrong_adjacent|A", "wrong_adjacent", "A", by="reward", figure=_ADJACENCY),
    ),
    "composition": nested_events("A", "R"),
    "decomposition": (
        *nested_events("A", "B"),
        Event("EN|A", "EN", "A", figure=_NEIGHBOURHOOD),
        Event("NR|EN", "B", "EN", figure=_NEIGHBOURHOOD),
    ),
}


def candidate_sets(episodes: Episodes) -> dict[str, np.ndarray]:
    """The sets that the task's events use: stones [E * Q, 8] for each query, padded with -1."""
    corners, stones = np.arange(CORNERS), episodes.stones[:, None]
    start, potion = episodes.queries[..., :1], episodes.queries[..., -2:-1]
    reachable = np.zeros((CORNERS, CORNERS), bool)
    _, query_hops = episodes.hops
    every_walk = walks(query_hops)
    reachable[every_walk[:, 0], every_walk[:, -1]] = True
    # The half of the cube that the query's last potion leads to.
    axis, side = potion // 2, potion % 2
    half = ((corners >> axis) & 1) == side
    adjacent = np.bitwise_count(corners ^ start) == 1
    reward = reward_level(np.take_along_axis(stones, start, 2))
    members = {
        "A": np.ones_like(half),
        "B": half,
        "R": reachable[start[..., 0]],
        "EN": half | adjacent,
        "wrong_half": ~half,
        "adjacent": adjacent,
        "reward_adjacent": np.abs(reward_level(stones) - reward) == 1,
        "wrong_adjacent": adjacent & ~half,
    }
    used = {name for event in EVENTS[episodes.kind] for name in (event.inside, event.given)}
    return {
        name: np.where(member, stones, -1).reshape(-1, CORNERS)
        for name, member in members.items()
        if name in used
    }
