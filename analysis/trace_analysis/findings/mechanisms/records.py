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
    """A head or a block.

    `strength` is its largest change in a score, plus that in ablation cost as a share of the
    change in the loss.
    """

    part: str
    strength: float
    shifts: tuple[Shift, ...]
    leads: bool = False
    role: str = ""  # the score that now describes it, if one does
    fed_by: tuple[str, ...] = ()  # heads without which that score falls, by most first

    @property
    def evidence(self) -> list[Shift]:
        """The largest clear change in a score, and a clear one in ablation cost."""
        clear = sorted((shift for shift in self.shifts if shift.clear), key=lambda s: -s.size)
        return [*[s for s in clear if not s.is_cost][:1], *(s for s in clear if s.is_cost)]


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
    heads: tuple[Candidate, ...]  # strongest first
    blocks: tuple[Candidate, ...]
    gain: Gain | None
