"""The JSON episode format that the Alchemy study publishes."""

import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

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
)
from trace_data.errors import DataError, require
from trace_data.files import Document, read_document

# The paper's spellings, as the files have them.
_VALUE_SPELLINGS = {"pink": "red", "violet": "purple", "15": "3"}
_POTION_SPELLINGS = {"TURQUOISE": "CYAN"}
_TRANSITION = re.compile(r"\s*+\{([^{}]*+)\}([\w\s]*+)(?:->|→)\s*+\{([^{}]*+)\}\s*+")


class _BadTransition(DataError):
    def __init__(self, text: Any, cause: str) -> None:
        super().__init__(f"{ascii(text)[:240]} {cause}")
        self.text = str(text)


@functools.lru_cache(maxsize=1024)
def _stone(text: str) -> int:
    pairs = [[word.strip() for word in part.split(":")] for part in text.lower().split(",")]
    given = {pair[0].replace("colour", "color"): pair[-1].lstrip("+") for pair in pairs}
    values = [_VALUE_SPELLINGS.get(given.get(name, ""), given.get(name, "")) for name in FEATURES]
    known = list(zip(values, FEATURES.values(), strict=True))
    require(
        len(pairs) == len(FEATURES) and all(value in options for value, options in known),
        f"has a stone that is not one value each of {FEATURES}.",
    )
    return int(np.ravel_multi_index([options.index(v) for v, options in known], STONE_SHAPE))


def _transition(text: Any) -> list[int]:
    """Start stone, potions, end stone."""
    try:
        parts = _TRANSITION.fullmatch(text) if isinstance(text, str) else None
        if parts is None:
            raise DataError("must read '{stone} POTION ... -> {stone}'.")
        potions = [_POTION_SPELLINGS.get(name, name) for name in parts[2].upper().split()]
        require(
            1 <= len(potions) <= MAX_HOPS and set(potions) <= set(POTIONS),
            f"must have 1 to {MAX_HOPS} potions from {POTIONS}.",
        )
        return [_stone(parts[1]), *map(POTIONS.index, potions), _stone(parts[3])]
    except DataError as error:
        raise _BadTransition(text, str(error)) from None


