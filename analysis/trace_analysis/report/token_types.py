"""The kinds of token that gained and lost most: a sentence, a figure and a table."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings.records import Phrase, TokenTypes
from trace_analysis.report.document import (
    Block,
    Chart,
    Claim,
    Line,
    Link,
    Look,
    Panel,
    Picture,
    Table,
    Timeline,
)
from trace_analysis.report.words import listed, measured, number
from trace_analysis.store.results import Series

_MOST_NAMED, _MOST_DRAWN = 4, 4
_CAPTION = (
    "Each is a type of token, or a few in a row, that moved clearly further than the others. "
    "{compared:,} were common enough to compare, and the test allows for that many."
)


def line(found: TokenTypes, phrase: Phrase, look: Look) -> Line:
    series = Series(np.array(found.steps), np.array(phrase.loss), np.array(phrase.errors), {})
    return Line(f"“{phrase.text}”" if phrase.text else "all tokens", series, look)


def _title(where: str) -> str:
    return f"Tokens that gained and lost most in {where}"


def _went(phrase: Phrase) -> str:
    return f"{number(phrase.loss[0])} to {number(phrase.loss[-1])}"


def _named(phrases: Sequence[Phrase], of: int) -> str:
    first, *others = phrases[:_MOST_NAMED]
    change = f"a change of {measured(-first.gain, first.error)}"
    change += f", in {first.examples:,} of {of:,} examples"
    rest = [f"“{phrase.text}” ({_went(phrase)})" for phrase in others]
    return listed([f"“{first.text}” (loss {_went(first)}; {change})", *rest])


def claims(found: TokenTypes | None, where: str) -> Iterator[Claim]:
    """One, if any stand out."""
    if found is None:
        return
    said = [
        f"{verb} most: {_named(phrases, found.overall.examples)}."
        for verb, phrases in (("gained", found.gained), ("lost", found.lost))
        if phrases
    ]
    if said:
        text = f"In {where}, the tokens that " + " Those that ".join(said)
        yield Claim(text, [Link("figure", to=_title(where))])


def table(found: TokenTypes, where: str) -> Table:
    rows = [
        [
            text,
            phrase.tokens,
            phrase.examples,
            *(measured(phrase.loss[at], phrase.errors[at]) for at in (0, -1)),
            measured(-phrase.gain, phrase.error),
        ]
        for text, phrase in (
            *((f"“{phrase.text}”", phrase) for phrase in (*found.gained, *found.lost)),
            ("all tokens", found.overall),
        )
    ]
    header = ["text", "tokens", "examples", "first loss", "last loss", "change"]
    return Table(f"Types of token in {where}", header, rows if len(rows) > 1 else [])


def blocks(found: TokenTypes | None, where: str, time: Timeline) -> Iterator[Block]:
    if found is None or not (found.gained or found.lost):
        return
    drawn = [*found.gained[:_MOST_DRAWN], *found.lost[:_MOST_DRAWN]]
    lines = [line(found, phrase, Look(index)) for index, phrase in enumerate(drawn)]
    lines.append(line(found, found.overall, Look())._replace(role="reference"))
    chart = Chart([Panel("", "Loss of a token", lines, time)])
    yield Picture(_title(where), chart, _CAPTION.format(compared=found.compared))
    yield table(found, where)
