"""A corpus as a task on a model's own tokens.

Text without labels is joined and cut into windows: all of it, or a random sample. Labelled
sentences stay apart, and each word's labels go to the tokens that make it up.
"""

import dataclasses
import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_data import text_windows, token_ids
from trace_data.corpus import (
    SPACE,
    Sentence,
    by_split,
    label_arrays,
    letters_of,
    padded,
    probed_labels,
    syntactic_links,
)
from trace_data.errors import require
from trace_data.split import MAX_SEQUENCE, Split
from trace_data.task import Task
from trace_data.token_ids import WINDOW, next_token_split
from trace_data.tokenizer import Tokenizer, load_tokenizer

_SPACES = (SPACE, "Ġ", " ")  # as SentencePiece, byte-level and plain vocabularies spell one


def subword_task(
    sentences: Sequence[Sentence],
    tokenizer: str | Path,
    *,
    window: int = WINDOW,
    seed: int = 0,
    name: str = "corpus",
    max_examples: int = 0,
) -> Task:
    """Next-token prediction with a model's own tokenizer.

    Text without labels is a list of documents. Each is followed by the tokenizer's end token, and
    all those of a split are joined and cut into windows. Sentences with labels stay apart. A word's
    label is probed at its last token, where the model has read all of it, and its accuracy is that
    of its first token. If the tokenizer puts a start token before a text, every window opens with
    one.

    Args:
        sentences: from `read_corpus`. If the first has no `split`, all are split 80/10/10.
        tokenizer: a `tokenizer.json`, or its folder.
        window: the most tokens that the model reads at a time.
        seed: decides the random split.
        name: what to call the corpus.
        max_examples: if not 0, a split that has text for well over so many full windows is a random
            sample of so many examples, and the rest of it is not tokenised.

    Examples:
        >>> import tokenizers
        >>> from trace_data import Sentence, subword_task
        >>> pieces = tokenizers.models.WordPiece({"dog": 0, "##s": 1, "bark": 2})
        >>> tokenizer = tokenizers.Tokenizer(pieces)
        >>> tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> tokenizer.save("tokenizer.json")
        >>> labels = {"pos": ["NOUN", "VERB"]}
        >>> corpus = [Sentence(["dogs", "bark"], labels, split) for split in ("train", "val")]
        >>> val = subword_task(corpus, "tokenizer.json").splits["val"]
        >>> val.inputs.tolist(), val.annotations["pos"].tolist()
        ([[0, 1, 2]], [[-1, 0, 1]])
    """
    check_sizes(window, max_examples)
    loaded, groups = load_tokenizer(tokenizer), by_split(sentences, seed)
    labels, notes = probed_labels(sentences)
    if labels:
        _check_words(sentences)
    splits, sampled = {}, set()
    for split, group in groups.items():
        texts = list(map(text_of, group))
        if 0 < text_windows.CHARACTERS_TO_SAMPLE * max_examples * window < sum(map(len, texts)):
            sampled.add(split)
        if labels:
            if split in sampled:
                group = [group[i] for i in token_ids.drawn(len(group), seed)[:max_examples]]
            splits[split] = _labelled_split(group, labels, loaded, window, split)
        elif split in sampled:
            windows = text_windows.sampled_windows(texts, loaded, window, split, max_examples, seed)
            splits[split] = next_token_split(*windows)
        else:
            splits[split] = next_token_split(
                *text_windows.all_windows(texts, loaded, window, split)
            )
    task = finished_task(splits, loaded, window, name, labels, notes)
    return dataclasses.replace(task, notes=[*task.notes, token_ids.SAMPLED]) if sampled else task


def check_sizes(window: int, max_examples: int) -> None:
    require(2 <= window < MAX_SEQUENCE, f"window is {window}; give 2 to {MAX_SEQUENCE - 1}.")
    require(max_examples >= 0, f"max_examples is {max_examples}; give 0 or more.")


def finished_task(
    splits: Mapping[str, Split],
    tokenizer: Tokenizer,
    window: int,
    name: str,
    labels: Mapping[str, Sequence[str]],
    notes: Sequence[str],
) -> Task:
    return Task(
        splits,
        name=f"{name}, next_token",
        labels=labels,
        notes=[*notes, *_notes(tokenizer, window, splits["val"])],
        token_names=tokenizer.names(),
        tokenizer=tokenizer,
    )


