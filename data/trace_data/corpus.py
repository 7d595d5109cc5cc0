"""A corpus: sentences with labels for their words, its splits, and those labels as arrays."""

import collections
import dataclasses
import itertools
import json
import re
import sys
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trace_data.errors import require
from trace_data.split import Link

SPLITS = {"train": 0.8, "val": 0.1, "test": 0.1}
SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(("dev", "valid", "validation"), "val")
MAX_LABELS = 256
BYTE_ORDER_MARK = "\ufeff"
SPACE = "▁"  # the token between words, where each character is one
_SURROGATE = re.compile("[\ud800-\udfff]")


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

    Examples:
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


def normalised(text: str) -> str:
    """With accents composed (NFC) and no byte-order marks, so that a word has one spelling."""
    return unicodedata.normalize("NFC", text.replace(BYTE_ORDER_MARK, ""))


def encodable(text: str) -> str:
    """Text that was cut inside an emoji ends in half a character, which no tokenizer takes."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def words_of(text: str) -> list[str]:
    return normalised(text).split()


def compact(sentence: Sentence) -> Sentence:
    """For keeping: all copies of a word or label become one object, in an eighth of the memory."""
    for words in (sentence.tokens, *sentence.labels.values()):
        if isinstance(words, list):
            words[:] = [word and sys.intern(word) for word in words]
    return sentence


def letters_of(text: str) -> str:
    return "".join(text.replace(BYTE_ORDER_MARK, "").split())


def random_splits(examples: Sequence[Hashable], seed: int) -> list[str]:
    """Each one's split: 80/10/10 at random, with all copies of an example on the same side."""
    copies = collections.Counter(examples)
    distinct = list(copies)
    room = {name: max(1, round(SPLITS[name] * len(examples))) for name in ("val", "test")}
    side = {}
    for index in np.random.default_rng([seed, 2]).permutation(len(distinct)):
        count = copies[distinct[index]]
        side[distinct[index]] = chosen = next((n for n in room if room[n] >= count), "train")
        if chosen != "train":
            room[chosen] -= count
    return [side[example] for example in examples]


def assign_splits(sentences: Sequence[Sentence], seed: int) -> list[Sentence]:
    splits = random_splits([tuple(sentence.tokens) for sentence in sentences], seed)
    return [dataclasses.replace(s, split=split) for s, split in zip(sentences, splits, strict=True)]


def by_split(sentences: Sequence[Sentence], seed: int) -> dict[str, list[Sentence]]:
    """The splits that the sentences name, or random ones if the first names none."""
    require(len(sentences), "The corpus has no sentences.")
    splits = [sentence.split for sentence in sentences]
    if not splits[0]:
        splits = random_splits([tuple(sentence.tokens) for sentence in sentences], seed)
    odd = set(splits) - SPLIT_NAMES.keys()
    require(
        not odd,
        f"Some sentences have the split {min(odd, default='')!r}. Give every one train, val or "
        "test, or give none a split.",
    )
    groups = collections.defaultdict(list)
    for sentence, split in zip(sentences, splits, strict=True):
        groups[SPLIT_NAMES[split]].append(sentence)
    require(
        {"train", "val"} <= groups.keys(),
        f"The corpus gives only the splits {sorted(groups)}. It needs train and val: give more "
        "distinct sentences, mend or remove the `split` fields, or name a file's split as in "
        "--corpus=val=FILE.",
    )
    return {split: groups[split] for split in SPLITS if split in groups}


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


def probed_labels(sentences: Sequence[Sentence]) -> tuple[dict[str, list[str]], list[str]]:
    """Each annotation's labels, and notes on what is left out or kept apart."""
    labels, notes = {name: list(found) for name, found in label_counts(sentences).items()}, []
    labels.pop("tiers", None)  # these describe the generator, not the word
    for many in [name for name, names in labels.items() if len(names) > MAX_LABELS]:
        notes.append(
            f"{many!r} is not probed: it has {len(labels.pop(many)):,} labels, over {MAX_LABELS}."
        )
    for annotation, names in labels.items():
        spellings = collections.Counter(label.casefold() for label in names)
        if twins := [label for label in names if spellings[label.casefold()] > 1]:
            notes.append(
                f"The {annotation!r} labels {twins[:6]} differ only in case, and are kept apart."
            )
    return labels, notes


def padded(rows: Sequence[Sequence[Any]], width: int, fill: float, dtype: type) -> np.ndarray:
    array: np.ndarray = np.full((len(rows), width), fill, dtype)
    lengths = np.fromiter(map(len, rows), int)
    array[np.arange(width) < lengths[:, None]] = np.fromiter(itertools.chain(*rows), dtype)
    return array


def _by_word(sentences: Sequence[Sentence], rows: Sequence[Sequence[int]]) -> np.ndarray:
    """[sentences, words + 1]. The last column is always -1, which is what a word of -1 picks."""
    return padded(rows, 1 + max(len(sentence.tokens) for sentence in sentences), -1, np.int32)


def label_arrays(
    sentences: Sequence[Sentence],
    labels: Mapping[str, Sequence[str]],
    read: np.ndarray,
    written: np.ndarray,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A split's `annotations` and `target_annotations`.

    `read` [N, T] is the word that each input presents, or -1, and `written` that of each target.
    """
    of_inputs, of_targets = {}, {}
    for name, names in labels.items():
        index: dict[str | None, int] = {label: i for i, label in enumerate(names)}
        rows = [[index.get(label, -1) for label in s.labels.get(name, ())] for s in sentences]
        ids = _by_word(sentences, rows)
        of_inputs[name] = np.take_along_axis(ids, read, 1)
        of_targets[name] = np.take_along_axis(ids, written, 1)
    return of_inputs, of_targets


def syntactic_links(
    sentences: Sequence[Sentence], asking: np.ndarray, within: np.ndarray
) -> dict[str, Link]:
    """From the word [N, T] that each position asks for, and the one that it is part of, or -1."""
    for sentence in sentences:
        require(
            len(sentence.heads) in (0, len(sentence.tokens))
            and all(head is None or 0 <= head < len(sentence.tokens) for head in sentence.heads),
            f"The heads of {' '.join(sentence.tokens)[:60]!r} must be one for each word: an index "
            "from 0, or None for the root.",
        )
    rows = [[-1 if head is None else head for head in sentence.heads] for sentence in sentences]
    heads = _by_word(sentences, rows)
    if heads.max() < 0:
        return {}
    return {
        "syntactic_head": (np.take_along_axis(heads, asking, 1), within),
        "dependents": (asking, np.take_along_axis(heads, within, 1)),
    }


def json_lines(sentences: Sequence[Sentence]) -> Iterator[str]:
    for sentence in sentences:
        record: dict[str, Any] = {"tokens": sentence.tokens, **sentence.labels}
        if sentence.logprobs is not None:
            record |= {"logprobs": sentence.logprobs, "end_logprob": sentence.end_logprob}
        yield json.dumps(record | {**sentence.details, "split": sentence.split}) + "\n"


def describe_corpus(sentences: Sequence[Sentence]) -> dict[str, Any]:
    splits = dict(collections.Counter(sentence.split for sentence in sentences))
    return {
        "sentences": len(sentences),
        "words": sum(len(sentence.tokens) for sentence in sentences),
        "vocabulary": len({token for sentence in sentences for token in sentence.tokens}),
        "longest": max(len(sentence.tokens) for sentence in sentences),
        "labels": label_counts(sentences),
    } | ({"splits": splits} if sentences[0].split else {})
