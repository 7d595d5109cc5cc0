"""What changed inside the model while a skill did. That is a coincidence in time, and no cause."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy.special

from trace_analysis.findings.changes import enclosing, error_of_change, trusted
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.records import Inside, SkillFinding
from trace_analysis.findings.subjects import principals
from trace_analysis.findings.swings import jitter_of_change, typical_jitter
from trace_analysis.findings.timing import Span, Timing
from trace_analysis.store.results import Key, Series

_TURNED, _MARKED = 0.15, 0.3  # of a head's attention: so much must move, from or to so much
_OF_SIZE, _OF_RANGE = 0.1, 1 / 3  # the least move of any other measure


def measures_of(glossary: Glossary, skill: str = "") -> list[Key]:
    """Of the inside, less those that were measured on another skill.

    A layer's weights always move, and are known by having a label and no error over any examples.
    """
    measured = glossary.run.measured
    return [
        key
        for key in glossary.watched
        if key in measured
        and glossary.subject(key) == "inside"
        and glossary.skill_of(key) in ("", skill)
        and (not key.label or np.nanmax(measured[key].errors, initial=0) > 0)
    ]


def _size(series: Series, start: float, end: float, is_attention: bool) -> float:
    """Of a head's attention, or of the series' range. 0 if it is too small to matter."""
    moved, larger = abs(end - start), max(abs(start), abs(end))
    if is_attention:
        return moved if moved >= _TURNED and larger >= _MARKED else 0.0
    whole = float(np.ptp(series.values))
    return moved / whole if moved > max(_OF_SIZE * larger, _OF_RANGE * whole) else 0.0


def _lasts(series: Series, ends: Span) -> bool:
    """Whether the points just outside stay on their own sides, as those of a zigzag do not."""
    first, last = np.searchsorted(series.steps, ends)
    start, end = series.values[[first, last]]
    outside = series.values[[max(first - 1, 0), min(last + 1, len(series.steps) - 1)]]
    before, after = (outside - start) / (end - start)
    return bool(before < 0.5 < after)


def _typical_jitters(measures: Mapping[Key, Series]) -> dict[tuple[str, str], float]:
    """By signal and metric, over its heads or layers."""
    kinds = collections.defaultdict(list)
    for key, series in measures.items():
        kinds[key.signal, key.metric].append(series.values)
    return {kind: typical_jitter(alike) for kind, alike in kinds.items()}


def _p_value(glossary: Glossary, key: Key, series: Series, ends: Span, typical: float) -> float:
    """Against the examples' paired error and the series' jitter. A flagged value shows nothing.

    Among many series some look smooth by chance, so none has less than its kind's `typical` jitter.
    """
    if series.notes.keys() & ends:
        return 1.0
    sampling, dof = error_of_change(series, functools.partial(glossary.run.parts, key), *ends)
    error = max(sampling + jitter_of_change(series.values, sampling), 2**0.5 * typical)
    (change,) = np.diff(series.values[np.searchsorted(series.steps, ends)])
    return float(2 * scipy.special.stdtr(dof, -abs(change) / error)) if error else 0.0


def _half_way(steps: np.ndarray, values: np.ndarray) -> float:
    done = (values - values[0]) / (values[-1] - values[0])
    around = slice((after := int(np.argmax(done >= 0.5))) - 1, after + 1)
    return float(np.interp(0.5, done[around], steps[around]))


def moved_across(glossary: Glossary, span: Span, skill: str = "") -> list[Inside]:
    """Heads' attention first, then measures of the whole model. In each, the largest move leads."""
    measures = {key: trusted(glossary, key) for key in measures_of(glossary, skill)}
    level, typical, ranked = FALSE_ALARMS / max(1, len(measures)), _typical_jitters(measures), []
    for key, series in measures.items():
        if not (ends := enclosing(series.steps, *span)):
            continue
        steps, values, *_ = series.where((series.steps >= ends[0]) & (series.steps <= ends[1]))
        start, end = values[[0, -1]].tolist()
        is_attention = glossary.metric(key).role == "attention"
        size = _size(series, start, end, is_attention)
        if not (size and _lasts(series, ends)):
            continue
        if _p_value(glossary, key, series, ends, typical[key.signal, key.metric]) <= level:
            title, half = glossary.watched[key], _half_way(steps, values)
            rank = not is_attention, bool(key.label), -size
            ranked.append((rank, Inside(skill, title, key, *ends, start, end, half)))
    return [found for _, found in sorted(ranked, key=lambda pair: pair[0])]


def _distance(step: float, timing: Timing) -> float:
    """From the interval of a skill's half-way point."""
    return max(0, (timing.low or 0) - step, step - (timing.high or 0))


def insides_of(glossary: Glossary, skills: Sequence[SkillFinding]) -> Iterator[Inside]:
    """A move within the changes of several skills goes with those that it is nearest to in time."""
    timings = {x.name: x.timed_move.timing for x in principals(skills)}
    spans = {name: timing.span for name, timing in timings.items() if timing.span}
    for name, span in spans.items():
        for found in moved_across(glossary, span, name):
            rivals = [x for x, (before, after) in spans.items() if before <= found.half <= after]
            distances = {x: _distance(found.half, timings[x]) for x in (name, *rivals)}
            if glossary.skill_of(found.key) or distances[name] == min(distances.values()):
                yield found
