"""When things changed: sentences for the first screen, and a table of every series."""

import dataclasses
from collections.abc import Iterator, Sequence

from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import Findings, Order, Timed
from trace_analysis.findings.subjects import principals
from trace_analysis.findings.timing import Timing, share_within
from trace_analysis.report.document import (
    Block,
    Claim,
    Heading,
    Link,
    Paragraph,
    Shading,
    Table,
    Timeline,
)
from trace_analysis.report.words import numbers, some_of
from trace_analysis.store.results import Key

_SURE, _LIKELY = 0.95, 0.5
_MOST_TOLD, _MOST_NAMED, _MOST_UNFOLDED = 6, 3, 12
_PACES = {True: "abrupt", False: "gradual", None: "too few points to tell"}
_CAUSES = {
    "epoch": "Most of it came at the starts of epochs, on data seen before.",
    "schedule": "Most of it came where the learning rate changed.",
    "resume": "Most of it came where training was resumed.",
    "batch": "Most of it came on batches that are hard in other runs too.",
    "constant_answer": "It comes from giving only one answer, and is not learning.",
}
_METHOD = (
    "A series changed if its last level differs from its first by more than its known error "
    "and its own jitter, at the 5% level. Each series is tested alone. The 95% interval "
    "of the half-way point always ends on measured points. A change is abrupt if a landmark makes "
    "much of it in a short time, and gradual if the points are close enough to show that none does."
)


def half_way(timing: Timing, time: Timeline) -> str:
    """Of one that changed, as "step 252 (95% interval: 200 to 300)"."""
    half, low, high = (step or 0 for step in (timing.half, timing.low, timing.high))
    return f"{time.at(round(half))} (95% interval: {time.when(low)} to {time.when(high)})"


def half_ways(moves: Sequence[Timing]) -> list[Shading]:
    """The interval of each that changed."""
    return [Shading(x.low or 0, x.high, "half-way") for x in moves if x.high is not None]


def sureness(timing: Timing) -> tuple[str, bool]:
    """In a few words, and whether it passed its test."""
    return "beyond its noise" if timing.changed else "no clear change", timing.changed


def when(timed: Timed, time: Timeline) -> str:
    """The sentences that follow one on how far a series changed."""
    timing = timed.timing
    whole = "the net change" if timed.turns else "that"
    scale = ", on a logarithmic scale," if timing.logarithmic else ""
    said = [f"Half of {whole}{scale} was done by about {half_way(timing, time)}."]
    if timed.turns:
        said.append("It also turned on the way.")
    elif timing.abrupt is not None:
        said.append(f"It was {_PACES[timing.abrupt]}.")
    return " ".join([*said, _CAUSES[timed.cause]] if timed.cause else said)


def link(timed: Timed, time: Timeline) -> Link:
    low, high = timed.timing.low, timed.timing.high
    span = None if low is None or high is None else time.in_units(low, high)
    return Link("figure", timed.key, span)


def _there_and_back(timed: Timed, time: Timeline) -> Claim:
    there, back = timed.legs
    first, top, last = numbers([there.first, there.last, back.last])
    verbs = ("rose", "fell") if there.change > 0 else ("fell", "rose")
    text = (
        f"{timed.title} {verbs[0]} from {first} to {top}, half of that by about "
        f"{half_way(there, time)}. It then {verbs[1]} to {last}, half of that by about "
        f"{half_way(back, time)}."
    )
    return Claim(text, [Link("figure", timed.key)])


def claim(timed: Timed, time: Timeline) -> Claim:
    if timed.legs:
        return _there_and_back(timed, time)
    timing = timed.timing
    first, last = numbers([timing.first, timing.last])
    last = f"about {last}" if timing.pooled and first != last else last
    if timing.changed:
        verb = "rose" if timing.change > 0 else "fell"
        text = f"{timed.title} {verb} from {first} to {last}. {when(timed, time)}"
    elif first == last:
        text = f"{timed.title} ended where it began, at {last}."
    else:
        text = (
            f"{timed.title} went from {first} to {last}, which its points cannot tell from noise."
        )
    if timed.turns and not timing.changed:
        text += " It turned on the way."
    note = timing.span and f"The middle 80% of the change came between {time.span(*timing.span)}."
    return Claim(text, [link(timed, time)], note or "")


def _confidence(order: Order) -> str:
    return "over 99%" if order.confidence > 0.99 else f"{order.confidence:.0%}"


