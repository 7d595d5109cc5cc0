"""The report of one run: the answers, a card for each phase, the figures, then the settings."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trace_analysis.findings.description import Wording, about, settings_of
from trace_analysis.findings.explanations import patterns_of
from trace_analysis.findings.glossary import Glossary, is_users
from trace_analysis.findings.plasticity import interventions
from trace_analysis.findings.records import Crossing, Evidence, Findings, Phase, Watched
from trace_analysis.findings.seeds import turn_name
from trace_analysis.findings.stages import stage_in_words
from trace_analysis.findings.subjects import is_mixed
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.report import (
    answers,
    boards,
    charts,
    fork_curves,
    forks,
    mechanisms,
    outcomes,
    overview,
    sentences,
    skills,
    timings,
    token_types,
    troubles,
)
from trace_analysis.report.document import (
    Block,
    Bullets,
    Card,
    Chart,
    Claim,
    Document,
    Fold,
    Heading,
    Paragraph,
    Picture,
    Stretch,
    Table,
    Timeline,
)
from trace_analysis.report.sentences import HEADINGS, MOST_SHOWN, Narrator
from trace_analysis.report.words import Cell, listed, plural, some_of
from trace_analysis.signals import catalogue
from trace_analysis.signals.display import is_gain, is_performance
from trace_analysis.store.export import array_names
from trace_analysis.store.results import Key, Metrics
from trace_analysis.store.stored_run import StoredRun

_MOST_FOLDED, _MOST_LABELLED_STRIPS = 40, 12
_LEAD_CAPTION = "Each strip has its own scale. A band is one standard error over the examples."
_WHAT_PHASES_ARE = (
    "A landmark is a rise, fall, peak or spike that a test tells from the noise of training, and "
    "a phase is the landmarks that fall together. They are facts about this one training."
)
_TIMELINE_CAPTION = (
    "Shading marks where each confirmed landmark lies. Each was tested against noise that may "
    "wander like a random walk, and against the error of the examples. The tests of all the series "
    "together aim to keep false ones under 1 in 20 of those confirmed. Here and below, a band is "
    "one standard error over the examples, unless a caption says otherwise."
)


def document_of(run: StoredRun, findings: Findings) -> Document:
    glossary, facts, gaps = Glossary(run), about(run), tuple(findings.damaged)
    steps = np.concatenate([np.array(gaps, int), *(s.steps for s in run.measured.values())])
    time = Timeline(run.unit, run.steps_per_unit, np.unique(steps), findings.stages, gaps)
    described, marked = interventions(run), overview.with_occasions(time, run)
    narrator = Narrator(glossary, facts, marked)
    answered = boards.blocks(findings, narrator)  # first, since a measure is defined only once
    course = Picture(
        "The course of training", charts.phases(glossary, findings, marked), _LEAD_CAPTION, "phases"
    )
    blocks = list(troubles.overflow(glossary, findings, time))
    blocks += answers.sections(findings.explained, run, time)
    blocks += skills.section(glossary, findings.skills, marked)
    blocks += _story(findings, narrator, described)
    lead = course if len(time.steps) > 1 and course.chart.panels else None
    if findings.skills:
        blocks += [course] if findings.phases else []
        lead = overview.picture(_stretches(findings, marked), marked)
    blocks += timings.section(findings, time)
    blocks += _landmarks(glossary, findings, time)
    if findings.plasticity or findings.fork_outcomes:
        blocks += [Heading("Forks"), *outcomes.blocks(findings, described, time)]
    if study := findings.plasticity:
        title, stages = "The stages in each fork and its twin", study.worth_showing
        blocks += fork_curves.pictures(title, run, study.effects, stages, glossary, time)
        blocks += forks.study_blocks({"": study}, described, time)
    blocks += mechanisms.section(glossary, findings, time)
    blocks += [*_signals(glossary, time), *_settings(glossary)]
    return Document(
        run.folder.path.name,
        time,
        blocks,
        cautions=[*_cautions(findings), *filter(None, [facts.caution])],
        opening=_opening(findings, narrator, described),
        lead=lead,
        answers=answered,
        about=_about(findings, narrator),
        patterns=patterns_of(glossary, findings.explanations),
    )


def _stretches(findings: Findings, time: Timeline) -> list[Stretch]:
    """In order of time, with a folder's own skills after all the others."""
    told = (one for one in findings.skills if not is_mixed(one, findings.skills))
    in_order = sorted(told, key=lambda x: (bool(x.group), x.timed_move.timing.half or 0))
    return [one for found in in_order for one in overview.of_skill(found, time)]


