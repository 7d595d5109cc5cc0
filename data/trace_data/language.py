"""A corpus as a task: predict the next word, or write out the sentence's frame."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_data.corpus import SPLIT_NAMES, SPLITS, Sentence, assign_splits, label_counts
from trace_data.errors import require
from trace_data.split import MAX_SEQUENCE, Link, Split
from trace_data.task import Task

OBJECTIVES = ("next_token", "frame")
PAD, UNKNOWN, START, END, SEPARATOR = range(5)
_SPECIAL_NAMES = ("[pad]", "[unknown]", "[start]", "[end]", "[frame]")
MAX_WORDS = MAX_SEQUENCE // 4  # a frame can triple a sentence
MAX_LABELS = 256
# Even a small sample of real text repeats its commonest words.
_MOST_UNSEEN, _FEWEST_TO_JUDGE = 0.9, 5
# Roles that hold a sentence together. Every other role is an argument, and goes into the frame.
NOT_ARGUMENTS = frozenset({None, "ACTION", "RELATION", "CONNECTOR", "MODIFIER", "OTHER"})


class _Encoded(NamedTuple):
    ids: list[int]
    read: list[int]  # for each id, the word that it presents to the model, or -1
    written: list[int]  # for each id, the word that the model must produce, or -1
    first_scored: int


def _next_token(words: list[int]) -> _Encoded:
    places = [-1, *range(len(words)), -1]
    return _Encoded([START, *words, END], places, places, 1)


def _frame(words: list[int], roles: Sequence[str | None], role_ids: Mapping[Any, int]) -> _Encoded:
    arguments = [index for index, role in enumerate(roles) if role in role_ids]
    frame = [token for i in arguments for token in (role_ids[roles[i]], words[i])]
    fillers = [place for i in arguments for place in (-1, i)]
    return _Encoded(
        [*words, SEPARATOR, *frame, END],
        [*range(len(words)), *[-1] * (len(frame) + 2)],
        [*[-1] * (len(words) + 1), *fillers, -1],
        len(words) + 1,
    )


def padded(rows: Sequence[Sequence[Any]], width: int, fill: float, dtype: type) -> np.ndarray:
    array: np.ndarray = np.full((len(rows), width), fill, dtype)
    lengths = np.fromiter(map(len, rows), int)
    array[np.arange(width) < lengths[:, None]] = np.fromiter(itertools.chain(*rows), dtype)
    return array


def label_ids(sentences: Sequence[Sentence], annotation: str, names: Sequence[str]) -> np.ndarray:
    """[sentences, words + 1]. The last column is always -1, which is what a place of -1 picks."""
    index: dict[str | None, int] = {label: i for i, label in enumerate(names)}
    rows = [[index.get(label, -1) for label in s.labels.get(annotation, ())] for s in sentences]
    return padded(rows, 1 + max(len(s.tokens) for s in sentences), -1, np.int32)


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
    heads = padded(rows, 1 + max(len(s.tokens) for s in sentences), -1, np.int32)
    if heads.max() < 0:
        return {}
    return {
        "syntactic_head": (np.take_along_axis(heads, asking, 1), within),
        "dependents": (asking, np.take_along_axis(heads, within, 1)),
    }


def _piece(sentence: Sentence, start: int, most: int) -> Sentence:
    part, inside = slice(start, start + most), range(start, start + most)
    heads = [None if h is None or h not in inside else h - start for h in sentence.heads[part]]
    labels = {name: values[part] for name, values in sentence.labels.items()}
    return Sentence(sentence.tokens[part], labels, sentence.split, heads=heads)


def _pieces(sentence: Sentence, most: int) -> Iterable[Sentence]:
    if len(sentence.tokens) <= most:
        return [sentence]
    return [_piece(sentence, start, most) for start in range(0, len(sentence.tokens), most)]


def _split(
    sentences: Sequence[Sentence],
    encoded: Sequence[_Encoded],
    labels: Mapping[str, Sequence[str]],
    with_floor: bool,
) -> Split:
    lengths = np.array([len(example.ids) for example in encoded])
    width = lengths.max()
    ids = padded([example.ids for example in encoded], width, PAD, np.int32)
    read = padded([example.read for example in encoded], width, -1, np.int32)[:, :-1]
    written = padded([example.written for example in encoded], width, -1, np.int32)[:, 1:]
    first = np.array([example.first_scored for example in encoded])
    target = np.arange(1, width)
    annotations, target_annotations = {}, {}
    for name, names in labels.items():
        by_word = label_ids(sentences, name, names)
        annotations[name] = np.take_along_axis(by_word, read, 1)
        target_annotations[name] = np.take_along_axis(by_word, written, 1)
    links = syntactic_links(sentences, read, read)
    if first.max() > 1:  # a frame, whose fillers are copied from the sentence
        links["filler"] = written, read
    logprobs = [[*(s.logprobs or ()), s.end_logprob] for s in sentences if with_floor]
    return Split(
        np.where(target < lengths[:, None], ids[:, :-1], PAD),
        ids[:, 1:],
        (target >= first[:, None]) & (target < lengths[:, None]),
        annotations=annotations,
        target_annotations=target_annotations,
        lengths=lengths - 1,
        logprobs=padded(logprobs, width - 1, 0, np.float32) if with_floor else None,
        links=links if sentences[0].split == "val" else {},
    )


def with_splits(sentences: Sequence[Sentence], seed: int) -> Sequence[Sentence]:
    require(len(sentences), "The corpus has no sentences.")
    if not sentences[0].split:
        sentences = assign_splits(sentences, seed)
    if odd := {sentence.split for sentence in sentences} - SPLITS.keys():
        require(
            odd <= SPLIT_NAMES.keys(),
            f"Some sentences have the split {min(odd - SPLIT_NAMES.keys(), default='')!r}. Give "
            "every one train, val or test, or give none a split.",
        )
        sentences = [dataclasses.replace(s, split=SPLIT_NAMES[s.split]) for s in sentences]
    present = {sentence.split for sentence in sentences}
    require(
        {"train", "val"} <= present,
        f"The corpus gives only the splits {sorted(present)}. It needs train and val: give more "
        "distinct sentences, mend or remove the `split` fields, or name a file's split as in "
        "--corpus=val=FILE.",
    )
    return sentences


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


def language_task(
    sentences: Sequence[Sentence],
    *,
    objective: str = "next_token",
    max_words: int = 64,
    max_vocabulary: int = 10_000,
    seed: int = 0,
    name: str = "corpus",
) -> Task:
    """Turn sentences into a task: predict the next word, or write out the sentence's frame.

    Ids 0 to 4 are padding, the unknown word, START, END and SEPARATOR. The words follow from the
    commonest down, and then, for the frame objective, the roles.

    Args:
        sentences: The corpus. If the first sentence has no `split`, all are split 80/10/10 at
            random, with all copies of one in the same split.
        objective: `next_token` reads `START words END` and scores everything after START. `frame`
            reads `words SEPARATOR role word role word ... END` and scores everything after
            SEPARATOR. It needs `roles` labels, and leaves out of the frame the words whose role is
            unknown, ACTION, RELATION, CONNECTOR, MODIFIER or OTHER.
        max_words: Longer sentences are cut into pieces of at most this many words; up to 2,048. A
            larger value keeps more context, but a split is padded to its longest example.
        max_vocabulary: How many of the commonest training words get an id. The rest are read as
            the unknown word. A larger value loses less text, and needs a larger embedding and head.
        seed: Decides the random split. It is not used if the sentences have theirs.
        name: What to call the corpus. The task's name is this, then the objective.

    Returns:
        A `Task` whose annotations are the sentences' labels, except `tiers` and any annotation with
        over 256 distinct labels. Its `notes` say what was cut or left out. Its splits have
        `logprobs` if the objective is `next_token`, every sentence has them, none was cut and every
        training word has an id.

    Raises:
        DataError: If `objective` or `max_words` is not allowed, if `train` or `val` would be empty,
            if the frame objective finds no roles, or if over 90% of the validation words never
            occur in training, which means that the corpus was misread.

    Example:
        >>> from trace_data import Sentence, language_task
        >>> train = Sentence(["dogs", "bark"], split="train")
        >>> val = Sentence(["cats", "bark"], split="val")
        >>> task = language_task([train, val])
        >>> task.splits["train"].inputs.tolist(), task.splits["train"].targets.tolist()
        ([[2, 5, 6]], [[5, 6, 3]])
        >>> task.splits["val"].inputs.tolist()  # "cats" is not a training word
        [[2, 1, 6]]
    """
    require(objective in OBJECTIVES, f"Unknown objective {objective!r}. Choose from {OBJECTIVES}.")
    require(1 <= max_words <= MAX_WORDS, f"max_words is {max_words}; give 1 to {MAX_WORDS}.")
    notes = []
    if long := sum(len(sentence.tokens) > max_words for sentence in sentences):
        notes.append(
            f"{long:,} of {len(sentences):,} sentences were longer than {max_words} words "
            "(--max_words) and were cut into pieces; no word was dropped."
        )
    sentences = [piece for s in with_splits(sentences, seed) for piece in _pieces(s, max_words)]
    counts = collections.Counter(t for s in sentences if s.split == "train" for t in s.tokens)
    common = [word for word, _ in counts.most_common(max_vocabulary)]
    word_ids = {word: index for index, word in enumerate(common, SEPARATOR + 1)}
    held_out = [token for s in sentences if s.split == "val" for token in s.tokens]
    unseen = [token for token in held_out if token not in counts]
    require(
        len(held_out) < _FEWEST_TO_JUDGE or len(unseen) <= _MOST_UNSEEN * len(held_out),
        f"{len(unseen):,} of the {len(held_out):,} validation words never occur in training, "
        f"such as {''.join(unseen[:1])[:40]!r}, so the corpus has probably been misread. See how "
        "with `trace-jax inspect FILE`, and mend that with --corpus_format, --text_column or "
        "--tokens.",
    )
    notes.append(
        f"The vocabulary has {len(common):,} of the {len(counts):,} words in the training text; "
        f"{np.mean([token not in word_ids for token in held_out]):.1%} of validation words are "
        "read as unknown."
    )
    roles = [role for role in label_counts(sentences).get("roles", ()) if role not in NOT_ARGUMENTS]
    require(
        objective != "frame" or roles,
        "The frame objective needs `roles` labels, and this corpus has none. "
        "Use --objective=next_token.",
    )
    size = SEPARATOR + 1 + len(word_ids)
    role_ids = {role: size + i for i, role in enumerate(roles)} if objective == "frame" else {}
    labels, about_labels = probed_labels(sentences)
    notes += about_labels

    def encode(sentence: Sentence) -> _Encoded:
        words = [word_ids.get(token, UNKNOWN) for token in sentence.tokens]
        if objective == "frame":
            return _frame(words, sentence.labels.get("roles", ()), role_ids)
        return _next_token(words)

    # Merging words into the unknown token makes text easier than the generator's floor says.
    with_floor = (
        objective == "next_token"
        and len(common) == len(counts)
        and all(s.logprobs is not None and s.end_logprob is not None for s in sentences)
    )
    groups = {split: [s for s in sentences if s.split == split] for split in SPLITS}
    splits = {
        split: _split(group, [encode(sentence) for sentence in group], labels, with_floor)
        for split, group in groups.items()
        if group
    }
    size += len(role_ids)
    name = f"{name}, {objective}"
    return Task(
        splits,
        name=name,
        labels=labels,
        vocabulary=size,
        classes=size,
        notes=notes,
        token_names=[*_SPECIAL_NAMES, *common, *map(str, role_ids)],
    )
