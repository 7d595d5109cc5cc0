"""The spans in which performance changed, each of which is to be explained."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.mechanisms.records import Moment
from trace_analysis.findings.records import Watched
from trace_analysis.findings.stages import Stage
from trace_analysis.store.stored_run import StoredRun

_MOST = 6
_BEGUN = 0.1  # of the way from a series' low values to a stage's threshold


def _rise_to(stage: Stage, run: StoredRun) -> Iterator[Moment]:
    key, end = stage.key(run.metrics), stage.completion(run.metrics, run.steps_per_unit)
    if key is None or end is None or key.signal not in roles.PERFORMANCE:
        return
    series, sign = run.metrics[key], -1 if stage.falling else 1
    steps, values, *_ = series.where((series.steps < end) & np.isfinite(series.values))
    if len(steps):
        # A long wait may lie above the first values, as a chance level does.
        waited = np.interp(np.linspace(steps[0], steps[-1], 100), steps, sign * values)
        low = np.quantile(waited, _BEGUN)
        waiting = sign * values <= max(low, low + _BEGUN * (sign * stage.threshold - low))
        yield Moment(f"Stage {stage.name}", key, int(steps[waiting][-1]), end, stage.name)


def _transitions(watched: Sequence[Watched]) -> Iterator[Moment]:
    """The validation loss first, and series with a label last."""
    series = [w for w in watched if w.key.signal in roles.PERFORMANCE and w.key.split == "val"]
    for one in sorted(series, key=lambda w: (bool(w.key.label), w.key != roles.LOSS)):
        for change in sorted(one.changes, key=lambda change: -abs(change.size)):
            yield Moment(one.title, one.key, change.before, change.after)


def moments_of(run: StoredRun, stages: Sequence[Stage], watched: Sequence[Watched]) -> list[Moment]:
    """Every stage, and each transition that does not overlap one that is already taken."""
    found = [moment for stage in stages for moment in _rise_to(stage, run)]
    for moment in _transitions(watched):
        is_new = all(moment.before >= m.after or moment.after <= m.before for m in found)
        found += [moment] * (is_new and len(found) < _MOST)
    return sorted(found, key=lambda moment: (moment.after, moment.before))


def around(steps: np.ndarray, moment: Moment) -> tuple[int, int] | None:
    """The nearest of `steps` that enclose it."""
    before, after = steps[steps <= moment.before], steps[steps >= moment.after]
    return (int(before[-1]), int(after[0])) if len(before) and len(after) else None
