"""Heads, blocks and tokens: the claims on a phase's card, and the section with their evidence."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings.explanations import by_need, highest_scores
from trace_analysis.findings.glossary import Glossary, head_with
from trace_analysis.findings.records import (
    Candidate,
    Example,
    Explanation,
    Findings,
    ForkTest,
    Shift,
    TokenGroups,
)
from trace_analysis.findings.tokens import token_losses
from trace_analysis.report import charts, fork_curves, forks, token_types
from trace_analysis.report.document import (
    Block,
    Chart,
    Claim,
    Fold,
    Heading,
    Line,
    Link,
    Look,
    Panel,
    Paragraph,
    Passages,
    Picture,
    Table,
    Timeline,
)
from trace_analysis.report.sentences import Narrator
from trace_analysis.report.words import Cell, listed, number, plural, some_of
from trace_analysis.signals.display import Metric
from trace_analysis.store.results import Key, Series
from trace_analysis.store.stored_run import StoredRun

_MOST_NAMED, _NOTABLE = 6, 0.05
_GROUPS = "Tokens that are learned together"
_NOT_A_CAUSE = (
    "Moving together is not a cause: a head whose attention changed when the performance did may "
    "have had no part in it. `trace-jax explain` tests heads by freezing."
)
_REPLACEABLE = (
    "A part can be replaced by another, so a freeze that delays nothing does not show the part to "
    "be idle. A delay shows that its weights had to change, not what they came to do."
)
_WHAT_COST_IS = (
    "Ablation cost is the rise in loss when a part's output is replaced by its mean. It shows what "
    "the model needs, and not where training acted: it can rise for a part that was never updated. "
    "`trace-jax explain` says which parts carry a change."
)
_GROUPS_CAPTION = (
    "Tokens are parted only where few are learned at the times between. They were grouped by these "
    "very curves, so other tokens of the same kinds would differ somewhat less."
)
GAIN_CAPTION = (
    "Blue is a target whose loss fell, and orange one whose loss rose. Grey text is read and not "
    "scored. Point at a token for its losses."
)
_LOSS_CAPTION = (
    "The deeper the orange, the higher a target's loss. Grey text is read and not scored."
)


def caveats(findings: Findings) -> Iterator[str]:
    if has_parts := any(found.measured for found in findings.explanations):
        yield _NOT_A_CAUSE
    if has_parts or findings.fork_tests:
        yield _REPLACEABLE


def _on(glossary: Glossary, key: Key) -> str:
    return f" on {skill}" if (skill := glossary.skill_of(key)) else ""


def highest(narrator: Narrator) -> Iterator[Claim]:
    """For each attention score, the head that has most of it at the end."""
    glossary = narrator.glossary
    if not (tops := {key: glossary.run.metrics[key] for key in highest_scores(glossary)}):
        return
    scores = [
        f"{glossary.metric(key).title}{_on(glossary, key)}, {key.label} with {charts.cell(series)}"
        for key, series in tops.items()
    ]
    links = list({key.label: Link(key.label, key) for key in tops}.values())
    even = [number(x.value) for k in tops for x in glossary.baselines(k, int(tops[k].steps[-1]))]
    note = narrator.on_heads(next(iter(tops)))
    if len(even) == len(tops):
        note += f" Even attention would score {listed(even)}."
    yield Claim(
        f"The heads that score highest at the end: {'; '.join(scores)}.", links, note.strip()
    )


def roles_formed(explanations: Sequence[Explanation]) -> str:
    """For a title, as "induction heads form"."""
    taken = [head.role_score for found in explanations for head in found.heads]
    roles = [score.declared for score in taken if score and score.declared.head_kind]
    if not roles:
        return ""
    named = [_holders(role, roles.count(role)) for role in dict.fromkeys(roles)]
    return f"{listed(named)} {'forms' if len(roles) == 1 else 'form'}"


def _holders(role: Metric, count: int) -> str:
    return f"{role.head_kind}s" if count > 1 else head_with(role)


def _went(shift: Shift) -> str:
    return f"{shift.declared.title} {shift.start:z.2f} to {shift.end:z.2f}"


def _changed(head: Candidate) -> str:
    return f"{head.part} ({_went(head.score)})" if head.score else head.part


def roles_taken(found: Explanation, time: Timeline) -> str:
    """Which heads took a role, and which others feed them. Empty if none did."""
    said = []
    for role in dict.fromkeys(head.role for head in found.heads if head.role):
        own = [head for head in found.heads if head.role == role]
        (best,) = (shift for shift in own[0].shifts if shift.metric == role)
        did = f"turned {'their' if len(own) > 1 else 'its'} {best.declared.title}"
        if best.declared.head_kind:
            did = f"became {_holders(best.declared, len(own))}"
        text = f"{plural('head', len(own))} {some_of([h.part for h in own], _MOST_NAMED)} {did} "
        text += f"({own[0].part}: {_went(best)})" if len(own) > 1 else f"({_went(best)})"
        if feeders := list(dict.fromkeys(feeder for head in own for feeder in head.fed_by)):
            text += f", fed by {some_of(feeders, _MOST_NAMED)}"
        said.append(text)
    if not (said and found.measured):
        return ""
    return f"Between {time.span(*found.measured)}, {'; and '.join(said)}."


def attention(found: Explanation, narrator: Narrator) -> Iterator[Claim]:
    """The heads that took a role, and then the others whose attention changed most."""
    scored = [head for head in found.heads if any(not shift.is_cost for shift in head.shifts)]
    if found.measured is None or not scored:
        return
    time = narrator.time
    between, span = f"Between {time.span(*found.measured)}", time.in_units(*found.measured)

    def claim(text: str, heads: Sequence[Candidate]) -> Claim:
        scores = [score for head in heads if (score := head.role_score or head.score)]
        links = [Link(score.key.label, score.key, span) for score in scores]
        note = "".join(narrator.definition(x.declared.title.capitalize(), x.key) for x in scores)
        if any(head.fed_by for head in heads):
            note += " A head feeds another if that score falls without it."
        return Claim(text, links[:_MOST_NAMED], note)

    if with_role := [head for head in scored if head.role]:
        yield claim(roles_taken(found, time), with_role)
    if others := [head for head in scored if head.leads and not head.role]:
        opening = "Attention also changed" if with_role else f"{between}, attention changed most"
        yield claim(f"{opening} in {some_of(list(map(_changed, others)), _MOST_NAMED)}.", others)
    if not (with_role or others):
        moved = [head for head in scored if head.score]
        count = f"{len(moved)} of {len(scored)} changed clearly in a score"
        led = f", led by {_changed(moved[0])}" if moved else ""
        yield claim(f"{between}, no head's attention stands out: {count}{led}.", moved[:1])


def gain(found: Explanation, time: Timeline) -> Iterator[Claim]:
    """It names the label that holds most beyond its share of the tokens, and the best token."""
    if not (gain := found.gain):
        return
    said = []
    label = max(gain.labels, key=lambda label: label.share - label.overall, default=None)
    if label and label.share >= label.overall + _NOTABLE:
        share = "All" if label.share >= 1 else f"{label.share:.0%}"
        said.append(
            f"{share} of the net gain is on tokens with the label “{label.label}” "
            f"({label.annotation}), which are {label.overall:.0%} of all."
        )
    if gain.examples:
        said.append(f"The token that gained most is {_quoted(gain.examples[0])}.")
    if said:
        title = _tokens_title(gain.before, gain.after, time)
        yield Claim(" ".join(said), [Link("in context", to=title)])


def _quoted(example: Example) -> str:
    return f"“{example.context}” → “{example.target}”"


def _tokens_title(before: int, after: int, time: Timeline) -> str:
    return f"Tokens in context, between {time.span(before, after)}"


def token_groups(found: TokenGroups, time: Timeline) -> Claim:
    every = [*found.learned, *filter(None, [found.rest])]
    total = sum(group.tokens for group in every)
    text = f"Of the {total:,} tokens that were followed, "
    if times := [
        f"{one.tokens / total:.0%} mostly between {time.span(one.before or 0, one.after or 0)}"
        for one in found.learned
    ]:
        count = "one group" if len(times) == 1 else f"{len(times)} groups"
        text += f"those that gained much and kept it form {count}: {listed(times)}."
        if sum(group.tokens * (group.loss[0] - group.loss[-1]) for group in every) <= 0:
            text += " The others lost more than these gained, so these may only be lucky guesses."
    else:
        text += "none gained much and kept it."
    note = "“Much” is beyond its noise, and a tenth or more of the largest gains."
    return Claim(text, [Link("figure", to=_GROUPS)], note)


def section(glossary: Glossary, findings: Findings, time: Timeline) -> list[Block]:
    blocks = list(token_types.blocks(findings.token_types, glossary.wording.data, time))
    blocks += _passages(glossary, findings, time)
    for found in findings.explanations:
        between = time.span(found.moment.before, found.moment.after)
        stands_out = any(head.leads for head in found.heads)
        blocks.append(Fold(f"Between {between}, as tables", list(_tables(found, time)), stands_out))
    if findings.token_groups:
        blocks += _groups(findings.token_groups, time)
    for test in findings.fork_tests:
        blocks += [*forks.blocks_of_test(test, time), *_frozen_curves(glossary, test, time)]
    return [Heading("Heads, blocks and tokens"), *blocks] if blocks else []


def _frozen_curves(glossary: Glossary, test: ForkTest, time: Timeline) -> Iterator[Picture]:
    title = f"Frozen heads beside their twin, for {time.span(test.before, test.after)}"
    stages = {effect.stage for effect in test.effects}
    for folder in glossary.run.folder.fork_tests():
        if (design := folder.design()) and tuple(design.span) == (test.before, test.after):
            study = StoredRun(folder)
            yield from fork_curves.pictures(title, study, test.effects, stages, glossary, time)


def _passages(glossary: Glossary, findings: Findings, time: Timeline) -> Iterator[Passages]:
    """Across each moment that has a gain, or else across the whole run."""
    if (tokens := token_losses(glossary)) is None:
        return
    example = glossary.wording.of("Validation example")
    spans = [(one.gain.before, one.gain.after) for one in findings.explanations if one.gain]
    for before, after in dict.fromkeys(spans or [(int(tokens.steps[0]), int(tokens.steps[-1]))]):
        title, caption = _tokens_title(before, after, time), GAIN_CAPTION
        if before == after:
            title, caption = "Tokens in context", _LOSS_CAPTION
        if found := tokens.passages(before, after):
            yield Passages(
                title, caption, example, found, before != after, f"tokens-{before}-{after}"
            )


def _shift_cell(shift: Shift) -> Cell:
    text = f"{shift.start:z.3f} → {shift.end:z.3f}" + (" *" if shift.clear else "")
    change = {"change stderr": shift.error, "change clear": "yes" if shift.clear else "no"}
    return Cell(text, {"before": shift.start, "after": shift.end, **change})


def _tables(found: Explanation, time: Timeline) -> Iterator[Block]:
    if found.measured:
        span = time.span(*found.measured)
        yield Paragraph("In these tables, * marks a clear change.", "aside")
        shifts = (shift for head in found.heads for shift in head.shifts if not shift.is_cost)
        if scores := {shift.metric: shift.declared.title for shift in shifts}:
            rows = []
            for head in found.heads:
                went = {shift.metric: _shift_cell(shift) for shift in head.shifts}
                cells = (went.get(score, "") for score in scores)
                rows.append([head.part, head.strength, *cells, ", ".join(head.fed_by)])
            header = ["part", "largest change in a score", *scores.values(), "fed by"]
            yield Table(f"The attention of heads between {span}", header, rows)
        parts = [*by_need(found.blocks), *by_need(found.heads)]
        if costs := [[part.part, _shift_cell(part.cost)] for part in parts if part.cost]:
            yield Table(f"What the model needs at {span}", ["part", "ablation cost"], costs)
            yield Paragraph(_WHAT_COST_IS, "aside")
    if gain := found.gain:
        yield Table(
            f"Tokens that gained most between {time.span(gain.before, gain.after)}",
            ["context", "target", "loss before", "loss after"],
            [[one.context, one.target, one.start, one.end] for one in gain.examples],
        )
        if shares := "; ".join(
            f"{x.annotation}: {x.label} {x.share:.0%} ({x.overall:.0%})" for x in gain.labels
        ):
            yield Paragraph(f"Shares of the net gain (and of all tokens): {shares}.", "aside")


def _groups(groups: TokenGroups, time: Timeline) -> Iterator[Block]:
    named = {f"group {number}": group for number, group in enumerate(groups.learned, 1)}
    if groups.rest:
        named["the rest"] = groups.rest
    lines, rows, labels = [], [], []
    for index, (name, group) in enumerate(named.items()):
        curve = Series(np.array(groups.steps), np.array(group.loss), np.array(group.errors), {})
        lines.append(Line(f"{name} ({group.tokens:,} tokens)", curve, Look(index)))
        typical = "; ".join(map(_quoted, group.examples))
        rows.append([name, group.tokens, time.range_cell(group.before, group.after), typical])
        for label in group.labels:
            shares = (Cell(f"{share:.0%}", {"": share}) for share in (label.share, label.overall))
            labels.append([name, label.annotation, label.label, *shares])
    yield Picture(_GROUPS, Chart([Panel("", "Mean loss", lines, time)]), _GROUPS_CAPTION)
    header = ["group", "size", "half of the gain", "typical"]
    yield Table("Groups of tokens", header, rows, folded=True)
    header = ["group", "annotation", "label", "share of the group", "share of all tokens"]
    yield Table("Labels in the groups of tokens", header, labels, folded=True)