def _leading(glossary: Glossary, findings: Findings) -> list[Key]:
    return [] if findings.skills else list(glossary.scores)


def _opening(
    findings: Findings, narrator: Narrator, described: forks.Descriptions
) -> dict[str, list[Claim]]:
    glossary, time = narrator.glossary, narrator.time
    when = timings.opening(glossary, findings, time, _leading(glossary, findings))
    troubled = troubles.opening(glossary, findings, time)
    return {
        troubles.WRONG: troubled[troubles.WRONG],
        **skills.opening(glossary, findings, time, boards.featured(findings)),
        "Order" if findings.skills else "When": when,
        troubles.DULL: troubled[troubles.DULL],
        "Forks": list(outcomes.claims(findings, described, time))[:MOST_SHOWN],
        "Next": list(boards.next_steps(findings, narrator)),
    }


def _about(findings: Findings, narrator: Narrator) -> dict[str, list[Claim]]:
    glossary, time, facts = narrator.glossary, narrator.time, narrator.about
    leading = _leading(glossary, findings)
    outcome = [*sentences.outcome(glossary, findings, time, leading), *mechanisms.highest(narrator)]
    if findings.token_groups:
        outcome.append(mechanisms.token_groups(findings.token_groups, time))
    if not glossary.wording.of_answers:  # or they would only repeat the skills' own
        outcome += token_types.claims(findings.token_types, glossary.wording.data)
    task = " ".join(filter(None, [skills.described(findings.skills), facts.task]))
    return {
        "Task": [Claim(task, note=facts.notes)],
        "Model": [Claim(facts.model), *timings.more_points(glossary, findings, time, leading)],
        "Outcome": outcome,
    }


def _cautions(findings: Findings) -> list[str]:
    """Many damaged checkpoints would push the story off the first screen."""
    more = sorted(findings.damaged)[MOST_SHOWN:]
    left_out = {findings.damaged[step] for step in more}
    said = [text for text in findings.cautions if text not in left_out]
    if more:
        steps = some_of([f"{step:,}" for step in more], _MOST_FOLDED)
        said.insert(MOST_SHOWN, f"Also damaged: steps {steps}. findings.json gives each reason.")
    return said


def _story(
    findings: Findings, narrator: Narrator, described: forks.Descriptions
) -> Iterator[Block]:
    """The phases, and folded below them what is in none."""
    time, watched = narrator.time, findings.transitions
    yield Heading("Sudden changes" if findings.skills else "Findings", in_notebook=True)
    if not (measured := narrator.glossary.run.measured):
        text = "No series has been measured yet. Run `trace-jax replay` on this folder."
        yield Bullets([Claim(text)])
        return
    if findings.phases:
        yield Paragraph(_WHAT_PHASES_ARE, "aside")
    else:
        points = max(len(series.steps) for series in measured.values())
        yield Paragraph(sentences.no_phase(findings, points))
    told: list[Claim] = []
    for phase in findings.phases:
        of_forks = list(forks.claims(findings, described, time, phase))
        yield _card(phase, findings, of_forks, narrator)
        told += of_forks
    # Forks may also have timed a stage or a transition that is no phase.
    yield Bullets([claim for claim in forks.claims(findings, described, time) if claim not in told])
    yield from (Paragraph(text, "aside") for text in mechanisms.caveats(findings))
    unplaced = sorted(findings.unplaced, key=lambda found: found.restates_loss)
    title = f"Landmarks in no phase ({len(unplaced):,})"
    is_open = not (findings.phases or findings.skills)
    yield Fold(title, [Bullets(_claims(unplaced, narrator))], is_open)
    unconfirmed = Bullets(list(sentences.unconfirmed(watched, time)))
    yield Fold("Seen, but not confirmed", [unconfirmed], is_open)
    steady = Bullets(list(sentences.without_news(watched)))
    yield Fold("What had no landmark, or only restates the loss", [steady])


