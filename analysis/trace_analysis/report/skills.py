"""Skills in the report: what the first screen says of how each went, and their section."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import ExampleScores, Fate, Findings, Move, SkillFinding, Timed
from trace_analysis.findings.subjects import is_mixed, leaders, principals
from trace_analysis.report import charts, timings, token_types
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
from trace_analysis.report.mechanisms import GAIN_CAPTION
from trace_analysis.report.words import change, listed, measured, number, numbers, plural, some_of
from trace_analysis.store.export import table_file
from trace_analysis.store.results import Key
from trace_data.storage import skills_digest

EXAMPLES_TABLE = "examples_of_skills"  # no table of a document has an underscore in its name
_HEADINGS = {
    "gain": "Gained",
    "peak": "Gained, then lost",
    "loss": "Lost",
    "trough": "Lost, then gained",
    "constant_answer": "One answer",
    "unclear": "No clear change",
}
_COLUMNS = ("skill", "measure", "first", "last", "change", "verdict", "half-way", "by chance")
_NOUNS = {"choices": "questions", "labels": "labelled texts", "text": "texts"}
_MOST_STRIPS, _FEW_STRIPS, _MOST_NAMED, _QUOTED_LETTERS = 8, 4, 3, 160
_QUOTED_IN_ALL, _QUOTED_OF_EACH = 2000, 12  # examples on a page, and the fewest of one skill
_MANY = 0.25  # of a skill's examples
_STRIPS_CAPTION = "Each strip has its own scale."
_FATES = {  # by whether it has options
    True: "An example with options is known where its right option is the likeliest, unless the "
    "model gives only one answer. Learned is known at the end and not at the start. Forgotten is "
    "known at the start, or at the skill's peak, and not at the end. Unsteady is any other change "
    "of mind. Guesses are right too, so even a model that learns nothing has about as many learned "
    "as forgotten.",
    False: "An example with no options is learned if its loss halved, and forgotten if it doubled "
    "since the start or the skill's peak. Improved and worsened are smaller changes, of over 10%. "
    "It is known throughout if its loss stays under 0.69, which is even odds for each token.",
}


def _members(group: SkillFinding, skills: Sequence[SkillFinding]) -> list[SkillFinding]:
    """From the largest gain to the largest loss, with accuracies before losses."""
    own = [one for one in skills if one.name in group.members]
    return sorted(own, key=lambda x: (not x.guessing, x.overall.change * (-1 if x.guessing else 1)))


def _course(found: SkillFinding) -> str:
    """A key of `_HEADINGS`."""
    if found.turn:
        return "peak" if found.turn[0].verdict == "gain" else "trough"
    return found.overall.verdict


def _values(found: SkillFinding, *values: float) -> list[str]:
    if found.guessing:
        return [f"{value:.1%}" for value in values]
    return numbers(values)


def _change(move: Move, is_share: bool) -> str:
    error = move.error or 0
    if is_share:
        return f"{change(round(100 * move.change, 1), 100 * error)} points"
    return change(move.change, error)


def _verb(move: Move) -> str:
    if move.verdict in ("gain", "loss"):
        return "rose" if move.change > 0 else "fell"
    return "went"


def _why_unclear(move: Move) -> str:
    if abs(move.change) <= 2 * (move.error or 0):
        return "which is within the noise of its examples"
    if abs(move.change) <= move.wobble:
        return "which is not clearly more than jitter between checkpoints"
    return "but too few examples changed to rule out luck"


def _what_it_did(found: SkillFinding, time: Timeline) -> str:
    move, is_share = found.overall, bool(found.guessing)
    first, last = _values(found, move.first.value, move.last.value)
    if move.first.step == move.last.step:
        return f"is {last} at {time.at(move.last.step)}"
    by = _change(move, is_share)
    if found.turn:
        there, back = found.turn
        first, top, last = _values(found, move.first.value, there.last.value, move.last.value)
        net = {"gain": "a gain", "loss": "a loss"}.get(move.verdict, "no clear change")
        return (
            f"{_verb(there)} from {first} to {top} at {time.at(there.last.step)}, and then "
            f"{_verb(back)} to {last}. From first to last that is {net} ({by})"
        )
    text = f"{_verb(move)} from {first} to {last} ({by})"
    if move.verdict == "unclear":
        return f"{text}, {_why_unclear(move)}"
    return text


def _flips(found: SkillFinding) -> Iterator[str]:
    """An accuracy stays level where as many examples are lost as are learned."""
    if not found.guessing or found.members or _course(found) != "unclear":
        return
    learned, forgotten = found.fates["learned"], found.fates["forgotten"]
    if learned + forgotten >= _MANY * found.examples:
        yield f"Of its {_size(found)}, {learned:,} became right and {forgotten:,} became wrong."


def _against_guessing(found: SkillFinding, time: Timeline) -> Iterator[str]:
    if (guessing := found.guessing) is None:
        return
    text = f"Chance is {guessing.chance:.1%}"
    if guessing.one_answer is not None and guessing.one_answer > guessing.chance + 0.005:
        text += f", and always giving one answer can score {guessing.one_answer:.1%}"
    yield text + ("." if guessing.beaten else "; it does not end clearly above that.")
    if steps := guessing.constant_at:
        when = (
            f"{plural(time.unit, len(steps))} {some_of(list(map(time.when, steps)), _MOST_NAMED)}"
        )
        if len(steps) == len(time.steps) > 1:
            when = "every checkpoint"
        yield f"At {when} the model gives nearly every example the same answer."
    if found.overall.verdict == "constant_answer" and not found.turn:
        why = "It comes from skills on which the model gives only one answer. " * (not steps)
        yield f"{why}That is neither learning nor forgetting."


def _on_margin(found: SkillFinding) -> str:
    if not (found.margin and found.margin.verdict in ("gain", "loss")):
        return ""
    first, last = numbers([found.margin.first.value, found.margin.last.value])
    by = _change(found.margin, is_share=False)
    return f"The right option's margin {_verb(found.margin)} from {first} to {last} ({by})."


def _of_members(group: SkillFinding, own: Sequence[SkillFinding]) -> Claim:
    """Of those that went one way. The one that moved most is named."""
    most = max(own, key=lambda x: (bool(x.guessing), abs((x.turn or [x.overall])[0].change)))
    moves = most.turn or [most.overall]
    went = " to ".join(_values(most, moves[0].first.value, *(move.last.value for move in moves)))
    count = f"{len(own):,} of the {len(group.members):,} skills of {group.name}"
    text = f"{count}{', led by' if len(own) > 1 else ':'} {most.name} ({went})."
    return Claim(text, [Link("figure", most.overall.key)])


def _size(found: SkillFinding) -> str:
    noun = "example" if found.examples == 1 else _NOUNS.get(found.kind, found.kind)
    size = f"{found.examples:,} {'examples' if ' ' in found.kind else noun}"
    if found.members:
        return f"{len(found.members):,} {plural('skill', len(found.members))}, {size}"
    return size


def _measure(glossary: Glossary, found: SkillFinding, key: Key) -> str:
    return ("mean " if found.members else "") + glossary.metric(key).title


def _when(found: SkillFinding, timed: Timed | None, time: Timeline) -> Iterator[str]:
    for leg in found.turn:
        way = "rise" if leg.change > 0 else "fall"
        yield f"Half of the {way} was done by about {timings.half_way(leg.timing, time)}."
    if timed and timed.timing.changed and not found.turn:
        yield timings.when(timed, time)
    if (move := found.timed_move) is found.margin and move.timing.changed:
        yield _on_margin(found)
        yield f"Half of that was done by about {timings.half_way(move.timing, time)}."


def claims(
    glossary: Glossary, found: SkillFinding, findings: Findings, time: Timeline, is_named: bool
) -> list[Claim]:
    """How it went, and then the tokens that stand out in it."""
    key = found.overall.key
    timed = next((one for one in findings.timings if one.key == key), None)
    measure = _measure(glossary, found, key)
    subject = f"{found.name}: {measure}" if is_named else measure[0].upper() + measure[1:]
    said = [f"{subject} {_what_it_did(found, time)}.", *_when(found, timed, time), *_flips(found)]
    guessing = list(_against_guessing(found, time))
    notes = [] if _on_margin(found) in said else [_on_margin(found)]
    (notes if _is_plainly_known(found) else said).extend(guessing)
    link = timings.link(timed, time) if timed else Link("figure", key)
    told = [Claim(" ".join(said), [link], " ".join(notes).strip())]
    for one in _with_habits(_members(found, findings.skills) or [found])[:_MOST_NAMED]:
        told += token_types.claims(one.tokens, one.name)
    return told


def _is_plainly_known(found: SkillFinding) -> bool:
    """Whether it ends above guessing and never gave one answer, so that chance is small print."""
    return bool(found.guessing and found.guessing.beaten and not found.guessing.constant_at)


def _with_habits(own: Sequence[SkillFinding]) -> list[SkillFinding]:
    """Those whose tokens stand out, by the largest change in one first."""
    sizes = {
        one.name: max(abs(phrase.gain) for phrase in phrases)
        for one in own
        if one.tokens and (phrases := (*one.tokens.gained, *one.tokens.lost))
    }
    return sorted((one for one in own if one.name in sizes), key=lambda one: -sizes[one.name])


def verdict(found: SkillFinding) -> str:
    if found.overall.verdict == "unclear" and not found.turn and found.timed_move.timing.changed:
        return f"{_HEADINGS[found.timed_move.verdict]} in margin only"
    return _HEADINGS[_course(found)]


def _in_brief(found: SkillFinding, time: Timeline) -> str:
    if found.turn:
        return f"{found.name}, turning at {time.at(found.turn[0].last.step)}"
    half = found.timed_move.timing.half
    said = found.name if half is None else f"{found.name}, around {time.at(round(half))}"
    # A completion's loss also falls where the model learns all of it but the words that matter.
    if found.overall.verdict == "gain" and found.tokens and found.tokens.lost:
        said += f", though the loss of “{found.tokens.lost[0].text}” rose"
    return said


def _mixed(glossary: Glossary, folder: SkillFinding) -> Claim:
    move = folder.overall
    went = " to ".join(_values(folder, move.first.value, move.last.value))
    measure = _measure(glossary, folder, move.key)
    text = f"{folder.name}: its {measure} ({went}) hides what its own skills did."
    return Claim(text, [Link("figure", move.key)])


def opening(
    glossary: Glossary, findings: Findings, time: Timeline, featured: Sequence[SkillFinding]
) -> dict[str, list[Claim]]:
    """By how they went. Those that are `featured` have boards, and so are only named."""
    told: dict[str, list[Claim]] = {heading: [] for heading in (*_HEADINGS.values(), "Skills")}
    named = {one.name for one in featured}
    for found in featured:
        told.setdefault(verdict(found), []).append(Claim(f"{_in_brief(found, time)}."))
    for found in leaders(findings.skills):
        has_moved = found.overall.first != found.overall.last
        if is_mixed(found, findings.skills):
            told.setdefault("Mixed", []).append(_mixed(glossary, found))
        elif found.name not in named:
            own = told.setdefault(verdict(found) if has_moved else "Skills", [])
            own += claims(glossary, found, findings, time, is_named=True)
        members = _members(found, findings.skills)
        for course in _HEADINGS if has_moved else ():
            alike = [one for one in members if _course(one) == course]
            if course != "unclear" and any(one.name not in named for one in alike):
                told[_HEADINGS[course]].append(_of_members(found, alike))
    return told


def described(skills: Sequence[SkillFinding]) -> str:
    sizes = [f"{one.name} ({_size(one)})" for one in leaders(skills)]
    return f"The {plural('skill', len(sizes))}: {listed(sizes)}." if sizes else ""


def strip(glossary: Glossary, found: SkillFinding, time: Timeline, move: Move) -> Panel:
    """Of the measure that the `move` is in."""
    metrics, key = glossary.run.metrics, move.key
    title = f"{found.name}: {_measure(glossary, found, key)}"
    lines = [Line(title, metrics[key], key=key)]
    for other in glossary.companions(key, "baseline"):
        lines.append(Line(glossary.metric(other).title, metrics[other], Look(), "reference"))
    shadings = timings.half_ways([leg.timing for leg in found.turn or [move]])
    return Panel("", title, lines, time, shadings=shadings)


def _strips(glossary: Glossary, skills: Sequence[SkillFinding], time: Timeline) -> Picture:
    """A strip for each, and where those are few, for the tokens that stand out most."""
    own, caption = leaders(skills), _STRIPS_CAPTION
    strips = [strip(glossary, found, time, found.overall) for found in own[:_MOST_STRIPS]]
    habits = [
        (rank, one.name, token_types.line(one.tokens, phrase, Look(1)))
        for one in _with_habits(skills)
        if one.tokens
        for rank, phrase in enumerate(one.tokens.gained or one.tokens.lost)
    ]
    for _, name, line in sorted(habits, key=lambda x: x[0])[: max(2, _FEW_STRIPS - len(strips))]:
        strips.append(Panel("", f"{name}: loss of {line.name}", [line], time))
    if len(own) > _MOST_STRIPS:
        caption += f" These are the first {_MOST_STRIPS} skills; the figures below have them all."
    return Picture("The skills over training", Chart(strips, "strips"), caption, "all-skills")


def _how_it_went(glossary: Glossary, found: SkillFinding, time: Timeline) -> list[object]:
    move, series = found.overall, glossary.run.metrics[found.overall.key]
    ends = np.searchsorted(series.steps, [move.first.step, move.last.step])
    return [
        found.name,
        glossary.metric(move.key).title,
        *(charts.cell(series, at) for at in ends),
        measured(move.change, np.nan if move.error is None else move.error),
        verdict(found).lower(),
        time.range_cell(found.main_move.timing.low, found.main_move.timing.high),
        found.guessing.chance if found.guessing else "",
    ]


class OfRun(NamedTuple):
    name: str
    glossary: Glossary
    skills: Sequence[SkillFinding]
    time: Timeline


def compared(runs: Sequence[OfRun]) -> Table:
    rows = [
        [run.name, *_how_it_went(run.glossary, found, run.time)]
        for run in runs
        for found in {x.name: x for x in (*leaders(run.skills), *principals(run.skills))}.values()
    ]
    rows.sort(key=lambda row: str(row[1]))
    return Table("How the skills went in each run", ["run", *_COLUMNS], rows)


def disagreements(runs: Sequence[OfRun]) -> Iterator[Claim]:
    """Of each skill that did not go the same way in all runs."""
    ways: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for run in runs:
        for found in principals(run.skills):
            ways[found.name].setdefault(verdict(found).lower(), []).append(run.name)
    for name, own in ways.items():
        if len(own) > 1:
            each = (f"{way} in {some_of(names, _MOST_NAMED)}" for way, names in own.items())
            yield Claim(f"{name}: {'; '.join(each)}.")


def unlike(runs: Sequence[OfRun]) -> Iterator[str]:
    """A caution, if one name stands for other examples in another run."""
    digests = collections.defaultdict(set)
    for skill in (x.scores.skill for run in runs for x in run.skills if x.scores):
        digests[skill.name].add(skills_digest([skill]))
    if names := [name for name, own in digests.items() if len(own) > 1]:
        yield (
            f"The runs read other examples or tokens for {some_of(names, _MOST_NAMED)}, "
            "so their scores may differ by that alone."
        )


def _tables(
    glossary: Glossary, of: str, skills: Sequence[SkillFinding], time: Timeline
) -> Iterator[Table]:
    rows = [_how_it_went(glossary, found, time) for found in skills]
    is_long = len(rows) > 2 * _MOST_STRIPS
    yield Table(f"How {of} went", _COLUMNS, rows, is_long)
    has_partial = any(x.fates["improved"] or x.fates["worsened"] for x in skills)
    fates = [x for x in skills[0].fates if has_partial or x not in ("improved", "worsened")]
    counts = [[found.name, *(found.fates[fate] for fate in fates)] for found in skills]
    yield Table(f"The fates of the examples of {of}", ["skill", *fates], counts, is_long)


def _shortened(text: str) -> str:
    """A prompt ends with what is asked, and an answer often with its result."""
    half = _QUOTED_LETTERS // 2
    return text if len(text) <= _QUOTED_LETTERS else f"{text[:half]} … {text[-half:]}"


def _quoted(found: SkillFinding, scored: ExampleScores, fate: Fate) -> Iterator[list[str]]:
    """Those that moved most, or of the never learned, those that end worst."""
    scores = scored.scores[~np.isin(scored.steps, found.undefined_at)]
    own, sign = np.flatnonzero(scored.fates == fate), 1 if scored.skill.chance else -1
    good = sign * np.nan_to_num(scores).astype(float)
    gain, fall = good[-1] - good[0], good.max(0) - good[-1]
    sizes = {"learned": gain, "improved": gain, "worsened": -gain, "forgotten": fall}
    for index in own[np.argsort(-sizes.get(fate, -good[-1])[own], kind="stable")]:
        best = good[:, index].argmax() if fate == "forgotten" else 0
        shown = scores[sorted({0, best, len(scores) - 1}), index]
        place, prompt, options, right = scored.skill.examples[index]
        wrong = " | ".join([*options[:right], *options[right + 1 :]])
        texts = map(_shortened, (prompt, options[right], wrong))
        yield [
            fate,
            f"{place}",
            *texts,
            "\N{NO-BREAK SPACE}→\N{NO-BREAK SPACE}".join(map(number, shown)),
        ]


def _examples(found: SkillFinding, scored: ExampleScores, most: int) -> Table:
    """The fates take turns. Columns that are empty, as minimal pairs' prompts are, are left out."""
    turns = itertools.zip_longest(*(_quoted(found, scored, fate) for fate in found.fates))
    rows = list(itertools.islice(filter(None, itertools.chain.from_iterable(turns)), most))
    header = ["fate", "record", "prompt", "right answer", "wrong options", scored.score]
    kept = [at for at in range(len(header)) if any(str(row[at]) for row in rows)]
    header, *rows = ([row[at] for at in kept] for row in (header, *rows))
    which = "Every example" if len(rows) == len(scored.fates) else "Some examples"
    whole = table_file(EXAMPLES_TABLE)
    return Table(f"{which} of {found.name}", header, rows, saved=False, file=whole)


