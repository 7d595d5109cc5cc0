"""What was found in a run, as typed records. All times are in steps."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trace_analysis.findings.landmarks.search import Cause, Kind
from trace_analysis.findings.timing import Timing
from trace_analysis.signals.display import Metric
from trace_analysis.store.results import Key, Series
from trace_data import Skill

if TYPE_CHECKING:
    from trace_analysis.findings.answers import Answer
    from trace_analysis.findings.outcomes import ForkOutcome

LEVEL_CHANGES = ("transition", "setback")  # the kinds of landmark that go from one level to another


@dataclasses.dataclass(frozen=True)
class Point:
    step: int
    value: float


def point_at(series: Series, step: int) -> Point | None:
    """None unless it has a finite value there."""
    at = np.flatnonzero((series.steps == step) & np.isfinite(series.values))
    return Point(step, float(series.values[at[0]])) if len(at) else None


@dataclasses.dataclass(frozen=True)
class Occasion:
    """Something dull that can make a landmark."""

    cause: Cause
    step: int
    what: str  # as in "the warm-up ends"


@dataclasses.dataclass(frozen=True)
class Change:
    """A landmark, which lies between the steps `before` and `after`."""

    kind: Kind
    before: int
    after: int
    size: float
    score: float  # in standard errors
    p_value: float  # within its own series
    course: tuple[Point, ...]  # where it sets out, where it turns if it does, and where it ends
    flagged: bool  # one of those values has a note
    occasion: Occasion | None = None

    @property
    def cause(self) -> Cause | None:
        return self.occasion.cause if self.occasion else None


@dataclasses.dataclass(frozen=True)
class Watched:
    """A series that was searched for landmarks."""

    title: str
    key: Key
    points: int  # that have a value
    landmarks: tuple[Change, ...] = ()
    # These pass as the only series tested, but not among all that the report watches.
    candidates: tuple[Change, ...] = ()
    late: tuple[Point, ...] = ()  # the last two values, if the last alone has moved
    restates_loss: float | None = None  # if it does, the share of its variance that the loss gives

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(found for found in self.landmarks if found.kind in LEVEL_CHANGES)

    @property
    def every(self) -> tuple[Change, ...]:
        return *self.landmarks, *self.candidates


@dataclasses.dataclass(frozen=True)
class Timed:
    """When a watched series changed, from its start to its end."""

    title: str
    key: Key
    timing: Timing
    cause: Cause | None  # of most of the change
    turns: bool  # it has a landmark that goes the other way, or legs
    legs: tuple[Timing, ...] = ()  # its gain and then its decline, if it had both and stayed worse

    @property
    def moves(self) -> tuple[Timing, ...]:
        """Those to tell: its legs, or else its net change."""
        return self.legs or (self.timing,)


@dataclasses.dataclass(frozen=True)
class Inside:
    """A measure of the model's inside that clearly moved while a skill did."""

    skill: str
    title: str
    key: Key
    before: int  # the steps around those in which the skill went from a tenth to nine tenths
    after: int
    start: float  # the measure at those
    end: float
    half: float  # the step at which it had first gone half of that way


@dataclasses.dataclass(frozen=True)
class Order:
    """Two skills. The first was half done sooner, by the best estimate."""

    first: str
    second: str
    confidence: float
    first_key: Key
    second_key: Key
    gains: tuple[bool, bool]  # whether it was a gain that each was half way through, or a loss


# The gravest first. "late" is a move of the last point alone, which may prove to be a spike.
TroubleKind = Literal[
    "went_back",
    "nan",
    "divergence",
    "setback",
    "overfitting",
    "forgetting",
    "burst",
    "spike",
    "late",
]


@dataclasses.dataclass(frozen=True)
class Trouble:
    """Something that went wrong in one series, between the steps `before` and `after`."""

    kind: TroubleKind
    title: str  # of the series
    key: Key
    before: int
    after: int
    start: Point | None  # the value that it set out from, if it had one
    worst: Point  # the top of a spike or a jump, the end of a decline, or the first undefined value
    last: Point | None = None  # the series' last value, if it had not recovered by then
    recovered: int | None = None  # the step by which it had
    count: int = 1  # of spikes, or of undefined values
    error: float | None = None  # over the examples, of the change from `start` to `last`
    occasion: Occasion | None = None

    @property
    def cause(self) -> Cause | None:
        return self.occasion.cause if self.occasion else None


