"""A corpus's files as a task on a model's own tokens. A long one is sampled as it is read."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trace_data import formats, text_windows
from trace_data.corpus import SPLITS, Sentence, compact, probed_labels
from trace_data.errors import DataError, require
from trace_data.files import MAX_LINE
from trace_data.sampling import sample_of_each, split_by_hash
from trace_data.subwords import check_sizes, finished_task, subword_task, text_of
from trace_data.task import Task
from trace_data.token_ids import SAMPLED, STREAMED, WINDOW, next_token_split
from trace_data.tokenizer import Tokenizer, load_tokenizer

_LONGEST_BOOK = 2**22  # characters. A line of plain text that is shorter is never cut up
_REACHES = (8, 32)  # characters that are kept for each token of a window, at each reading
Found = Iterator[tuple[Path, Sentence]]


def corpus_task(
    files: formats.Files,
    tokenizer: str | Path,
    *,
    format: str = "",
    text_column: str = "",
    window: int = WINDOW,
    seed: int = 0,
    name: str = "corpus",
    max_examples: int = 0,
    streams: bool = True,
) -> Task:
    """`subword_task` of `read_corpus`, in memory that does not grow with the files.

    With `max_examples`, a corpus that has text for over 24 characters to each token of so many
    windows is sampled as it is read. A hash of each document's words then chooses its split.
    Without `streams`, it is held whole and sampled as `subword_task` does, which gives another
    sample. The other arguments are those of the two functions.
    """
    check_sizes(window, max_examples)
    loaded = load_tokenizer(tokenizer)
    # With more text than this, one of the splits is sure to be a sample.
    most = len(SPLITS) * text_windows.CHARACTERS_TO_SAMPLE * max_examples * window * streams
    longest = min(max(most, _LONGEST_BOOK), MAX_LINE) if most else 0
    read = functools.partial(formats.stream_corpus, files, format, text_column, longest)
    task_of = functools.partial(
        subword_task, tokenizer=tokenizer, window=window, seed=seed, name=name
    )
    found = read()
    opening, is_long = _opening(found, most or np.inf)
    # Words are only what labels are given to, so text without spaces needs no splitting.
    sentences = formats.gathered(opening, "words")
    _refuse_ids(sentences, name)
    if not is_long:
        return task_of(sentences, max_examples=max_examples)
    has_labels, names_splits = bool(probed_labels(sentences)[0]), bool(sentences[0].split)
    found = itertools.chain(_drained(opening), found)
    del sentences
    if has_labels:
        sample = sample_of_each(_dealt(found, seed), max_examples, seed)
        kept = [dataclasses.replace(s, split=split) for split in sample for s in sample[split]]
        task = task_of(formats.without_other_lists(kept)) if _has_both(sample) else None
    else:
        readings = itertools.chain([found], iter(read, None))
        task = _text_task(readings, loaded, window, seed, name, max_examples)
    if task is not None:
        return dataclasses.replace(task, notes=[*task.notes, SAMPLED, STREAMED])
    require(
        not names_splits,
        f"{name} needs both a train and a val split. Mend or remove the `split` fields, or name a "
        "file's split as in --corpus=val=FILE.",
    )
    # So few documents differ that chance left a split empty. Counting them leaves none so.
    corpus = formats.read_corpus(files, format=format, text_column=text_column, tokens="words")
    return task_of(corpus, max_examples=max_examples)


def _opening(found: Found, most: float) -> tuple[collections.deque[tuple[Path, Sentence]], bool]:
    """Up to the sentence that passes `most` characters, and whether one did."""
    opening, size = collections.deque[tuple[Path, Sentence]](), 0
    for path, sentence in found:
        opening.append((path, compact(sentence)))
        if (size := size + len(text_of(sentence))) > most:
            return opening, True
    return opening, False


def _drained(opening: collections.deque[tuple[Path, Sentence]]) -> Found:
    while opening:
        yield opening.popleft()


def _refuse_ids(sentences: Sequence[Sentence], name: str) -> None:
    unwritten = [sentence.tokens for sentence in sentences if not sentence.text]
    require(
        not (unwritten and all(map(str.isdecimal, itertools.chain.from_iterable(unwritten)))),
        f"{name} holds lists of numbers, which a tokenizer would read as digits. If they are token "
        "ids, save them with numpy.save, as --corpus=ids.npy. If they are text, give it as `text`.",
    )


def _dealt(found: Found, seed: int) -> Iterator[tuple[str, Sentence]]:
    """Each with the split that it names, or else that its words give it."""
    for _, sentence in found:
        yield sentence.split or split_by_hash(" ".join(sentence.tokens).encode(), seed), sentence


def _has_both(splits: Iterable[str]) -> bool:
    return {"train", "val"} <= set(splits)


def _text_task(
    readings: Iterable[Found], tokenizer: Tokenizer, window: int, seed: int, name: str, count: int
) -> Task | None:
    """The corpus is read a second time only if its tokens are too long for the first's passages."""
    for reach, found in zip(_REACHES, readings, strict=False):
        rngs = {split: np.random.default_rng([seed, 5, i]) for i, split in enumerate(SPLITS)}
        kept = {s: text_windows.passages_for(count, window, reach, rngs[s]) for s in SPLITS}
        for split, sentence in _dealt(found, seed):
            kept[split].add(text_of(sentence))
        kept = {split: own for split, own in kept.items() if own.is_sampled or own.waiting}
        if not _has_both(kept):
            return None
        windows = {
            split: text_windows.passage_windows(own.finish(), tokenizer, window, split, rngs[split])
            if own.is_sampled
            else text_windows.all_windows(own.waiting, tokenizer, window, split)
            for split, own in kept.items()
        }
        splits = {split: next_token_split(*own) for split, own in windows.items() if own}
        if len(splits) == len(kept):
            return finished_task(splits, tokenizer, window, name, {}, [])
    raise DataError(text_windows.TOO_FEW_TOKENS)
