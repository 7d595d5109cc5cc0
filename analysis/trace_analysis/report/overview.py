"""The charts that set signals side by side: the phases, the timeline, and two series that cross."""

from collections.abc import Mapping, Sequence

from trace_analysis.findings.records import Change, Crossing, Findings, Watched
from trace_analysis.report.charts import Chart, Line, Look, Panel, Shading, Timeline
from trace_analysis.store.metrics import Key, Metrics


def phases(
    metrics: Metrics, scores: Mapping[Key, str], findings: Findings, time: Timeline
) -> Chart:
    """The loss, and the series that leads each phase, with the phases shaded."""
    titles = {key: title for key, title in scores.items() if key in metrics}
    watched = {series.key: series.title for series in findings.transitions}
    leaders = [phase.evidence[0] for phase in findings.phases]
    titles |= {found.key: watched.get(found.key, found.title) for found in leaders}
    shadings = [
        Shading(phase.before, phase.after, "phase", str(number))
        for number, phase in enumerate(findings.phases, 1)
    ]
    return Chart(
        [
            Panel("", title, [Line(title, metrics[key], key=key)], time, shadings=shadings)
            for key, title in titles.items()
        ],
        "strips",
    )


def _shading(change: Change) -> Shading:
    way = (" up" if change.size > 0 else " down") * (change.kind == "transition")
    return Shading(change.before, change.after, change.kind + way)


def timeline(metrics: Metrics, watched: Sequence[Watched], time: Timeline) -> Chart:
    """A strip for each watched series, with its landmarks shaded."""
    return Chart(
        [
            Panel(
                "",
                series.title,
                [Line(series.title, metrics[series.key], key=series.key)],
                time,
                shadings=list(map(_shading, series.landmarks)),
            )
            for series in watched
        ],
        "strips",
    )


def crossing_panel(crossing: Crossing, metrics: Metrics, time: Timeline, title: str = "") -> Panel:
    lines = [
        Line(curve.label, metrics[curve.key], Look(side), on_right=bool(side))
        for side, curve in enumerate((crossing.falling, crossing.rising))
    ]
    return Panel(title, crossing.falling.label, lines, time, crossing=crossing.step)
