"""Which kinds of token gained or lost most, so that a habit stands out from the text around it.

A phrase is a type of token, or a few in a row, since a habit may be made of common tokens. Its
excess is how far its mean gain lies beyond both 0 and that of all tokens. Phrases are chosen by
their excess times the root of their number of tokens, so one grows only by tokens that gain too.

Shapes: K steps, N tokens, P phrases, U units, which are the parts of the data that are independent.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.records import Passage, Phrase, Token, TokenTypes
from trace_analysis.findings.swings import usual_swing
from trace_data import Split, Task
from trace_data.descriptions import passage, token_text

MOST_STEPS = 32  # at which the phrases' losses are followed
_LONGEST, _MOST_LISTED, _DRAWN = 8, 8, 3
_LEAST_UNITS, _WELL_IN = 5, 40
_BEYOND_ALL = 0.5  # of the mean gain. Where all gain much, a little more is no habit
_LEAST_EXCESS = 0.01  # of the mean loss. Rounding alone can move a type the same way everywhere
_WOBBLE = 10  # usual swings. It is more than for a skill, since the largest of many is chosen


class Followed(NamedTuple):
    """N scored tokens of a split, in the order in which they are read."""

    split: Split
    rows: np.ndarray
    columns: np.ndarray
    examples: np.ndarray  # the number by which a reader knows each one's example

    def of(self, values: np.ndarray) -> np.ndarray:
        """[N], from an array that is shaped like the split's weights."""
        return values.reshape(len(values), -1)[self.rows, self.columns]


class _Phrases(NamedTuple):
    tokens: scipy.sparse.csr_array  # [P, N], 1 for each token that is part of the phrase
    starts: np.ndarray  # [P], the first token of its first occurrence
    lengths: np.ndarray  # [P]


