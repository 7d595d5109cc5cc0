"""What every contender gets and gives. NumPy only, as DADApy needs an environment of its own."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

PROBE_RIDGE, PROBE_CLASSES = 1e-3, 15


class Done(NamedTuple):
    """For work that has more to tell than an answer."""

    answer: Sequence[float] = ()
    seconds: float = 0  # the time that counts, if that is not the whole call's
    note: str = ""


Work = Callable[[], list[float] | Done]


def opening_tokens(model: str) -> np.ndarray:
    """[4, 65]: the opening of Python's documentation of its execution model."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    return np.reshape(tokenizer.encode(topics["execmodel"]).ids[: 4 * 65], (4, 65))


def sentences() -> dict[str, str]:
    """English that needs no download: sentences of Python's documentation, with their topics."""
    return {
        sentence: topic
        for topic, text in topics.items()
        for sentence in re.findall(r"[A-Z][a-z]*(?: [\w,\"()’-]+){7,60}\.", " ".join(text.split()))
    }


def planted_found(folder: Path, ranking: Sequence[int]) -> str:
    """How many of the chats with the habit lead a ranking of `planted_habit`'s."""
    planted = set(json.loads((folder / "planted.json").read_text()))
    return f"finds {len(planted.intersection(ranking[: len(planted)]))} of {len(planted)}"


def manifold(count: int) -> np.ndarray:
    """A curved 10-dimensional sheet in 128 dimensions."""
    rng = np.random.default_rng(0)
    return np.tanh(rng.standard_normal((count, 10)) @ rng.normal(0, 0.3, (10, 128))).astype(
        np.float32
    )


def probe_trajectory() -> tuple[np.ndarray, np.ndarray]:
    """States [16 checkpoints, 4 layers, 2048, 128] whose classes draw apart, and their labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(PROBE_CLASSES, size=2048)
    centres = rng.standard_normal((4, PROBE_CLASSES, 128))[:, labels]
    states = np.linspace(0.05, 0.4, 16)[:, None, None, None] * centres + rng.standard_normal(
        (16, 4, 2048, 128)
    )
    # Hidden states are far from white, and that decides how hard a probe is to fit.
    mixing = rng.standard_normal((128, 128)) * np.logspace(0, -1.5, 128)[:, None]
    return (states @ mixing).astype(np.float32), labels
