"""From every example's score to what is said of them: a table, the extremes and their stability.

Only a few examples are scored again, for their tokens and for half of the skill. Shapes: N examples
that have a loss, C checkpoints.
"""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from trace_analysis.attribution.direction import Direction, Directions
from trace_analysis.attribution.question import Question
from trace_analysis.attribution.slopes import Slopes
from trace_analysis.attribution.verdict import culprits_of
from trace_analysis.findings.examples import Agreement, DataFinding, Ranked, Total
from trace_analysis.findings.records import Passage, Token
from trace_analysis.store.export import write_table
from trace_data import TrainingData
from trace_data.task import predicts_next_token, token_inputs
from trace_data.training_data import Block
from trace_jax.errors import require

TABLE = "scores.csv"
BLOCK = 512  # records. It is part of the stored results' key
_LEADING_ROWS, _TRAILING_ROWS = 250, 50  # of the finding, from the culprits' end and the other
_SHOWN, _SHOWN_TOKENS, _SHOWN_CHARACTERS = 4, 96, 200
_USUAL_TOP, _LARGEST_TOP, _RANDOM = 20, 100, (20, 100)  # examples that are scored again
_FEW_VALUES = 24  # of a column that has totals
_OWN_COLUMNS = ("index", "score", "rank", "culprit", "text")


class Scores(NamedTuple):
    places: np.ndarray  # [N], rising
    terms: np.ndarray  # [C, N], whose sum is the score
    shares: np.ndarray  # [C], of the unit. A term over its share is that checkpoint's own score
    tokens: np.ndarray  # [N], the summed weights of each one's losses
    factors: Mapping[int, float]  # by checkpoint: from minus a slope to a term
    has_moments: bool


def by_record(block: Block, values: np.ndarray) -> np.ndarray:
    """The sums of `values`, which has a row for each of the block's."""
    return np.bincount(block.owners, values.reshape(len(values), -1).sum(1))


# The table


def _totals(
    data: TrainingData, places: np.ndarray, scores: np.ndarray, culprits: np.ndarray, path: Path
) -> list[Total]:
    """Write every example to `path` as they are read, and sum the columns that have few values."""
    ranks = scipy.stats.rankdata(-scores, "min", nan_policy="omit")
    names = list(next(data.blocks(1))[1].columns)
    sums: dict[str, Any] = {name: collections.defaultdict(lambda: np.zeros(3)) for name in names}

    def rows() -> Iterator[list[Any]]:
        for _, block in data.blocks(BLOCK):
            for number, at in enumerate(np.searchsorted(places, block.places)):
                own, ranking = {name: block.columns[name][number] for name in names}, ["", ""]
                if not np.isnan(scores[at]):
                    ranking = [f"{scores[at]:.7g}", str(int(ranks[at]))]
                    for name in list(sums):
                        sums[name][own[name]] += 1, scores[at], culprits[at]
                        if len(sums[name]) > _FEW_VALUES:
                            del sums[name]
                text = block.texts[number][:_SHOWN_CHARACTERS]
                yield [places[at], *ranking, int(culprits[at]), *own.values(), text]

    theirs = [f"{name} (in the data)" if name in _OWN_COLUMNS else name for name in names]
    write_table(path, [*_OWN_COLUMNS[:-1], *theirs, _OWN_COLUMNS[-1]], rows())
    return [
        Total(name, value, int(count), float(total), int(named))
        for name, values in sums.items()
        for value, (count, total, named) in sorted(values.items(), key=lambda x: -x[1][1])
        if len(values) > 1
    ]


# Tokens


def _tokens(data: TrainingData, block: Block, number: int, parts: np.ndarray) -> Iterator[Token]:
    """A prediction's part goes to the token that it predicts, or else to the one that it reads."""
    split, rows = block.split, np.flatnonzero(block.owners == number)
    ids = token_inputs(split)
    if ids is None or ids.shape != split.weights.shape:
        yield Token(block.texts[number][: 2 * _SHOWN_CHARACTERS], (float(parts[rows].sum()), 0))
        return
    is_shifted = predicts_next_token(split)
    for row in rows:
        real = split.branches[row] >= 0
        shown, has_loss = ids[row, real], split.weights[row, real] > 0
        if is_shifted:
            following = np.where(has_loss, split.targets[row, real], np.roll(shown, -1))
            first, *texts = data.token_texts([shown[0], *following[: None if has_loss[-1] else -1]])
            yield Token(first, None)
        else:
            texts = data.token_texts(shown)
        part = 0.0
        for text, own, is_scored in zip(texts, parts[row, real], has_loss, strict=False):
            part += float(own)
            if text:  # or else it is a part of the next one's character
                yield Token(text, (part, 0) if is_scored else None)
                part = 0.0


