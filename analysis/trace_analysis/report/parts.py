"""Which parts carry a change: the answer in a sentence, and the section with its evidence."""

import re
from collections.abc import Iterator, Sequence

import scipy.stats

from trace_analysis.findings.parts import OVERSHOOT, Group, PartRow, PartsFinding
from trace_analysis.report.document import (
    Bar,
    Block,
    DelayLine,
    DelayPanel,
    Delays,
    Estimate,
    Grid,
    GridPanel,
    Look,
    Paragraph,
    Picture,
    Table,
)
from trace_analysis.report.words import Cell, change, listed, measured, plural, some_of

_MORE_THAN_ALL = 1.05
_MOST_NAMED, _MOST_SHOWN, _MOST_BARS = 4, 12, 5
_MEASURES = ("share", "necessity", "sufficiency")
_BLOCKS = {"attention": "attention", "feed_forward": "feed-forward"}
_BLOCK = re.compile(r"(attention|feed_forward)_(\d+)")
_HEADS = {"head": "head", "key_value": "key/value head"}
_OTHERS = {"embedding": "the embedding", "head": "the output layer", "norm": "the norms"}
_MEANINGS = (
    "A part's share is its term of the change along the straight path between the two checkpoints. "
    "Its necessity is how much of the change is lost when the later one gets the part's old "
    "weights, and its sufficiency how much the earlier one gains from its new weights. Parts that "
    "stand in for each other have a low necessity, and parts that need each other a low "
    "sufficiency. A necessity far above 1 means that the graft breaks the model."
)


def _percent(value: float | None, error: float | None = None) -> str:
    if value is None:
        return "an undefined share"
    text = f"{value:z.0%}".replace("-", "−")
    return f"{text} ± {error:.0%}" if error and error >= 0.005 else text


def _score(metric: str, value: float) -> float:
    """As the run's own curves show it: a loss, and not minus that."""
    return -value if metric == "loss" else value


def _named(parts: Sequence[str], finding: PartsFinding) -> str:
    """As "the feed-forward blocks of layers 4 and 5 and head L0H2"."""
    said, rest = [], list(parts)
    for kind, word in _BLOCKS.items():
        if own := [part for part in rest if re.fullmatch(rf"{kind}_\d+", part)]:
            depths = sorted((part.rpartition("_")[2] for part in own), key=int)
            block, layer = plural("block", len(own)), plural("layer", len(own))
            said.append(f"the {word} {block} of {layer} {listed(depths)}")
            rest = [part for part in rest if part not in own]
    for kind, word in _HEADS.items():
        if own := [row.part for row in finding.rows if row.kind == kind and row.part in rest]:
            said.append(f"{plural(word, len(own))} {listed(own)}")
            rest = [part for part in rest if part not in own]
    said += [_OTHERS.get(part, f"“{part}”") for part in rest]
    return listed(said)


def _examples(finding: PartsFinding) -> str:
    if finding.examples < finding.of_examples:
        return f"{finding.examples:,} of {finding.of_examples:,} examples"
    return f"{finding.examples:,} {plural('example', finding.examples)}"


def _change(finding: PartsFinding) -> str:
    moved = change(_score(finding.metric, finding.change), finding.change_error or 0)
    return f"On {_examples(finding)} the {finding.metric} changed by {moved}"


def _undoing(group: Group) -> str:
    undone = _percent(group.undone, group.error)
    if group.verdict == "breaks":
        return f"breaks the model (it undoes {undone} of the change)"
    if group.verdict == "partial":
        return f"undoes only {undone} of it"
    return f"removes it ({undone} undone)"


def _beside(group: Group) -> str:
    effects = group.side_effects
    if harmed := [effect.skill for effect in effects if effect.harmed]:
        return f" That leaves {some_of(harmed, 3)} worse than at either checkpoint."
    if moved := [effect.skill for effect in effects if effect.clear]:
        return f" That also moves {some_of(moved, 3)}."
    return " No other skill clearly moves." if effects else ""


def _largest(finding: PartsFinding) -> str:
    top = [row for row in finding.rows if not row.within and row.moved][:3]
    named = [f"{_named([row.part], finding)} ({_percent(row.share)})" for row in top]
    text = f"The largest shares are those of {listed(named)}"
    if kinds := [row for row in finding.joined if row.part in _BLOCKS]:
        text += f"; all the {_BLOCKS[kinds[0].part]} blocks have {_percent(kinds[0].share)}"
    return f"{text}."