@dataclasses.dataclass(frozen=True)
class Curve:
    key: Key
    noun: str  # for a sentence
    label: str  # for an axis


@dataclasses.dataclass(frozen=True)
class Crossing:
    """Where one series last falls below another, if it then stays there."""

    falling: Curve
    rising: Curve
    step: float | None
    crossings: int
    normalisation: str

    @property
    def title(self) -> str:
        return f"{self.falling.noun.capitalize()} and {self.rising.noun}"


@dataclasses.dataclass(frozen=True)
class Course:
    """How a series that should fall went. `lowest` is given if it ended clearly above that."""

    title: str
    first: Point
    last: Point
    lowest: Point | None


@dataclasses.dataclass(frozen=True)
class Baseline:
    name: str
    value: float


@dataclasses.dataclass(frozen=True)
class Moment:
    """A transition in performance, or the rise to a stage, between two steps."""

    title: str
    key: Key
    before: int
    after: int
    stage: str = ""


# Of the model. "needs" is what ablation shows, and "own" is a metric that has no role.
Subject = Literal["outputs", "inside", "needs", "own"]


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A confirmed landmark, or the rise to a stage, with the values that it is to be judged by."""

    title: str  # of the series, or the name of the stage
    key: Key
    subject: Subject
    kind: Kind | Literal["stage"]
    before: int
    after: int
    course: tuple[Point, ...]
    p_value: float | None  # a stage is a threshold, and has no test
    flagged: bool
    first: Point  # the series' first value
    baselines: tuple[Baseline, ...]  # such as chance, where the course ends or turns
    only_returns: bool = False  # it moves back towards its first value, and not clearly past it
    restates_loss: bool = False
    recovers: bool = False  # a gain that only makes up for what had been lost
    occasion: Occasion | None = None

    @property
    def move(self) -> float:
        return self.course[1].value - self.course[0].value

    @property
    def is_internal(self) -> bool:
        return self.subject in ("inside", "needs")

    def is_of(self, moment: Moment) -> bool:
        is_same_kind = self.title == moment.stage if moment.stage else self.kind in LEVEL_CHANGES
        ours, theirs = ((x.key, x.before, x.after) for x in (self, moment))
        return is_same_kind and ours == theirs


@dataclasses.dataclass(frozen=True)
class Phase:
    """Landmarks that fall together. Its span is that of the first, which says most."""

    before: int
    after: int
    evidence: tuple[Evidence, ...]
    scores: tuple[Course, ...]  # the validation loss and accuracy across it, untested


@dataclasses.dataclass(frozen=True)
class Shift:
    """The change in one measure of a part, across a moment."""

    key: Key
    declared: Metric
    start: float
    end: float
    error: float  # of the change
    clear: bool  # beyond the error of the examples and the series' own jitter

    @property
    def metric(self) -> str:
        return self.key.metric

    @property
    def size(self) -> float:
        return abs(self.end - self.start)

    @property
    def is_cost(self) -> bool:
        return self.declared.role == "ablation"


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A head or a block: how its attention changed, and how much the model needs it.

    `strength` is its largest change in an attention score, and so is 0 for a block. Ablation costs
    are kept apart from it, since a part that training never touched can come to be needed.
    """

    part: str
    strength: float
    shifts: tuple[Shift, ...]
    leads: bool = False  # in the change of its attention
    role: str = ""  # the score that now describes it, if one came to
    fed_by: tuple[str, ...] = ()  # heads without which that score falls, by most first
    holds_role: bool = False  # some score describes it at the end, since whenever
    needed: bool = False  # at the end, its ablation cost stands out
    change_in_need: float = 0.0  # that of its ablation cost, as a share of that of the loss

    @property
    def score(self) -> Shift | None:
        """Its largest clear change in an attention score."""
        clear = (shift for shift in self.shifts if shift.clear and not shift.is_cost)
        return max(clear, key=lambda shift: shift.size, default=None)

    @property
    def cost(self) -> Shift | None:
        return next((shift for shift in self.shifts if shift.is_cost), None)

    @property
    def role_score(self) -> Shift | None:
        """The change in the score that `role` names."""
        return next((shift for shift in self.shifts if shift.metric == self.role), None)


