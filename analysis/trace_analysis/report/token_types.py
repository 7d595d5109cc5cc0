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
from trace_analysis.report.words import change, listed, measured, number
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


def _named(phrases: Sequence[Phrase]) -> str:
    return listed(
        [
            f"“{x.text}” ({number(x.loss[0])} to {number(x.loss[-1])}: {change(-x.gain, x.error)})"
            for x in phrases[:_MOST_NAMED]
        ]
    )


def claims(found: TokenTypes | None, where: str) -> Iterator[Claim]:
    """One, if any stand out."""
    if found is None:
        return
    said = [
        f"{verb} most for {_named(phrases)}."
        for verb, phrases in (("fell", found.gained), ("rose", found.lost))
        if phrases
    ]
    if said:
        text = f"Of the tokens in {where}, the loss " + " It ".join(said)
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
    header = ["text", "tokens in all", "examples", "first loss", "last loss", "change"]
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
