"""The search for a small group of parts whose old weights undo a change."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import scipy.stats

from trace_analysis.attribution.grafts import Grafts, is_beyond
from trace_analysis.findings.parts import OVERSHOOT

ENOUGH = 0.9  # of the change
_EACH_UP_TO, _GROWTH, _MOST_NEEDED = 8, 1.25, 4


def prefixes(parts: Sequence[str], through: int = 0) -> Iterator[list[str]]:
    """Ever longer, up to all of them: each of the short ones, then fewer, and that of `through`."""
    lengths = {min(through, len(parts)), len(parts)}
    length = 1
    while length < len(parts):
        lengths.add(length)
        length = length + 1 if length < _EACH_UP_TO else math.ceil(length * _GROWTH)
    return (list(parts[:length]) for length in sorted(lengths) if length)


def smallest_group(
    undone: Callable[[Sequence[str]], float],
    partition: Sequence[str],
    heads: Mapping[str, Sequence[str]],
    sizes: Mapping[str, int],
    doubt: Callable[[Sequence[str], Sequence[str]], float] = lambda *_: 0,
) -> list[str]:
    """Of those found that undo it without breaking the model, the one with fewest weights.

    `undone` gives the share of the change that some parts' old weights take back. The `partition`
    and each block's `heads` come largest share first. Parts are added in that order until they are
    enough, and those that are then not needed are dropped. Its rivals are each part alone, and the
    few that undo most alone. Last, blocks are narrowed to a few heads, where those are enough
    beyond the `doubt` of how much less they undo than the group that they replace.
    """

    def undoes(group: Sequence[str]) -> bool:
        return ENOUGH <= undone(group) <= OVERSHOOT

    def rank(group: Sequence[str]) -> tuple[bool, int]:
        return not undoes(group), sum(sizes[part] for part in group)

    def is_better(narrow: Sequence[str], group: Sequence[str]) -> bool:
        return rank(narrow) < rank(group) and undone(narrow) - doubt(group, narrow) >= ENOUGH

    group = next((x for x in prefixes(partition) if undoes(x)), list(partition))
    for part in group[::-1]:
        if (rest := [other for other in group if other != part]) and undoes(rest):
            group = rest
    needed = sorted(partition, key=lambda part: -undone([part]))[:_MOST_NEEDED]
    group = min(group, *([part] for part in partition), *prefixes(needed), key=rank)
    for block in group[::-1]:
        own, place = heads.get(block, ()), group.index(block)
        narrowed = (
            [*group[:place], *some, *group[place + 1 :]]
            for some in prefixes(own)
            if 2 * sum(sizes[head] for head in some) <= sizes[block]
        )
        group = next((x for x in narrowed if is_better(x, group)), group)
    alone = ([head] for own in heads.values() for head in own)
    return min([group, *(x for x in alone if is_better(x, group))], key=rank)


def without_luck(group: Sequence[str], grafts: Grafts, candidates: int) -> list[str]:
    """Less the parts that do not clearly add to the rest, unless the rest are clearly too few.

    Where examples are few, some idle part among the `candidates` will seem to add what was lacking.
    """
    half, kept = grafts.choosing, list(group)
    freedom = max(1, len(grafts.score.folds[half]) - 1)
    of_one, of_any = scipy.stats.t.isf([0.05, 0.05 / candidates], freedom)
    for part in group[::-1]:
        if not (rest := [other for other in kept if other != part]):
            break
        undone, error = grafts.necessity(rest, half)
        may_do = undone is not None and ENOUGH - of_one * (error or 0) <= undone <= OVERSHOOT
        if may_do and not is_beyond(grafts.addition(group, rest, half), of_any, 0):
            kept = rest
    return kept
