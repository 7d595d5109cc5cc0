"""Which landmarks of several seeds are one event: those that are alike in size and in time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.records import Change, Findings, Watched
from trace_analysis.store.metrics import Key

# How many times as large, and as late since the first step, as another that it is like.
_SIZE_FACTOR, _TIME_FACTOR = 3, 2
# For a landmark whose first leg goes down, and up.
_VERBS = {
    "transition": ("falls", "rises"),
    "onset": ("starts to fall", "starts to rise"),
    "spike": ("spikes down", "spikes"),
    **dict.fromkeys(("peak", "trough"), ("has a trough", "peaks")),
}


class Sighting(NamedTuple):
    seed: int  # its run's place in the group
    key: Key
    change: Change


class Event(NamedTuple):
    name: str
    sightings: list[Sighting]  # at most one in each seed
    by_role: bool  # it is of a head, which may have another number in each seed

    @property
    def key(self) -> Key:
        """Of the curve that shows it."""
        key = self.sightings[0].key
        return key._replace(label=self.name) if self.by_role else key


def turn_name(title: str, kind: str, is_up: bool) -> str:
    """As "Validation loss falls", for a kind of landmark or a stage."""
    return f"{title} {'is complete' if kind == 'stage' else _VERBS[kind][is_up]}"


def _title_by_role(series: Watched, findings: Findings) -> str:
    """A score is itself a role. For another measure, a head is known by its role or its layer."""
    head = series.key.label
    taken = [h.role for x in findings.explanations for h in x.heads if h.part == head and h.role]
    if roles.is_head_score(series.key.metric):
        which = "a head"
    elif taken:
        which = roles.head_with(taken[-1])
    else:
        which = f"a head in layer {roles.layer_of(head)}"
    return series.title.replace(f": {head}", f" of {which}").replace(f"/{head}", "")


def _distances(changes: Sequence[Change], start: int, by_role: bool) -> np.ndarray:
    """[N, N], and infinite between two that are not alike.

    Of many heads, those nearest in time would agree on it by selection. So they go by size alone.
    """
    before, after, size = np.array([(c.before, c.after, abs(c.size)) for c in changes]).T
    in_time, in_size = (
        np.abs(np.log(values[:, None] / values)) / np.log(factor)
        for values, factor in (((before + after) / 2 - start, _TIME_FACTOR), (size, _SIZE_FACTOR))
    )
    touch = (before[:, None] <= after) & (after[:, None] >= before)
    distances = in_size if by_role else np.hypot(in_time, in_size)
    return np.where((in_size <= 1) & ((in_time <= 1) | touch), distances, np.inf)


def _matched(found: Sequence[Sighting], start: int, by_role: bool) -> list[list[Sighting]]:
    """Landmarks of one kind as events, the largest on average first.

    An event is one landmark, with the nearest that is like it in each other seed. The event that
    most seeds have is taken first, and of several the closest.
    """
    distances = _distances([one.change for one in found], start, by_role)
    seeds = np.array([one.seed for one in found])
    by_seed = [np.flatnonzero(seeds == seed) for seed in np.unique(seeds)]
    events = []
    while np.isfinite(distances).any():
        nearest = np.stack([own[distances[:, own].argmin(1)] for own in by_seed], axis=1)
        gaps = np.take_along_axis(distances, nearest, 1)
        alike = np.isfinite(gaps)
        best = np.lexsort([gaps.sum(1, where=alike), -alike.sum(1)])[0]
        members = nearest[best, alike[best]]
        events.append([found[index] for index in members])
        distances[members] = distances[:, members] = np.inf
    return sorted(events, key=lambda event: -np.mean([abs(one.change.size) for one in event]))


def events_of(findings: Sequence[Findings], start: int) -> Iterator[Event]:
    """What some seed never measured is left out, or it would count as one where none came."""
    measured = set.intersection(*({s.title for s in one.transitions} for one in findings))
    kinds: dict[tuple[str, bool], list[Sighting]] = {}
    for seed, one in enumerate(findings):
        for series in (s for s in one.transitions if s.title in measured):
            by_role = len(findings) > 1 and roles.is_head(series.key)
            title = _title_by_role(series, one) if by_role else series.title
            for change in series.landmarks:
                kind = turn_name(title, change.kind, change.size > 0), by_role
                kinds.setdefault(kind, []).append(Sighting(seed, series.key, change))
    for (name, by_role), found in kinds.items():
        for rank, sightings in enumerate(_matched(found, start, by_role), 1):
            numbered = name if rank == 1 else f"{name} (no. {rank} by size)"
            yield Event(numbered, sightings, by_role)