def _phrases(ids: np.ndarray, follows: np.ndarray, units: np.ndarray) -> _Phrases:
    """Those in enough units. `follows` [N] says whether a token goes on from the one before."""
    found, count = [], units.max() + 1
    starts, numbers = np.arange(len(ids)), np.zeros(len(ids), np.int64)
    for length in range(1, _LONGEST + 1):
        spelled = numbers * (int(ids.max()) + 1) + ids[starts + length - 1]
        _, firsts, numbers = np.unique(spelled, return_index=True, return_inverse=True)
        is_common = np.bincount(np.unique(numbers * count + units[starts]) // count) >= _LEAST_UNITS
        firsts, kept = starts[firsts[is_common]], is_common[numbers]
        starts, numbers = starts[kept], np.cumsum(is_common)[numbers[kept]] - 1
        cells = numbers.repeat(length), np.ravel(starts[:, None] + np.arange(length))
        held = scipy.sparse.csr_array((np.ones(len(cells[0])), cells), (len(firsts), len(ids)))
        found.append((held.sign(), firsts, np.full(len(firsts), length)))  # occurrences can overlap
        goes_on = np.append(follows, False)[starts + length]
        starts, numbers = starts[goes_on], numbers[goes_on]
    tokens, *others = zip(*found, strict=True)
    return _Phrases(scipy.sparse.vstack(tokens, "csr"), *map(np.concatenate, others))


class _Means(NamedTuple):
    """[P] each."""

    values: np.ndarray
    errors: np.ndarray
    units: np.ndarray  # fewer where some hold most of the tokens (Kish)


def _means(weights_PN: scipy.sparse.csr_array, values: np.ndarray, units: np.ndarray) -> _Means:
    unit_NU = scipy.sparse.csr_array((np.ones(len(units)), (np.arange(len(units)), units)))
    sizes_PU, sums_PU = weights_PN @ unit_NU, (weights_PN * values) @ unit_NU
    sizes = sizes_PU.sum(1)
    means, counts = sums_PU.sum(1) / sizes, sizes**2 / (sizes_PU**2).sum(1)
    squares = ((sums_PU - sizes_PU * means[:, None]) ** 2).sum(1)
    return _Means(means, np.sqrt(squares * counts / np.maximum(counts - 1, 1e-9)) / sizes, counts)


def _outstanding(
    phrases: _Phrases, gains: np.ndarray, weights: np.ndarray, units: np.ndarray, least: float
) -> Iterator[int]:
    """Those that gained most. Each is judged without the tokens of earlier ones, and has few.

    An excess must be clear against the spread of the phrase's own units, which a few freak tokens
    widen, and against that of all tokens, since a few units can agree by luck.
    """
    overall, level = np.average(gains, weights=weights), FALSE_ALARMS / 2 / len(phrases.starts)
    spread = np.sqrt(np.average((gains - overall) ** 2, weights=weights))
    least = max(least, _BEYOND_ALL * overall)
    left, taken = np.arange(len(phrases.starts)), np.zeros(len(gains), bool)
    while len(left):
        weights_PN = (phrases.tokens[left] * (weights * ~taken)).tocsr()
        means, errors, counts = _means(weights_PN, gains, units)
        excess = means - max(overall, 0)
        scores = excess * weights_PN.sum(1) / np.sqrt((weights_PN**2).sum(1))
        is_clear = (
            (counts.round() >= _LEAST_UNITS)
            & (
                excess
                > np.maximum(least, -scipy.special.stdtrit(counts.clip(2) - 1, level) * errors)
            )
            & (scores > -scipy.special.ndtri(level) * spread)
        )
        left, scores = left[is_clear], scores[is_clear]
        if len(left):
            yield (best := int(left[np.lexsort((phrases.lengths[left], scores))[-1]]))
            taken[_tokens_of(phrases, best)] = True
            shared = phrases.tokens[left] @ taken / phrases.tokens[left].sum(1)
            left = left[shared < 1 / _LONGEST]


def _tokens_of(phrases: _Phrases, index: int) -> np.ndarray:
    return phrases.tokens.indices[slice(*phrases.tokens.indptr[index : index + 2])]


def _beyond_jitter(found: Sequence[Phrase]) -> list[Phrase]:
    """Of several curves, one is smooth by luck, so each swings at least as their median does."""
    swings = [usual_swing(np.array(phrase.loss)) for phrase in found]
    least = _WOBBLE * np.maximum(swings, np.median(swings or [0]))
    return [phrase for phrase, gain in zip(found, least, strict=True) if abs(phrase.gain) > gain]


def _text(names: Sequence[str], ids: np.ndarray) -> str:
    """A vocabulary of words has no spaces of its own."""
    if ids.max() >= len(names) or not any(str(name).startswith(" ") for name in names):
        return " ".join(token_text(names, token) for token in ids)
    text = "".join(str(names[token]) for token in ids)
    if not text.strip(" "):
        return "␣" * len(text)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def token_types(
    followed: Followed, losses: Mapping[int, np.ndarray], names: Sequence[str], units: np.ndarray
) -> TokenTypes | None:
    """Between the first and the last of the steps at which all the `losses` [N] are finite.

    None unless there are two such steps, and the targets are of types. `units` [N] count from 0.
    """
    split, curves = followed.split, {s: x for s, x in losses.items() if np.isfinite(x).all()}
    are_types = split.targets.dtype.kind in "iu" and split.targets.shape == split.weights.shape
    if len(curves) < 2 or not (are_types and len(units)):
        return None
    ids, weights = followed.of(split.targets), followed.of(split.weights).astype(float)
    steps_on = np.diff([followed.rows, followed.columns, followed.of(split.branches)], prepend=-1)
    phrases = _phrases(ids, np.all(steps_on.T == (0, 1, 0), axis=1), units)
    first, *_, last = curves.values()
    gains, least = first - last, _LEAST_EXCESS * abs(np.average(first, weights=weights))

    def described(tokens: np.ndarray, text: str) -> Phrase:
        weights_1N = scipy.sparse.csr_array(weights[None, tokens])
        *levels, gain = (
            _means(weights_1N, x[tokens], units[tokens]) for x in (*curves.values(), gains)
        )
        return Phrase(
            text,
            len(tokens),
            len(np.unique(followed.examples[tokens])),
            float(gain.values[0]),
            float(gain.errors[0]),
            tuple(float(level.values[0]) for level in levels),
            tuple(float(level.errors[0]) for level in levels),
            int(tokens[np.argsort(gains[tokens])[len(tokens) // 2]]),
        )

    def listed(sign: int) -> tuple[Phrase, ...]:
        clear = _outstanding(phrases, sign * gains, weights, units, least)
        found = [
            described(
                _tokens_of(phrases, at),
                _text(names, ids[phrases.starts[at] :][: phrases.lengths[at]]),
            )
            for at in itertools.islice(clear, _MOST_LISTED if len(phrases.starts) else 0)
        ]
        return tuple(sorted(_beyond_jitter(found), key=lambda phrase: -abs(phrase.gain)))

    every = described(np.arange(len(ids)), "")
    return TokenTypes(tuple(curves), len(phrases.starts), every, listed(1), listed(-1))


def passages(
    task: Task, followed: Followed, start: np.ndarray, end: np.ndarray, chosen: Mapping[int, str]
) -> list[Passage]:
    """The text around some tokens, which are `chosen` with the reason, and some drawn at random."""
    rows, columns = followed.rows, followed.columns
    _, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
    # A passage is mostly of what comes before its token, which for the first is only the prompt.
    drawn = np.random.default_rng(0).permutation(firsts + np.minimum(counts - 1, _WELL_IN))
    drawn = drawn[~np.isin(rows[drawn], rows[list(chosen)])][:_DRAWN]
    found = []
    for token, reason in {**chosen, **dict.fromkeys(drawn.tolist(), "drawn at random")}.items():
        losses: dict[int | None, tuple[float, float]] = {
            int(columns[other]): (float(start[other]), float(end[other]))
            for other in np.flatnonzero(rows == rows[token])
        }
        words = passage(task, followed.split, int(rows[token]), int(columns[token]))
        tokens = tuple(Token(word.text, losses.get(word.column)) for word in words)
        found.append(Passage(int(followed.examples[token]), reason, tokens))
    return found
