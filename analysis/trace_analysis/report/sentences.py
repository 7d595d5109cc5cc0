"""A run's landmarks and its outcome in plain sentences, with baselines and links to figures."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from trace_analysis.findings.changes import trusted
from trace_analysis.findings.description import About
from trace_analysis.findings.glossary import Glossary, is_head
from trace_analysis.findings.landmarks.search import MIN_POINTS, MIN_POINTS_WITH_ERRORS
from trace_analysis.findings.records import Course, Evidence, Findings, Occasion, Watched
from trace_analysis.findings.stages import PATIENCE, stage_in_words
from trace_analysis.report import charts
from trace_analysis.report.document import Claim, Link, Timeline
from trace_analysis.report.words import listed, number, numbers
from trace_analysis.store.results import Key

# The headings of a phase's card, by the subject of the landmarks under each.
HEADINGS = {
    "outputs": "Performance",
    "inside": "Changed inside",
    "needs": "The model needs",
    "own": "Your signals",
}
MOST_SHOWN = 4  # under one heading
_MOST_NAMED = 6
_NEEDED = f"A search takes {MIN_POINTS} points in time, or {MIN_POINTS_WITH_ERRORS} with errors"
_HEAD_NAMES = " {} is head {head} of layer {layer}, both counted from 0."
T = TypeVar("T")


def folded(
    rest: Sequence[T], echoes: Sequence[T], told: Callable[[Sequence[T]], list[Claim]]
) -> dict[str, list[Claim]]:
    """At the foot of a card: the landmarks that found no room, and those that are no news."""
    return {
        f"More landmarks in this phase ({len(rest):,})": told(rest),
        f"Landmarks that only restate the loss ({len(echoes):,})": told(echoes),
    }


def p_text(p_value: float) -> str:
    """Smaller values lie beyond what the test was checked on."""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def from_to(start: float, end: float) -> str:
    return "from {} to {}".format(*numbers([start, end]))


def because(occasion: Occasion, time: Timeline) -> str:
    if occasion.cause == "constant_answer":
        return f"At {time.at(occasion.step)} {occasion.what}, so this is not learning."
    return f"That is where {occasion.what} ({time.at(occasion.step)})."


def to_compare(baselines: Sequence[tuple[str, float]]) -> str:
    return f"To compare: {'; '.join(f'{name}, {number(value)}' for name, value in baselines)}."


@dataclasses.dataclass(frozen=True)
class Narrator:
    """Tells the landmarks of one report, and defines each measure the first time that it comes."""

    glossary: Glossary
    about: About
    time: Timeline
    _defined: set[str] = dataclasses.field(default_factory=set)

    def claim(self, found: Evidence) -> Claim:
        time, start = self.time, self._start(found)
        if found.kind == "stage":
            text = f"Stage {stage_in_words(found.title)} was complete at {time.at(found.after)}."
            if len(found.course) > 1:
                text += f" Its series {_what_it_did(found, time)}."
        else:
            text = f"{found.title} {_what_it_did(found, time)}."
        if found.only_returns:
            text += f" That is a move back towards {start}, and not clearly past it."
        elif found.recovers:
            text += " That only makes up for what had been lost."
        if (
            found.kind == "onset"
            and found.course[0].step == trusted(self.glossary, found.key).steps[-2]
        ):
            text += " Only the last point has moved, so it is too late to tell that from a spike."
        if found.occasion:
            text += f" {because(found.occasion, time)}"
        elif found.course and found.course[-1].step in self.glossary.constant_steps(found.key):
            text += " The model then gives only one answer, so this is not learning."
        link = Link("figure", found.key, time.in_units(found.before, found.after))
        baselines = [(baseline.name, baseline.value) for baseline in found.baselines]
        note = to_compare([(start, found.first.value), *baselines])
        return Claim(text, [link], note + self.definition("This measure", found.key))

    def definition(self, name: str, key: Key) -> str:
        """A sentence on a measure, or nothing if it has been given."""
        text = self.glossary.definition(key, self.about.events)
        if not text or text in self._defined:
            return ""
        self._defined.add(text)
        return f" {name} is {text}."

    def on_heads(self, key: Key) -> str:
        """How to read a head's name, if this is the first."""
        if not is_head(key) or _HEAD_NAMES in self._defined:
            return ""
        self._defined.add(_HEAD_NAMES)
        layer, head = key.label.removeprefix("L").split("H")
        return _HEAD_NAMES.format(key.label, head=head, layer=layer)

    def _start(self, found: Evidence) -> str:
        if self.about.starts_untrained and found.first.step == 0:
            return "the untrained model"
        is_measured = found.key in self.glossary.run.measured
        which = "checkpoint" if is_measured and found.first.step == self.time.steps[0] else "value"
        return f"the first {which} ({self.time.at(found.first.step)})"


def _what_it_did(found: Evidence, time: Timeline) -> str:
    first, second, *_ = values = numbers([point.value for point in found.course])
    start, end = found.course[0].step, found.course[1].step
    span, up = f"between {time.span(found.before, found.after)}", found.move > 0
    way, back = ("up", "down") if up else ("down", "up")
    if found.kind == "onset":
        text = f"began to {'rise' if up else 'fall'} {span}, from {first}, and had reached "
        text += f"{second} by {time.at(end)}"
    elif found.kind == "spike":
        text = f"had a spike {way} to {second} {span}, from {first} and back to {values[-1]}"
    elif found.kind in ("peak", "trough"):
        text = f"had a {found.kind} of {second} {span}, {way} from {first} and then {back} to "
        text += values[-1]
    else:
        # The interval holds the steepest part, and the values are those of the whole move.
        if (start, end) != (found.before, found.after):
            span = f"over {time.unit}s {time.when(start)} to {time.when(end)}, most steeply {span}"
        text = f"{'rose' if up else 'fell'} from {first} to {second} {span}"
    if found.flagged:
        text += ", where its values are flagged"
    return text if found.p_value is None else f"{text} ({p_text(found.p_value)})"


