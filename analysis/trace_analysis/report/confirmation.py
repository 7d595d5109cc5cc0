"""What training again without the blamed examples showed: a sentence, a figure and a table."""

from collections.abc import Iterator

import numpy as np

from trace_analysis.findings.confirmation import MATERIAL, Confirmation, Forked, Removal
from trace_analysis.findings.outcomes import Bounded
from trace_analysis.report import outcomes
from trace_analysis.report.document import Block, Chart, Panel, Paragraph, Picture, Table, Timeline
from trace_analysis.report.forks import size_of_delay, verdict_of_delay
from trace_analysis.report.words import Cell, plural

_IN_STEPS = Timeline("step", 1, np.array([]))
_NEARLY = 0.1  # of the change


def _percent(share: float) -> str:
    return f"{round(100 * share):,}%".replace("-", "−")


def _share(share: Bounded) -> str:
    if share.low is None or share.high is None:
        return _percent(share.mean)
    return f"{_percent(share.mean)} (95% interval {_percent(share.low)} to {_percent(share.high)})"


def _is_all(share: Bounded) -> bool:
    return share.low is not None and share.low > 0.5 and share.mean > 1 - _NEARLY


def _is_none(share: Bounded) -> bool:
    return share.high is not None and share.high < 0.5 and share.mean < _NEARLY


def _shown(found: Confirmation, forked: Forked, time: Timeline) -> str:
    ours, theirs = forked.without.share, forked.control.share
    them = "them" if found.culprits > 1 else "it"
    others = f"{found.culprits:,} {plural('other', found.culprits)}"
    change = "the gain" if found.improved else "the decline"
    by = f" by {time.at(forked.until)}" if forked.until < forked.last else ""
    if _is_all(ours) and _is_none(theirs):
        return (
            f"Trained again without {them}, {change} does not come{by}; without {others} it does."
        )
    lost = f"{_share(ours)} of {change}{by} goes"
    if ours.mean > 1:
        lost = f"all of {change}{by} goes, and more: {_share(ours)}"
    shown = f"Trained again without {them}, {lost}; without {others}, {_share(theirs)} does."
    return f"{shown} So the forks confirm {them}." if found.verdict == "confirmed" else shown


def sentence(found: Confirmation, time: Timeline = _IN_STEPS) -> str:
    if found.forked is None or found.verdict == "unconfirmed":
        remedy = f" To confirm it: {found.remedy}" if found.remedy else ""
        return f"This is unconfirmed. {found.reason}{remedy}"
    shown = _shown(found, found.forked, time)
    if found.verdict == "unresolved":
        return f"{shown} That is unresolved. {found.reason} To settle it: {found.remedy}"
    if found.verdict == "confirmed" and (last := found.forked.last) > found.forked.until:
        shown += f" The run went on to {time.at(last)}, and by then others may teach it too."
    if found.verdict == "refuted":
        shown += " So the forks refute that these examples account for it."
        if (delay := found.forked.without.delay).verdict == "delayed":
            shown += f" It does come later without them ({size_of_delay(delay, time)})."
        shown += " Others may do the same, so look further down the table of examples."
    return shown


def _row(name: str, removal: Removal, time: Timeline) -> list[object]:
    share = Cell(_share(removal.share), outcomes.change_cell(removal.share).fields)
    delay = removal.delay
    ends = {"": delay.delay, "95% from": delay.low, "to": delay.high}
    return [
        name,
        share,
        removal.score,
        outcomes.change_cell(removal.change),
        outcomes.verdict_in_words(removal.verdict, removal.change),
        Cell(size_of_delay(delay, time), {name: time.cell(end) for name, end in ends.items()}),
        verdict_of_delay(delay),
    ]


def _method(found: Confirmation, forked: Forked, time: Timeline) -> Iterator[str]:
    yield (
        f"Each of {forked.replicates} {plural('replicate', forked.replicates)} trained three forks "
        f"from {time.at(forked.start)} to {time.at(forked.until)} on one new order of batches: "
        "without the examples named, without as many drawn at random, and a twin with them all."
    )
    yield (
        f"They are confirmed if leaving them out takes away over {MATERIAL:.0%} of the twin's "
        f"change, and that much more than the random ones do. It took {_share(forked.excess)} more."
    )
    if forked.sampled < forked.examples:
        yield f"Scores are of {forked.sampled:,} of the skill's {forked.examples:,} examples."
    if forked.until < forked.last and found.remedy and not found.reason:
        yield f"To train them to the run's end: {found.remedy}"


def _arms(found: Confirmation, forked: Forked) -> dict[str, Removal]:
    count = f"{found.culprits:,}"
    return {f"without the {count}": forked.without, f"without {count} at random": forked.control}


def panel(found: Confirmation, time: Timeline) -> Panel | None:
    """The forks beside their twin, if any were trained."""
    if (forked := found.forked) is None:
        return None
    curves = {"twin": forked.twin_curve} | {x: arm.curve for x, arm in _arms(found, forked).items()}
    time = time._replace(steps=forked.twin_curve.steps, occasions=())
    return outcomes.curves_panel("", forked.metric, forked.run_curve, curves, time)


def section(found: Confirmation, time: Timeline = _IN_STEPS) -> Iterator[Block]:
    yield Paragraph(sentence(found, time))
    if not ((forked := found.forked) and (drawn := panel(found, time))):
        return
    arms = _arms(found, forked)
    caption = f"The twin {outcomes.how_faithful(forked.fidelity, forked.metric)}. {outcomes.CURVES}"
    yield Picture(f"Training again without the examples: {found.skill}", Chart([drawn]), caption)
    score = f"{forked.metric} at {time.at(forked.until)}"
    header = ["fork", "share of the change taken away", score, "against the twin", "verdict"]
    header += ["delay of half the change", "verdict on the delay"]
    rows = [["twin", "", forked.twin, "", "", "", ""], *(_row(*arm, time) for arm in arms.items())]
    yield Table(f"Forks without the examples: {found.skill}", header, rows)
    yield Paragraph(" ".join(_method(found, forked, time)), "aside")
    yield from outcomes.assumptions(forked.assumed)
