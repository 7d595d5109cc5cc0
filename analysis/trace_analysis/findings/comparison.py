"""The findings of a group of seeds."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.groups import Group
from trace_analysis.findings.records import Crossing, Findings
from trace_analysis.findings.recurring import Event, events_of
from trace_analysis.findings.seeds import AcrossSeeds, across_seeds, mean_over_seeds
from trace_analysis.findings.summary import crossing, summarise
from trace_analysis.store.metrics import Key, Metrics, Series


@dataclasses.dataclass(frozen=True)
class Pooled:
    group: Group
    findings: list[Findings]  # of each run
    steps: np.ndarray  # at which any was measured
    events: list[Event]
    curves: dict[Key, list[Series]]  # of each seed, for each mean
    mean: Metrics
    seeds: AcrossSeeds
    crossing: Crossing | None  # of the means
    finals: dict[str, list[float]]  # each headline metric's last value in each run that has it
    last_steps: list[int]  # at which those were measured
    cautions: list[str]


def _curves(seeds: Sequence[Metrics], events: Sequence[Event]) -> dict[Key, list[Series]]:
    """A head's number means nothing across seeds, so only the heads of an event are averaged."""
    shared = [key for key in seeds[0] if all(key in seed for seed in seeds)]
    plain = [key for key in shared if len(seeds) == 1 or not roles.is_head(key)]
    return {key: [seed[key] for seed in seeds] for key in plain} | {
        event.key: [seeds[one.seed][one.key] for one in event.sightings]
        for event in events
        if event.by_role
    }


def _cautions(group: Group, curves: Mapping[Key, object], mean: Metrics) -> Iterator[str]:
    yield from group.cautions
    if apart := dict.fromkeys(key.signal for key in curves if key not in mean):
        yield (
            f"{group.name}: no span of steps has {', '.join(apart)} in every run, so there is no "
            "mean of it. Each run's own report has its curves."
        )


def pool(group: Group) -> Pooled:
    findings, seeds = [summarise(run) for run in group.runs], [run.metrics for run in group.runs]
    steps = np.unique(np.concatenate([series.steps for seed in seeds for series in seed.values()]))
    start, end = int(steps[0]), int(steps[-1])
    events = list(events_of(findings, start))
    curves = _curves(seeds, events)
    mean = {key: found for key, own in curves.items() if (found := mean_over_seeds(own))}
    finals = {
        key.metric: [float(seed[key].values[-1]) for seed in seeds if key in seed]
        for key in roles.HEADLINE
    }
    return Pooled(
        group=group,
        findings=findings,
        steps=steps,
        events=events,
        curves=curves,
        mean=mean,
        seeds=across_seeds(events, [one.stages for one in findings], start, end),
        crossing=crossing(mean),
        finals=finals,
        last_steps=[int(seed[roles.LOSS].steps[-1]) for seed in seeds if roles.LOSS in seed],
        cautions=list(_cautions(group, curves, mean)),
    )
