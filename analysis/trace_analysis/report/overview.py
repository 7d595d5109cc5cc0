"""All the changes of a report on one time axis, with the occasions that could explain them away."""

import collections
from collections.abc import Iterator, Sequence

from trace_analysis.findings.causes import occasions_of, own_epochs, training_of
from trace_analysis.findings.records import Move, Occasion, SkillFinding, Timed
from trace_analysis.findings.timing import Timing
from trace_analysis.report.document import Picture, Stretch, Stretches, Timeline
from trace_analysis.report.timings import half_way
from trace_analysis.report.words import plural, some_of
from trace_analysis.store.stored_run import StoredRun

_MOST_MARKS, _MOST_NAMED, _MOST_ROWS = 20, 3, 80
_CAPTION = (
    "A dot is when half of a change was done, and the bar is its 95% interval. The thin line "
    "holds the middle 80% of the change."
)


def _trainings(run: StoredRun) -> Iterator[tuple[set[Occasion], int]]:
    """The occasions of each that the folder holds, and its last step."""
    by_training = occasions_of(run)
    for name in [name for name in by_training if name] or [""]:
        own = [series for key, series in run.metrics.items() if training_of(key) == name]
        last = max((int(series.steps[-1]) for series in own), default=0)
        yield {*by_training[name], *own_epochs(run)}, last


def with_occasions(time: Timeline, *runs: StoredRun) -> Timeline:
    """Those that every training has, if it got so far. Very many would only shade the chart."""
    trainings = [training for run in runs for training in _trainings(run)]
    every = sorted(set().union(*(own for own, _ in trainings)), key=lambda x: (x.step, x.what))
    shared = [x for x in every if all(x in own or last < x.step for own, last in trainings)]
    counts = collections.Counter(one.cause for one in shared)
    return time._replace(occasions=[one for one in shared if counts[one.cause] <= _MOST_MARKS])


def stretch(row: str, timing: Timing, is_gain: bool, time: Timeline) -> Stretch:
    span = time.span(*timing.span or (0, 0))
    text = (
        f"{row}: half of the {'rise' if timing.change > 0 else 'fall'} by about "
        f"{half_way(timing, time)}, and the middle 80% between {span}"
    )
    return Stretch(row, timing, is_gain, text)


def of_skill(found: SkillFinding, time: Timeline, row: str = "") -> Iterator[Stretch]:
    """Both legs of a turn. Where only the margin moved, the row's name says so."""
    moves: Sequence[Move] = found.turn or [found.timed_move]
    for move in (move for move in moves if move.timing.changed):
        which = f" ({move.key.metric})" if move is found.margin else ""
        yield stretch((row or found.name) + which, move.timing, move.verdict == "gain", time)


def of_series(timed: Timed, better: str | None, time: Timeline) -> Iterator[Stretch]:
    for timing in timed.moves:
        if timing.changed and better:
            yield stretch(timed.title, timing, (timing.change > 0) == (better == "higher"), time)


def _in_words(occasions: Sequence[Occasion], time: Timeline) -> Iterator[str]:
    for what in dict.fromkeys(one.what for one in occasions):
        steps = [time.when(one.step) for one in occasions if one.what == what]
        named = f"{plural(time.unit, len(steps))} {some_of(steps, _MOST_NAMED)}"
        yield f"{what.capitalize()} at {named}."


def picture(stretches: Sequence[Stretch], time: Timeline) -> Picture | None:
    """Its rows are in the order given."""
    if not stretches:
        return None
    rows, said = list(dict.fromkeys(one.row for one in stretches)), [_CAPTION]
    if not all(one.is_gain for one in stretches):
        said.append("Orange is a change for the worse.")
    if len(rows) > _MOST_ROWS:
        said.append(f"These are {_MOST_ROWS} of {len(rows):,}; the table of timings has them all.")
    shown = [one for one in stretches if one.row in rows[:_MOST_ROWS]]
    caption = " ".join([*said, *_in_words(time.occasions, time)])
    return Picture("When it changed", Stretches(shown, time), caption, "when")
