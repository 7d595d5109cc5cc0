"""The four questions about each skill, side by side: when, what inside, which parts, which data."""

import shlex
from collections.abc import Iterator, Sequence

from trace_analysis.findings.answers import Answer
from trace_analysis.findings.inside import measures_of, moved_across
from trace_analysis.findings.records import Findings, Inside, SkillFinding
from trace_analysis.findings.subjects import principals, span_of_loss
from trace_analysis.report import answers, confirmation, examples, parts, skills, timings
from trace_analysis.report.document import (
    Block,
    Board,
    Chart,
    Claim,
    Line,
    Link,
    Panel,
    Paragraph,
    Picture,
    Shading,
    Tile,
    Timeline,
)
from trace_analysis.report.sentences import Narrator, from_to
from trace_analysis.report.words import some_of
from trace_analysis.store.schemas import FROM_PYTHON
from trace_analysis.store.stored_run import StoredRun

WHEN, INSIDE, PARTS, DATA = "When", "What changed inside", "Which parts", "Which data"
_MOST_UNEXPLAINED, _MOST_NAMED = 6, 3
_HOW_TO_READ = (
    "An error after ± and a band are one standard error over the examples. A dashed line is a "
    "baseline, such as chance. Shading is the 95% interval of the skill's half-way point. What "
    "changed inside only coincides with it: undoing weights and training again are tests. A twin "
    "is trained again on every example. Forks test the examples together, and not each."
)


def featured(findings: Findings) -> list[SkillFinding]:
    """Those that get a board, in order of time: all that were explained, and a few that changed."""
    explained = {x.skill for x in findings.explained if x.subject.is_skill}
    moved = [x for x in principals(findings.skills) if x.timed_move.timing.changed]
    others = [one.name for one in moved if one.name not in explained][:_MOST_UNEXPLAINED]
    chosen = (one for one in findings.skills if one.name in {*explained, *others})
    return sorted(chosen, key=lambda one: one.timed_move.timing.half or 0)


def _small(name: str, panel: Panel) -> Picture:
    """The timeline has the occasions, which would crowd so small a chart."""
    bare = panel._replace(time=panel.time._replace(occasions=()))
    return Picture("", Chart([bare]), name=f"small-{name}")


def _when(found: SkillFinding, findings: Findings, narrator: Narrator) -> Tile:
    glossary, time = narrator.glossary, narrator.time
    panel = skills.strip(glossary, found, time, found.timed_move)
    panel = panel._replace(y_label=glossary.metric(found.timed_move.key).title.capitalize())
    return Tile(
        WHEN,
        skills.claims(glossary, found, findings, time, is_named=False),
        *timings.sureness(found.timed_move.timing),
        _small(f"{found.name}-when", panel),
    )


def _moved(lead: Inside, alike: Sequence[Inside], time: Timeline) -> str:
    measure = lead.title
    if label := lead.key.label:
        measure = f"{measure.removesuffix(f': {label}')} in {label}"
    verb = "rose" if lead.end > lead.start else "fell"
    text = f"{measure} {verb} {from_to(lead.start, lead.end)} between "
    text += time.span(lead.before, lead.after)
    if alike:
        text += f", and also in {some_of([one.key.label for one in alike], _MOST_NAMED)}"
    return f"{text}."


def _inside(
    name: str, moves: Sequence[Inside], shadings: Sequence[Shading], narrator: Narrator
) -> Tile:
    """It tells of the first measure, and names the heads or labels that moved likewise.

    If none moved with the skill, it tells of what moved most over the whole run.
    """
    glossary, time = narrator.glossary, narrator.time
    claims, sureness = [], "coincides"
    if not moves:
        titles = [glossary.watched[key] for key in measures_of(glossary, name)]
        if not titles:
            return Tile(INSIDE, [], "not measured")
        text = f"None of {len(titles):,} measures clearly moved with it."
        if len(titles) == 1:
            text = f"{titles[0]}, the only measure, did not clearly move with it."
        claims, sureness = [Claim(text)], "none found"
        if not (moves := moved_across(glossary, (time.steps[0], time.steps[-1]), name)):
            return Tile(INSIDE, claims, sureness)
    lead, *others = moves
    way = lead.end > lead.start
    alike = [x for x in others if x.key[:4] == lead.key[:4] and (x.end > x.start) == way]
    note = narrator.definition("That", lead.key) + narrator.on_heads(lead.key)
    if rest := [one.title for one in others if one not in alike]:
        note += f" Also moving: {some_of(rest, 2)}."
    text = ("Over the whole run: " if claims else "") + _moved(lead, alike, time)
    link = Link("figure", lead.key, time.in_units(lead.before, lead.after))
    line = Line(lead.title, glossary.run.metrics[lead.key], key=lead.key)
    picture = _small(f"{name}-inside", Panel("", lead.title, [line], time, shadings=shadings))
    return Tile(INSIDE, [*claims, Claim(text, [link], note.strip())], sureness, picture=picture)