def sentence(finding: PartsFinding) -> str:
    """It calls the change "it", and so follows a sentence that names that."""
    if (group := finding.group) is None:
        return f"{_change(finding)}, which is within its error, so no part has a share of it."
    is_few, outcome = len(group.parts) <= _MOST_NAMED, f"{_undoing(group)}.{_beside(group)}"
    names = _named(group.parts, finding) if is_few else f"a group of {len(group.parts)} parts"
    undoing = f"Putting back the old weights of {names} {outcome}"
    if not finding.converged:
        return f"{undoing} The shares failed: they sum to {_percent(finding.total)} of the change."
    if not is_few:
        return f"{_largest(finding)} {undoing}"
    is_one = len(group.parts) == 1 and group.parts[0] != "norm"
    carry, its = ("carries", "its") if is_one else ("carry", "their")
    share = f"{_percent(group.share, group.share_error)} of it"
    if (group.share or 0) > _MORE_THAN_ALL:
        share += " (the other parts moved against it)"
    names = names[0].upper() + names[1:]
    return f"{names} {carry} {share}, and putting {its} old weights back {outcome}"


def sureness(finding: PartsFinding) -> tuple[str, bool]:
    """In a few words, and whether undoing the parts bore that out."""
    if finding.group is None:
        return "no clear change", False
    if not finding.converged:
        return "the shares failed", False
    failures = {"partial": "only partly undone", "breaks": "undoing breaks the model"}
    failure = failures.get(finding.group.verdict)
    return failure or "tested by undoing", failure is None


def bars(finding: PartsFinding) -> list[Bar]:
    """The largest shares of the parts that sum to 1, whether for the change or against it."""
    if not (finding.group and finding.converged):
        return []
    shares = {row.part: row.share or 0 for row in finding.rows if row.moved}
    outer = [row.part for row in finding.rows if row.moved and not row.within]
    found, longest = [], max(1, *map(abs, shares.values()))
    for part in sorted(outer, key=lambda part: -abs(shares[part]))[:_MOST_BARS]:
        name = _OTHERS.get(part, part).removeprefix("the ")
        if block := _BLOCK.fullmatch(part):
            name = f"{_BLOCKS[block[1]]}, layer {block[2]}"
        found.append(Bar(name, shares[part] / longest, _percent(shares[part])))
    return found


def section(finding: PartsFinding) -> Iterator[Block]:
    if (group := finding.group) is None:
        yield Paragraph(sentence(finding))
        return
    tied = " The embedding is also the model's output layer." if finding.tied else ""
    span = f"between steps {finding.before:,} and {finding.after:,}"
    yield Paragraph(f"{_change(finding)} {span}. {sentence(finding)}{tied}")
    if not finding.converged:
        yield Paragraph(
            f"Do not rely on the shares. With {finding.points} points on the path they sum to "
            f"{_percent(finding.total)}, so the score jumps along it, or the model's gradient is "
            "not that of its outputs. Necessity and sufficiency need no gradient, and stand.",
            "warning",
        )
    yield from _map(finding)
    yield Paragraph(_MEANINGS, "aside")
    yield from _tables(finding)
    yield _curve(finding, group)
    yield from _side_effects(finding, group)


def _measure(row: PartRow, name: str) -> tuple[float | None, float | None]:
    return getattr(row, name), getattr(row, f"{name}_error")


def _cell(value: float | None, error: float | None) -> Cell:
    fields = {"": "" if value is None else value, "stderr": "" if error is None else error}
    text = "" if value is None else f"{value:z.3f}"
    return Cell(f"{text} ± {error:.3f}" if error else text, fields)


def _place(part: str) -> tuple[int, tuple[int, int, str]] | None:
    """Its layer, and its column as a key to sort by that ends in the column's name."""
    if found := _BLOCK.fullmatch(part):
        return int(found[2]), (0, 0, _BLOCKS[found[1]])
    if found := re.fullmatch(r"L(\d+)(H|KV)(\d+)", part):
        return int(found[1]), (len(found[2]), int(found[3]), found[2] + found[3])
    return None


