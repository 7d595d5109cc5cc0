"""Which of a tokenizer's tokens make up each word of a sentence."""

import difflib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_data.corpus import Sentence, letters_of
from trace_data.errors import require

_SPACES = ("▁", "Ġ", " ")  # as SentencePiece, byte-level and plain vocabularies spell one


class Alignment(NamedTuple):
    """For each token, a word's index or -1. A token that covers parts of two belongs to neither."""

    ends: np.ndarray  # the word whose last token it is
    begins: np.ndarray
    within: np.ndarray


def _words(sentence: Sentence) -> Sequence[str]:
    return sentence.spellings or sentence.tokens


def text_of(sentence: Sentence) -> str:
    return sentence.text or " ".join(filter(None, _words(sentence)))


def check_words(sentences: Sequence[Sentence]) -> None:
    """Refuse labels that are of something other than the words of the text."""
    missing = [word for s in sentences if s.text for word in _words(s) if word not in s.text]
    count = sum(len(sentence.tokens) for sentence in sentences)
    require(
        2 * len(missing) <= count,
        f"Only {count - len(missing):,} of the {count:,} labelled words are in their sentence's "
        f"text, which has no {''.join(missing[:1])[:40]!r}. They may be token ids or pieces of "
        "words. Name the field that the model is to read with --text_column.",
    )


def word_spans(sentence: Sentence) -> tuple[str, np.ndarray]:
    """Its text, and [parts, 3]: where each part begins and ends, and its word's index or -1."""
    words, text = _words(sentence), text_of(sentence)
    if letters_of(text) == letters_of("".join(words)) and (spans := _found(words, text)):
        return text, np.column_stack([spans, range(len(words))])
    return text, _matched(words, text)


def _matched(words: Sequence[str], text: str) -> np.ndarray:
    """Where a treebank has `-LRB-` for a bracket, say, and the other words are as written.

    A search for one word after another would go astray at a missing word that also comes later.
    """
    spelled = list(map(letters_of, words))
    edges = np.cumsum([0, *map(len, spelled)])
    places = [place for place, letter in enumerate(text) if letters_of(letter)]
    owners = np.full(len(places), -1)
    matcher = difflib.SequenceMatcher(None, "".join(spelled), letters_of(text), autojunk=False)
    for in_words, in_text, size in matcher.get_matching_blocks():
        is_inside = (edges[:-1] >= in_words) & (edges[1:] <= in_words + size)
        for index in np.flatnonzero(is_inside).tolist():
            if all(words[index + 1 : index + 2]):  # or else it is written as one with the next
                owners[slice(*edges[index : index + 2] + in_text - in_words)] = index
    cuts = np.flatnonzero(np.diff(owners, prepend=-2, append=-2))
    parts = [(places[a], places[b - 1] + 1, owners[a]) for a, b in itertools.pairwise(cuts)]
    return np.array(parts, int).reshape(-1, 3)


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
    """Of a `tokenizers.Encoding` of the text that has these `word_spans`."""
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
    first = np.asarray(np.searchsorted(spans[:, 1], starts, "right"))
    last = np.asarray(np.searchsorted(spans[:, 0], ends)) - 1
    # A space that the tokenizer puts before a word is given the place of the word's first letter.
    is_put_in = np.isin(encoding.tokens, _SPACES) & (np.append(starts[1:], np.inf) < ends)
    covering = np.flatnonzero((first <= last) & ~is_put_in)
    first, last = first[covering], last[covering]
    word = np.where(first == last, spans[first, 2], -1)
    is_parted = last[:-1] < first[1:]
    rows = np.full((3, len(starts)), -1)
    rows[0, covering] = np.where(np.append(is_parted, True), word, -1)
    rows[1, covering] = np.where(np.append(True, is_parted), word, -1)
    rows[2, covering] = word
    return Alignment(*rows)
