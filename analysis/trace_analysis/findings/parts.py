"""Which parts carry a change: their shares, their grafts, and a group that undoes it.

Every error is one standard error over the examples, and None where there is only one example.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from trace_analysis.store.explained import Explained
from trace_analysis.store.files import read_json, write_json
from trace_analysis.store.schemas import parse

TOLERANCE = 0.02  # how far from 1 the shares may sum
REMOVED, OVERSHOOT = 0.8, 1.5  # of the change; undoing more than the second is breaking the model
# A group takes back too little, or far more than was gained. Or else it undoes the change, and
# moves other skills too, or none of them, or there are no others.
GroupVerdict = Literal["partial", "breaks", "shared", "specific", "undoes"]


@dataclasses.dataclass(frozen=True)
class PartRow:
    """Each measure is a fraction of the change. It is None if that was not measured."""

    part: str
    # "block", "head" (of attention), "key_value", "layer", "component" (such as the `embedding`, or
    # the `head` that gives the logits), or "state" for what is not a parameter.
    kind: str
    within: str  # the row that holds this one. The rows that are within none sum to 1
    parameters: int
    moved: bool
    share: float | None
    share_error: float | None
    necessity: float | None
    necessity_error: float | None
    sufficiency: float | None
    sufficiency_error: float | None


@dataclasses.dataclass(frozen=True)
class Undoing:
    """What the old weights of the first `count` parts of an order take back."""

    count: int
    undone: float | None
    error: float | None


@dataclasses.dataclass(frozen=True)
class SideEffect:
    """Another skill's score, for which higher is better, under the group's old weights."""

    skill: str
    metric: str
    examples: int
    before: float
    after: float
    change: float | None  # from `after`
    error: float | None
    clear: bool  # with a 5% chance of any false one among the skills
    harmed: bool  # clearly worse than at both ends of the span


@dataclasses.dataclass(frozen=True)
class Group:
    """The smallest that was found whose old weights undo the change."""

    parts: Sequence[str]
    parameters: int
    share: float | None
    share_error: float | None
    chosen_on: int  # examples
    scored_on: int  # others; 0 if there is only one example, which then does for both
    undone: float | None
    error: float | None
    order: Sequence[str]  # its parts, and then the others by their shares
    curve: Sequence[Undoing]
    side_effects: Sequence[SideEffect]
    verdict: GroupVerdict


@dataclasses.dataclass(frozen=True)
class PartsFinding:
    skill: str
    before: int  # steps
    after: int
    metric: str  # the score is the "margin", or minus the "loss"
    examples: int  # that were scored
    of_examples: int  # that the skill has
    start: float  # the score at `before`
    change: float
    change_error: float | None
    changed: bool  # beyond its error. If not, there is nothing more
    total: float | None = None  # of the shares
    converged: bool = False  # that is 1, within `TOLERANCE`
    points: int = 0  # of the quadrature
    tied: bool = False  # the `embedding` is the head too
    rows: Sequence[PartRow] = ()  # largest share first
    joined: Sequence[PartRow] = ()  # layers and components, which each hold several rows
    group: Group | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)


def _path(explained: Explained) -> Path:
    return explained.path / "parts.json"


def keep(explained: Explained, finding: PartsFinding) -> None:
    write_json(_path(explained), dataclasses.asdict(finding))


def parts_finding(explained: Explained) -> PartsFinding | None:
    """None until the parts have been measured."""
    path = _path(explained)
    if not (stored := read_json(path)):
        return None

    def with_lists(content: dict[str, Any], **schemas: type) -> dict[str, Any]:
        return content | {
            name: [parse(schema, one, path) for one in content.get(name, ())]
            for name, schema in schemas.items()
        }

    if group := stored.get("group"):
        group = with_lists(group, curve=Undoing, side_effects=SideEffect)
        stored["group"] = parse(Group, group, path)
    return parse(PartsFinding, with_lists(stored, rows=PartRow, joined=PartRow), path)
