"""What became of each example of a skill, from its score at each checkpoint.

Shapes: K steps, N examples.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.records import SkillFinding

EVEN_ODDS = math.log(2)  # the loss of a token whose probability is a half
_MUCH, _SOME = 2, 1.1  # ratios of losses


def fates_by_loss(losses: np.ndarray, peak: int) -> np.ndarray:
    """[N], from `losses` [K, N]. No loss is low for every text, so each is set against its own.

    `peak` is the index of the skill's clear peak, or else 0.
    """
    first, last, is_low = losses[0], losses[-1], losses < EVEN_ODDS
    rules = {
        "known throughout": is_low.all(0),
        "learned": (first > _MUCH * last) & ~is_low[0],
        "forgotten": (last > _MUCH * np.minimum(first, losses[peak])) & ~is_low[-1],
        "improved": (first > _SOME * last) & ~is_low[0],
        "worsened": (last > _SOME * first) & ~is_low[-1],
        "never learned": ~is_low.any(0) & (first <= _MUCH * losses.min(0)),
    }
    return np.select(list(rules.values()), list(rules), "unsteady")


def fates_of(known: np.ndarray, peak: int) -> np.ndarray:
    """[N], from `known` [K, N]. `peak` is the index of the skill's clear peak, or else 0.

    An example that is known at some other checkpoint, and at neither end, may be a lucky guess.
    """
    rules = {
        "known throughout": known.all(0),
        "never learned": ~known.any(0),
        "learned": known[-1] & ~known[0],
        "forgotten": ~known[-1] & (known[0] | known[peak]),
    }
    return np.select(list(rules.values()), list(rules), "unsteady")


def example_table(found: Sequence[SkillFinding]) -> tuple[list[str], Iterator[list[Any]]]:
    """The header, and a row for each example. A step whose score is not finite has NaN."""
    scored = [one.scores for one in found if one.scores]
    steps = np.unique(np.concatenate([one.steps for one in scored]))

    def rows() -> Iterator[list[Any]]:
        for one in scored:
            scores = np.full((len(one.skill), len(steps)), np.nan)
            scores[:, np.searchsorted(steps, one.steps)] = one.scores.T
            each = zip(one.skill.examples, one.fates.tolist(), scores.tolist(), strict=True)
            for (place, prompt, options, right), fate, values in each:
                wrong = " | ".join([*options[:right], *options[right + 1 :]])
                yield [
                    one.skill.name,
                    place,
                    fate,
                    prompt,
                    options[right],
                    wrong,
                    one.score,
                    *values,
                ]

    header = ["skill", "place", "fate", "prompt", "answer", "wrong_options", "score"]
    return [*header, *(f"step_{step}" for step in steps)], rows()