def _passage(place: int, score: float, tokens: list[Token]) -> Passage:
    """Of a long example, the stretch that has most of the colour."""
    if len(tokens) > _SHOWN_TOKENS:
        sizes = [token.losses[0] ** 2 if token.losses else 0 for token in tokens]
        first = int(np.convolve(sizes, np.ones(_SHOWN_TOKENS), "valid").argmax())
        last, cut = first + _SHOWN_TOKENS, [Token("…", None)]
        tokens = [*cut[:first], *tokens[first:last], *cut[: len(tokens) - last]]
    return Passage(place, f"with a score of {score:.3g}", tuple(tokens))


# Stability


def _agreement(one: np.ndarray, other: np.ndarray, top: int, fair: np.ndarray) -> Agreement:
    """Of two sets of scores, with the culprits' end positive. `fair` is a random sample of them."""
    first, second = (set(np.argsort(-x, kind="stable")[:top]) for x in (one, other))
    varies = np.ptp(one[fair]) > 0 and np.ptp(other[fair]) > 0
    correlation = float(scipy.stats.spearmanr(one[fair], other[fair]).statistic) if varies else None
    return Agreement(top, len(first & second), correlation, len(one))


def _scored_again(
    direction: Direction, factor: float, slopes: Slopes, shown: Block, tried: Block
) -> tuple[np.ndarray, np.ndarray]:
    """One checkpoint's terms: of the tokens of `shown`, and of `tried` for half of the skill."""
    parts = -factor * slopes(direction.trained, direction.along, shown.split)
    if direction.half is None:
        return parts, np.zeros(0)
    return parts, -factor * by_record(tried, slopes(direction.trained, direction.half, tried.split))


def finding_of(
    question: Question,
    data: TrainingData,
    scores: Scores,
    directions: Directions,
    slopes: Slopes,
    folder: Path,
) -> DataFinding:
    """It also writes the table of all scores into `folder`."""
    places, sign = scores.places, 1 if question.subject.improved else -1
    is_finite = np.isfinite(scores.terms).all(0)
    require(
        is_finite.any(),
        f"No example of {data.name} has a finite score. Check that the model can read them.",
    )
    totals = np.where(is_finite, np.where(is_finite, scores.terms, 0).sum(0), np.nan)
    order = np.argsort(-sign * totals, kind="stable")[: is_finite.sum()]  # the culprits first
    terms = sign * scores.terms[:, order]
    alone = terms / scores.shares[:, None]
    verdict, named = culprits_of(
        terms.sum(0), alone, scores.tokens[order], question.subject.improved
    )
    culprits, count = order[named], len(named)
    is_culprit = np.isin(np.arange(len(places)), culprits)

    def ends(leading: int, trailing: int) -> np.ndarray:
        return np.union1d(order[:leading], order[-trailing:])

    top = int(np.clip(count or min(_USUAL_TOP, len(order) // 4), 1, _LARGEST_TOP))
    sample = np.random.default_rng(0).permutation(order)[: np.clip(len(order) // 10, *_RANDOM)]
    shown, tried = ends(_SHOWN, _SHOWN), np.union1d(order[: top + max(5, top // 2)], sample)
    block, others = data.take(places[shown]), data.take(places[tried])
    again = [
        _scored_again(directions.at(step), factor, slopes, block, others)
        for step, factor in scores.factors.items()
    ]
    parts, half = (np.sum(each, 0) for each in zip(*again, strict=True))
    passages = {
        at: _passage(int(places[at]), totals[at], list(_tokens(data, block, number, parts)))
        for number, at in enumerate(shown)
    }
    halves = checkpoints = None
    if len(half):
        other = totals[tried] - half
        halves = _agreement(sign * half, sign * other, top, np.isin(tried, sample))
    if len(terms) > 1:
        checkpoints = _agreement(terms[::2].sum(0), terms[1::2].sum(0), top, np.arange(len(order)))

    listed = order[np.isin(order, ends(_LEADING_ROWS, _TRAILING_ROWS))][::sign]
    return DataFinding(
        skill=question.subject.name,
        improved=question.subject.improved,
        data=data.name,
        digest=data.digest,
        verdict=verdict,
        culprits=tuple(places[culprits].tolist()),
        records=len(data),
        ranked=len(order),
        pushing=int(np.sum(sign * totals > 0)),
        culprits_mean=float(totals[is_culprit].mean()) if count else None,
        others_mean=float(totals[is_finite & ~is_culprit].mean()),
        steps=tuple(scores.factors),
        has_moments=scores.has_moments,
        across_halves=halves,
        across_checkpoints=checkpoints,
        totals=tuple(_totals(data, places, totals, is_culprit, folder / TABLE)),
        undefined=tuple(places[~is_finite].tolist()),
        table=f"{question.folder.relative}/{folder.name}/{TABLE}",
        notes=tuple(data.notes),
        rows=tuple(Ranked(int(places[i]), float(totals[i]), bool(is_culprit[i])) for i in listed),
        helpful=tuple(passages[i] for i in listed[:_SHOWN] if totals[i] > 0),
        harmful=tuple(passages[i] for i in listed[::-1][:_SHOWN] if totals[i] < 0),
    )
