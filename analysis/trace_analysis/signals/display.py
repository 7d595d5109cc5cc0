"""How a signal is shown and searched. It is data, stored with the results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal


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

    Example:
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

    Example:
        >>> from trace_analysis import Watch
        >>> Watch("Validation confidence", "top_probability", "val").split
        'val'
    """

    title: str
    metric: str
    split: str = ""


@dataclasses.dataclass(frozen=True)
class Metric:
    """What one of a signal's metrics is, so that findings and reports need not know its name."""

    name: str
    _: dataclasses.KW_ONLY
    role: str = ""
    meaning: str = ""
