"""What a signal's metrics are, and how they are shown and searched: data, stored with results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np

from trace_jax.errors import require, unknown

PerformanceRole = Literal["loss", "accuracy", "error", "score", "event"]
InternalRole = Literal["internal", "attention", "ablation", "curvature", "dimension"]
ReferenceRole = Literal["baseline", "floor"]
ArrayRole = Literal[
    "token_losses", "pattern", "reliance", "example_losses", "example_margins", "skill_token_losses"
]
Role = Literal[PerformanceRole, InternalRole, ReferenceRole, ArrayRole]
CONSTANT_ANSWER = "constant answer"  # flags a skill's accuracy where the model gives only one


@dataclasses.dataclass(frozen=True)
class Plot:
    """A figure or table of a signal, as data, so that a report needs none of the signal's code.

    Attributes:
        title: its heading, from which its file is named.
        metrics: those to draw. `signal:metric` names another signal's. In a table, `metric@first`
            shows the first step in place of the last.
        y_label: by default, each panel's name.
        caption: the text below it.
        kind: `lines` over time, a `heatmap` with a row for each label, or a `table`.
        panels: the columns, of `metric`, `split`, `layer` and `label`, whose values each get a
            panel. Within a panel there is a line for each value of the rest.
        references: metrics to draw dashed, each mapped to the metric whose colour it takes, or to
            "" for grey.
        log_y: a logarithmic scale, where the values span enough.
        compare: repeat the figure in reports over several runs.

    Examples:
        >>> from trace_analysis import Plot
        >>> Plot("Share of active units", ["active"], panels=["layer"]).kind
        'lines'
    """

    title: str
    metrics: Sequence[str]
    _: dataclasses.KW_ONLY
    y_label: str = ""
    caption: str = ""
    kind: Literal["lines", "heatmap", "table"] = "lines"
    panels: Sequence[str] = ()
    references: Mapping[str, str] = dataclasses.field(default_factory=dict)
    log_y: bool = False
    compare: bool = False


@dataclasses.dataclass(frozen=True)
class Watch:
    """A series to search for landmarks: the last layer's, and each of its labels, if it has those.

    Attributes:
        title: what the findings call it.
        metric: the metric of one of the signal's readings.
        split: that reading's split.

    Examples:
        >>> from trace_analysis import Watch
        >>> Watch("Validation confidence", "top_probability", "val").split
        'val'
    """

    title: str
    metric: str
    split: str = ""


@dataclasses.dataclass(frozen=True)
class Metric:
    """What one of a signal's metrics is, so that findings and reports need not know its name.

    Performance is what findings explain. Its roles are:

        loss          the loss. The first that is watched heads the report
        accuracy      likewise, the accuracy
        error         any other measure in which lower is better
        score         any other in which higher is better
        event         a share whose rise need not be a gain, unless it is a stage

    Measures of the model's inside are the evidence:

        internal      any such measure
        attention     the share of a head's attention that goes somewhere, labelled by head
        ablation      the rise in loss without a part, which its label or its layer names
        curvature     with `dimension`, the two series whose crossing TRACE looks for
        dimension

    These go with the metric that `of` names:

        baseline      what it must beat to mean anything; for `attention`, an even spread
        floor         the loss of a perfect model. A lower held-out loss is reported as a leak
        reliance      an array [ablated, head]: how far an `attention` falls without each head

    And more arrays:

        pattern       [head, query, key]: the attention on one example
        token_losses  [example, column]: the loss of tokens of the validation split, or NaN

    The `skills` signal has arrays for each skill, whose name follows a `/` in theirs:

        example_losses      [example]: the loss of each right answer, for each of its tokens
        example_margins     [example]: how far the right option leads the best wrong one
        skill_token_losses  [token]: the loss of every scored token, in the order of its split

    Attributes:
        name: that of its readings. One `*` stands for any text, and then for the same text in
            `title`, `meaning`, `of`, `by` and `gain`. Of several that fit a reading, the first
            counts.
        role: one of the above. With none, its landmarks are listed under "Your signals".
        title: its name in a sentence. By default, `name` with spaces for underscores.
        meaning: ends the sentence "This measure is", at its first mention. For a baseline, it says
            whose score that is, as in "a uniform guess".
        of: the metric that a `baseline`, `floor` or `reliance` goes with.
        by: what its labels are of, such as "layer" or an annotation.
        gain: the title of a phase in which it gets better. `{split}` stands for the split's name.
        head_kind: what a head with much of this `attention` is called, as in "induction head".
        compare: put its last value in the table of a report over several runs.

    Raises:
        TraceError: If the role is unknown, `of` does not suit it, or there is a `*` too many.

    Examples:
        >>> from trace_analysis import Metric
        >>> metrics = [
        ...     Metric("sums", role="score", meaning="the share of sums that are right"),
        ...     Metric("guess", role="baseline", of="sums", meaning="a uniform guess"),
        ...     Metric("to_*", role="attention", title="attention to the *"),
        ... ]
        >>> metrics[1].of
        'sums'
    """

    name: str
    _: dataclasses.KW_ONLY
    role: Role | Literal[""] = ""
    title: str = ""
    meaning: str = ""
    of: str = ""
    by: str = ""
    gain: str = ""
    head_kind: str = ""
    compare: bool = False

    def __post_init__(self) -> None:
        if self.role and self.role not in get_args(Role):
            raise unknown("role", self.role, get_args(Role))
        require(
            bool(self.of) == (self.role in ("baseline", "floor", "reliance")),
            f"The metric {self.name!r} has role={self.role!r} and of={self.of!r}. Give `of` to a "
            "baseline, a floor or a reliance, naming the metric it goes with, and to no other.",
        )
        require(
            self.of.count("*") <= self.name.count("*") <= 1,
            f"The metric {self.name!r} may have one * in its name, and only then one in `of`.",
        )


def evenly_spread(steps: Sequence[int], count: int) -> list[int]:
    return sorted({steps[round(i)] for i in np.linspace(0, len(steps) - 1, count)})


def is_performance(metric: Metric) -> bool:
    return metric.role in get_args(PerformanceRole)


def is_gain(metric: Metric, move: float) -> bool:
    """Whether a change in its value is a gain in performance."""
    if metric.role in ("loss", "error"):
        return move < 0
    return metric.role in ("accuracy", "score") and move > 0


def named(metric: Metric, name: str) -> Metric | None:
    """As it describes the readings of that name, with a title and its `*` filled; if it does."""
    if (text := _starred(metric.name, name)) is None:
        return None
    if "*" in metric.name:
        words = _in_words(text)
        metric = dataclasses.replace(
            metric,
            name=name,
            title=metric.title.replace("*", words),
            meaning=metric.meaning.replace("*", words),
            of=metric.of.replace("*", text) or metric.of,
            by=metric.by.replace("*", text),
            gain=metric.gain.replace("*", words),
        )
    return dataclasses.replace(metric, title=metric.title or _in_words(name))


def _starred(pattern: str, name: str) -> str | None:
    """The text that the pattern's `*` stands for in the name; None if the name does not fit."""
    start, star, end = pattern.partition("*")
    if not star:
        return "" if name == pattern else None
    rest = name.removeprefix(start)
    return rest.removesuffix(end) if name.startswith(start) and rest.endswith(end) else None


def _in_words(name: str) -> str:
    return name.rpartition("/")[2].replace("_", " ")