def _parts(answer: Answer | None, narrator: Narrator, note: str) -> Tile:
    if answer is None or answer.parts is None:
        return Tile(PARTS, [], "not asked")
    link = Link("evidence", to=answers.titles(answer, narrator.time)["parts"])
    claim = Claim(parts.sentence(answer.parts), [link], note)
    return Tile(PARTS, [claim], *parts.sureness(answer.parts), bars=parts.bars(answer.parts))


def _data(answer: Answer | None, narrator: Narrator, note: str) -> Tile:
    if answer is None or answer.data is None:
        return Tile(DATA, [], "not asked")
    said = answers.sentences(answer, narrator.glossary.run)
    titles = answers.titles(answer, narrator.time)
    note = f"{note} {examples.quoted(answer.data)}".strip()
    claims = [Claim(examples.in_brief(answer.data), [Link("examples", to=titles["data"])], note)]
    if not answer.data.culprits:
        return Tile(DATA, claims, "no culprits", bars=examples.bars(answer.data))
    links = [Link("forks", to=titles["forks"])] if "forks" in titles else []
    claims.append(Claim(said["forks"], links))
    verdict, picture = answer.confirmation.verdict if answer.confirmation else "unconfirmed", None
    if answer.confirmation and (panel := confirmation.panel(answer.confirmation, narrator.time)):
        picture = _small(f"{answer.skill}-forks", panel)
    sureness = verdict if verdict == "unconfirmed" else f"{verdict} by forks"
    return Tile(DATA, claims, sureness, verdict == "confirmed", picture, examples.bars(answer.data))


def _explained(answer: Answer | None, narrator: Narrator, is_told: bool = False) -> list[Tile]:
    """Unless the change that was explained `is_told` already, the first tile says which it is."""
    which = (
        ""
        if is_told or not answer
        else answers.in_brief(answer, narrator.glossary.run, narrator.time)
    )
    has_parts = answer and answer.parts
    return [_parts(answer, narrator, which), _data(answer, narrator, "" if has_parts else which)]


def _is_of(answer: Answer, found: SkillFinding) -> bool:
    """Whether it explains the skill's own change, and not another that the user chose."""
    move = found.timed_move
    if not (answer.subject.is_skill and answer.skill == found.name and move.timing.half):
        return False
    is_same_way = answer.subject.improved == (move.verdict == "gain")
    return is_same_way and answer.before <= move.timing.half <= answer.after


def _inside_skill(found: SkillFinding, findings: Findings, narrator: Narrator) -> Tile:
    """The findings hold only the principals' moves, and any other skill may be explained too."""
    timing = found.timed_move.timing
    if not timing.span:
        return Tile(INSIDE, [], "no change to go with")
    if any(found is one for one in principals(findings.skills)):
        moves = [one for one in findings.inside if one.skill == found.name]
    else:
        moves = moved_across(narrator.glossary, timing.span, found.name)
    return _inside(found.name, moves, timings.half_ways([timing]), narrator)


def _of_skill(
    found: SkillFinding, answer: Answer | None, findings: Findings, narrator: Narrator
) -> Board:
    when, inside = _when(found, findings, narrator), _inside_skill(found, findings, narrator)
    explained = _explained(answer, narrator)
    if not answer and any(one.skill == found.name for one in findings.explained):
        # A report holds the span that was last asked about.
        explained = [tile._replace(sureness="another span is below") for tile in explained]
    return Board(found.name, skills.verdict(found), [when, inside, *explained])


