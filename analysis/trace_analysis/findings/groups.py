"""Runs grouped by their settings, so that only the seed differs within a group."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_analysis.findings.seeds import seed_error
from trace_analysis.store.metrics import Metrics, Series
from trace_analysis.store.stored_run import Run

# A name for a choice describes a group better than the numbers that follow from it.
_NAMED_FIRST = ("size", "ablation", "task", "hops", "objective", "mask")


class Group(NamedTuple):
    name: str
    settings: dict[str, Any]
    runs: list[Run]


def _settings(run: Run) -> dict[str, Any]:
    config = run.manifest["config"] or {"run": run.folder.path.name}
    return {k: str(v) for k, v in config.items() if k != "seed"} | {
        "data": run.manifest["data_hash"][:8]
    }


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Each group is named by the few settings that tell it from the others."""
    members: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        members.setdefault(tuple(sorted(_settings(run).items())), []).append(run)
    settings = [_settings(group[0]) for group in members.values()]
    telling: list[str] = []

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(one.get(key) for key in keys) for one in settings})

    for key in dict.fromkeys([*_NAMED_FIRST, *(key for one in settings for key in one)]):
        telling += [key] if kinds([*telling, key]) > kinds(telling) else []
    return [
        Group(
            ", ".join(f"{key} {one.get(key)}" for key in telling) or group[0].manifest["name"],
            one,
            group,
        )
        for one, group in zip(settings, members.values(), strict=True)
    ]


def mean_over_seeds(runs: Sequence[Run]) -> Metrics:
    """At the steps that every seed has, with the standard error over seeds and all their notes."""
    if len(runs) == 1:
        return runs[0].metrics
    mean = {}
    for key in runs[0].metrics:
        if all(key in run.metrics for run in runs):
            every = [run.metrics[key] for run in runs]
            steps = functools.reduce(np.intersect1d, (series.steps for series in every))
            values = np.stack([series.values[np.isin(series.steps, steps)] for series in every])
            notes = {step: note for series in every for step, note in series.notes.items()}
            if len(steps):
                mean[key] = Series(steps, values.mean(0), seed_error(values), notes)
    return mean
