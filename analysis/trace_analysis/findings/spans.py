"""Which spans of time fall together."""

from collections.abc import Sequence
from typing import NamedTuple

_MOST_GROUPS = 5  # beyond these, only a span that must lead starts one
_MOST_SHARED = 0.25  # of either span, between a leader that need not lead and an earlier one
_LONGEST = 3  # a span that is more times as long as a group's does not single that group out


class Span(NamedTuple):
    before: float
    after: float
    must_lead: bool = False  # it joins no group but one of nearly its own span
    may_lead: bool = True
    stands_alone: bool = True  # its group is kept even if no other member could have led
    lasts_until: float | None = None  # of an onset, whose span holds only the start of its move


def _inside(one: Span, other: Span) -> float:
    """The share of `one` that lies within `other`."""
    shared = min(one.after, other.after) - max(one.before, other.before)
    if one.after == one.before:
        return float(shared >= 0)
    return max(0, shared) / (one.after - one.before)


def _fit(span: Span, leader: Span) -> float:
    """0 unless it may join the leader's group."""
    own, theirs = _inside(span, leader), _inside(leader, span)
    if span.must_lead:
        fits = min(own, theirs) >= 0.5
    else:
        is_short = span.after - span.before <= _LONGEST * (leader.after - leader.before)
        fits = own >= 0.5 or (theirs >= 0.5 and is_short)
    if not fits and span.lasts_until is not None:
        return _fit(span._replace(after=span.lasts_until, lasts_until=None), leader)
    return (own + theirs) * fits


def gathered(spans: Sequence[Span]) -> list[list[int]]:
    """Groups of indices in order of time, each with its leader first. Earlier `spans` lead first.

    Each is compared with a leader and never with another member, so a chain of overlapping spans
    cannot join two groups into one.
    """
    leaders: list[int] = []
    for index, span in enumerate(spans):
        others = [spans[leader] for leader in leaders]
        if any(_fit(span, other) for other in others):
            continue
        is_apart = all(max(_inside(span, x), _inside(x, span)) <= _MOST_SHARED for x in others)
        if span.must_lead or (span.may_lead and is_apart and len(leaders) < _MOST_GROUPS):
            leaders.append(index)
    groups = {leader: [leader] for leader in leaders}
    for index, span in enumerate(spans):
        fits = {leader: _fit(span, spans[leader]) for leader in leaders}
        if index not in groups and any(fits.values()):
            groups[max(fits, key=fits.__getitem__)].append(index)
    kept = [
        [leader, *others]
        for leader, *others in groups.values()
        if spans[leader].stands_alone or any(spans[other].may_lead for other in others)
    ]
    return sorted(kept, key=lambda group: spans[group[0]].before + spans[group[0]].after)