def _details(
    found: SkillFinding, time: Timeline, quoted: int, with_figure: bool
) -> Iterator[Block]:
    if with_figure:
        yield from token_types.blocks(found.tokens, found.name, time)
    elif found.tokens:
        yield token_types.table(found.tokens, found.name)
    if found.passages:
        title = f"Examples of {found.name}, with each token coloured by its change"
        anchor = f"skill-tokens-{found.name.encode().hex()}"
        yield Passages(title, GAIN_CAPTION, "Record", found.passages, True, anchor)
    if found.scores and found.overall.first != found.overall.last:
        yield _examples(found, found.scores, quoted)
    if found.scores and (notes := found.scores.skill.notes):
        yield Paragraph(f"How {found.name} was read. {' '.join(notes)}", "aside")


def section(glossary: Glossary, skills: Sequence[SkillFinding], time: Timeline) -> Iterator[Block]:
    if not skills:
        return
    own, quoted = leaders(skills), max(_QUOTED_OF_EACH, _QUOTED_IN_ALL // len(skills))
    yield Heading("What was learned and forgotten", in_notebook=True)
    if len(time.steps) > 1:
        yield _strips(glossary, skills, time)
    yield from _tables(glossary, "the skills", own, time)
    meanings = [_FATES[x] for x in dict.fromkeys(bool(one.guessing) for one in skills)]
    where = f"tables/{EXAMPLES_TABLE}.csv has every example, as does run.examples(name) in Python."
    errors = "The error of a change is paired over the examples."
    yield Paragraph(" ".join([errors, *meanings, where]), "aside")
    for found in own:
        if not (members := _members(found, skills)):
            yield from _details(found, time, quoted, with_figure=True)
            continue
        yield from _tables(glossary, f"each skill of {found.name}", members, time)
        drawn = [one.name for one in _with_habits(members)[:_MOST_NAMED]]
        folds = [Fold(x.name, list(_details(x, time, quoted, x.name in drawn))) for x in members]
        yield Fold(f"Examples of each skill of {found.name}", folds)