def _card(phase: Phase, findings: Findings, of_forks: Sequence[Claim], narrator: Narrator) -> Card:
    time, glossary, (lead, *others) = narrator.time, narrator.glossary, phase.evidence
    news = [lead, *(found for found in others if not found.restates_loss)]
    explained = [x for x in findings.explanations if any(e.is_of(x.moment) for e in phase.evidence)]
    heads = [claim for one in explained for claim in mechanisms.attention(one, narrator)]
    gains = [claim for one in explained for claim in mechanisms.gain(one, time)]
    # What is said of heads takes the place of some landmarks.
    room = dict.fromkeys(HEADINGS, MOST_SHOWN) | {"inside": max(1, MOST_SHOWN - len(heads))}
    if lead.subject != "needs":
        room["needs"] = 0
    shown, rest = {}, list[Evidence]()
    for subject, most in room.items():
        own = _in_turn([found for found in news if found.subject == subject])
        shown[subject] = _claims(own[:most], narrator)
        rest += own[most:]
    scores = sentences.scores(phase.scores, time, unless=[found.title for found in news])
    untested = Claim("None tested this, so nothing here is shown to be its cause.")
    inside = [series for series in findings.transitions if glossary.subject(series.key) == "inside"]
    outputs = "Learned" if _is_gain(lead, glossary) else HEADINGS["outputs"]
    parts = {
        outputs: [*shown["outputs"], *gains, *scores],
        HEADINGS["inside"]: [*heads, *shown["inside"]] or [sentences.none_inside(others, inside)],
        HEADINGS["needs"]: shown["needs"],
        HEADINGS["own"]: shown["own"],
        "Forks": of_forks or [untested],
    }
    echoes = [found for found in others if found.restates_loss]
    folded = sentences.folded(rest, echoes, lambda own: _claims(own, narrator))
    title = _what_happened(phase, glossary, narrator.about.events)
    if formed := mechanisms.roles_formed(explained):
        title += f", as {formed}"
    when = f"{time.unit.capitalize()}s {time.when(phase.before)} to {time.when(phase.after)}"
    return Card(findings.phases.index(phase) + 1, when, title, parts, folded)


def _claims(evidence: Sequence[Evidence], narrator: Narrator) -> list[Claim]:
    claims = [narrator.claim(found) for found in evidence[:_MOST_FOLDED]]
    if more := len(evidence) - len(claims):
        claims.append(Claim(f"The table of landmarks has {more:,} more."))
    return claims


def _family(found: Evidence) -> str:
    """The title that the series of all its labels share."""
    return found.title.removesuffix(f": {found.key.label}")


def _in_turn(evidence: Sequence[Evidence]) -> list[Evidence]:
    """The families take turns, so that the many labels of one cannot crowd out the others."""
    turns: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return sorted(evidence, key=lambda found: next(turns[_family(found)]))


def _is_gain(found: Evidence, glossary: Glossary) -> bool:
    metric = glossary.metric(found.key)
    is_guessed = any(point.step in glossary.constant_steps(found.key) for point in found.course[1:])
    if is_guessed or found.recovers or glossary.is_loss_of_options(found.key):
        return False
    if found.kind == "stage" and (metric.role == "event" or len(found.course) < 2):
        return is_performance(metric)
    is_lasting = found.kind in ("stage", "transition", "onset") and not found.only_returns
    return is_lasting and is_gain(metric, found.move)


