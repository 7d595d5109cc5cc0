"""What changed inside, in plain sentences."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings.mechanisms.records import (
    Candidate,
    Example,
    Explanation,
    Gain,
    LabelShare,
    Shift,
    TokenGroups,
)
from trace_analysis.findings.records import Effect, ForkTest
from trace_analysis.findings.roles import spelled
from trace_analysis.report.prose import size_of_delay
from trace_analysis.report.style import Timeline, listed
from trace_jax.models.parts import JOINED

NOT_A_CAUSE = (
    "Moving together is not a cause: these parts changed when the performance did, and no more. "
    "`trace-jax explain` tests them by freezing."
)
REPLACEABLE = (
    "A part can be replaced by another, so a freeze that delays nothing does not show the part to "
    "be idle. A delay shows that its weights had to change, not what they came to do."
)
_ROLES = {"induction": ("an induction head", "induction heads")}
_ROLES |= {"previous_token": ("a previous-token head", "previous-token heads")}
_MOST_NAMED, _NOTABLE = 6, 0.05


def span(before: int, after: int, time: Timeline) -> str:
    return f"{time.unit}s {time.when(before)} and {time.when(after)}"


def _named(parts: Sequence[str]) -> str:
    more = len(parts) - _MOST_NAMED
    return listed([*parts[:_MOST_NAMED], *[f"{more} more"] * (more > 0)])


def metric_name(shift: Shift) -> str:
    return "ablation cost" if shift.is_cost else spelled(shift.metric)


def _went(shift: Shift) -> str:
    return f"{metric_name(shift)} {shift.start:z.2f} to {shift.end:z.2f}"


def _evidence(candidate: Candidate) -> str:
    return f"{candidate.part} ({'; '.join(map(_went, candidate.evidence))})"


def _roles(heads: Sequence[Candidate]) -> Iterator[str]:
    for role in dict.fromkeys(head.role for head in heads if head.role):
        own = [head for head in heads if head.role == role]
        many, (best,) = len(own) > 1, (s for s in own[0].shifts if s.metric == role)
        did = f"turned {'their' if many else 'its'} {spelled(role)}"
        did = f"became {_ROLES[role][many]}" if role in _ROLES else did
        feeders = list(dict.fromkeys(feeder for head in own for feeder in head.fed_by))
        yield (
            f"head{'s' * many} {_named([head.part for head in own])} {did} "
            f"({f'{own[0].part}: ' * many}{_went(best)})"
            + (f", fed by {_named(feeders)}" if feeders else "")
        )


def _heads(found: Explanation, time: Timeline) -> Iterator[str]:
    assert found.measured is not None
    between, roles = f"Between {span(*found.measured, time)}", list(_roles(found.heads))
    others = [_evidence(head) for head in found.heads if head.leads and not head.role]
    if roles:
        yield f"{between}, {'; and '.join(roles)}."
    if others:
        opening = "Also changed" if roles else f"{between}, the heads that changed most"
        yield f"{opening}: {_named(others)}."
    if found.heads and not (roles or others):
        moved = [head for head in found.heads if head.evidence]
        yield (
            f"{between}, no head stands out: {len(moved)} of {len(found.heads)} changed "
            "clearly in a score or in ablation cost"
            + "".join(f", led by {_evidence(h)}" for h in moved[:1])
            + "."
        )
    if blocks := [_evidence(block) for block in found.blocks if block.leads]:
        yield f"Of the blocks, {_named(blocks)} changed most."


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


def explanation(found: Explanation, time: Timeline) -> str:
    moment = found.moment
    return " ".join(
        [
            f"{moment.title} {'came' if moment.stage else 'had a transition'} between "
            f"{span(moment.before, moment.after, time)}.",
            *(_heads(found, time) if found.measured else ()),
            *([_gain(found.gain)] if found.gain else ()),
        ]
    )


def groups(found: TokenGroups, time: Timeline) -> str:
    every = [*found.learned, *filter(None, [found.rest])]
    total = sum(group.tokens for group in every)
    if not found.learned:
        return f"Of {total:,} validation tokens, none has a loss that fell and stayed down."
    times = [
        f"{one.tokens / total:.0%} mostly between {span(one.before or 0, one.after or 0, time)}"
        for one in found.learned
    ]
    count = "one group" if len(times) == 1 else f"{len(times)} groups"
    is_luck = sum(group.tokens * (group.loss[0] - group.loss[-1]) for group in every) <= 0
    return (
        f"Of {total:,} validation tokens, those whose loss fell and stayed down form {count}: "
        f"{listed(times)}."
    ) + " The others lost more than these gained, so these may only be lucky guesses." * is_luck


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


def fork_test(test: ForkTest, time: Timeline) -> Iterator[str]:
    for step in dict.fromkeys(effect.step for effect in test.effects):
        effects = [effect for effect in test.effects if effect.step == step]
        text = (
            f"Forks at {time.unit} {time.when(step)} tested the transition between "
            f"{span(test.before, test.after, time)}, timed as {effects[0].stage}. A delay counts "
            f"if it is surely over {time.when(test.tolerance)} {time.unit}s."
        )
        for name, controls in (("candidates", False), ("controls", True)):
            if own := [effect for effect in effects if is_control(test, effect) == controls]:
                text += f" Of the {name}, {'; '.join(_verdicts(own, time))}."
        if any(e.verdict == "delayed" and is_control(test, e) for e in effects):
            text += " The controls, which only changed least, matter too, so compare the sizes."
        yield text