def _told(row: PartRow, name: str) -> str:
    return f"{row.part}: {_cell(*_measure(row, name)).text or 'not grafted'}"


def _map(finding: PartsFinding) -> Iterator[Picture]:
    placed = {place: row for row in finding.rows if (place := _place(row.part))}
    if not placed:
        return
    layers, columns = (sorted(set(axis)) for axis in zip(*placed, strict=True))
    cells = [[placed.get((layer, column)) for column in columns] for layer in layers]

    def panel(name: str) -> GridPanel:
        values = [[getattr(row, name, None) for row in line] for line in cells]
        texts = [[_told(row, name) if row else "" for row in line] for line in cells]
        largest = max(abs(value or 0) for line in values for value in line)
        return GridPanel(name.capitalize(), values, texts, min(max(largest, 0.1), OVERSHOOT))

    rows = [f"layer {layer}" for layer in layers]
    grid = Grid(list(map(panel, _MEASURES)), rows, [name for *_, name in columns])
    caption = "As fractions of the change. A layer's heads are within its attention block."
    if any(row.necessity is None for row in placed.values()):
        caption += " Only the heads of largest share were grafted."
    yield Picture(f"Blocks and heads that carry {finding.skill}", grid, caption)


def _tables(finding: PartsFinding) -> Iterator[Table]:
    def table(title: str, rows: Sequence[PartRow], **options: bool) -> Table:
        cells = [
            [x.part, x.within, x.parameters, *(_cell(*_measure(x, name)) for name in _MEASURES)]
            for x in rows
        ]
        header = ["part", "within", "parameters", *_MEASURES]
        return Table(f"{title} for {finding.skill}", header, cells, **options)  # type: ignore[arg-type]

    if len(finding.rows) <= _MOST_SHOWN:
        yield table("All the parts", finding.rows)
    else:
        moved = [row for row in finding.rows if row.moved]
        yield table("The parts of largest share", moved[:_MOST_SHOWN], saved=False)
        yield table("All the parts", finding.rows, folded=True)
    yield table("Whole layers and components", finding.joined, folded=True)


def _curve(finding: PartsFinding, group: Group) -> Picture:
    estimates, counted = [], 0
    errors = float(scipy.stats.t.isf(0.025, max(1, group.scored_on - 1)))
    for point in group.curve:
        added, counted = group.order[counted : point.count], point.count
        if (undone := point.undone) is not None:
            reach = errors * (point.error or 0)
            text = f"{_percent(undone, point.error)}, now with {some_of(added, _MOST_NAMED)}"
            estimates.append(Estimate(counted, undone, undone - reach, undone + reach, False, text))
    panel = DelayPanel("", [DelayLine("undone", Look(0), estimates)], 1.0)
    labels = {"value_label": "Fraction of the change undone", "guide": "all of it"}
    chart = Delays([panel], "", "Parts with their old weights", **labels)  # type: ignore[arg-type]
    caption = (
        f"The group comes first: {some_of(group.parts, _MOST_SHOWN)}. The rest follow by share. "
    )
    if group.scored_on:
        caption += (
            f"That order was chosen on {group.chosen_on:,} of the examples, and is scored here on "
            f"the other {group.scored_on:,}, with 95% intervals."
        )
    else:
        caption += "The skill has one example, so it was chosen and scored on the same one."
    return Picture(f"Undoing the change in {finding.skill}", chart, caption)


def _side_effects(finding: PartsFinding, group: Group) -> Iterator[Table]:
    rows = []
    for one in sorted(group.side_effects, key=lambda one: (not one.harmed, not one.clear)):
        ends = (_score(one.metric, value) for value in (one.before, one.after))
        moved = measured(_score(one.metric, one.change or 0), one.error or 0)
        verdict = "worse than at either" if one.harmed else "moves" if one.clear else "not clear"
        rows.append([one.skill, one.metric, one.examples, *ends, moved, verdict])
    steps = (f"at step {step:,}" for step in (finding.before, finding.after))
    header = ["skill", "measure", "examples", *steps, "change by the graft", "verdict"]
    title = f"What undoing {finding.skill} does to the other skills"
    yield Table(title, header, rows, folded=len(rows) > _MOST_SHOWN)
