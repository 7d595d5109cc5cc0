"""Whether a few examples taught a skill, or all of them, or none, from their scores.

Scores here are positive for an example that pushed the skill the way that it went, and the largest
comes first. Their unit is that of `influence.py`. Shapes: N examples, C checkpoints.
"""

import numpy as np
import scipy.stats

from trace_analysis.findings.examples import Verdict

_LEVEL = 0.003  # low, since the group that is tested was chosen by the same scores
_TAIL_INDEX = 2  # of the null's Pareto tail, which is too heavy to have a variance
_LEAST_RATIO = 2  # what a Cauchy's tail gives. Among millions, far less would be significant
_RIVALS = 4, 50  # places after a group, from which its rival is taken, unless the group is large
_LARGEST_SHARE = 1 / 3  # of the examples, that are still a few
_NEARLY_ALL = 0.8
_TURNED = 0.1  # of their strength: leaders whose last scores are below minus this have turned
_NEAR = 1 / 3  # of the leaders' median: the least score that may join them
_GAP = 0.7  # the ratio of a score to the one before it, at most
_FIRST = 3  # leaders, that show how long a teacher's help lasts
_FLEETING = 0.1  # of the first's best later score: an example that stays below helped only once
_SOME = 0.02  # of the examples: more than the outliers of noise
_SLIGHT, _STRONG = 0.1, 0.5  # scores


def _leaders(scores: np.ndarray) -> int:
    """How many lie above the cut that leaves the least variance within the two groups (Otsu's).

    Scores below the median count as the median, or a group of harmful ones would draw the cut.
    """
    excess = (scores - np.median(scores)).clip(0)
    counts = np.arange(1, len(scores))
    lead = np.cumsum(excess - excess.mean())[:-1]
    return int(counts[np.argmax(lead**2 / (counts * (len(scores) - counts)))])


def _widest_gap(scores: np.ndarray, least: int, most: int) -> int | None:
    """How many examples come before it, of `least` to `most`. None if no gap there is wide."""
    excess = scores[least - 1 : most + 1] - np.median(scores)
    drops = np.divide(excess[1:], excess[:-1], out=np.ones(len(excess) - 1), where=excess[:-1] > 0)
    return least + int(drops.argmin()) if np.any(drops < _GAP) else None


def _down_to_a_gap(scores: np.ndarray, count: int) -> int:
    """Otsu's cut is at half of the leaders' mean, which parts teachers of different wordings."""
    excess = scores - np.median(scores)
    near = int(np.sum(excess > _NEAR * np.median(excess[:count])))
    return _widest_gap(scores, count, max(count, near)) or count


def unturned(alone: np.ndarray) -> np.ndarray:
    """[N]: all but those that end against the skill, where the first still clearly help it.

    One that shares the skill's wording and has another answer can outscore the weaker teachers.
    """
    last, first = alone[-1], float(np.median(alone[-1, :_FIRST]))
    return (last > -_NEAR * first) | (first < _SLIGHT)


def _fleeting(alone: np.ndarray) -> np.ndarray:
    """[N]: those that help only at the first checkpoint, where its strongest still help after it.

    Such are examples that only share the skill's wording, or that push along a swing of training.
    A teacher's help also ends once it is learned. Those that lead in all are the slowest to be
    learned, so they would make the other teachers look fleeting.
    """
    later = alone[1:].max(0, initial=-np.inf)
    first = float(np.median(later[np.argsort(-alone[0])[:_FIRST]]))
    return (later < _FLEETING * first) & (first >= _SLIGHT)