def _skills_gained(phase: Phase, glossary: Glossary) -> list[str]:
    own = (found for found in phase.evidence if glossary.metric(found.key).by == "skill")
    return list(dict.fromkeys(found.key.label for found in own if _is_gain(found, glossary)))


def _what_happened(phase: Phase, glossary: Glossary, events: Mapping[str, str]) -> str:
    lead = phase.evidence[0]
    if stages := [found.title for found in phase.evidence if found.kind == "stage"]:
        names = f"{plural('Stage', len(stages))} {listed(list(map(stage_in_words, stages)))}"
        meaning = events.get(lead.title)
        return f"{names}: {meaning}" if meaning and len(stages) == 1 else f"{names} reached"
    kin = [e for e in phase.evidence if (_family(e), e.kind) == (_family(lead), lead.kind)]
    labels = [e.key.label for e in kin if e.key.label and (e.move > 0) == (lead.move > 0)]
    named = some_of(list(dict.fromkeys(labels)), 3) if labels else ""
    if _is_gain(lead, glossary) and lead.key.signal != LOG:
        by, of_skills = glossary.metric(lead.key).by, _skills_gained(phase, glossary)
        # With no corpus, every other score only pools the skills' answers.
        if of_skills and (by == "skill" or glossary.wording.of_answers):
            return f"The model gets better at {some_of(of_skills, 3)}"
        if named:
            return f"The model gets better at targets labelled {named}" + (f" ({by})" if by else "")
        if words := glossary.gain_in_words(lead.key):
            return words
    turn = turn_name(_family(lead), lead.kind, lead.move > 0)
    if lead.only_returns or lead.recovers:
        turn += " back"
    return f"{turn} for {named}" if named else turn


def _landmarks(glossary: Glossary, findings: Findings, time: Timeline) -> Iterator[Block]:
    """The timeline has every landmark that no signal's figure has, so each has a link."""
    metrics, watched = glossary.run.metrics, findings.transitions
    figures = [(signal, plot) for signal, plot in glossary.plots if plot.kind != "table"]
    drawn = {(signal, metric) for signal, plot in figures for metric in plot.metrics}
    plain = [series for series in watched if not series.key.label]
    labelled = [series for series in watched if series.key.label]
    marked = [
        series
        for index, series in enumerate(s for s in labelled if s.landmarks or not plain)
        if index < _MOST_LABELLED_STRIPS or (series.landmarks and series.key[:2] not in drawn)
    ]
    # Skills without landmarks have all been drawn, so they need no timeline.
    if plain or any(series.landmarks or not findings.skills for series in labelled):
        chart, caption = charts.timeline(metrics, [*plain, *marked], time), _TIMELINE_CAPTION
        if labelled:
            caption += f" Of {len(labelled)} series by label, {len(marked)} are drawn."
        picture = Picture("Which signal turned when", chart, caption, "timeline")
        yield Fold("Every watched series on one time axis", [picture])
    yield landmark_table(watched, time)
    if findings.crossing:
        yield Fold(
            "The crossing that TRACE looks for", [_crossing(metrics, findings.crossing, time)]
        )


def landmark_table(watched: Sequence[Watched], time: Timeline) -> Table:
    rows = []
    for series in watched:
        for change in sorted(series.every, key=lambda c: c.before):
            text, flagged = (f"{change.kind} †", "yes") if change.flagged else (change.kind, "no")
            kind = Cell(text, {"": change.kind, "flagged": flagged})
            span = time.cell(change.before), time.cell(change.after)
            p_value = Cell(sentences.p_text(change.p_value).lstrip("p ="), {"": change.p_value})
            confirmed = "yes" if change in series.landmarks else "no"
            cause = change.cause or ""
            rows.append([series.title, kind, *span, change.size, p_value, confirmed, cause])
    ends = f"after {time.unit}", f"by {time.unit}"
    header = ["series", "kind", *ends, "change", "p", "confirmed", "cause"]
    return Table("Landmarks", header, rows, folded=True)