def _notes(tokenizer: Tokenizer, window: int, val: Split) -> Iterator[str]:
    yield token_ids.AS_WRITTEN
    if val.annotations:
        yield f"Each sentence is read by itself, in pieces of at most {window:,} tokens (--window)."
    else:
        end = "".join(map(tokenizer.inner.id_to_token, tokenizer.end)) or "nothing"
        yield (
            f"Each line or record is a document. They are joined, with {end} after each, and cut "
            f"into windows of {window:,} tokens (--window)."
        )
    if tokenizer.start:
        yield token_ids.OPENED
    if unknown := np.isin(val.targets[val.weights > 0], tokenizer.unknown).mean():
        yield f"The tokenizer reads {unknown:.1%} of the validation tokens as unknown."
    yield token_ids.NOT_ITS_SPLITS


def _spellings(sentence: Sentence) -> Sequence[str]:
    return sentence.spellings or sentence.tokens


def text_of(sentence: Sentence) -> str:
    return sentence.text or " ".join(filter(None, _spellings(sentence)))


def _check_words(sentences: Sequence[Sentence]) -> None:
    """Refuse labels that are of something other than the words of the text."""
    missing = [word for s in sentences if s.text for word in _spellings(s) if word not in s.text]
    count = sum(len(sentence.tokens) for sentence in sentences)
    require(
        2 * len(missing) <= count,
        f"Only {count - len(missing):,} of the {count:,} labelled words are in their sentence's "
        f"text, which has no {''.join(missing[:1])[:40]!r}. They may be token ids or pieces of "
        "words. Name the field that the model is to read with --text_column.",
    )


def _labelled_split(
    sentences: Sequence[Sentence],
    labels: Mapping[str, Sequence[str]],
    tokenizer: Tokenizer,
    window: int,
    split: str,
) -> Split:
    encodings = text_windows.encodings(list(map(text_of, sentences)), tokenizer, split)
    owners, pieces = [], []
    for sentence, encoding in zip(sentences, encodings, strict=True):
        for piece in _pieces(encoding, _word_spans(sentence), tokenizer, window):
            owners.append(sentence)
            pieces.append(piece)
    width = max(piece.shape[1] for piece in pieces)
    ids, added, ended, begun, within = (
        padded(rows, width, -1, np.int32) for rows in zip(*pieces, strict=True)
    )
    made = next_token_split(ids, added > 0, *label_arrays(owners, labels, ended, begun[:, 1:]))
    if split != "val":
        return made
    return dataclasses.replace(made, links=syntactic_links(owners, ended, within))


def _pieces(encoding: Any, spans: np.ndarray, tokenizer: Tokenizer, window: int) -> list[Any]:
    """Each is [5, tokens]: the ids, 1 for an added start token, and the rows of `_aligned`."""
    # With no start token of its own, a sentence follows the end of a document, as in training.
    opening = tokenizer.start or tokenizer.end
    ids = np.array([*opening, *encoding.ids, *tokenizer.closing], int)
    words = np.full((3, len(ids)), -1)
    words[:, len(opening) : len(opening) + len(encoding)] = _aligned(encoding, spans)
    if len(ids) <= window:
        return [np.vstack([ids, np.zeros_like(ids), words])]
    places = token_ids.window_places(ids, window - 1, tokenizer.start)
    windows = token_ids.at_places(ids, places, tokenizer.start)
    words = np.where(places >= 0, words[:, places], -1)
    # A later piece opens with the last token of the one before, whose label has been counted.
    words[:2, np.arange(1, len(places)), (places[1:] >= 0).argmax(1)] = -1
    return list(np.stack([*windows, *words], axis=1))


def _word_spans(sentence: Sentence) -> np.ndarray:
    """[parts, 3]: where each part of its text begins and ends, and its word's index or -1."""
    words, text = _spellings(sentence), text_of(sentence)
    if letters_of(text) == letters_of("".join(words)) and (spans := _found(words, text)):
        return np.column_stack([spans, range(len(words))])
    return _matched(words, text)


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


def _aligned(encoding: Any, spans: np.ndarray) -> np.ndarray:
    """[3, tokens]: the word that each token ends, begins and lies within, as an index or -1.

    `encoding` is of the text that has these `_word_spans`. A token that covers parts of two words
    belongs to neither.
    """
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
    return rows