def _corners(texts: list[str], transitions: list[list[int]]) -> dict[int, int]:
    """Each stone's corner, from which side of the cube it is on along each of the three axes.

    Along an axis that a transition's potions move on, they give the sides of its start and its end.
    Along any other, the two stones share a side, so what is known of one passes to the other. That
    is repeated until nothing new is learnt.
    """
    sides: dict[tuple[int, int], int] = {}
    while True:
        known = len(sides)
        for text, (start, *potions, end) in zip(texts, transitions, strict=True):
            for axis in range(AXES):
                moves = [potion % 2 for potion in potions if potion // 2 == axis]
                still = sides.get((start, axis), sides.get((end, axis)))
                ends = (1 - moves[0], moves[-1]) if moves else (still, still)
                consistent = all(a != b for a, b in itertools.pairwise(moves))
                for stone, side in zip((start, end), ends, strict=True):
                    consistent &= side is None or sides.setdefault((stone, axis), side) == side
                if not consistent:
                    raise _BadTransition(
                        text, "contradicts the rest of the episode. Mend or remove it."
                    )
        stones = {stone for transition in transitions for stone in (transition[0], transition[-1])}
        if len(sides) == known:
            break
    corners = {s: sum(sides.get((s, a), 0) << a for a in range(AXES)) for s in stones}
    require(
        len(stones) == len(set(corners.values())) == CORNERS and len(sides) == CORNERS * AXES,
        f"its {len(stones)} stones do not sit one on each corner of a cube, so it "
        "contradicts itself or is incomplete. Mend or remove it.",
    )
    return corners


def _episode(record: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    require(
        isinstance(record, dict)
        and all(
            isinstance(record.get(part), list) and record[part] for part in ("support", "query")
        ),
        "it needs the lists `support` and `query`, neither empty.",
    )
    texts = record["support"] + record["query"]
    transitions = [_transition(text) for text in texts]
    corners = _corners(texts, transitions)
    rows = [[corners[start], *potions, corners[end]] for start, *potions, end in transitions]
    support, queries = rows[: len(record["support"])], rows[len(record["support"]) :]
    support_hops, query_hops = ({len(row) - 2 for row in part} for part in (support, queries))
    require(
        len(support_hops) == len(query_hops) == 1 and {1} in (support_hops, query_hops),
        f"its support has {sorted(support_hops)} hops and its queries {sorted(query_hops)}. Each "
        "needs one length, and one of the two must be 1.",
    )
    return np.array(sorted(corners, key=corners.__getitem__)), np.array(support), np.array(queries)


def holds_episodes(document: Document) -> bool:
    return document.text.lstrip()[0] == "{" and bool(
        re.search(r'"episodes"\s*:\s*\{', document.text)
    )


def episodes_of(document: Document) -> Episodes:
    content = document.parse_json(document.text)
    records = content.get("episodes") if isinstance(content, dict) else None
    if not isinstance(records, dict) or not records:
        raise document.error(1, "expected an object whose `episodes` maps names to episodes.")
    episodes: list[tuple[np.ndarray, ...]] = []
    for name, record in records.items():
        try:
            episodes.append(_episode(record))
            (_, first_support, first_queries), (_, support, queries) = episodes[0], episodes[-1]
            require(
                (support.shape, queries.shape) == (first_support.shape, first_queries.shape),
                "its number of transitions or hops differs from the first episode's. Keep one task "
                "to a file.",
            )
        except DataError as error:
            line = document.line_of(
                name, *[error.text] if isinstance(error, _BadTransition) else []
            )
            raise document.error(line, f"episode {ascii(name)[:40]}: {error}") from None
    return Episodes(*map(np.array, zip(*episodes, strict=True)))


def read_episodes(path: str | Path) -> Episodes:
    """Read episodes from the JSON that the Alchemy study publishes.

    The file's `episodes` maps each name to the lists `support` and `query`, whose entries read
    `{stone} POTION ... -> {stone}`. The paper's spellings (pink, violet, turquoise, +15) are
    accepted beside those of its files (red, purple, CYAN, 3).

    Args:
        path: The file, in UTF-8, -16 or -32, compressed or not, of up to 512 MiB once unpacked.

    Returns:
        The episodes, for `alchemy_task`, with the arrays that `generate_episodes` describes. Their
        `kind` and their `hops` (of the support, and of the queries) are read from the transitions.

    Raises:
        DataError: If the file cannot be read or is malformed, if an episode's transitions do not
            fit one cube, or if episodes differ in their numbers of transitions or hops.

    Examples:
        One episode, in which the potions change the colour, the size and the roundness:

        >>> import itertools, json
        >>> from pathlib import Path
        >>> from trace_data import read_episodes
        >>> stone = "{{color: {}, size: {}, roundness: {}, reward: 1}}".format
        >>> colors, sizes, shapes = ("red", "blue"), ("small", "large"), ("pointy", "round")
        >>> support, query = [], []
        >>> for c, s, r in itertools.product(colors, sizes, shapes):
        ...     if c == "red":
        ...         support.append(f"{stone(c, s, r)} GREEN -> {stone('blue', s, r)}")
        ...     if s == "small":
        ...         support.append(f"{stone(c, s, r)} ORANGE -> {stone(c, 'large', r)}")
        ...     if r == "pointy":
        ...         query.append(f"{stone(c, s, r)} CYAN -> {stone(c, s, 'round')}")
        >>> content = {"episodes": {"first": {"support": support, "query": query}}}
        >>> _ = Path("episodes.json").write_text(json.dumps(content))
        >>> episodes = read_episodes("episodes.json")
        >>> episodes.kind, episodes.support.shape
        ('withheld', (1, 8, 3))
    """
    return episodes_of(read_document(path))


def describe_episodes(episodes: Episodes) -> dict[str, Any]:
    support_hops, query_hops = episodes.hops
    return {
        "episodes": len(episodes.stones),
        "task": episodes.kind,
        "support_hops": support_hops,
        "query_hops": query_hops,
        "supports": episodes.support.shape[1],
        "queries": episodes.queries.shape[1],
        "chemistries": len(np.unique(episodes.stones, axis=0)),
        "stones": len(np.unique(episodes.stones)),
    }


def episodes_json(episodes: Episodes, split: str) -> str:
    def stone_text(stone: int) -> str:
        levels = zip(FEATURES.items(), np.unravel_index(stone, STONE_SHAPE), strict=True)
        return "{" + ", ".join(f"{name}: {values[i]}" for (name, values), i in levels) + "}"

    def node(corner: int) -> str:
        return f"Node {corner}({[2 * (corner >> axis & 1) - 1 for axis in range(AXES)]})"

    names, nodes = [stone_text(s) for s in range(STONES)], [node(c) for c in range(CORNERS)]
    records: dict[str, dict[str, Any]] = {}
    for index, stones in enumerate(episodes.stones.tolist()):
        record = records[str(index)] = {}
        for part, rows in (("support", episodes.support), ("query", episodes.queries)):
            walked = [
                (a, [POTIONS[p] for p in potions], b) for a, *potions, b in rows[index].tolist()
            ]
            record[part] = [
                f"{names[stones[a]]} {' '.join(potions)} -> {names[stones[b]]}"
                for a, potions, b in walked
            ]
            record[f"{part}_num_generated"] = len(walked)
            record[f"{part}_samples_info"] = [
                {"start_node": nodes[a], "end_node": nodes[b], "potions": potions}
                for a, potions, b in walked
            ]
    support_hops, query_hops = episodes.hops
    metadata = {
        "num_episodes": len(records),
        "support-steps": support_hops,
        "query-steps": query_hops,
        "dataset_type": split,
    }
    return json.dumps({"metadata": metadata, "episodes": records})