def _crossing(metrics: Metrics, crossing: Crossing, time: Timeline) -> Picture:
    falling, rising = crossing.falling.noun, crossing.rising.noun
    verdict = f"there is no lasting fall of {falling} below {rising}"
    if crossing.step is not None:
        verdict = f"{falling} last falls below {rising} at {time.at(crossing.step)}"
    return Picture(
        crossing.title,
        Chart([charts.crossing_panel(crossing, metrics, time)], "crossing"),
        f"With {crossing.normalisation}, {verdict}. "
        f"Times that the lines cross: {crossing.crossings}. "
        "Other axes would move a crossing, so the findings rest on landmarks.",
    )


def _signals(glossary: Glossary, time: Timeline) -> Iterator[Block]:
    run, plotter = glossary.run, charts.Plotter(glossary, glossary.run.metrics, time)
    for signal, plots in itertools.groupby(glossary.plots, key=lambda item: item[0]):
        yield Heading(signal.replace("_", " ").capitalize())
        for _, plot in plots:
            blocks = plotter.blocks(signal, plot)
            yield from blocks
            # A built-in plot may be of metrics that do not apply to this task.
            if not blocks and signal != LOG and is_users(run.index.signals[signal]):
                known = sorted({key.metric for key in run.metrics if key.signal == signal})
                yield Paragraph(
                    f"{plot.title} draws {list(plot.metrics)}, but the signal's metrics that can "
                    f"be drawn are {known}. Mend the Plot and replay.",
                    "warning",
                )
        if undrawn := glossary.undrawn(signal):
            yield Paragraph(
                f"Not drawn, but in metrics.csv: {', '.join(undrawn)}. Give the signal `plots` to "
                "choose its figures.",
                "aside",
            )


def _settings(glossary: Glossary) -> Iterator[Block]:
    run = glossary.run
    manifest, arrays = run.manifest, array_names(run)
    yield Heading("Data and settings")
    which = "Every setting" if manifest.trained_here else "Every setting but those of training"
    caveat = f"{which} is listed, also those that do not apply to this data or model."
    yield Bullets([Claim(text) for text in (*_unmeasured(run, glossary.wording), caveat)])
    yield Table(
        "Arrays: read each with trace_analysis.open_run(folder).array(signal, metric)",
        ["signal", "metric", "split", "layer", "dimensions"],
        [[k.signal, k.metric, k.split, k.layer, ", ".join(dims)] for k, dims in arrays.items()],
        folded=True,
        saved=False,
    )
    signals: dict[str, object] = {}
    for name, declared in run.index.signals.items():
        # A folder leaves out some settings that are at their defaults, which never change.
        defaults = catalogue.defaults(name) if declared.built_in else {}
        signals |= {f"{name}.{k}": v for k, v in {**defaults, **declared.settings}.items()}
    versions = manifest.versions | {"data hash": manifest.data_hash}
    for title, values in (("Run", settings_of(run)), ("Signals", signals), ("Versions", versions)):
        rows = [(name, str(value)) for name, value in values.items()]
        yield Table(title, ("name", "value"), rows, folded=True, saved=False)


def _unmeasured(run: StoredRun, wording: Wording) -> Iterator[str]:
    index = run.index
    yield from (f"Skipped {name}: {wording.of(why)}." for name, why in index.skipped.items())
    asked = dict.fromkeys([*run.manifest.signals, *index.declarations, *index.skipped])
    if waiting := [name for name in asked if not (name in index.skipped or run.records(name))]:
        yield f"Asked for, but not measured yet: {listed(waiting)}."
    if others := [name for name in catalogue.stored()["summaries"] if name not in asked]:
        yield f"Built-in signals that were not asked for: {listed(others)}."
