"""What went wrong, and what has a dull cause, in a few sentences that lead a report."""

import collections
from collections.abc import Iterator, Sequence

from trace_analysis.findings.causes import training_of
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import Change, Findings, Trouble, Watched
from trace_analysis.findings.seeds import turn_name
from trace_analysis.report.document import Block, Bullets, Claim, Fold, Link, Timeline
from trace_analysis.report.sentences import because, from_to
from trace_analysis.report.words import change, number, numbers, plural, some_of

WRONG, DULL = "Went wrong", "Dull causes"
_MOST_TOLD, _MOST_NAMED = 8, 4
_MOSTLY_BACK = 0.25  # the share of a jump that is left
_BRIEF = ("burst", "spike")
_NOT_LEARNING = {
    "epoch": "The model meets data that it has seen, so this does not show that it learned more.",
    "schedule": "The schedule may explain that, so it is not taken for a new skill.",
    "resume": "Check that the data, the optimiser and the weights were all restored.",
    "batch": "The data causes this, and not the model.",
    "constant_answer": "This is not learning.",
}


def opening(glossary: Glossary, findings: Findings, time: Timeline) -> dict[str, list[Claim]]:
    """By heading, for the first screen. `overflow` has what finds no room there."""
    found = {}
    for heading, claims in _every(glossary, findings, time).items():
        found[heading] = claims[:_MOST_TOLD]
        if more := len(claims[_MOST_TOLD:]):
            found[heading].append(Claim(f"{more:,} more are folded below."))
    return found


def overflow(glossary: Glossary, findings: Findings, time: Timeline) -> Iterator[Block]:
    for heading, claims in _every(glossary, findings, time).items():
        rest = claims[_MOST_TOLD:]
        yield Fold(f"{heading}: {len(rest):,} more", [Bullets(rest)])


def _every(glossary: Glossary, findings: Findings, time: Timeline) -> dict[str, list[Claim]]:
    return {
        WRONG: went_wrong(glossary, findings.troubles, time),
        DULL: list(_dull(glossary, findings, time)),
    }


def went_wrong(glossary: Glossary, troubles: Sequence[Trouble], time: Timeline) -> list[Claim]:
    """One for each event, however many series show it."""
    groups: list[list[Trouble]] = []
    for one in troubles:
        if home := next((group for group in groups if _is_part_of(one, group)), None):
            home.append(one)
        else:
            groups.append([one])
    return [_claim(glossary, group, time) for group in groups]


def _is_part_of(one: Trouble, group: Sequence[Trouble]) -> bool:
    lead = group[0]
    if training_of(one.key) != training_of(lead.key):
        return False
    if one.kind in _BRIEF and lead.kind in _BRIEF:
        if one.key == lead.key:
            return one.cause == lead.cause
        return any(x.before < one.after and one.before < x.after for x in group)
    if lead.kind == "went_back":
        return one.kind != "nan" and lead.before <= one.before < lead.after
    if one.kind == "forgetting" or lead.kind in ("overfitting", "forgetting"):
        return one.kind == lead.kind or (lead.kind, one.kind) == ("overfitting", "forgetting")
    if one.kind == "overfitting" and lead.recovered is not None:
        return False
    own = (x for x in group if x.key == lead.key != one.key)
    return any(one.before <= (x.recovered or float("inf")) and x.before <= one.after for x in own)


def _title(one: Trouble | Watched) -> str:
    """Without the name of its run."""
    return one.title.removesuffix(f": {training_of(one.key)}")


def _of_run(one: Trouble | Watched, text: str) -> str:
    return f"Run {run}: {text}" if (run := training_of(one.key)) else text


def _claim(glossary: Glossary, group: Sequence[Trouble], time: Timeline) -> Claim:
    lead = group[0]
    own = [one for one in group if one.key == lead.key or one.kind == lead.kind == "went_back"]
    if lead.kind == "went_back":
        text = _went_back(own, time)
    elif lead.kind in _BRIEF:
        text = _spikes(_title(lead), own, time)
    elif lead.kind == "nan":
        text = _not_finite(glossary, lead, time)
    else:
        text = _worsened(_title(lead), lead, time)
    if lead.occasion and lead.kind != "went_back":
        text += f" {because(lead.occasion, time)}"
    if others := list(dict.fromkeys(_title(one) for one in group if one not in own)):
        also = "Also spiking" if lead.kind in _BRIEF else "Also worse"
        text += f" {also}: {some_of(others, _MOST_NAMED)}."
    # The weights are drawn by layer.
    key = next((one.key for one in own if one.key in glossary.watched), lead.key)
    return Claim(_of_run(lead, text), [Link("figure", key, time.in_units(lead.before, lead.after))])


def _move(one: Trouble) -> str:
    return from_to(one.start.value, one.worst.value) if one.start else ""


def _went_back(parts: Sequence[Trouble], time: Timeline) -> str:
    lead = parts[0]
    text = (
        f"Weights went back between {time.span(lead.before, lead.after)}: the distance of "
        f"{lead.title} from the start fell {_move(lead)}."
    )
    if others := [one.title for one in parts if one.key.label != lead.key.label]:
        text += f" So did that of {some_of(others, _MOST_NAMED)}."
    if lead.occasion:
        text += f" Training was resumed there, at {time.at(lead.occasion.step)}, and"
    else:
        text += " No log shows a resume there, but it looks like one that"
    return f"{text} did not restore these weights."