@dataclasses.dataclass(frozen=True)
class Example:
    """One token, with its loss at the two ends of a span."""

    context: str
    target: str
    start: float
    end: float
    example: int  # its row and column in the validation split
    column: int


@dataclasses.dataclass(frozen=True)
class Token:
    text: str
    losses: tuple[float, float] | None  # at the two ends of a span, if it is scored


@dataclasses.dataclass(frozen=True)
class Passage:
    """A stretch of an example."""

    example: int
    reason: str  # that it is shown, such as "drawn at random"
    tokens: tuple[Token, ...]


@dataclasses.dataclass(frozen=True)
class Phrase:
    """A type of token, or a few in a row. Its gain is the fall in its tokens' mean loss."""

    text: str
    tokens: int
    examples: int  # that have it
    gain: float
    error: float
    loss: tuple[float, ...]  # at each of the steps of `TokenTypes`
    errors: tuple[float, ...]
    typical: int  # among the tokens that were followed, the one of its own with the median gain


@dataclasses.dataclass(frozen=True)
class TokenTypes:
    """The phrases whose change from the first step to the last stands out, by most first."""

    steps: tuple[int, ...]
    compared: int  # the phrases that were common enough
    overall: Phrase  # all the tokens
    gained: tuple[Phrase, ...]
    lost: tuple[Phrase, ...]


@dataclasses.dataclass(frozen=True)
class LabelShare:
    annotation: str
    label: str
    share: float  # of a group's tokens, or of a net gain, where it can pass 1
    overall: float  # of all tokens, or of their weight


@dataclasses.dataclass(frozen=True)
class TokenGroup:
    """Tokens learned together. The middle half of their gain came between `before` and `after`."""

    tokens: int
    before: int | None  # None for the tokens whose loss did not fall for good
    after: int | None
    loss: tuple[float, ...]  # at each of the steps of `TokenGroups`
    errors: tuple[float, ...]
    labels: tuple[LabelShare, ...]
    examples: tuple[Example, ...]


@dataclasses.dataclass(frozen=True)
class TokenGroups:
    steps: tuple[int, ...]
    learned: tuple[TokenGroup, ...]  # in order of time
    rest: TokenGroup | None


@dataclasses.dataclass(frozen=True)
class Gain:
    """Which tokens' loss fell between two steps."""

    before: int
    after: int
    labels: tuple[LabelShare, ...]
    examples: tuple[Example, ...]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What moved with a moment. That does not show it to be the cause; a `ForkTest` can."""

    moment: Moment
    measured: tuple[int, int] | None  # the checkpoints around it at which heads were compared
    heads: tuple[Candidate, ...]  # strongest first, and among equals the most needed
    blocks: tuple[Candidate, ...]  # the most needed first
    gain: Gain | None

    @property
    def involved(self) -> set[str]:
        """The heads that have a part in it, and so can be no controls."""
        own = {head.part for head in self.heads if head.leads or head.holds_role or head.needed}
        return own.union(*(head.fed_by for head in self.heads))


# "unclear" is within its error or its wobble. "constant_answer" is what giving one answer explains.
Outcome = Literal["gain", "loss", "unclear", "constant_answer"]
Fate = Literal[
    "learned", "improved", "worsened", "forgotten", "never learned", "known throughout", "unsteady"
]


@dataclasses.dataclass(frozen=True)
class Move:
    """The change in one measure of a skill between two checkpoints."""

    key: Key
    first: Point
    last: Point
    error: float | None  # paired, over the examples; one example gives none
    p_value: float
    wobble: float  # a change this small is like the series' own, from checkpoint to checkpoint
    verdict: Outcome
    timing: Timing

    @property
    def change(self) -> float:
        return self.last.value - self.first.value


@dataclasses.dataclass(frozen=True)
class Guessing:
    """What a model can score on a skill of options without having it."""

    chance: float
    one_answer: float | None  # the accuracy of the best constant answer, where that is known
    beaten: bool  # the last accuracy is clearly above both
    constant_at: tuple[int, ...]  # the steps at which the model gives only one answer


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleScores:
    """Of the N examples of a skill, at K steps."""

    skill: Skill
    steps: np.ndarray  # [K]
    score: str  # "margin" or "loss"
    scores: np.ndarray  # [K, N]
    fates: np.ndarray  # [N]


@dataclasses.dataclass(frozen=True)
class SkillFinding:
    """How a skill went, or a group's mean, between its first and last finite values."""

    name: str
    group: str  # that it is a member of
    members: tuple[str, ...]  # if it is a group's mean
    kind: str
    examples: int
    overall: Move  # in its accuracy, or in its loss if it has none
    margin: Move | None
    turn: tuple[Move, ...]  # a gain and then a loss, or the reverse, if it clearly has both
    guessing: Guessing | None
    undefined_at: tuple[int, ...]  # steps
    fates: dict[Fate, int]
    tokens: TokenTypes | None = None
    # findings.json leaves these out, and a group has neither.
    passages: tuple[Passage, ...] = dataclasses.field(default=(), repr=False)
    scores: ExampleScores | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def main_move(self) -> Move:
        """If it turned, the leg that went the way of the whole, or else the first."""
        legs = [leg for leg in self.turn if leg.verdict == self.overall.verdict]
        return (legs or self.turn or [self.overall])[0]

    @property
    def timed_move(self) -> Move:
        """That, or its margin's if only the margin changed, since that moves first."""
        return self.main_move if self.main_move.timing.changed else self.margin or self.main_move


