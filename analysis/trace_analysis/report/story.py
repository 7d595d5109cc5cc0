"""The story of a run: what it is of, and then its phases, one card for each."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings import meanings, roles
from trace_analysis.findings.about import About
from trace_analysis.findings.mechanisms.patterns import highest_scores
from trace_analysis.findings.mechanisms.records import Explanation
from trace_analysis.findings.phases import baselines_of, subject_of
from trace_analysis.findings.records import Evidence, Findings, Phase, Watched
from trace_analysis.findings.recurring import turn_name
from trace_analysis.findings.shown import scores_of
from trace_analysis.report import landmark_prose, mechanism_prose, overview, prose
from trace_analysis.report.charts import Timeline
from trace_analysis.report.document import Card, Claim, Document, Link
from trace_analysis.report.landmark_prose import Teller, family
from trace_analysis.report.plots import cell
from trace_analysis.report.words import listed, number, some_of
from trace_analysis.store.stored_run import StoredRun

_MOST_SHOWN, _MOST_FOLDED = 4, 40  # under one heading
_LEAD_CAPTION = "Each strip has its own scale. A band is one standard error over the examples."
_WHAT_PHASES_ARE = (
    "A landmark is a rise, fall, peak or spike that a test tells from the noise of training, and "
    "a phase is the landmarks that fall together. They are facts about this one training."
)


def _is_gain(found: Evidence) -> bool:
    if found.subject != "outputs":
        return False
    if found.kind == "stage" and (roles.is_event(found.key) or len(found.course) < 2):
        return True
    is_lasting = found.kind in ("stage", "transition", "onset") and not found.only_returns
    return is_lasting and meanings.is_gain(found.key, found.move)


def _what_happened(phase: Phase, about: About) -> str:
    lead = phase.evidence[0]
    if stages := [found for found in phase.evidence if found.kind == "stage"]:
        meaning = about.events.get(lead.title, "") * (len(stages) == 1)
        names = f"Stage{'s' * (len(stages) > 1)} {listed([found.title for found in stages])}"
        return f"{names}: {meaning}" if meaning else f"{names} reached"
    kin = [e for e in phase.evidence if (family(e), e.kind) == (family(lead), lead.kind)]
    labels = [e.key.label for e in kin if e.key.label and (e.move > 0) == (lead.move > 0)]
    named = some_of(list(dict.fromkeys(labels)), 3) if labels else ""
    if _is_gain(lead) and named:
        return (
            f"The model gets better at targets labelled {named} ({meanings.annotation(lead.key)})"
        )
    if _is_gain(lead) and (words := meanings.gain_in_words(lead.key)):
        return about.wording.of(words)
    turn = turn_name(family(lead), lead.kind, lead.move > 0) + " back" * lead.only_returns
    return turn + f" for {named}" * bool(named)


def _title(phase: Phase, explanations: Sequence[Explanation], about: About) -> str:
    formed = mechanism_prose.roles_formed(explanations)
    return _what_happened(phase, about) + f", as {formed}" * bool(formed)


def _in_turn(evidence: Sequence[Evidence]) -> list[Evidence]:
    """The families take turns, so that the many labels of one cannot crowd out the others."""
    seen: dict[str, int] = {}
    turns = []
    for found in evidence:
        turns.append(seen.setdefault(family(found), 0))
        seen[family(found)] += 1
    return [found for _, found in sorted(zip(turns, evidence, strict=True), key=lambda t: t[0])]


def _listed(evidence: Sequence[Evidence], teller: Teller) -> list[Claim]:
    more = len(evidence) - _MOST_FOLDED
    rest = [Claim(f"The table of landmarks has {more:,} more.")] * (more > 0)
    return [*map(teller.claim, evidence[:_MOST_FOLDED]), *rest]


def _forks(phase: Phase, findings: Findings, time: Timeline) -> Iterator[Claim]:
    spans = {(found.before, found.after) for found in phase.evidence}
    for test in findings.fork_tests:
        if (test.before, test.after) in spans:
            yield from mechanism_prose.fork_test(test, time)
    if study := findings.plasticity:
        for stage in (found.title for found in phase.evidence if found.kind == "stage"):
            yield from prose.effects_on(stage, study, time)


def _card(
    place: int,
    phase: Phase,
    findings: Findings,
    inside: Sequence[Watched],
    about: About,
    teller: Teller,
    time: Timeline,
) -> Card:
    explained = [x for x in findings.explanations if any(e.is_of(x.moment) for e in phase.evidence)]
    lead, *others = phase.evidence
    news = [lead, *(found for found in others if not found.restates_loss)]
    by_subject = {
        subject: _in_turn([found for found in news if found.subject == subject])
        for subject in ("outputs", "inside", "needs", "own")
    }
    parts = [c for one in explained for c in mechanism_prose.parts(one, time, teller.definition)]
    needs = [c for one in explained for c in mechanism_prose.needs(one, time)]
    gains = [claim for one in explained for claim in mechanism_prose.gain(one, time)]
    room = dict.fromkeys(by_subject, _MOST_SHOWN) | {"inside": max(1, _MOST_SHOWN - len(parts))}
    room["needs"] = 0 if needs and lead.subject != "needs" else _MOST_SHOWN
    shown = {name: list(map(teller.claim, own[: room[name]])) for name, own in by_subject.items()}
    headings = {
        "Learned" if _is_gain(lead) else "Performance": [
            *shown["outputs"],
            *gains,
            *prose.scores(phase.scores, time, unless=[found.title for found in news]),
        ],
        "Changed inside": [*parts, *shown["inside"]]
        or [landmark_prose.none_inside(others, inside)],
        mechanism_prose.NEEDS: [*needs, *shown["needs"]],
        "Your signals": shown["own"],
        "Forks": list(_forks(phase, findings, time))
        or [Claim("None tested this, so nothing here is shown to be its cause.")],
    }
    rest = [found for name, own in by_subject.items() for found in own[room[name] :]]
    echoes = [found for found in others if found.restates_loss]
    folded = {
        f"More landmarks in this phase ({len(rest):,})": _listed(rest, teller),
        f"Landmarks that only restate the loss ({len(echoes):,})": _listed(echoes, teller),
    }
    return Card(
        place,
        f"{time.unit.capitalize()}s {time.when(phase.before)} to {time.when(phase.after)}",
        _title(phase, explained, about),
        time.in_units(phase.before, phase.after),
        {heading: claims for heading, claims in headings.items() if claims},
        {heading: claims for heading, claims in folded.items() if claims},
    )


def _outcome(run: StoredRun, findings: Findings, time: Timeline) -> Iterator[Claim]:
    yield from prose.outcome(run.metrics, scores_of(run), findings, time)
    if tops := list(highest_scores(run)):
        scores = [f"{roles.spelled(k.metric)}, {k.label} with {cell(run.metrics, k)}" for k in tops]
        links = list({key.label: Link(key.label, key) for key in tops}.values())
        text = f"The heads that score highest at the end: {'; '.join(scores)}."
        step = int(run.metrics[tops[0]].steps[-1])
        even = [number(x.value) for key in tops for x in baselines_of(run, key, step)]
        note = f" Even attention would score {listed(even)}." if len(even) == len(tops) else ""
        yield Claim(text, links, mechanism_prose.HEAD_NAMES + note)
    if findings.token_groups:
        yield mechanism_prose.groups(findings.token_groups, time)


def _loose_forks(findings: Findings, told: Sequence[Claim], time: Timeline) -> list[Claim]:
    """Those of a stage or a transition that is no phase."""
    every = [c for test in findings.fork_tests for c in mechanism_prose.fork_test(test, time)]
    if study := findings.plasticity:
        every += [c for stage in study.worth_showing for c in prose.effects_on(stage, study, time)]
    return [claim for claim in every if claim not in told]


def _asides(document: Document, findings: Findings, teller: Teller) -> None:
    watched, is_all = findings.transitions, not findings.phases
    unplaced = sorted(findings.unplaced, key=lambda found: found.restates_loss)
    with document.fold(f"Landmarks in no phase ({len(unplaced):,})", is_open=is_all):
        document.bullets(_listed(unplaced, teller))
    with document.fold("Seen, but not confirmed", is_open=is_all):
        document.bullets(landmark_prose.unconfirmed(watched, document.time))
    with document.fold("What had no landmark, or only restates the loss"):
        document.bullets(landmark_prose.without_news(watched))


def _cautions(findings: Findings) -> list[str]:
    """Many damaged checkpoints would push the story off the first screen."""
    more = sorted(findings.damaged)[_MOST_SHOWN:]
    left_out = {findings.damaged[step] for step in more}
    said = [text for text in findings.cautions if text not in left_out]
    if more:
        steps = some_of([f"{step:,}" for step in more], _MOST_FOLDED)
        said.insert(_MOST_SHOWN, f"Also damaged: steps {steps}. findings.json gives each reason.")
    return said


def add_story(document: Document, run: StoredRun, findings: Findings, about: About) -> None:
    time, teller = document.time, Teller(about, document.time)
    document.cautions += [*_cautions(findings), *filter(None, [about.caution])]
    document.opening = {
        "Task": [Claim(about.task, note=about.notes)],
        "Model": [Claim(about.model)],
    }
    if outcome := list(_outcome(run, findings, time)):
        document.opening["Outcome"] = outcome
    document.section("Findings")
    if not run.metrics:
        document.bullets(
            ["No series has been measured yet. Run `trace-jax replay` on this folder."]
        )
        return
    chart = overview.phases(run.metrics, scores_of(run), findings, time)
    if len(time.steps) > 1 and chart.panels:
        document.lead_figure("The course of training", chart, _LEAD_CAPTION, "phases")
    inside = [series for series in findings.transitions if subject_of(run, series.key) == "inside"]
    cards = [
        _card(place, phase, findings, inside, about, teller, time)
        for place, phase in enumerate(findings.phases, 1)
    ]
    if cards:
        document.paragraph(_WHAT_PHASES_ARE, "aside")
    elif len(time.steps) == 1:
        document.paragraph("One checkpoint has no phases. The figures below give its values.")
    elif not findings.unplaced:
        document.paragraph("No phase is found: no series has a confirmed landmark.")
    for text in landmark_prose.limits(findings.transitions):
        document.paragraph(text, "aside")
    document.blocks += cards
    told = [claim for card in cards for claim in card.parts["Forks"]]
    document.bullets(_loose_forks(findings, told, time))
    for text in mechanism_prose.caveats(findings):
        document.paragraph(text, "aside")
    _asides(document, findings, teller)