def scores(courses: Sequence[Course], time: Timeline, unless: Sequence[str]) -> Iterator[Claim]:
    """How the loss and accuracy went across a phase, but for those whose title is in `unless`."""
    if own := [course for course in courses if course.title not in unless]:
        went = [
            f"{x.title[0].lower()}{x.title[1:]} went {from_to(x.first.value, x.last.value)}"
            for x in own
        ]
        yield Claim(f"Between {time.span(own[0].first.step, own[0].last.step)}, {listed(went)}.")


def outcome(
    glossary: Glossary, findings: Findings, time: Timeline, timed: Sequence[Key] = ()
) -> Iterator[Claim]:
    """How the scores ended, and when stages were complete. Where the `timed` began is known."""
    metrics, said = glossary.run.metrics, []
    for key, title in glossary.scores.items():
        series = metrics[key]
        first = number(series.values[0]) + (" †" if series.steps[0] in series.notes else "")
        went = f"went from {first} to" if len(series.steps) > 1 else "is"
        if key in timed and len(series.steps) > 1 and series.steps[0] not in series.notes:
            went = "ends at"
        said.append(f"{title} {went} {charts.cell(series)}.")
        if note := series.notes.get(series.steps[-1]) or series.notes.get(series.steps[0]):
            said.append(f"({note}.)" if note.startswith("undefined") else f"(† {note}.)")
    if findings.loss and (lowest := findings.loss.lowest):
        said.append(f"The loss was lowest, at {number(lowest.value)}, at {time.at(lowest.step)}.")
    if glossary.floor and np.isfinite(floor := metrics[glossary.floor].values[-1]):
        said.append(f"A perfect model's loss is {number(floor)}.")
    if said:
        yield Claim(" ".join(said), [Link("figure", glossary.loss)])
    stages = [(stage_in_words(name), step) for name, step in findings.stages.items()]
    if reached := sorted((step, name) for name, step in stages if step is not None):
        times = [f"{name} at {time.at(step)}" for step, name in reached]
        yield Claim(f"Stages complete: {listed(times)}.")
    if missed := [name for name, step in stages if step is None]:
        yield Claim(
            f"Not complete by the last measurement: {listed(missed)}. A stage must hold at "
            f"{PATIENCE} measurements in a row."
        )


def unconfirmed(watched: Sequence[Watched], time: Timeline) -> Iterator[Claim]:
    for series in (series for series in watched if series.late):
        before, last = series.late
        yield Claim(
            f"{series.title} went {from_to(before.value, last.value)} at its last point, "
            f"{time.at(last.step)}. It is too late to tell that from a spike.",
            [Link("figure", series.key, time.in_units(before.step, last.step))],
        )
    searched = [series for series in watched if series.every or series.points >= MIN_POINTS]
    if doubtful := [s for s in searched if s.candidates and not s.landmarks]:
        yield Claim(
            f"Not confirmed: {_names(doubtful)} would have a landmark if tested alone, but not "
            f"among the {len(searched)} series that were searched. The table of landmarks has them."
        )


def without_news(watched: Sequence[Watched]) -> Iterator[Claim]:
    quiet = [series for series in watched if not (series.every or series.late)]
    if steady := [series for series in quiet if series.points >= MIN_POINTS]:
        yield Claim(f"No landmark stands out from drift and noise in: {_names(steady)}.")
    if few := [series for series in quiet if series.points < MIN_POINTS]:
        yield Claim(f"No landmark, but under {MIN_POINTS} points, in: {_names(few)}. {_NEEDED}.")
    if echoes := [series for series in watched if series.restates_loss]:
        least = int(100 * min(series.restates_loss or 1 for series in echoes))
        yield Claim(
            f"These only restate the loss, which accounts for at least {least}% of their "
            f"variance: {_names(echoes)}."
        )


def _names(watched: Sequence[Watched]) -> str:
    """All the series without a label, and those with one if they are few."""
    labelled = [series.title for series in watched if series.key.label]
    if len(labelled) > _MOST_NAMED:
        labelled = [f"{len(labelled)} series by label"]
    return listed([*(series.title for series in watched if not series.key.label), *labelled])


def no_phase(findings: Findings, points: int) -> str:
    """What to say in place of phases. `points` is the most that any measured series has."""
    if points == 1:
        return "One checkpoint has no phases. The figures below give its values."
    why = "A gradual change has no landmark, however large it is."
    if points < MIN_POINTS:
        why = f"{_NEEDED}, and there are {points}."
    if any(found.occasion is None for found in findings.unplaced):
        return "No landmark leads a phase."
    but = ", but for those with a dull cause" if findings.unplaced else ""
    return f"No change is shown to be sudden{but}. {why}"


def none_inside(evidence: Sequence[Evidence], inside: Sequence[Watched]) -> Claim:
    """For a phase with no news from those series, which may be for want of a search."""
    if any(found.subject == "inside" for found in evidence):
        return Claim("The landmarks here only restate the loss. They are folded below.")
    most = max((series.points for series in inside), default=0)
    if most < MIN_POINTS_WITH_ERRORS:
        return Claim(f"Not searched: no measure of the inside has {MIN_POINTS_WITH_ERRORS} points.")
    if most < MIN_POINTS:
        return Claim(f"No landmark inside, where no measure has over {most} points. {_NEEDED}.")
    return Claim("No measure of the model's inside has a confirmed landmark here.")
