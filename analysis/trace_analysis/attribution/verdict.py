"""Whether a few examples taught a skill, or all of them, or none, from their scores.

Scores here are positive for an example that pushed the skill the way that it went, and the largest
comes first. Their unit is that of `influence.py`. Shapes: N examples, C checkpoints.
"""

import numpy as np
import scipy.stats

from trace_analysis.findings.examples import Verdict

_LEVEL = 0.01
_TAIL_INDEX = 2  # of the null's tail, which is the heaviest that has nearly a finite variance
_LEAST_RATIO = 2  # what a Cauchy's tail gives; among millions, far less would be significant
_LARGEST_SHARE = 1 / 3  # of the examples, that are still a few
_NEARLY_ALL = 0.8
_SLIGHT, _STRONG = 0.1, 0.5  # scores


def _leaders(scores: np.ndarray) -> int:
    """How many lie above the cut that leaves the least variance within the two groups (Otsu's).

    Scores below the median count as the median, or a group of harmful ones would draw the cut.
    """
    excess = (scores - np.median(scores)).clip(0)
    counts = np.arange(1, len(scores))
    lead = np.cumsum(excess - excess.mean())[:-1]
    return int(counts[np.argmax(lead**2 / (counts * (len(scores) - counts)))])


def _stands_apart(scores: np.ndarray, count: int) -> bool:
    """Whether the first `count` are more than the far end of one heavy tail.

    In a Pareto tail of index a, the ratio of the (k + m)th largest to the kth, to the power a, is
    Beta(k, m). That holds at any scale, and needs neither symmetry nor examples of one length.
    """
    rest = scores[count:]
    further = max(1, min(max(count, 4), len(rest) // 4))
    weakest, rival = scores[[count - 1, count - 1 + further]] - np.median(rest)
    if weakest <= _LEAST_RATIO * rival:
        return False
    return bool(scipy.stats.beta.cdf((rival / weakest) ** _TAIL_INDEX, count, further) < _LEVEL)


def _outweighs(values: np.ndarray, count: int) -> bool:
    return bool(np.median(values[:count]) > 3 * max(0, np.median(values[count:])))


def verdict_of(terms: np.ndarray, tokens: np.ndarray) -> tuple[Verdict, int]:
    """And the number of culprits. `terms` [C, N] sum to the scores, and `tokens` is [N]."""
    scores = terms.sum(0)
    if len(scores) < 2:
        return "unclear", 0
    count = _leaders(scores)
    # An example that only resembles the skill helps at first, and competes with it in the end.
    lasts = np.median(terms[-1, :count]) > 0
    is_group = (
        count <= _LARGEST_SHARE * len(scores)
        and _stands_apart(scores, count)
        and _outweighs(scores, count)
    )
    pushing = int(np.sum(scores > 0))
    leans = scipy.stats.binom.sf(pushing - 1, len(scores), 0.5) < _LEVEL
    is_all = leans and pushing >= _NEARLY_ALL * len(scores) and np.median(scores) >= _SLIGHT
    strength = np.median(scores[:count])
    # Where every token teaches, the longest examples lead.
    is_length = is_all and not _outweighs(scores / tokens, count)
    if is_group and lasts and strength >= _SLIGHT and not is_length:
        return "few", count
    if is_all:
        return "all", 0
    if lasts and (is_group or strength >= _STRONG or (leans and scores.sum() > 0)):
        return "unclear", 0
    return "none", 0
