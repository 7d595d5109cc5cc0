"""What became of each example of a skill, from whether the model knew it at each checkpoint.

Shapes: K steps, N examples.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.records import SkillFinding

EVEN_ODDS = math.log(2)  # the loss of a token whose probability is a half


def known_by_loss(losses: np.ndarray) -> np.ndarray:
    """[K, N]. No loss is low for every text, so half of an example's worse end also counts."""
    return losses < np.maximum(EVEN_ODDS, losses[[0, -1]].max(0) / 2)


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
