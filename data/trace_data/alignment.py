"""Which of a tokenizer's tokens make up each word of a sentence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_data.corpus import Sentence

_SPACES = ("▁", "Ġ", " ")  # as SentencePiece, byte-level and plain vocabularies spell one


class Alignment(NamedTuple):
    """For each token, a word's index or -1. A token that covers parts of two belongs to neither."""

    ends: np.ndarray  # the word whose last token it is
    begins: np.ndarray
    within: np.ndarray


def text_of(sentence: Sentence) -> str:
    return sentence.text or " ".join(filter(None, sentence.spellings or sentence.tokens))


def word_spans(sentence: Sentence) -> tuple[str, np.ndarray]:
    """A text, and [words, 2] places in it. The written text serves if it is just these words."""
    words = sentence.spellings or sentence.tokens

    def letters(text: str) -> str:
        return "".join(text.replace("\ufeff", "").split())

    text = sentence.text
    if letters(text) != letters("".join(words)) or not (spans := _found(words, text)):
        text = " ".join(filter(None, words))
        spans = _found(words, text)
    return text, np.array(spans)


def _found(words: Sequence[str], text: str) -> list[tuple[int, int]]:
    """Empty if any is missing. A word with no spelling shares the place of the one before."""
    spans, start, end = [], 0, 0
    for word in words:
        if word:
            if (start := text.find(word, end)) < 0:
                return []
            end = start + len(word)
        spans.append((start, end))
    return spans


def aligned(encoding: Any, spans: np.ndarray) -> Alignment:
    """Of a `tokenizers.Encoding` of the text in which the words have these `spans`."""
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
    first = np.asarray(np.searchsorted(spans[:, 1], starts, "right"))
    last = np.asarray(np.searchsorted(spans[:, 0], ends)) - 1
    # A space that the tokenizer puts before a word is given the place of the word's first letter.
    is_put_in = np.isin(encoding.tokens, _SPACES) & (np.append(starts[1:], np.inf) < ends)
    covering = np.flatnonzero((first <= last) & ~is_put_in)
    first, last = first[covering], last[covering]
    word = np.where(first == last, first, -1)
    is_parted = last[:-1] < first[1:]
    rows = np.full((3, len(starts)), -1)
    rows[0, covering] = np.where(np.append(is_parted, True), word, -1)
    rows[1, covering] = np.where(np.append(True, is_parted), word, -1)
    rows[2, covering] = word
    return Alignment(*rows)
