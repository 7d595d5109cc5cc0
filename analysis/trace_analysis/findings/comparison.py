"""The findings of a group of seeds."""

import dataclasses
from collections.abc import Iterator

from trace_analysis.findings import roles
from trace_analysis.findings.groups import Group
from trace_analysis.findings.records import Crossing, Findings
from trace_analysis.findings.seeds import AcrossSeeds, across_seeds, mean_over_seeds
from trace_analysis.findings.summary import crossing, summarise
from trace_analysis.store.metrics import Metrics


@dataclasses.dataclass(frozen=True)
class Pooled:
    group: Group
    findings: list[Findings]  # of each run
    mean: Metrics
    seeds: AcrossSeeds
    crossing: Crossing | None  # of the means
    finals: dict[str, list[float]]  # each headline metric's last value in each run that has it
    last_steps: list[int]  # at which those were measured
    cautions: list[str]


def _cautions(group: Group, mean: Metrics) -> Iterator[str]:
    yield from group.cautions
    if roles.LOSS in mean:
        shared, own = len(mean[roles.LOSS].steps), [run.metrics[roles.LOSS] for run in group.runs]
        if 2 * shared < (fewest := min(len(series.steps) for series in own)):
            yield (
                f"{group.name}: each run was measured at {fewest:,} steps or more, but they share "
                f"only {shared:,}, and a mean has no others. Measure them at the same steps."
            )


def pool(group: Group) -> Pooled:
    findings, seeds = [summarise(run) for run in group.runs], [run.metrics for run in group.runs]
    mean = mean_over_seeds(seeds)
    finals = {
        key.metric: [float(seed[key].values[-1]) for seed in seeds if key in seed]
        for key in roles.HEADLINE
    }
    last_steps = [int(seed[roles.LOSS].steps[-1]) for seed in seeds if roles.LOSS in seed]
    return Pooled(
        group,
        findings,
        mean,
        across_seeds(findings),
        crossing(mean),
        finals,
        last_steps,
        list(_cautions(group, mean)),
    )
