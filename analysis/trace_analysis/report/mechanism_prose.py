"""Heads, blocks, tokens and forks, in plain sentences."""

from collections.abc import Callable, Iterator, Sequence

from trace_analysis.findings.mechanisms.candidates import by_need, key_of
from trace_analysis.findings.mechanisms.records import (
    Candidate,
    Example,
    Explanation,
    Gain,
    LabelShare,
    Shift,
    TokenGroups,
)
from trace_analysis.findings.records import Effect, Findings, ForkTest
from trace_analysis.findings.roles import HEAD_KINDS, head_with, spelled
from trace_analysis.report.charts import Timeline
from trace_analysis.report.document import Claim, Link
from trace_analysis.report.prose import size_of_delay
from trace_analysis.report.words import listed, some_of
from trace_analysis.store.metrics import Key
from trace_jax.models.parts import JOINED

GROUPS = "Tokens that are learned together"
NEEDS = "The model needs"
HEAD_NAMES = "L1H2 is head 2 of layer 1, both counted from 0."
_NOT_A_CAUSE = (
    "Moving together is not a cause: a head whose attention changed when the performance did may "
    "have had no part in it. `trace-jax explain` tests heads by freezing."
)
WHAT_COST_IS = (
    "Ablation cost is the rise in loss when a part's output is replaced by its mean. It shows what "
    "the model needs, and not where training acted: it can rise for a part that was never updated."
)
_NO_CONTROLS = (
    "There are no controls: every other head has a part in the finding, or shares weights with one "
    "that has. So nothing shows how much freezing just any head would delay it."
)
_REPLACEABLE = (
    "A part can be replaced by another, so a freeze that delays nothing does not show the part to "
    "be idle. A delay shows that its weights had to change, not what they came to do."
)
_WHICH_TOKENS = "“Much” is beyond its noise, and a tenth or more of the largest gains."
_MOST_NAMED, _MOST_NEEDED, _NOTABLE = 6, 3, 0.05
Define = Callable[[str, Key], str]  # a sentence on a measure, given what to call it


def caveats(findings: Findings) -> list[str]:
    has_parts = any(found.measured for found in findings.explanations)
    return [_NOT_A_CAUSE] * has_parts + [_REPLACEABLE] * (has_parts or bool(findings.fork_tests))


def tokens_title(before: int, after: int, time: Timeline) -> str:
    return f"Tokens in context, between {time.span(before, after)}"


def forks_title(test: ForkTest, time: Timeline) -> str:
    return f"Freezing before the transition between {time.span(test.before, test.after)}"


def _named(parts: Sequence[str]) -> str:
    return some_of(parts, _MOST_NAMED)


def _went(shift: Shift) -> str:
    return f"{spelled(shift.metric)} {shift.start:z.2f} to {shift.end:z.2f}"


def _changed(head: Candidate) -> str:
    return f"{head.part} ({_went(head.score)})" if head.score else head.part


def _holders(role: str, count: int) -> str:
    return f"{HEAD_KINDS[role]}s" if count > 1 else head_with(role)


def _roles(heads: Sequence[Candidate]) -> Iterator[str]:
    for role in dict.fromkeys(head.role for head in heads if head.role):
        own = [head for head in heads if head.role == role]
        many, (best,) = len(own) > 1, (s for s in own[0].shifts if s.metric == role)
        did = f"turned {'their' if many else 'its'} {spelled(role)}"
        if role in HEAD_KINDS:
            did = f"became {_holders(role, len(own))}"
        feeders = list(dict.fromkeys(feeder for head in own for feeder in head.fed_by))
        yield (
            f"head{'s' * many} {_named([head.part for head in own])} {did} "
            f"({f'{own[0].part}: ' * many}{_went(best)})"
            + (f", fed by {_named(feeders)}" if feeders else "")
        )


def roles_formed(explanations: Sequence[Explanation]) -> str:
    """For a title, as "induction heads form"."""
    roles = [head.role for found in explanations for head in found.heads if head.role in HEAD_KINDS]
    named = [_holders(role, roles.count(role)) for role in dict.fromkeys(roles)]
    return f"{listed(named)} form{'s' * (len(roles) == 1)}" if roles else ""


def _links(heads: Sequence[Candidate], span: tuple[float, float]) -> list[Link]:
    return [
        Link(head.part, key_of(head.part, head.role or head.score.metric), span)
        for head in heads[:_MOST_NAMED]
        if head.score
    ]


def _definitions(heads: Sequence[Candidate], define: Define) -> str:
    metrics = dict.fromkeys(head.role or head.score.metric for head in heads if head.score)
    return "".join(define(spelled(m).capitalize(), key_of("", m)) for m in metrics)


def parts(found: Explanation, time: Timeline, define: Define = lambda *_: "") -> Iterator[Claim]:
    """The heads that took a role, and then the others whose attention changed most."""
    scored = [head for head in found.heads if any(not shift.is_cost for shift in head.shifts)]
    if found.measured is None or not scored:
        return
    between, span = f"Between {time.span(*found.measured)}", time.in_units(*found.measured)
    with_role = [head for head in scored if head.role]
    if with_role:
        note = _definitions(with_role, define)
        if any(head.fed_by for head in with_role):
            note += " A head feeds another if that score falls without it."
        yield Claim(f"{between}, {'; and '.join(_roles(scored))}.", _links(with_role, span), note)
    if others := [head for head in scored if head.leads and not head.role]:
        opening = "Attention also changed" if with_role else f"{between}, attention changed most"
        text = f"{opening} in {_named(list(map(_changed, others)))}."
        yield Claim(text, _links(others, span), _definitions(others, define))
    if not (with_role or others):
        moved = [head for head in scored if head.score]
        yield Claim(
            f"{between}, no head's attention stands out: {len(moved)} of {len(scored)} changed "
            "clearly in a score" + "".join(f", led by {_changed(h)}" for h in moved[:1]) + ".",
            _links(moved[:1], span),
            _definitions(moved[:1], define),
        )


