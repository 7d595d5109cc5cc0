"""Which training examples taught a skill, as `attribution/influence.py` has found and stored it.

A positive score means that training on the example improved the skill's score. One of 1 improved it
as much as training on one of the skill's own examples would have, or one token where it is a loss.
"""

import dataclasses
from typing import Any, Literal

from trace_analysis.findings.records import Passage, Token
from trace_analysis.store.explained import Explained
from trace_analysis.store.files import read_json, write_json
from trace_analysis.store.schemas import parse

Verdict = Literal["few", "all", "none", "unclear"]
_FILE = "examples.json"


@dataclasses.dataclass(frozen=True)
class Ranked:
    index: int  # the record's place in its file, from 0
    score: float
    culprit: bool


@dataclasses.dataclass(frozen=True)
class Total:
    """Of the examples that have one value in a column."""

    column: str
    value: str
    examples: int
    score: float  # their sum
    culprits: int


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Between two rankings that each have a part of the evidence."""

    top: int  # examples at the culprits' end of each
    shared: int  # of those
    correlation: float | None  # Spearman's, over all the examples or a random sample
    examples: int  # that were ranked


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFinding:
    """The culprits are the most helpful examples, or the most harmful if the skill got worse."""

    skill: str
    improved: bool
    data: str  # its name
    digest: str
    verdict: Verdict
    culprits: tuple[int, ...]  # places, the strongest first. Empty unless the verdict is "few"
    records: int
    ranked: int  # those that have a loss and a finite score
    pushing: int  # those of them that pushed the skill the way that it went
    culprits_mean: float | None
    others_mean: float
    steps: tuple[int, ...]  # of the checkpoints that were read
    has_moments: bool  # Adam's were saved for all of them, and none had to be estimated
    across_halves: Agreement | None  # of the skill's examples
    across_checkpoints: Agreement | None
    totals: tuple[Total, ...]
    undefined: tuple[int, ...]  # the places of those whose score is not finite
    table: str  # the path of the CSV file of all scores, within the run folder
    notes: tuple[str, ...]  # on how the data were read
    rows: tuple[Ranked, ...] = dataclasses.field(repr=False)  # both ends, the most helpful first
    # A token's `losses` are its part in the score, and 0.
    helpful: tuple[Passage, ...] = dataclasses.field(repr=False)
    harmful: tuple[Passage, ...] = dataclasses.field(repr=False)


def keep_finding(explained: Explained, finding: DataFinding | None) -> None:
    """In place of any other. None leaves none."""
    if finding is None:
        (explained.path / _FILE).unlink(missing_ok=True)
    else:
        write_json(explained.path / _FILE, dataclasses.asdict(finding))


def _passage(example: int, reason: str, tokens: list[dict[str, Any]]) -> Passage:
    read = (Token(x["text"], x["losses"] and tuple(x["losses"])) for x in tokens)
    return Passage(example, reason, tuple(read))


def data_finding(explained: Explained) -> DataFinding | None:
    """For the data that were last asked about, once every example has its score."""
    if not (stored := read_json(explained.path / _FILE)):
        return None
    records: dict[str, Any] = {"rows": Ranked, "totals": Total}
    records |= {"helpful": _passage, "harmful": _passage}
    for name, value in stored.items():
        if isinstance(value, list):
            stored[name] = tuple(records[name](**x) if name in records else x for x in value)
        elif isinstance(value, dict):
            stored[name] = Agreement(**value)
    return parse(DataFinding, stored, explained.path / _FILE)
