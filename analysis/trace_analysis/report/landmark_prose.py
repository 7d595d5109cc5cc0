"""Landmarks in plain sentences, each with its baselines and a link to its figure."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings import meanings
from trace_analysis.findings.about import About
from trace_analysis.findings.landmarks.search import MIN_POINTS
from trace_analysis.findings.records import Change, Evidence, Watched
from trace_analysis.findings.watching import ENOUGH_POINTS
from trace_analysis.report.cells import Shown
from trace_analysis.report.charts import Timeline
from trace_analysis.report.document import Claim, Link
from trace_analysis.report.words import listed, number, numbers
from trace_analysis.store.metrics import Key

_MAX_NAMED = 6


def p_text(p_value: float) -> str:
    """Smaller values lie beyond what the test was checked on."""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def family(found: Evidence) -> str:
    """The title that the series of all its labels share."""
    return found.title.removesuffix(f": {found.key.label}")


def what_it_did(found: Evidence, time: Timeline) -> str:
    first, second, *_ = values = numbers([point.value for point in found.course])
    span, up = f"between {time.span(found.before, found.after)}", found.move > 0
    # The interval holds the steepest part, and the values are those of the whole move.
    ends = found.course[0].step, found.course[1].step
    moved = f"{'rose' if up else 'fell'} from {first} to {second}"
    if ends != (found.before, found.after):
        moved += f" over {time.unit}s {time.when(ends[0])} to {time.when(ends[1])}, most steeply"
    what = {
        "transition": f"{moved} {span}",
        "stage": f"{moved} {span}",
        "onset": f"began to {'rise' if up else 'fall'} {span}, from {first}, and had reached "
        f"{second} by {time.unit} {time.when(ends[1])}",
        "peak": f"had a peak of {second} {span}, up from {first} and then down to {values[-1]}",
        "trough": f"had a trough of {second} {span}, down from {first} and then up to {values[-1]}",
        "spike": f"had a spike {'up' if up else 'down'} to {second} {span}, from {first} and back "
        f"to {values[-1]}",
    }[found.kind]
    test = "" if found.p_value is None else f" ({p_text(found.p_value)})"
    return what + ", where its values are flagged" * found.flagged + test


class Teller:
    """Tells the evidence of one report, and defines each measure the first time that it comes."""

    def __init__(self, about: About, time: Timeline) -> None:
        self._about, self._time, self._defined = about, time, set[str]()

    def _start(self, found: Evidence) -> str:
        if self._about.starts_untrained and found.first.step == 0:
            return "the untrained model"
        which = "checkpoint" if found.first.step == self._time.steps[0] else "value"
        return f"the first {which} ({self._time.unit} {self._time.when(found.first.step)})"

    def definition(self, name: str, key: Key) -> str:
        """A sentence on a built-in measure, or nothing if it has been given."""
        text = meanings.definition(key, self._about.events)
        if not text or text in self._defined:
            return ""
        self._defined.add(text)
        return f" {name} is {text}."

    def _baselines(self, found: Evidence) -> str:
        pairs = [(self._start(found), found.first.value)]
        pairs += [(baseline.name, baseline.value) for baseline in found.baselines]
        return f"To compare: {'; '.join(f'{name}, {number(value)}' for name, value in pairs)}."

    def claim(self, found: Evidence) -> Claim:
        time = self._time
        text = f"{found.title} {what_it_did(found, time)}."
        if found.kind == "stage":
            text = f"Stage {found.title} was complete at {time.unit} {time.when(found.after)}."
            text += f" Its series {what_it_did(found, time)}." if len(found.course) > 1 else ""
        if found.only_returns:
            text += f" That is a move back towards {self._start(found)}, and not clearly past it."
        text += " It often moves as far in one step, so this may be its noise." * found.recurs
        link = Link("figure", found.key, time.in_units(found.before, found.after))
        meaning = "" if found.subject == "own" else self.definition("This measure", found.key)
        return Claim(text, [link], self._baselines(found) + meaning)


def _names(watched: Sequence[Watched]) -> str:
    """All the series without a label, and those with one if they are few."""
    plain, labelled = ([s.title for s in watched if bool(s.key.label) == has] for has in (0, 1))
    many = [f"{len(labelled)} series by label"]
    return listed([*plain, *(many if len(labelled) > _MAX_NAMED else labelled)])


def _untested(series: Watched, time: Timeline) -> Claim:
    first, top, _ = series.untested_turn
    start, extreme, end = numbers([point.value for point in series.untested_turn])
    return Claim(
        f"{series.title} had a {'peak' if top.value > first.value else 'trough'} of {extreme} at "
        f"{time.unit} {time.when(top.step)}, between {start} at the start and {end} at the end.",
        [Link("figure", series.key, time.in_units(top.step, top.step))],
        f"This only describes the values: {series.points} points are too few to show by a test "
        "that it is not noise.",
    )


def _searched(watched: Sequence[Watched]) -> list[Watched]:
    return [series for series in watched if series.points >= MIN_POINTS]


def unconfirmed(watched: Sequence[Watched], time: Timeline) -> Iterator[Claim]:
    yield from (_untested(series, time) for series in watched if series.untested_turn)
    searched = _searched(watched)
    if doubtful := [s for s in searched if s.candidates and not s.landmarks]:
        yield Claim(
            f"Not confirmed: {_names(doubtful)} would have a landmark if tested alone, but not "
            f"among the {len(searched)} series that were searched. The table of landmarks has them."
        )


def without_news(watched: Sequence[Watched]) -> Iterator[str]:
    searched = _searched(watched)
    if steady := [s for s in searched if not (s.landmarks or s.candidates or s.untested_turn)]:
        yield f"No landmark stands out from drift and noise in: {_names(steady)}."
    if few := [series for series in watched if series.points < MIN_POINTS]:
        yield f"Too few values (under {MIN_POINTS}) to look for landmarks in: {_names(few)}."
    if echoes := [series for series in watched if series.restates_loss]:
        yield (
            f"These only restate the loss, which accounts for at least "
            f"{int(100 * min(s.restates_loss or 1 for s in echoes))}% of their variance: "
            f"{_names(echoes)}."
        )


def limits(watched: Sequence[Watched]) -> Iterator[str]:
    most = max((series.points for series in watched), default=0)
    if 1 < most < MIN_POINTS:
        yield f"With {most} points in time, no landmark can be tested: that takes {MIN_POINTS}."
    elif MIN_POINTS <= most < ENOUGH_POINTS:
        yield (
            f"With {most} points in time, only a stark landmark can be told from noise. Save or "
            f"measure {ENOUGH_POINTS} or more to find the others."
        )


def none_inside(evidence: Sequence[Evidence], inside: Sequence[Watched]) -> Claim:
    """For a phase with no news from those series, which may be for want of a search."""
    if any(found.subject == "inside" for found in evidence):
        return Claim("The landmarks here only restate the loss. They are folded below.")
    most = max((series.points for series in inside), default=0)
    if most < MIN_POINTS:
        return Claim(f"Not searched: no built-in measure of the inside has {MIN_POINTS} points.")
    few = f"With {most} points in time, only a stark one could be told from noise."
    text = "No measure of the model's inside has a confirmed landmark here."
    return Claim(text, note=few * (most < ENOUGH_POINTS))


def _kind(change: Change) -> Shown:
    if change.flagged:
        return Shown(f"{change.kind} †", {"": change.kind, "flagged": "yes"})
    return Shown(change.kind, {"": change.kind, "flagged": "no"})


def table(watched: Sequence[Watched], time: Timeline) -> tuple[list[str], list[list[object]]]:
    """The header and the rows."""
    header = ["series", "kind", f"after {time.unit}", f"by {time.unit}", "change", "p", "confirmed"]
    rows: list[list[object]] = [
        [
            series.title,
            _kind(change),
            time.cell(change.before),
            time.cell(change.after),
            change.size,
            Shown(p_text(change.p_value).lstrip("p ="), {"": change.p_value}),
            "yes" if change in series.landmarks else "no",
        ]
        for series in watched
        for change in sorted([*series.landmarks, *series.candidates], key=lambda c: c.before)
    ]
    return header, rows