@dataclasses.dataclass(frozen=True)
class Delay:
    """How much later a stage came than in the control; a lower bound if `censored`."""

    delay: float
    censored: bool


@dataclasses.dataclass(frozen=True)
class Fork:
    """With several replicates, a delay is their mean, and is censored if any of them is."""

    layer: str  # the name of its intervention, which holds from `step` on
    step: int
    stages: dict[str, Delay]


Verdict = Literal["delayed", "hastened", "no_effect", "unresolved"]


@dataclasses.dataclass(frozen=True)
class Effect:
    """What an intervention from a step on did to a stage: the mean delay over replicates.

    `low` to `high` is its 95% interval. An end is None where nothing bounds it: with one replicate,
    or where some fork never completed the stage.
    """

    layer: str
    step: int
    stage: str
    delay: float
    low: float | None
    high: float | None
    verdict: Verdict
    replicates: int
    censored: int  # forks that never completed the stage
    twins_censored: int

    @property
    def tested(self) -> bool:
        return self.replicates > 1

    def seems_late(self, tolerance: float) -> bool:
        """At its face value, which is all that an untested delay has."""
        return bool(self.censored) or self.delay > tolerance


@dataclasses.dataclass(frozen=True)
class Window:
    """The last fork that delayed a stage, and the first from which none did."""

    last_delayed: int | None
    safe_from: int | None


@dataclasses.dataclass(frozen=True)
class Plasticity:
    anchor: str  # the stage from whose completion the forks' times are counted
    control: dict[str, int | None]  # when the run itself completed each stage
    tolerance: float  # a delay that does not count
    forks: list[Fork]
    windows: dict[str, dict[str, Window]]  # by stage, then by layer
    effects: list[Effect] = dataclasses.field(default_factory=list)  # in order of step

    @property
    def origin(self) -> int:
        return self.control[self.anchor] or 0

    @property
    def worth_showing(self) -> list[str]:
        """The stages, less the anchor where there are others and no fork can have delayed it."""
        doubted = any(
            found.verdict != "no_effect" if found.tested else found.seems_late(self.tolerance)
            for found in self.effects
            if found.stage == self.anchor
        )
        return [name for name in self.control if name != self.anchor or doubted] or [self.anchor]


@dataclasses.dataclass(frozen=True)
class ForkTest:
    """Parts frozen before the transition between two steps. An effect's `layer` names the part."""

    before: int
    after: int
    candidates: tuple[str, ...]
    controls: tuple[str, ...]  # they have no part in the finding; there may be none
    tolerance: float
    effects: tuple[Effect, ...]


@dataclasses.dataclass(frozen=True)
class CarryingPart:
    """What one part did for the change in a skill between two steps, as fractions of it."""

    skill: str
    part: str
    share: float | None
    necessity: float | None
    sufficiency: float | None
    share_error: float | None
    necessity_error: float | None
    sufficiency_error: float | None
    kind: str
    within: str  # the part that holds this one. Those that are within none sum to 1
    before: int
    after: int


