"""The curves behind the delays: each fork beside its twin, against the stage's threshold."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.plasticity import StageCurves, interventions, stage_curves
from trace_analysis.findings.records import Effect
from trace_analysis.findings.seeds import mean_over_seeds
from trace_analysis.report import charts
from trace_analysis.report.document import Chart, Line, Look, Panel, Picture, Timeline
from trace_analysis.signals.display import evenly_spread
from trace_analysis.store.results import Series
from trace_analysis.store.stored_run import StoredRun

_MOST_STEPS, _BLACK = 4, 6
_CAPTION = (
    "Faint lines are single replicates. A mean and its band, of one standard error, go on as far "
    "as all of them did: a fork may stop once its stages are complete."
)


def _lines(name: str, look: Look, replicates: Mapping[int, Series]) -> list[Line]:
    series = mean_over_seeds(list(replicates.values()))
    if series is None:
        return []
    mean = Line(name, series, look)
    return [*charts.seeds_of(mean, {f"replicate {n}": x for n, x in replicates.items()}), mean]


def _panel(
    curves: StageCurves, described: Mapping[str, str], glossary: Glossary, time: Timeline
) -> Panel:
    lines = _lines("twin", Look(_BLACK), curves.twins)
    for index, (name, words) in enumerate(described.items()):
        if name in curves.forks:
            lines += _lines(words, Look(index + (index >= _BLACK)), curves.forks[name])
    steps = np.unique(np.concatenate([line.series.steps for line in lines]))
    level = Series(steps[[0, -1]], np.full(2, curves.stage.threshold), np.zeros(2), {})
    lines.append(Line("threshold", level, Look(), "reference"))
    title = " ".join(filter(None, [curves.key.label, glossary.metric(curves.key).title]))
    own_time = time._replace(steps=steps, stages={}, is_linear=True)
    return Panel(f"From {time.at(curves.step)}", title, lines, own_time)


def pictures(
    title: str,
    study: StoredRun,
    effects: Sequence[Effect],
    stages: Collection[str],
    glossary: Glossary,
    time: Timeline,
) -> Iterator[Picture]:
    """Of `stages`, in the forks from a few of the steps."""
    every = sorted({effect.step for effect in effects})
    steps = evenly_spread(every, min(len(every), _MOST_STEPS))
    described = interventions(study)
    found = [curves for curves in stage_curves(study, steps) if curves.stage.name in stages]
    if found:
        some = f" These are {len(steps)} of {len(every)} times." if len(steps) < len(every) else ""
        panels = [_panel(curves, described, glossary, time) for curves in found]
        yield Picture(title, Chart(panels), _CAPTION + some)
