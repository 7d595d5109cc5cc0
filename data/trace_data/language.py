"""A corpus as a task on its own words: predict the next one, or write out the sentence's frame."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_data.corpus import (
    Sentence,
    by_split,
    label_arrays,
    label_counts,
    padded,
    probed_labels,
    syntactic_links,
)
from trace_data.errors import require
from trace_data.split import MAX_SEQUENCE, Split
from trace_data.task import Task
from trace_data.tokenizer import word_tokenizer

OBJECTIVES = ("next_token", "frame")
PAD, UNKNOWN, START, END, SEPARATOR = range(5)
_SPECIAL_NAMES = ("[pad]", "[unknown]", "[start]", "[end]", "[frame]")
MAX_WORDS = MAX_SEQUENCE // 4  # a frame can triple a sentence
# Even a small sample of real text repeats its commonest words.
_MOST_UNSEEN, _FEWEST_TO_JUDGE = 0.9, 5
# Roles that hold a sentence together. Every other role is an argument, and goes into the frame.
NOT_ARGUMENTS = frozenset({None, "ACTION", "RELATION", "CONNECTOR", "MODIFIER", "OTHER"})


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

    Examples:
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
    groups = {
        split: [piece for sentence in group for piece in _pieces(sentence, max_words)]
        for split, group in by_split(sentences, seed).items()
    }
    counts = collections.Counter(token for s in groups["train"] for token in s.tokens)
    held_out = [token for sentence in groups["val"] for token in sentence.tokens]
    _refuse_misread(held_out, counts)
    common = [word for word, _ in counts.most_common(max_vocabulary)]
    word_ids = {word: index for index, word in enumerate(common, len(_SPECIAL_NAMES))}
    notes.append(
        f"The vocabulary has {len(common):,} of the {len(counts):,} words in the training text; "
        f"{np.mean([token not in word_ids for token in held_out]):.1%} of validation words are "
        "read as unknown."
    )
    roles = _argument_roles(sentences) if objective == "frame" else []
    role_ids = {role: i for i, role in enumerate(roles, len(_SPECIAL_NAMES) + len(common))}
    labels, about_labels = probed_labels(sentences)

    def encode(sentence: Sentence) -> _Encoded:
        words = [word_ids.get(token, UNKNOWN) for token in sentence.tokens]
        return encoded_words(words, sentence.labels.get("roles", ()), role_ids)

    # Merging words into the unknown token makes text easier than the generator's floor says.
    with_floor = (
        objective == "next_token"
        and not long
        and len(common) == len(counts)
        and all(s.logprobs is not None and s.end_logprob is not None for s in sentences)
    )
    splits = {
        split: _split(group, list(map(encode, group)), labels, with_floor, split == "val")
        for split, group in groups.items()
    }
    names, start = [*_SPECIAL_NAMES, *common, *map(str, roles)], [] if roles else [START]
    return Task(
        splits,
        name=f"{name}, {objective}",
        labels=labels,
        vocabulary=len(names),
        classes=len(names),
        notes=notes + about_labels,
        token_names=names,
        tokenizer=word_tokenizer(_SPECIAL_NAMES, common, start, END, UNKNOWN),
    )


def _pieces(sentence: Sentence, most: int) -> Iterable[Sentence]:
    if len(sentence.tokens) <= most:
        return [sentence]
    return [_piece(sentence, start, most) for start in range(0, len(sentence.tokens), most)]


def _piece(sentence: Sentence, start: int, most: int) -> Sentence:
    part, inside = slice(start, start + most), range(start, start + most)
    heads = [None if h is None or h not in inside else h - start for h in sentence.heads[part]]
    labels = {name: values[part] for name, values in sentence.labels.items()}
    return Sentence(sentence.tokens[part], labels, sentence.split, heads=heads)


def _refuse_misread(held_out: Sequence[str], trained_on: Mapping[str, int]) -> None:
    unseen = [token for token in held_out if token not in trained_on]
    require(
        len(held_out) < _FEWEST_TO_JUDGE or len(unseen) <= _MOST_UNSEEN * len(held_out),
        f"{len(unseen):,} of the {len(held_out):,} validation words never occur in training, "
        f"such as {''.join(unseen[:1])[:40]!r}, so the corpus has probably been misread. See how "
        "with `trace-jax inspect FILE`, and mend that with --corpus_format, --text_column or "
        "--tokens.",
    )


def _argument_roles(sentences: Sequence[Sentence]) -> list[str]:
    roles = [role for role in label_counts(sentences).get("roles", ()) if role not in NOT_ARGUMENTS]
    require(
        roles,
        "The frame objective needs `roles` labels, and this corpus has none. "
        "Use --objective=next_token.",
    )
    return roles


class _Encoded(NamedTuple):
    ids: list[int]
    read: list[int]  # for each id, the word that it presents to the model, or -1
    written: list[int]  # for each id, the word that the model must produce, or -1
    first_scored: int


def encoded_words(
    words: list[int], roles: Sequence[str | None], role_ids: Mapping[Any, int]
) -> _Encoded:
    """For the frame objective if roles have ids, or else for the next word."""
    return _frame(words, roles, role_ids) if role_ids else _next_token(words)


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


def _split(
    sentences: Sequence[Sentence],
    encoded: Sequence[_Encoded],
    labels: Mapping[str, Sequence[str]],
    with_floor: bool,
    with_links: bool,
) -> Split:
    lengths = np.array([len(example.ids) for example in encoded])
    width = lengths.max()
    ids = padded([example.ids for example in encoded], width, PAD, np.int32)
    read = padded([example.read for example in encoded], width, -1, np.int32)[:, :-1]
    written = padded([example.written for example in encoded], width, -1, np.int32)[:, 1:]
    first = np.array([example.first_scored for example in encoded])
    target = np.arange(1, width)
    annotations, target_annotations = label_arrays(sentences, labels, read, written)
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
        links=links if with_links else {},
    )