def needs(found: Explanation, time: Timeline) -> Iterator[Claim]:
    """The blocks and the heads whose ablation costs most, once the moment has passed."""
    costs = [
        (part.part, part.cost)
        for kind in (found.blocks, found.heads)
        for part in by_need(kind)[:_MOST_NEEDED]
        if part.needed and part.cost
    ]
    if found.measured and costs:
        span, step = time.in_units(*found.measured), time.when(found.measured[1])
        named = listed([f"{part} ({cost.end:z.2f})" for part, cost in costs])
        links = [Link(part, key_of(part, cost.metric), span) for part, cost in costs]
        text = f"The blocks and heads of highest ablation cost at {time.unit} {step}: {named}."
        yield Claim(text, links, WHAT_COST_IS)


def quoted(example: Example) -> str:
    return f"“{example.context}” → “{example.target}”"


def shares(labels: Sequence[LabelShare]) -> str:
    return "; ".join(f"{x.annotation}: {x.label} {x.share:.0%} ({x.overall:.0%})" for x in labels)


def _gain(gain: Gain) -> str:
    """It names the label that holds most beyond its share of the tokens."""
    label = max(gain.labels, key=lambda label: label.share - label.overall, default=None)
    said = [f"The token that gained most is {quoted(example)}." for example in gain.examples[:1]]
    if label and label.share >= label.overall + _NOTABLE:
        said.insert(
            0,
            f"{'All' if label.share >= 1 else f'{label.share:.0%}'} of the net gain is on tokens "
            f"with the label “{label.label}” ({label.annotation}), which are {label.overall:.0%} "
            "of all.",
        )
    return " ".join(said)


def gain(found: Explanation, time: Timeline) -> Iterator[Claim]:
    if found.gain and (text := _gain(found.gain)):
        yield Claim(
            text, [Link("in context", to=tokens_title(found.gain.before, found.gain.after, time))]
        )


def _groups(found: TokenGroups, time: Timeline) -> str:
    every = [*found.learned, *filter(None, [found.rest])]
    total = sum(group.tokens for group in every)
    if not found.learned:
        return f"Of the {total:,} tokens that were followed, none gained much and kept it."
    times = [
        f"{one.tokens / total:.0%} mostly between {time.span(one.before or 0, one.after or 0)}"
        for one in found.learned
    ]
    count = "one group" if len(times) == 1 else f"{len(times)} groups"
    is_luck = sum(group.tokens * (group.loss[0] - group.loss[-1]) for group in every) <= 0
    return (
        f"Of the {total:,} tokens that were followed, those that gained much and kept it form "
        f"{count}: {listed(times)}."
    ) + " The others lost more than these gained, so these may only be lucky guesses." * is_luck


def groups(found: TokenGroups, time: Timeline) -> Claim:
    return Claim(_groups(found, time), [Link("figure", to=GROUPS)], _WHICH_TOKENS)


def part_name(effect: Effect) -> str:
    parts = effect.layer.split(JOINED)
    return listed(parts) + " together" * (len(parts) > 1)


def is_control(test: ForkTest, effect: Effect) -> bool:
    return set(effect.layer.split(JOINED)) <= set(test.controls)


def _verdicts(effects: Sequence[Effect], time: Timeline) -> Iterator[str]:
    late = [e for e in effects if e.verdict == "delayed"]
    for effect in sorted(late, key=lambda effect: -effect.delay):
        yield f"freezing {part_name(effect)} delays it ({size_of_delay(effect, time)})"
    if harmless := [part_name(e) for e in effects if e.verdict == "no_effect"]:
        yield f"freezing {' or '.join(harmless)} does not delay it"
    for effect in (e for e in effects if e.verdict == "unresolved"):
        yield f"freezing {part_name(effect)} is unresolved ({size_of_delay(effect, time)})"


def fork_test(test: ForkTest, time: Timeline) -> Iterator[Claim]:
    link = Link("figure", to=forks_title(test, time))
    for step in dict.fromkeys(effect.step for effect in test.effects):
        effects = [effect for effect in test.effects if effect.step == step]
        yield Claim(
            f"Forks at {time.unit} {time.when(step)} tested the transition between "
            f"{time.span(test.before, test.after)}, timed as {effects[0].stage}.",
            [link],
            "A fork trains on with one part frozen. Its delay, against an unfrozen twin, counts if "
            f"it is surely over {time.when(test.tolerance)} {time.unit}s. The candidates are "
            "heads that may have a part in the transition, and the controls have none in the "
            "finding.",
        )
        for name, controls in (("candidates", False), ("controls", True)):
            if own := [effect for effect in effects if is_control(test, effect) == controls]:
                matter = controls and any(effect.verdict == "delayed" for effect in own)
                yield Claim(
                    f"Of the {name}, {'; '.join(_verdicts(own, time))}."
                    + " So the controls matter too: compare the sizes." * matter
                )
        if not test.controls:
            yield Claim(_NO_CONTROLS, [link])