def _is_wobble(answer: Answer, findings: Findings) -> bool:
    """Whether the change is no larger than its series' own, from checkpoint to checkpoint."""
    moves = (x for one in findings.skills for x in (one.overall, one.margin) if x)
    wobble = next((move.wobble for move in moves if move.key == answer.subject.key), 0)
    return bool(answer.parts and abs(answer.parts.change) <= wobble)


def _of_span(answer: Answer, findings: Findings, narrator: Narrator) -> Board:
    """Of a transition in the loss, or of two checkpoints that the user chose."""
    glossary, time, key = narrator.glossary, narrator.time, answer.subject.key
    span, skill = (answer.before, answer.after), answer.skill if answer.subject.is_skill else ""
    shadings = [Shading(*span, "phase")]
    line = Line(key.metric, glossary.run.metrics[key], key=key)
    link = Link("figure", key, time.in_units(*span))
    claim = Claim(answers.sentences(answer, glossary.run)["when"], [link])
    picture = _small(f"{answer.skill}-when", Panel("", key.metric, [line], time, shadings=shadings))
    sureness = "within its jitter" if _is_wobble(answer, findings) else ""
    when = Tile(WHEN, [claim], sureness, picture=picture)
    inside = _inside(skill, moved_across(glossary, span, skill), shadings, narrator)
    tiles = [when, inside, *_explained(answer, narrator, is_told=True)]
    return Board(skill or "The loss", f"between {time.span(*span)}", tiles)


def _boards(findings: Findings, narrator: Narrator) -> Iterator[Board]:
    left = list(findings.explained)
    for found in featured(findings):
        answer = next((one for one in left if _is_of(one, found)), None)
        left = [one for one in left if one is not answer]
        yield _of_skill(found, answer, findings, narrator)
    yield from (_of_span(answer, findings, narrator) for answer in left)


def blocks(findings: Findings, narrator: Narrator) -> list[Block]:
    """A question that no board can answer is left out, and `next_steps` says how to ask it."""
    boards = list(_boards(findings, narrator))
    asked = {tile.question for board in boards for tile in board.tiles if tile.claims}
    boards = [
        x._replace(tiles=[tile for tile in x.tiles if tile.question in asked]) for x in boards
    ]
    return [*boards, Paragraph(_HOW_TO_READ, "aside")] if boards else []


def _has_change(findings: Findings, run: StoredRun) -> bool:
    if findings.skills:
        return any(one.timed_move.timing.changed for one in findings.skills)
    return span_of_loss(run, findings) is not None


def next_steps(findings: Findings, narrator: Narrator) -> Iterator[Claim]:
    """How to ask the questions that have no answer yet."""
    glossary, run = narrator.glossary, narrator.glossary.run
    config, folder = run.manifest.config, shlex.quote(str(run.folder.path))
    if not run.index.weights or run.manifest.parent or not _has_change(findings, run):
        return
    is_command = config and not str(config.get("model")).startswith(FROM_PYTHON)
    if findings.skills and not glossary.with_role("attention") and not findings.inside:
        command = 'trace_analysis.analyse(..., signals=["heads", "dimension"])'
        if is_command:
            command = f"trace-jax run --out={folder} --signals=heads,dimension"
        yield Claim("To see more of what changed inside:", command=command)
    answered = [answer for answer in findings.explained if answer.data]
    moved = [one for one in featured(findings) if one.timed_move.timing.changed]
    left = [one.name for one in moved if not any(_is_of(answer, one) for answer in answered)]
    if left or not answered:
        data = "train" if run.manifest.trained_here else "YOUR_TRAINING_FILE"
        command = f'trace_experiments.explain(..., data="{data}")'
        if is_command:
            which = shlex.quote(f"--skill={','.join(left)}") + " " if answered else ""
            command = f"trace-jax explain {folder} {which}--data={data}"
        subject = some_of(left, _MOST_NAMED) if left else "the change"
        yield Claim(f"To find the parts and the examples behind {subject}:", command=command)
