"""The landmarks of a run in plain sentences."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings.landmarks.search import MIN_POINTS
from trace_analysis.findings.records import Change, Watched
from trace_analysis.findings.watching import ENOUGH_POINTS
from trace_analysis.report.style import Timeline, listed, numbers

_MAX_SENTENCES, _MAX_NAMED = 8, 6


def p_text(p_value: float) -> str:
    """Smaller values lie beyond what the test was checked on."""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _sentence(title: str, change: Change, time: Timeline) -> str:
    first, second, *_ = values = numbers([point.value for point in change.course])
    span = f"between {time.unit}s {time.when(change.before)} and {time.when(change.after)}"
    up, back = change.size > 0, f"from {first} and back to {values[-1]}"
    what = {
        "transition": f"{'rose' if up else 'fell'} from {first} to {second} in a transition {span}",
        "onset": f"began to {'rise' if up else 'fall'} {span}, from {first}, and had reached "
        f"{second} by {time.unit} {time.when(change.course[1].step)}",
        "peak": f"had a peak of {second} {span}, up from {first} and then down to {values[-1]}",
        "trough": f"had a trough of {second} {span}, down from {first} and then up to {values[-1]}",
        "spike": f"had a spike {'up' if up else 'down'} to {second} {span}, {back}",
    }[change.kind]
    flagged = ", where its values are flagged" * change.flagged
    return f"{title} {what}{flagged} ({p_text(change.p_value)})."


def _names(watched: Sequence[Watched]) -> str:
    """All the series without a label, and those with one if they are few."""
    plain, labelled = ([s.title for s in watched if bool(s.key.label) == has] for has in (0, 1))
    many = [f"{len(labelled)} series by label"]
    return listed([*plain, *(many if len(labelled) > _MAX_NAMED else labelled)])


def _tested(watched: Sequence[Watched], time: Timeline) -> Iterator[str]:
    """Each series' largest landmark of each kind. Those that say most come first in the choice."""
    told = []
    for series in sorted(watched, key=lambda s: (bool(s.key.label), bool(s.restates_loss))):
        largest = {c.kind: c for c in sorted(series.landmarks, key=lambda c: abs(c.size))}
        told += [(change, series.title) for change in largest.values()]
    told = told[:_MAX_SENTENCES]
    for change, title in sorted(told, key=lambda pair: pair[0].before):
        yield _sentence(title, change, time)
    if more := sum(len(series.landmarks) for series in watched) - len(told):
        yield f"The table of landmarks has {more} more."


def _untested(series: Watched, time: Timeline) -> str:
    first, top, _ = series.untested_turn
    start, extreme, end = numbers([point.value for point in series.untested_turn])
    return (
        f"{series.title} had a {'peak' if top.value > first.value else 'trough'} of {extreme} at "
        f"{time.unit} {time.when(top.step)}, between {start} at the start and {end} at the end. "
        f"This only describes the values: {series.points} points are too few to show by a test "
        "that it is not noise."
    )


def sentences(watched: Sequence[Watched], time: Timeline) -> Iterator[str]:
    yield from _tested(watched, time)
    yield from (_untested(series, time) for series in watched if series.untested_turn)
    searched = [series for series in watched if series.points >= MIN_POINTS]
    if doubtful := [s for s in searched if s.candidates and not s.landmarks]:
        yield (
            f"Not confirmed: {_names(doubtful)} would have a landmark if tested alone, but not "
            f"among the {len(searched)} series that were searched. The table of landmarks has them."
        )
    if steady := [s for s in searched if not (s.landmarks or s.candidates or s.untested_turn)]:
        yield f"No landmark stands out from drift and noise in: {_names(steady)}."
    if few := [series for series in watched if series.points < MIN_POINTS]:
        yield f"Too few values (under {MIN_POINTS}) to look for landmarks in: {_names(few)}."
    if searched and (most := max(series.points for series in searched)) < ENOUGH_POINTS:
        yield (
            f"With {most} points in time, only a stark landmark can be told from noise. Save or "
            f"measure {ENOUGH_POINTS} or more to find the others."
        )
    if echoes := [series for series in watched if series.restates_loss]:
        yield (
            f"These only restate the validation loss, which accounts for at least "
            f"{int(100 * min(s.restates_loss or 1 for s in echoes))}% of their variance: "
            f"{_names(echoes)}."
        )


def table(watched: Sequence[Watched], time: Timeline) -> tuple[list[str], list[list[object]]]:
    """The header and the rows."""
    header = ["series", "kind", f"after {time.unit}", f"by {time.unit}", "change", "p", "confirmed"]
    rows: list[list[object]] = [
        [
            series.title,
            change.kind + " †" * change.flagged,
            time.when(change.before),
            time.when(change.after),
            change.size,
            p_text(change.p_value).removeprefix("p ").removeprefix("= "),
            "yes" if change in series.landmarks else "no",
        ]
        for series in watched
        for change in sorted([*series.landmarks, *series.candidates], key=lambda c: c.before)
    ]
    return header, rows
