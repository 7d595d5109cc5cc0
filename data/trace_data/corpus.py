"""Sentences with labels for their words."""

import collections
import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

SPLITS = {"train": 0.8, "val": 0.1, "test": 0.1}
SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(("dev", "valid", "validation"), "val")


@dataclasses.dataclass(frozen=True, slots=True)
class Sentence:
    """The words of one sentence, with what is known about them.

    Attributes:
        tokens: The words.
        labels: For each annotation, such as `pos` or `roles`, one label for each word. None is an
            unknown label.
        split: `train`, `val` or `test`. Set it on every sentence of a corpus, or on none to have
            `language_task` split them at random.
        logprobs: The natural logarithm of each word's true probability given the words before it,
            where a generator knows it. With `end_logprob`, it gives the loss of a perfect model.
        end_logprob: The same for the sentence ending after its last word.
        details: Facts about the whole sentence, such as its frame. They are written out with a
            generated corpus, and do not reach the task.
        text: The sentence as it was written, with its own spaces, for `subword_task`. Left empty,
            it is the words with a space between each two. A word that is not in it has no label.
        heads: For each word, the index of its syntactic head among `tokens`, or None for the root
            or an unknown one. The `heads` signal measures the attention paid to it.
        spellings: Each word as `text` spells it, if that is not as in `tokens`. Where several words
            are written as one, as `de le` is `du`, the first has that spelling and the rest have
            an empty one.

    Example:
        >>> from trace_data import Sentence
        >>> sentence = Sentence(["dogs", "bark"], {"pos": ["NOUN", None]}, split="train")
        >>> list(zip(sentence.tokens, sentence.labels["pos"]))
        [('dogs', 'NOUN'), ('bark', None)]
    """

    tokens: Sequence[str]
    labels: Mapping[str, Sequence[str | None]] = dataclasses.field(default_factory=dict)
    split: str = ""
    _: dataclasses.KW_ONLY
    logprobs: Sequence[float] | None = None
    end_logprob: float | None = None  # of the sentence ending here
    details: Mapping[str, str] = dataclasses.field(default_factory=dict)
    text: str = dataclasses.field(default="", compare=False)
    heads: Sequence[int | None] = dataclasses.field(default=(), compare=False)
    spellings: Sequence[str] = dataclasses.field(default=(), compare=False)


def words_of(text: str) -> list[str]:
    """All copies of a word are one object, which takes an eighth of the memory."""
    return list(map(sys.intern, text.split()))


def letters_of(text: str) -> str:
    return "".join(text.replace("\ufeff", "").split())


def spelled(sentence: Sentence, written: Sequence[str]) -> Sentence:
    """With its words as the file has them, before they were normalised."""
    if list(written) == list(sentence.tokens) or len(written) != len(sentence.tokens):
        return sentence
    return dataclasses.replace(sentence, spellings=written)


def assign_splits(sentences: Sequence[Sentence], seed: int) -> list[Sentence]:
    """80/10/10 at random, with all copies of a sentence on the same side."""
    keys = [tuple(sentence.tokens) for sentence in sentences]
    copies = collections.Counter(keys)
    distinct = list(copies)
    room = {name: max(1, round(SPLITS[name] * len(sentences))) for name in ("val", "test")}
    side = {}
    for index in np.random.default_rng([seed, 2]).permutation(len(distinct)):
        count = copies[distinct[index]]
        side[distinct[index]] = chosen = next((n for n in room if room[n] >= count), "train")
        if chosen != "train":
            room[chosen] -= count
    return [dataclasses.replace(s, split=side[key]) for s, key in zip(sentences, keys, strict=True)]


def json_lines(sentences: Sequence[Sentence]) -> Iterator[str]:
    for sentence in sentences:
        record: dict[str, Any] = {"tokens": sentence.tokens, **sentence.labels}
        if sentence.logprobs is not None:
            record |= {"logprobs": sentence.logprobs, "end_logprob": sentence.end_logprob}
        yield json.dumps(record | {**sentence.details, "split": sentence.split}) + "\n"


def label_counts(sentences: Sequence[Sentence]) -> dict[str, dict[str, int]]:
    counts: dict[str, collections.Counter[Any]] = collections.defaultdict(collections.Counter)
    for sentence in sentences:
        for name, labels in sentence.labels.items():
            counts[name].update(labels)
    known = {
        name: {label: counter[label] for label in sorted(counter.keys() - {None})}
        for name, counter in sorted(counts.items())
    }
    return {name: labels for name, labels in known.items() if labels}


def describe_corpus(sentences: Sequence[Sentence]) -> dict[str, Any]:
    splits = dict(collections.Counter(sentence.split for sentence in sentences))
    return {
        "sentences": len(sentences),
        "words": sum(len(sentence.tokens) for sentence in sentences),
        "vocabulary": len({token for sentence in sentences for token in sentence.tokens}),
        "longest": max(len(sentence.tokens) for sentence in sentences),
        "labels": label_counts(sentences),
    } | ({"splits": splits} if sentences[0].split else {})
