"""Text as the tokens of a Hugging Face tokenizer: documents in windows, or labelled sentences."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_data.alignment import aligned, check_words, text_of, word_spans
from trace_data.corpus import SPLITS, Sentence
from trace_data.documents import all_windows, batches, sampled_windows
from trace_data.errors import require
from trace_data.language import label_ids, padded, probed_labels, syntactic_links, with_splits
from trace_data.progress import progress_bar
from trace_data.split import MAX_SEQUENCE, Split
from trace_data.task import Task
from trace_data.token_ids import next_token_split
from trace_data.tokenizer import Tokenizer, load_tokenizer
from trace_data.windows import (
    AS_WRITTEN,
    NOT_ITS_SPLITS,
    OPENED,
    SAMPLED,
    WINDOW,
    at_places,
    drawn,
    window_places,
)

# A token is about four characters. So a split is sampled only where that leaves half of it out.
_CHARACTERS_TO_SAMPLE = 8


def _pieces(encoding: Any, spans: np.ndarray, tokenizer: Tokenizer, window: int) -> list[Any]:
    """Each is [5, tokens]: the ids, 1 for an added start token, and the rows of their alignment."""
    # With no start token of its own, a sentence follows the end of a document, as in training.
    opening = tokenizer.start or tokenizer.end
    ids = np.array([*opening, *encoding.ids, *tokenizer.closing], int)
    words = np.full((3, len(ids)), -1)
    words[:, len(opening) : len(opening) + len(encoding)] = aligned(encoding, spans)
    if len(ids) <= window:
        return [np.vstack([ids, np.zeros_like(ids), words])]
    places = window_places(ids, window - 1, tokenizer.start)
    windows = at_places(ids, places, tokenizer.start)
    words = np.where(places >= 0, words[:, places], -1)
    # A later piece opens with the last token of the one before, whose label has been counted.
    words[:2, np.arange(1, len(places)), (places[1:] >= 0).argmax(1)] = -1
    return list(np.stack([*windows, *words], axis=1))


def _all_pieces(
    sentences: Sequence[Sentence], tokenizer: Tokenizer, window: int, title: str
) -> Iterator[tuple[Sentence, np.ndarray]]:
    texts, spans = zip(*map(word_spans, sentences), strict=True)
    with progress_bar(title, "sentence", sum(map(len, texts)), total=len(texts)) as bar:
        for batch in batches(texts):
            for index, encoding in enumerate(tokenizer.encode(texts[batch]), batch.start):
                for piece in _pieces(encoding, spans[index], tokenizer, window):
                    yield sentences[index], piece
            bar.update(batch.stop - batch.start)


def _labelled(
    pieces: Sequence[tuple[Sentence, np.ndarray]], labels: Mapping[str, Sequence[str]]
) -> Split:
    sentences, width = [sentence for sentence, _ in pieces], max(r.shape[1] for _, r in pieces)
    ids, added, ended, begun, within = (
        padded([rows[i] for _, rows in pieces], width, -1, np.int32) for i in range(5)
    )
    read, written = {}, {}
    for name, names in labels.items():
        by_word = label_ids(sentences, name, names)
        read[name] = np.take_along_axis(by_word, ended, 1)
        written[name] = np.take_along_axis(by_word, begun, 1)[:, 1:]
    split = next_token_split(ids, added > 0, read, written)
    if sentences[0].split != "val":
        return split
    return dataclasses.replace(split, links=syntactic_links(sentences, ended, within))


def _split(
    sentences: Sequence[Sentence],
    tokenizer: Tokenizer,
    window: int,
    labels: Mapping[str, Sequence[str]],
    sample: int,
    seed: int,
) -> Split:
    """Of all the sentences, unless `sample` is a number of examples."""
    title = f"tokenise {sentences[0].split}"
    if labels:
        if sample:
            sentences = [sentences[index] for index in drawn(len(sentences), seed)[:sample]]
        return _labelled(list(_all_pieces(sentences, tokenizer, window, title)), labels)
    texts = list(map(text_of, sentences))
    if sample:
        return next_token_split(*sampled_windows(texts, tokenizer, window, title, sample, seed))
    return next_token_split(*all_windows(texts, tokenizer, window, title))


def _notes(tokenizer: Tokenizer, window: int, val: Split) -> Iterator[str]:
    yield AS_WRITTEN
    if val.annotations:
        yield f"Each sentence is read by itself, in pieces of at most {window:,} tokens (--window)."
    else:
        end = "".join(map(tokenizer.inner.id_to_token, tokenizer.end)) or "nothing"
        yield (
            f"Each line or record is a document. They are joined, with {end} after each, and cut "
            f"into windows of {window:,} tokens (--window)."
        )
    if tokenizer.start:
        yield OPENED
    if unknown := np.isin(val.targets[val.weights > 0], tokenizer.unknown).mean():
        yield f"The tokenizer reads {unknown:.1%} of the validation tokens as unknown."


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
    loaded, sentences = load_tokenizer(tokenizer), with_splits(sentences, seed)
    labels, notes = probed_labels(sentences)
    if labels:
        check_words(sentences)
    groups = {split: [s for s in sentences if s.split == split] for split in SPLITS}
    large = _CHARACTERS_TO_SAMPLE * max_examples * window
    samples = {
        split: max_examples
        for split, group in groups.items()
        if 0 < large < sum(map(len, map(text_of, group)))
    }
    splits = {
        split: _split(group, loaded, window, labels, samples.get(split, 0), seed)
        for split, group in groups.items()
        if group
    }
    notes += [*_notes(loaded, window, splits["val"]), NOT_ITS_SPLITS]
    if samples:
        notes.append(SAMPLED)
    name = f"{name}, next_token"
    return Task(splits, name=name, labels=labels, notes=notes, token_names=loaded.names())
