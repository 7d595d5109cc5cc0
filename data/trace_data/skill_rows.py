"""Examples as tokens: which are scored, and how an example's options share one row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_data.chat import Rendered
from trace_data.corpus import padded
from trace_data.errors import require
from trace_data.formats.skill_examples import Draft, shared_length
from trace_data.split import Split
from trace_data.tokenizer import Tokenizer


class Scored(NamedTuple):
    """What the model reads for one option."""

    ids: list[int]
    is_scored: list[bool]  # of each id. The first never is, since nothing predicts it


class Row(NamedTuple):
    inputs: list[int]
    targets: list[int]
    weights: list[bool]
    branches: list[int]


def text_options(
    draft: Draft, tokenizer: Tokenizer, opening: Sequence[int], is_completion: bool, end: list[int]
) -> list[Scored]:
    """An answer's tokens begin where the whole text's part from those of its context alone."""
    # A space belongs to the word after it, as lm-evaluation-harness has it. TRL leaves it be.
    prompt = draft.prompt if is_completion else draft.prompt.rstrip()
    contexts = [draft.prompt + filler for filler in draft.fillers] or [prompt]
    wholes = [draft.prompt + option for option in draft.options]
    encoded = [encoding.ids for encoding in tokenizer.encode(wholes + contexts)]
    options, known = encoded[: len(wholes)], encoded[len(wholes) :]
    if draft.fillers:
        firsts = list(map(shared_length, options, known))
    else:
        firsts = [shared_length(*options, *known)] * len(options)
    start = list(opening if draft.is_whole or not min(firsts) else tokenizer.start)
    require(
        start or min(firsts),
        "The tokenizer has no start or end token to put before a text's first. Give each example a "
        "prompt, or name an eos_token in tokenizer_config.json.",
    )
    found = []
    for ids, first in zip(options, firsts, strict=True):
        if ids[: len(start)] == start:  # the file has written it out
            ids, first = ids[len(start) :], max(first - len(start), 0)
        if end and ids[-1:] != end:
            ids = ids + end
        is_scored = [False] * (len(start) + first) + [True] * (len(ids) - first)
        found.append(Scored(start + ids, is_scored))
    return found


def chat_options(chats: Sequence[Rendered], tokenizer: Tokenizer) -> list[Scored]:
    """A token is scored if any of it is the assistant's. The template gives any start token."""
    found = []
    for chat, encoding in zip(chats, tokenizer.encode([x.text for x in chats]), strict=True):
        begins, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
        is_scored = np.zeros(len(begins), bool)
        for first, stop in chat.spans:
            is_scored |= (ends > first) & (begins < stop) & (first < stop)
        is_scored[:1] = False
        found.append(Scored(encoding.ids, is_scored.tolist()))
    if len(found) > 1 and all(any(option.is_scored) for option in found):
        # Where one option's first token takes in the end of the cue, all are scored from there.
        firsts = [option.is_scored.index(True) for option in found]
        shared = max(1, min(shared_length(*(option.ids for option in found)), *firsts))
        for option, first in zip(found, firsts, strict=True):
            option.is_scored[shared:first] = [True] * (first - shared)
    return found


def row_of(options: Sequence[Scored]) -> Row:
    """The tokens that all options open with are read once, as the trunk.

    A cell has one target, so each branch reads the last of those again, to predict its own first.
    """
    if len(options) == 1:
        ((ids, is_scored),) = options
        return Row(ids[:-1], ids[1:], is_scored[1:], [0] * (len(ids) - 1))
    lasts = [len(option.ids) - 1 - option.is_scored[::-1].index(True) for option in options]
    shared = min(*lasts, *(shared_length(*parts) for parts in zip(*options, strict=True)))
    trunk = max(shared - 1, 0)
    pieces = [(options[0], 0, trunk), *((x, trunk, n) for x, n in zip(options, lasts, strict=True))]
    row = Row([], [], [], [])
    for branch, ((ids, is_scored), first, stop) in enumerate(pieces):
        row.inputs.extend(ids[first:stop])
        row.targets.extend(ids[first + 1 : stop + 1])
        row.weights.extend(is_scored[first + 1 : stop + 1])
        row.branches.extend([branch] * (stop - first))
    return row


def window_rows(document: Scored, window: int, start: Sequence[int]) -> list[Row]:
    """Each goes on from the last token of the one before, so every token is scored once."""
    require(window > len(start), "The window has no room after the start token. Give a longer one.")
    ids, is_scored = document
    rows = [row_of([Scored(ids[: window + 1], is_scored[: window + 1])])]
    for first in range(window, len(ids) - 1, window - len(start)):
        part = ids[first : first + window - len(start) + 1]
        marks = [False] * (len(start) + 1) + [True] * (len(part) - 1)
        rows.append(row_of([Scored([*start, *part], marks)]))
    return rows


def split_of(rows: Sequence[Row]) -> Split:
    width = max(len(row.inputs) for row in rows)
    inputs, targets, weights, branches = zip(*rows, strict=True)
    return Split(
        padded(inputs, width, 0, np.int32),
        padded(targets, width, 0, np.int32),
        padded(weights, width, 0, np.float32),
        branches=padded(branches, width, -1, np.int16),
    )