def _stands_apart(scores: np.ndarray, count: int) -> bool:
    """Whether the first `count` are more than the far end of one heavy tail.

    In a Pareto tail of index a, the ratio of the (k + m)th largest to the kth, to the power a, is
    Beta(k, m). That holds at any scale, and needs neither symmetry nor examples of one length.
    """
    rest = scores[count:]
    # The upper part of a wide spread, as of all the examples on one subject, has no gap below it.
    further = max(1, min(max(np.clip(count, *_RIVALS), count // 4), len(rest) // 4))
    weakest, rival = scores[[count - 1, count - 1 + further]] - np.median(rest)
    # A tail starts where the bulk ends. Nearer to the centre, any ratio is large.
    rival = max(rival, 1.25 * scipy.stats.median_abs_deviation(rest, scale="normal"))
    if weakest <= _LEAST_RATIO * rival:
        return False
    return bool(scipy.stats.beta.cdf((rival / weakest) ** _TAIL_INDEX, count, further) < _LEVEL)


def _outweighs(values: np.ndarray, count: int) -> bool:
    return bool(np.median(values[:count]) > 3 * max(0, np.median(values[count:])))


def _is_group(scores: np.ndarray, tokens: np.ndarray, count: int, is_all: bool) -> bool:
    return (
        count <= _LARGEST_SHARE * len(scores)
        and _stands_apart(scores, count)
        and _outweighs(scores, count)
        # Where every token teaches, the longest examples lead.
        and (not is_all or _outweighs(scores / tokens, count))
    )


def verdict_of(
    scores: np.ndarray, alone: np.ndarray, tokens: np.ndarray, improved: bool
) -> tuple[Verdict, int]:
    """And the number of culprits. `alone` [C, N] are the scores that each checkpoint gives."""
    if len(scores) < 2:
        return "unclear", 0
    pushing = int(np.sum(scores > 0))
    leans = scipy.stats.binom.sf(pushing - 1, len(scores), 0.5) < _LEVEL
    is_all = leans and pushing >= _NEARLY_ALL * len(scores)
    count = _leaders(scores)
    # A stray example above the cut must not hide the gap above it, nor weaker teachers one below.
    most = max(count, int(np.sum(scores >= _SLIGHT)))
    cuts = [count, _widest_gap(scores, (count + 1) // 2, count), _widest_gap(scores, count, most)]
    groups = [cut for cut in cuts if cut and _is_group(scores, tokens, cut, is_all)]
    count, is_group = (groups or [count])[0], bool(groups)
    # At their best: once they are learned, what is left of a skill may be what nothing teaches.
    strength = np.median(alone[:, :count], axis=1).max()
    # A teacher must resemble the skill, whereas slight harm from any data adds up to forgetting.
    if improved and strength < _SLIGHT:
        return "none", 0
    # An example that only resembles the skill helps at first, and competes with it in the end.
    votes = np.where(alone[-1, :count] > -_TURNED * strength, 1, -1)
    lasts = votes.cumsum().max() > count / 3
    typical = np.median(scores[:count])
    if is_group and lasts and typical >= _SLIGHT:
        return "few", _down_to_a_gap(scores, count)
    if is_all and not is_group:
        return "all", 0
    if lasts and (is_group or typical >= (_SLIGHT if leans and scores.sum() > 0 else _STRONG)):
        return "unclear", 0
    return "none", 0


def _steady(
    alone: np.ndarray, tokens: np.ndarray, improved: bool, verdict: Verdict
) -> tuple[Verdict, np.ndarray]:
    """By each one's worst checkpoint, since many lookalikes can hide the teachers at another."""
    worst = alone.min(0)
    order = np.argsort(-worst, kind="stable")
    _, count = verdict_of(worst[order], alone[:, order], tokens[order], improved)
    if count and np.median(worst[order[:count]]) >= _STRONG:
        return "few", np.sort(order[:count])
    return "unclear" if np.quantile(worst, 1 - _SOME) >= _STRONG else verdict, order[:0]


def culprits_of(
    scores: np.ndarray, alone: np.ndarray, tokens: np.ndarray, improved: bool
) -> tuple[Verdict, np.ndarray]:
    """And their places. Leaders that were fleeting may hide weaker teachers, who then move up."""
    verdict, count = verdict_of(scores, alone, tokens, improved)
    if verdict in ("none", "unclear"):
        return _steady(alone, tokens, improved, verdict)
    places, is_fleeting = np.arange(len(scores)), _fleeting(alone)
    named = places[:count]
    if is_fleeting[named].any():
        rest = np.flatnonzero(~is_fleeting | (places >= count))
        _, again = verdict_of(scores[rest], alone[:, rest], tokens[rest], improved)
        named = np.union1d(named, rest[:again])
    named = named[(unturned(alone) & ~is_fleeting)[named]]
    return "unclear" if count and not len(named) else verdict, named