def _spikes(title: str, troubles: Sequence[Trouble], time: Timeline) -> str:
    worst = max(troubles, key=lambda x: abs(x.worst.value - x.start.value) if x.start else 0)
    top, count = f"{_move(worst)} at {time.at(worst.worst.step)}", sum(x.count for x in troubles)
    if count == 1:
        return f"{title} spiked {top}, and was back by {time.at(worst.after)}."
    places = [
        time.when(x.worst.step)
        if x.count == 1
        else f"{time.when(x.before)} to {time.when(x.after)}"
        for x in sorted(troubles, key=lambda one: one.before)
    ]
    times = "twice" if count == 2 else f"{count:,} times"
    where = f"{time.unit}s {some_of(places, _MOST_NAMED)}"
    return f"{title} spiked {times}, at {where}. The largest went {top}."


def _not_finite(glossary: Glossary, one: Trouble, time: Timeline) -> str:
    steps = len(glossary.run.metrics[one.key].steps)
    text = (
        f"{_title(one)} is {'exactly 0' if one.worst.value == 0 else 'not finite'} at "
        f"{one.count:,} of the {steps:,} steps measured, first at {time.at(one.after)}"
    )
    text += f", after {number(one.start.value)}." if one.start else "."
    if one.worst.value == 0:
        text += " That may stand for NaN, which Hugging Face's Trainer logs as 0."
    if one.recovered is None:
        return f"{text} It does not recover."
    return f"{text} It is finite from {time.at(one.recovered)} on."


def _worsened(title: str, one: Trouble, time: Timeline) -> str:
    start = one.start.value if one.start else one.worst.value
    is_within = (
        one.kind == "forgetting"
        and one.start
        and (one.start.step, one.worst.step) != (one.before, one.after)
    )
    span = (
        f"{_move(one)}{', mostly' if is_within else ''} between {time.span(one.before, one.after)}"
    )
    moved = f"{'rose' if one.worst.value > start else 'fell'} {span}"
    if one.error and one.last == one.worst:
        moved += f" ({change(one.worst.value - start, one.error)})"
    if one.kind == "late":
        return f"{title} {moved}. That is its last value, so it is too late to tell from a spike."
    text = {
        "divergence": f"{title} diverged: it {moved}",
        "setback": f"{title} had a setback: it {moved}",
        "overfitting": f"Overfitting. {title} {moved} while the training loss fell",
        "forgetting": f"Forgetting. {title} {moved}",
    }[one.kind]
    if one.recovered is not None:
        return f"{text}, and took until {time.at(one.recovered)} to recover."
    if one.last and one.last != one.worst:
        is_mostly_back = abs(one.last.value - start) < _MOSTLY_BACK * abs(one.worst.value - start)
        fate = "recovered most of the way" if is_mostly_back else "did not recover"
        return f"{text}, and {fate}: it ends at {numbers([start, one.last.value])[1]}."
    return f"{text}."


def _dull(glossary: Glossary, findings: Findings, time: Timeline) -> Iterator[Claim]:
    """For each run and cause, the first series that shows it. Troubles give their own causes.

    Nobody takes a measure of the inside for learning, so those are left to the table of landmarks.
    """
    outward = (x for x in findings.transitions if glossary.subject(x.key) in ("outputs", "own"))
    told = {(one.key, one.cause) for one in findings.troubles}
    guessed = {x.name for x in findings.skills if x.guessing}  # their own sentences say so
    told |= {(x.key, "constant_answer") for x in findings.transitions if x.key.label in guessed}
    groups = collections.defaultdict[object, list[tuple[Watched, list[Change]]]](list)
    for series in outward:
        by_kind = collections.defaultdict(list)
        for found in series.landmarks:
            if found.occasion and (series.key, found.cause) not in told:
                by_kind[found.cause, found.occasion.what, found.kind, found.size > 0].append(found)
        for (cause, what, *_), changes in by_kind.items():
            occasion = cause if cause == "batch" else what
            groups[training_of(series.key), occasion].append((series, changes))
    for group in groups.values():
        yield _dull_claim(group, time)


def _dull_claim(group: Sequence[tuple[Watched, Sequence[Change]]], time: Timeline) -> Claim:
    series, changes = max((one for one in group if one[0] is group[0][0]), key=lambda x: len(x[1]))
    occasions = [found.occasion for found in changes if found.occasion]
    steps = some_of([time.when(one.step) for one in occasions], _MOST_NAMED)
    moves = [from_to(found.course[0].value, found.course[1].value) for found in changes]
    text = (
        f"{turn_name(_title(series), changes[0].kind, changes[0].size > 0)} where "
        f"{occasions[0].what}, at {plural(time.unit, len(changes))} {steps}: "
        f"{some_of(moves, _MOST_NAMED)}. {_NOT_LEARNING[occasions[0].cause]}"
    )
    if others := list(dict.fromkeys(_title(one) for one, _ in group if one is not series)):
        text += f" It also shows in: {some_of(others, _MOST_NAMED)}."
    span = time.in_units(changes[0].before, changes[0].after)
    return Claim(_of_run(series, text), [Link("figure", series.key, span)])
