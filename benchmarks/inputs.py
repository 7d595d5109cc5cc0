"""The arrays that every contender gets. NumPy only, as DADApy needs an environment of its own."""

from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np

Work = Callable[[], list[float]]
PROBE_RIDGE, PROBE_CLASSES = 1e-3, 15
PYTHIA = "EleutherAI/pythia-14m"


def pythia_tokens() -> np.ndarray:
    """[4, 65]: the opening of Python's documentation of its execution model."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(PYTHIA, "tokenizer.json"))
    return np.reshape(tokenizer.encode(topics["execmodel"]).ids[: 4 * 65], (4, 65))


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