@dataclasses.dataclass(frozen=True)
class TeachingExample:
    """How much training on one record improved a skill between two steps."""

    skill: str
    index: int  # its place in its file, from 0
    score: float
    culprit: bool  # it is among the few that stand out
    before: int
    after: int


@dataclasses.dataclass(frozen=True)
class Findings:
    stages: dict[str, int | None]  # when each was complete, or None
    transitions: tuple[Watched, ...]
    crossing: Crossing | None
    plasticity: Plasticity | None
    loss: Course | None
    damaged: dict[int, str]
    skipped: dict[str, str]
    warnings: tuple[str, ...]  # about the measurements
    cautions: tuple[str, ...]  # all that a reader must know first: those, the damage, and more
    explanations: tuple[Explanation, ...] = ()
    token_groups: TokenGroups | None = None
    fork_tests: tuple[ForkTest, ...] = ()
    phases: tuple[Phase, ...] = ()
    unplaced: tuple[Evidence, ...] = ()  # landmarks that belong to no phase
    skills: tuple[SkillFinding, ...] = ()  # each group's mean comes before its members
    token_types: TokenTypes | None = None  # of the validation split
    troubles: tuple[Trouble, ...] = ()  # the gravest first
    timings: tuple[Timed, ...] = ()
    orders: tuple[Order, ...] = ()
    inside: tuple[Inside, ...] = ()  # of each skill in turn, the most telling first
    fork_outcomes: "tuple[ForkOutcome, ...]" = ()
    explained: "tuple[Answer, ...]" = ()
    parts: tuple[CarryingPart, ...] = ()  # of all that was explained, largest share first
    examples: tuple[TeachingExample, ...] = ()  # the most helpful first

    def as_json(self) -> dict[str, Any]:
        """As `findings.json` holds them."""
        times = _only(self, "skills", "phases", "unplaced", "stages", "transitions", "crossing")
        parts = _only(
            self, "plasticity", "explanations", "token_groups", "token_types", "fork_tests"
        )
        parts |= _only(self, "fork_outcomes", "explained", "parts", "examples")
        faults = _only(self, "damaged", "skipped", "warnings", "cautions")
        first = _only(self, "troubles", "timings", "orders", "inside")
        return _as_json(first | times | parts | faults)


def _as_json(value: Any) -> Any:
    if isinstance(value, Key):
        return value.path
    if isinstance(value, float) and not np.isfinite(value):
        return None
    if isinstance(value, tuple | list):
        return list(map(_as_json, value))
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return _as_json(_stored_fields(value)) if dataclasses.is_dataclass(value) else value


def _stored_fields(record: Any) -> dict[str, Any]:
    """Most records are stored as they are."""
    match record:
        case Change(course=(start, end, *_)):
            return vars(record) | {"from": start.value, "to": end.value, "cause": record.cause}
        case Evidence(occasion=occasion):
            return vars(record) | {"cause": occasion and occasion.cause}
        case Trouble():
            return {
                **_only(record, "kind", "title"),
                **record.key._asdict(),
                "steps": (record.before, record.after),
                "values": (record.start and record.start.value, record.worst.value),
                "cause": record.cause,
                **_but(record, "key"),
            }
        case Watched():
            names = "points", "changes", "landmarks", "candidates", "late", "restates_loss"
            return {"title": record.title, **record.key._asdict(), **_only(record, *names)}
        case Timing():
            return {"change": record.change} | _but(record, "_course")
        case Timed():
            named = {"title": record.title, **record.key._asdict()}
            return named | _stored_fields(record.timing) | _only(record, "cause", "turns", "legs")
        case Inside():
            return record.key._asdict() | _but(record, "key")
        case Crossing():
            return _only(record, "step", "crossings", "normalisation")
        case Shift():
            return _only(record, "metric", "start", "end", "error", "clear")
        case Move():
            return {"metric": record.key.metric, "change": record.change} | _but(record, "key")
        case Phrase():
            return _but(record, "typical")
        case SkillFinding():
            rest = _but(record, "overall", "passages", "scores")
            return {"name": record.name} | _stored_fields(record.overall) | rest
    return _but(record, *(field.name for field in dataclasses.fields(record) if not field.repr))


def _but(record: Any, *names: str) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in names}


def _only(record: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}
