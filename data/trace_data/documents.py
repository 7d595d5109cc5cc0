"""Documents, joined and cut into windows: all of them, or a sample that costs no more to make."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trace_data.errors import require
from trace_data.progress import progress_bar
from trace_data.tokenizer import Tokenizer
from trace_data.windows import Windows, drawn, in_windows, joined

_BATCH = 2**18  # characters. A tokenizer holds some hundred bytes for each token that it gives
# Text that is cut at any character may be tokenised otherwise near the cut, so this many tokens
# are dropped there.
_MARGIN = 16
_STRETCH = 16  # characters for each token of a window and its margins, so about four windows
_STRETCHES_AT_ONCE = 32


def batches(texts: Sequence[str]) -> Iterator[slice]:
    """Of about equal size, so that the memory in use does not grow with the corpus."""
    numbers = np.cumsum(list(map(len, texts))) // _BATCH
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(texts)]
    return itertools.starmap(slice, itertools.pairwise(edges))


def _stream(documents: Iterable[list[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(documents), np.int32)


def all_windows(texts: Sequence[str], tokenizer: Tokenizer, window: int, title: str) -> Windows:
    parts = []
    with progress_bar(title, "document", sum(map(len, texts)), total=len(texts)) as bar:
        for batch in batches(texts):
            parts.append(_stream(tokenizer.documents(texts[batch])))
            bar.update(batch.stop - batch.start)
    return in_windows(np.concatenate(parts), window, tokenizer.start)


def _stretches(texts: Sequence[str], length: int, seed: int) -> Iterator[list[str]]:
    """The joined documents in stretches of `length` characters, in random order.

    Each is the parts of the documents in it. So a few books are sampled as evenly as many lines.
    """
    edges = np.cumsum([0, *map(len, texts)])
    for start in (length * drawn(-(-edges[-1] // length), seed)).tolist():
        first = int(np.searchsorted(edges, start, "right")) - 1
        stop = min(int(np.searchsorted(edges, start + length)), len(texts))
        yield [
            texts[i][max(0, start - edges[i]) : start + length - edges[i]]
            for i in range(first, stop)
        ]


def _full_windows(stream: np.ndarray, window: int, start: Sequence[int]) -> Iterator[Windows]:
    """Short ones would raise the share of tokens that have little context."""
    if len(stream) > window:
        windows = in_windows(stream, window, start)
        yield windows.rows(windows.ids[:, -1] >= 0)


def sampled_windows(
    texts: Sequence[str], tokenizer: Tokenizer, window: int, title: str, count: int, seed: int
) -> Windows:
    """`count` windows from all over the text, or as many as its stretches hold."""
    stretches = _stretches(texts, _STRETCH * (window + 2 * _MARGIN), seed)
    parts: list[Windows] = []
    found = 0
    with progress_bar(title, "window", sum(map(len, texts)), total=count) as bar:
        while found < count and (batch := list(itertools.islice(stretches, _STRETCHES_AT_ONCE))):
            documents = iter(tokenizer.documents(list(itertools.chain.from_iterable(batch))))
            for stretch in batch:
                stream = _stream(itertools.islice(documents, len(stretch)))
                parts += _full_windows(stream[_MARGIN:-_MARGIN], window, tokenizer.start)
            found = sum(len(part.ids) for part in parts)
            bar.update(min(found, count) - bar.n)
    require(found, "The text has too few tokens to be sampled. Give --max_examples=0.")
    return joined(parts).rows(slice(count))
