"""The records of what changed inside. All times are in steps."""

import dataclasses

from trace_analysis.store.metrics import Key


@dataclasses.dataclass(frozen=True)
class Moment:
    """A transition in performance, or the rise to a stage, between two steps."""

    title: str
    key: Key
    before: int
    after: int
    stage: str = ""


@dataclasses.dataclass(frozen=True)
class Shift:
    metric: str
    start: float
    end: float
    error: float  # of the change
    clear: bool  # beyond the error of the examples and the series' own jitter

    @property
    def size(self) -> float:
        return abs(self.end - self.start)

    @property
    def is_cost(self) -> bool:
        return self.metric.endswith("ablation")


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
    """A stretch of a validation example."""

    example: int
    gained_most: bool  # it was chosen for that, and not at random
    tokens: tuple[Token, ...]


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
