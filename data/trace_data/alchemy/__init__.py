"""Alchemy's episodes as a task: their tokens, and the sets of stones that factorise the accuracy.

An example is one support, the trunk, with each query as a branch.
"""

import dataclasses
import itertools

import numpy as np

from trace_data.alchemy.episodes import (
    AXES,
    CORNERS,
    FEATURES,
    MAX_HOPS,
    POTIONS,
    STONE_SHAPE,
    STONES,
    Episodes,
    reward_level,
    walks,
)
from trace_data.errors import require
from trace_data.split import Link, Split
from trace_data.task import Event, Task, nested_events

ENCODINGS = ("features", "stones", "transitions")
SUPPORT_ORDERS = ("fixed", "reshuffled")
# Token 0 is padding. Then come the two separators, the potions and the feature values.
_BECOMES, _NEXT, _FIRST_POTION = 1, 2, 3
_FIRST_FEATURE = _FIRST_POTION + len(POTIONS) + np.cumsum([0, *STONE_SHAPE])
# Where a whole transition is one token, its end stone and its later potions need ids of their own.
_END_OFFSET = sum(STONE_SHAPE)
_FIRST_LATER_POTION = _FIRST_FEATURE[-1] + _END_OFFSET
_REWARDS = ("reward -3", "reward -1", "reward +1", "reward +15")
_BY_REWARD, _ADJACENCY = "Exact match by the query's reward", "Adjacency by the query's reward"
_NEIGHBOURHOOD = "Extended neighbourhood and its refinement"
# The paper's sections 3 to 5, and its appendices B and C.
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


def alchemy_task(
    train: Episodes, val: Episodes, *, encoding: str = "features", support_order: str = "fixed"
) -> Task:
    """Turn Alchemy episodes into a task: name the stone that each query ends at, out of 108.

    An example is one episode: its support, then all its queries. Each query sees the support and
    no other query (see `Split.branches`), and is scored at its last token.

    Args:
        train: The training episodes, from `generate_episodes` or `read_episodes`.
        val: The validation episodes, with the same numbers of hops.
        encoding: What a token is. `features` is the paper's encoding, with a token for each feature
            of a stone, each potion and each separator: 11 for a single hop of the support. `stones`
            has one for each stone and potion (3), and `transitions` one for the whole transition.
            Those two give a token several feature ids. Their shorter sequences cost less, but the
            model no longer has to learn which features belong together.
        support_order: `fixed` keeps each support in its order. `reshuffled` has training reorder
            it each time that it is drawn, so that the order cannot be memorised.

    Returns:
        A `Task` with the events that factorise its accuracy, the annotation `answer_corner` and the
        target annotation `reward`, which is that of the query's first stone. A note warns if the
        two sets of episodes share a chemistry.

    Raises:
        DataError: If an option is unknown, or the two sets differ in their hops.

    Examples:
        >>> from trace_data import alchemy_task, generate_episodes
        >>> task = alchemy_task(*generate_episodes("withheld"))
        >>> task.splits["val"].inputs.shape  # 16 transitions of 11 tokens, and 8 queries of 5
        (154, 216)
        >>> [event.name for event in task.events if event.stage]
        ['A', 'B|A', 'C|AB']
    """
    require(encoding in ENCODINGS, f"Unknown encoding {encoding!r}. Choose from {ENCODINGS}.")
    require(support_order in SUPPORT_ORDERS, f"support_order must be one of {SUPPORT_ORDERS}.")
    require(
        train.hops == val.hops,
        f"The training episodes have {train.hops} support and query hops, and the validation ones "
        f"{val.hops}. Give two files of the same task.",
    )
    shared = len({*map(tuple, train.stones.tolist())} & {*map(tuple, val.stones.tolist())})
    leak = f"{shared} validation chemistries are also trained on, so accuracy may be memorisation."
    corners = [
        "/".join(POTIONS[2 * axis + (corner >> axis & 1)].lower() for axis in range(AXES))
        for corner in range(CORNERS)
    ]
    held_out = _split(val, encoding, False)
    return Task(
        {
            "train": _split(train, encoding, support_order == "reshuffled"),
            "val": dataclasses.replace(held_out, links=_links(val, held_out)),
        },
        name=f"Alchemy {train.kind}" + (f", {max(train.hops)} hops" if max(train.hops) > 1 else ""),
        labels={"answer_corner": corners, "reward": _REWARDS},
        events=EVENTS[train.kind],
        vocabulary=int(
            _FIRST_LATER_POTION + (MAX_HOPS - 1) * len(POTIONS)
            if encoding == "transitions"
            else _FIRST_FEATURE[-1]
        ),
        classes=STONES,
        notes=[leak] if shared else [],
        token_names=_token_names(),
        class_names=["/".join(stone) for stone in itertools.product(*FEATURES.values())],
    )


