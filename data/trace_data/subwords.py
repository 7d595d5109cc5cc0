"""A corpus as a task on a model's own tokens.

Text without labels is joined and cut into windows: all of it, or a random sample. Labelled
sentences stay apart, and each word's labels go to the tokens that make it up.
"""

import bisect
import dataclasses
import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_data import token_ids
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
from trace_data.progress import WORTH_A_BAR, progress_bar
from trace_data.split import MAX_SEQUENCE, Split
from trace_data.task import Task
from trace_data.token_ids import WINDOW, Windows, next_token_split
from trace_data.tokenizer import Tokenizer, load_tokenizer

# A token is about four characters. So a split is sampled only where that leaves half of it out.
_CHARACTERS_TO_SAMPLE = 8
_BATCH = 2**18  # characters. A tokenizer holds some hundred bytes for each token that it gives
_SLOT = 48  # characters
# Text that is cut at any character may be tokenised otherwise near the cut, so this many characters
# more are read on each side: where tokens are only counted, and where the model is given them.
_COUNTING_MARGIN, _MARGIN = 24, 96
_SLOTS_AT_ONCE = 1024
_REACH = 5  # characters for each token that is wanted, at the first try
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

    Example:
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
    require(2 <= window < MAX_SEQUENCE, f"window is {window}; give 2 to {MAX_SEQUENCE - 1}.")
    require(max_examples >= 0, f"max_examples is {max_examples}; give 0 or more.")
    loaded, groups = load_tokenizer(tokenizer), by_split(sentences, seed)
    labels, notes = probed_labels(sentences)
    if labels:
        _check_words(sentences)
    splits, sampled = {}, set()
    for split, group in groups.items():
        texts = list(map(_text_of, group))
        if 0 < _CHARACTERS_TO_SAMPLE * max_examples * window < sum(map(len, texts)):
            sampled.add(split)
        if labels:
            if split in sampled:
                group = [group[i] for i in token_ids.drawn(len(group), seed)[:max_examples]]
            splits[split] = _labelled_split(group, labels, loaded, window, split)
        elif split in sampled:
            windows = _sampled_windows(texts, loaded, window, split, max_examples, seed)
            splits[split] = next_token_split(*windows)
        else:
            splits[split] = next_token_split(*_all_windows(texts, loaded, window, split))
    notes += _notes(loaded, window, splits["val"])
    if sampled:
        notes.append(token_ids.SAMPLED)
    return Task(
        splits,
        name=f"{name}, next_token",
        labels=labels,
        notes=notes,
        token_names=loaded.names(),
        tokenizer=loaded,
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


def _text_of(sentence: Sentence) -> str:
    return sentence.text or " ".join(filter(None, _spellings(sentence)))


def _encodings(texts: Sequence[str], tokenizer: Tokenizer, split: str) -> Iterator[Any]:
    """Made in batches of about equal size, so that the memory in use does not grow with them."""
    ends = np.cumsum(list(map(len, texts)))
    edges = [0, *(np.flatnonzero(np.diff(ends // _BATCH)) + 1).tolist(), len(texts)]
    is_slow = ends[-1] >= WORTH_A_BAR
    with progress_bar(f"tokenise {split}", len(texts), " texts", shown=is_slow) as bar:
        for first, stop in itertools.pairwise(edges):
            yield from tokenizer.encode(texts[first:stop])
            bar.update(stop - first)


def _all_windows(texts: Sequence[str], tokenizer: Tokenizer, window: int, split: str) -> Windows:
    documents = map(tokenizer.framed, _encodings(texts, tokenizer, split))
    stream = np.fromiter(itertools.chain.from_iterable(documents), np.int32)
    return token_ids.in_windows(stream, window, tokenizer.start)


def _sampled_windows(
    texts: Sequence[str], tokenizer: Tokenizer, window: int, split: str, count: int, seed: int
) -> Windows:
    """`count` windows, each from a token that is drawn by itself, as standard errors assume."""
    ring = _Ring(texts, [0, *itertools.accumulate(len(text) + 1 for text in texts)], tokenizer)
    length = token_ids.predicted_in(window, tokenizer.start) + 1
    reach, parts = _SLOT + _REACH * length, []
    at_once, is_slow = 1 + _BATCH // reach, ring.edges[-1] >= WORTH_A_BAR
    with progress_bar(f"tokenise {split}", count, " windows", shown=is_slow) as bar:
        tokens = _drawn_tokens(ring, count, seed)
        for first in range(0, count, at_once):
            parts.append(_onward(ring, tokens[first : first + at_once], length, reach))
            bar.update(len(parts[-1]))
    return token_ids.one_window_each(np.concatenate(parts), tokenizer.start)


@dataclasses.dataclass(frozen=True)
class _Ring:
    """The documents end to end, and the first after the last, so that no token is near an edge.

    Each has a place for each character, and one more for its end token.
    """

    texts: Sequence[str]
    edges: Sequence[int]
    tokenizer: Tokenizer

    def _parts(self, first: int, stop: int) -> Iterator[tuple[int, str]]:
        """Of the documents between two places, each with its own."""
        while first < stop:
            place = first % self.edges[-1]
            index = bisect.bisect(self.edges, place) - 1
            offset = place - self.edges[index]
            yield first, self.texts[index][offset : offset + stop - first]
            first += self.edges[index + 1] - place

    def tokens(self, firsts: Sequence[int], length: int, margin: int) -> Iterator[list[int]]:
        """For each place, the ids of the tokens that begin within `length` from it."""
        parts = [list(self._parts(first - margin, first + length + margin)) for first in firsts]
        encodings = iter(self.tokenizer.encode([text for own in parts for _, text in own]))
        opening = [0] * len(self.tokenizer.start)
        for first, own in zip(firsts, parts, strict=True):
            found = []
            # A part that was cut gets start and end tokens too, but those lie in the margins.
            for (place, text), encoding in zip(own, encodings, strict=False):
                ids = self.tokenizer.framed(encoding)
                begins = [*opening, *(begin for begin, _ in encoding.offsets)]
                pairs = itertools.zip_longest(ids, begins, fillvalue=len(text))
                found += [token for token, begin in pairs if 0 <= place + begin - first < length]
            yield found


def _drawn_tokens(ring: _Ring, count: int, seed: int) -> list[tuple[int, int]]:
    """Each is a slot's place, and a token's number among those that begin in that slot.

    A slot is drawn with a number below the most that any holds, and is kept if it has a token of
    that number. So every token has the same chance, however many characters it takes.
    """
    rng = np.random.default_rng([seed, 3])
    slots: list[int] = []
    sizes: list[int] = []
    shares, kept = np.empty(0), np.empty(0, int)
    while len(kept) < count:
        slots += rng.integers(ring.edges[-1], size=_SLOTS_AT_ONCE).tolist()
        sizes += map(len, ring.tokens(slots[-_SLOTS_AT_ONCE:], _SLOT, _COUNTING_MARGIN))
        require(any(sizes), "The text has too few tokens to be sampled. Give --max_examples=0.")
        shares = np.append(shares, rng.random(_SLOTS_AT_ONCE))
        numbers = (shares * max(sizes)).astype(int)
        kept = np.flatnonzero(numbers < sizes)
    return [(slots[index], int(numbers[index])) for index in kept[:count]]


def _onward(ring: _Ring, tokens: Sequence[tuple[int, int]], length: int, reach: int) -> np.ndarray:
    """[tokens, length] ids, from each of those on."""
    found = ring.tokens([slot for slot, _ in tokens], reach, _MARGIN)
    rows = [ids[number : number + length] for ids, (_, number) in zip(found, tokens, strict=True)]
    if short := [index for index, row in enumerate(rows) if len(row) < length]:
        again = _onward(ring, [tokens[index] for index in short], length, 2 * reach)
        for index, row in zip(short, again.tolist(), strict=True):
            rows[index] = row
    return np.array(rows, np.int32)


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
    encodings = _encodings(list(map(_text_of, sentences)), tokenizer, split)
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
    words, text = _spellings(sentence), _text_of(sentence)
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
