import gzip

import numpy as np
import pytest

from trace_data import (
    DataError,
    generate_episodes,
    read_episodes,
)
from trace_data.alchemy.published import episodes_json


@pytest.mark.parametrize(
    ("kind", "hops"), [("withheld", 2), ("composition", 4), ("decomposition", 2)]
)
def test_the_published_format_round_trips(tmp_path, kind, hops):
    _, val = generate_episodes(kind, hops)
    text = episodes_json(val, "val")
    for in_files, in_paper in {
        "CYAN": "turquoise",
        "color: red": "color: pink",
        "purple": "violet",
        "reward: 3": "reward: +15",
    }.items():
        assert in_files in text
        text = text.replace(in_files, in_paper)
    (tmp_path / "v.json.gz").write_bytes(gzip.compress(text.encode(), 1))
    read = read_episodes(tmp_path / "v.json.gz")
    assert read.kind == kind
    for part in ("stones", "support", "queries"):
        np.testing.assert_array_equal(getattr(read, part), getattr(val, part))


def test_an_episode_that_contradicts_itself_is_refused_at_its_line(tmp_path, two_episodes):
    lines = two_episodes.split("\n")
    at = next(i for i, line in enumerate(lines) if '"query": [' in line) + 1
    stone_and_potion, _ = lines[at].split(" -> ")
    stone = stone_and_potion[stone_and_potion.index("{") : stone_and_potion.index("}") + 1]
    lines[at] = f'{stone_and_potion} -> {stone}",'
    (tmp_path / "e.json").write_text("\n".join(lines))
    with pytest.raises(DataError, match=f"line {at + 1}: episode '0'.*contradicts"):
        read_episodes(tmp_path / "e.json")