def _split(episodes: Episodes, encoding: str, reshuffle: bool) -> Split:
    support = _tokens(episodes.stones, episodes.support, encoding, answer=True)
    queries = _tokens(episodes.stones, episodes.queries, encoding, answer=False)
    if encoding == "transitions":
        most = max(support.shape[3], queries.shape[3])
        support, queries = (
            np.pad(x, [(0, 0)] * 3 + [(0, most - x.shape[3])]) for x in (support, queries)
        )
    count, trunk = len(support), support.shape[1] * support.shape[2]
    inputs = np.concatenate([x.reshape(count, -1, *x.shape[3:]) for x in (support, queries)], 1)
    branches = np.pad(np.repeat(1 + np.arange(queries.shape[1]), queries.shape[2]), (trunk, 0))

    def at_last_potion(values: np.ndarray | int, fill: int) -> np.ndarray:
        spread = np.full(inputs.shape[:2], fill, np.int16)
        spread[:, trunk + queries.shape[2] - 1 :: queries.shape[2]] = values
        return spread

    start, end = episodes.queries[..., 0], episodes.queries[..., -1]
    rewards = reward_level(np.take_along_axis(episodes.stones, start, 1))
    return Split(
        inputs,
        at_last_potion(np.take_along_axis(episodes.stones, end, 1), 0),
        at_last_potion(1, 0),
        annotations={"answer_corner": at_last_potion(end, -1)},
        target_annotations={"reward": at_last_potion(rewards, -1)},
        candidates=_candidate_sets(episodes),
        branches=np.broadcast_to(branches, inputs.shape[:2]),
        exchangeable=(support.shape[1], support.shape[2]) if reshuffle else (0, 0),
    )


def _tokens(
    stones: np.ndarray, transitions: np.ndarray, encoding: str, *, answer: bool
) -> np.ndarray:
    """[E, M, length] token ids, or [E, M, length, F] where a token is a sum of features."""
    start, end = (
        np.stack(
            np.unravel_index(np.take_along_axis(stones, transitions[..., i], 1), STONE_SHAPE), -1
        )
        + _FIRST_FEATURE[:-1]
        for i in (0, -1)
    )
    potions = transitions[..., 1:-1] + _FIRST_POTION
    if encoding == "transitions":
        later = transitions[..., 2:-1] + len(POTIONS) * np.arange(potions.shape[2] - 1)
        end = end + _END_OFFSET if answer else np.zeros_like(end)
        parts = [start, potions[..., :1], end, later + _FIRST_LATER_POTION]
        return np.concatenate(parts, axis=2)[:, :, None].astype(np.int16)
    if encoding == "features":
        ones = np.ones_like(potions[..., :1])
        parts = [start, potions, _BECOMES * ones, end, _NEXT * ones]
    else:
        parts = [start[:, :, None], potions[..., None] * [1, 0, 0, 0], end[:, :, None]]
    return np.concatenate(parts if answer else parts[:2], axis=2).astype(np.int16)


def _token_names() -> list[str]:
    features = list(itertools.chain(*FEATURES.values()))
    ends = [f"→{feature}" for feature in features]
    return ["", "→", ";", *POTIONS, *features, *ends, *POTIONS * (MAX_HOPS - 1)]


def _links(episodes: Episodes, split: Split) -> dict[str, Link]:
    """From each token of a query to every token of the transitions that hold one stone."""
    trunk = int(np.count_nonzero(split.branches[0] == 0))
    rest = split.branches.shape[1] - trunk
    ends = np.repeat(episodes.support[..., [0, -1]], trunk // episodes.support.shape[1], axis=1)
    offers = np.pad(ends, ((0, 0), (0, rest), (0, 0)), constant_values=-1)
    queries = np.repeat(episodes.queries, rest // episodes.queries.shape[1], axis=1)
    wants = np.pad(queries, ((0, 0), (trunk, 0), (0, 0)), constant_values=-1)
    return {"query_stone": (wants[..., 0], offers), "answer_stone": (wants[..., -1], offers)}


def _candidate_sets(episodes: Episodes) -> dict[str, np.ndarray]:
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