def _order(order: Order, glossary: Glossary) -> Claim:
    first, second = (f" was half {'learned' if is_gain else 'lost'}" for is_gain in order.gains)
    second = "" if second == first else second
    text = f"{order.first}{first} before {order.second}{second} (confidence {_confidence(order)})."
    if order.confidence < _SURE:
        text = f"The order of {order.first} and {order.second} is not settled"
        # A low confidence is no evidence for the other order: both are 0 within one gap.
        if order.confidence > _LIKELY:
            text += f": the confidence that {order.first} came first is {_confidence(order)}."
        else:
            text += ": they may have been half done between the same two checkpoints."
    run = order.first_key.label if order.first_key in glossary.run.logged else ""
    return Claim(f"{run}: {text}" if run else text)


def _orders(glossary: Glossary, findings: Findings) -> Iterator[Claim]:
    """Each skill against the next that surely came later, or if none did, against the very next.

    A folder's own, and a long list, are left to a table.
    """
    members = {one.overall.key for one in findings.skills if one.group}
    later: dict[Key, list[Order]] = {}
    for order in (order for order in findings.orders if order.first_key not in members):
        later.setdefault(order.first_key, []).append(order)
    told = [next((x for x in own if x.confidence >= _SURE), own[0]) for own in later.values()]
    if not findings.skills:  # nobody asked about the order of a log's scores
        told = [order for order in told if order.confidence >= _SURE]
    if len(told) <= _MOST_TOLD:
        yield from (_order(order, glossary) for order in told)


def _more_points(named: dict[str, Timed], time: Timeline, of_log: bool) -> Iterator[Claim]:
    """The gap that holds most of these changes together."""
    gaps: dict[tuple[int, int], dict[str, float]] = {}
    for name, timed in named.items():
        if (
            (gap := timed.timing.refine)
            and not (timed.cause or timed.turns)
            and not (of_log and timed.timing.pooled)
        ):
            gaps.setdefault(gap, {})[name] = share_within(timed.timing, gap)
    if gaps:
        gap, shares = max(gaps.items(), key=lambda item: sum(item[1].values()))
        parts = [f"{share:.0%} of the change in {name}" for name, share in shares.items()]
        yield Claim(
            f"More {'points' if of_log else 'checkpoints'} would tell most between "
            f"{time.span(*gap)}. That one gap holds {some_of(parts, _MOST_NAMED)}."
        )


def opening(
    glossary: Glossary, findings: Findings, time: Timeline, leading: Sequence[Key]
) -> list[Claim]:
    """The `leading` series, and the order of the skills."""
    own = (one for key in leading for one in findings.timings if one.key == key)
    return [*(claim(one, time) for one in own), *_orders(glossary, findings)]


def more_points(
    glossary: Glossary, findings: Findings, time: Timeline, leading: Sequence[Key]
) -> list[Claim]:
    """Where they would help to time the skills, or with none the `leading` series."""
    timed = {one.key: one for one in findings.timings}
    own = [timed[key] for key in leading if key in timed]
    skills = [one for one in principals(findings.skills) if one.overall.key in timed]
    named = {
        one.name: dataclasses.replace(
            timed[one.overall.key], timing=one.main_move.timing, turns=False
        )
        for one in skills
    }
    of_log = glossary.run.manifest.only_logs
    return list(_more_points(named or {x.title: x for x in own}, time, of_log))


def _row(timed: Timed, time: Timeline) -> list[object]:
    timing = timed.timing
    return [
        f"{timed.title} (logarithm)" if timing.logarithmic else timed.title,
        timing.first,
        timing.last,
        time.cell(round(timing.half or 0)),
        time.range_cell(timing.low, timing.high),
        time.range_cell(timing.tenth, timing.nine_tenths),
        "turned; the net change is timed" if timed.turns else _PACES[timing.abrupt],
        (timed.cause or "").replace("_", " "),
    ]


def section(findings: Findings, time: Timeline) -> Iterator[Block]:
    if not findings.timings:
        return
    changed = [one for one in findings.timings if one.timing.changed]
    changed.sort(key=lambda one: one.timing.half or 0)
    yield Heading("When each series changed")
    yield Paragraph(f"{len(changed):,} of {len(findings.timings):,} changed. {_METHOD}", "aside")
    header = ["series", "first", "last", f"half-way {time.unit}", "95% interval"]
    header += ["a tenth to nine tenths", "pace", "cause"]
    rows = [_row(one, time) for one in changed]
    if not any(one.cause for one in changed):
        header, rows = header[:-1], [row[:-1] for row in rows]
    yield Table("Timings", header, rows, folded=len(rows) > _MOST_UNFOLDED)
    runs = {order.first_key.label for order in findings.orders if not findings.skills}
    columns = slice(0 if len(runs) > 1 else 1, None)
    orders = [
        [x.first_key.label, x.first, x.second, x.confidence][columns] for x in findings.orders
    ]
    header = ["run", "earlier", "later", "confidence"][columns]
    yield Table("The order of the skills", header, orders, folded=True)
