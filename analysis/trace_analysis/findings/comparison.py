"""Several runs: which are seeds of one experiment, and the findings of each such group."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.differences import settings_of_each
from trace_analysis.findings.glossary import Glossary, is_head
from trace_analysis.findings.records import Crossing, Findings
from trace_analysis.findings.seeds import (
    AcrossSeeds,
    Event,
    across_seeds,
    events_of,
    mean_over_seeds,
)
from trace_analysis.findings.summary import crossing, summarise
from trace_analysis.store.results import Key, Metrics, Series
from trace_analysis.store.schemas import LOCATIONS, names_code
from trace_analysis.store.stored_run import StoredRun
from trace_jax.computation_record import Computation, changed_parts
from trace_jax.errors import require

# A name for a choice describes a group better than the numbers that follow from it.
_NAMED_FIRST = ("size", "ablation", "task", "hops", "objective", "mask")
# The order of TRACE's grid: ablations down, sizes across.
_ROWS, _COLUMNS = ("none", "no_ffn", "single_head"), ("small", "medium", "large")
Names = Mapping[StoredRun, str]


class Group(NamedTuple):
    name: str
    runs: list[StoredRun]
    cautions: list[str]

    @property
    def grid_place(self) -> tuple[int, int]:
        config = self.runs[0].manifest.config
        named = (_ROWS, config.get("ablation")), (_COLUMNS, config.get("size"))
        row, column = (order.index(name) if name in order else 0 for order, name in named)
        return row, column


def _is_same_training(one: StoredRun, other: StoredRun) -> bool:
    """As a run and its copy are, even if one has been extended since.

    Seeds may start from the same weights, so the first step proves nothing.
    """
    first, second = one.index.weights, other.index.weights
    later = sorted(first.keys() & second.keys())[1:]
    return first == second or any(first[step] == second[step] for step in later)


def _differ(one: Computation | None, other: Computation | None) -> bool:
    return bool(one and other and changed_parts(one, other))


def _training_differences(one: StoredRun, other: StoredRun) -> Iterator[str]:
    """The settings that differ, of two runs that were trained here, but for the seed."""
    manifests = one.manifest, other.manifest
    defaults = one.manifest.defaults | other.manifest.defaults
    first, second = (defaults | manifest.config for manifest in manifests)
    recorded = {"task", *one.manifest.trained_by.keys() & other.manifest.trained_by.keys()}
    for name in first | second:
        values = first.get(name), second.get(name)
        is_label = name in recorded and all(names_code(name, str(value)) for value in values)
        if values[0] != values[1] and name not in ("seed", *LOCATIONS) and not is_label:
            yield name
    for part in ("model", "optimiser"):
        if _differ(*(manifest.computation(part) for manifest in manifests)):
            yield part


def _subject_differences(one: StoredRun, other: StoredRun) -> Iterator[str]:
    if one.manifest.data_hash != other.manifest.data_hash:
        yield "data"
    if one.index.model and other.index.model and not one.index.model.computes_as(other.index.model):
        yield "model"


def _signal_differences(one: StoredRun, other: StoredRun) -> Iterator[str]:
    """In the signals that both have."""
    for name, ours in one.index.signals.items():
        if theirs := other.index.signals.get(name):
            for setting in ours.settings | theirs.settings:
                if ours.settings.get(setting) != theirs.settings.get(setting):
                    yield f"{name}.{setting}"
            if ours.version and theirs.version and ours.version != theirs.version:
                yield f"the version of {name}"


def _code_differences(one: StoredRun, other: StoredRun) -> Iterator[str]:
    """In users' signals, and in what their models expose."""
    for name, ours in one.index.signals.items():
        codes = [
            {d.code for d in run.index.declarations[name] if d.key == run.keys[name] and d.code}
            for run in (one, other)
            if name in run.keys
        ]
        if len(codes) == 2 and all(codes) and not set.intersection(*codes):
            yield f"the code of {ours.name}"
    exposed = [run.index.model.exposes for run in (one, other) if run.index.model]
    if len(exposed) == 2 and all(exposed) and exposed[0] != exposed[1]:
        yield "the model's hidden states or groups"


def _are_seeds(one: StoredRun, other: StoredRun) -> bool:
    """Only a run that was trained here has a record of what else could differ."""
    checks = _training_differences, _subject_differences, _signal_differences, _code_differences
    return (
        one.manifest.trained_here
        and other.manifest.trained_here
        and one.manifest.config["seed"] != other.manifest.config["seed"]
        and not _is_same_training(one, other)
        and not any(any(check(one, other)) for check in checks)
    )


def _shared_start(runs: Sequence[StoredRun], name: str) -> list[str]:
    starts = {run.index.weights.get(0) for run in runs}
    if len(runs) < 2 or len(starts) > 1 or None in starts:
        return []
    return [f"The runs of {name} start from the same weights, so its intervals leave those out."]


def _group_names(members: Sequence[Sequence[StoredRun]], names: Names) -> list[str]:
    """By the few settings that tell the groups apart, or by their runs where settings cannot."""
    described, telling = settings_of_each([runs[0] for runs in members]), list[str]()

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(one.get(key) for key in keys) for one in described})

    def by_runs(runs: Sequence[StoredRun]) -> str:
        return f"{names[runs[0]]} and {len(runs) - 1} more" if len(runs) > 1 else names[runs[0]]

    for key in dict.fromkeys([*_NAMED_FIRST, *(key for one in described for key in one)]):
        if all(key in one for one in described) and kinds([*telling, key]) > kinds(telling):
            telling.append(key)
    titles = [", ".join(f"{key} {one[key]}" for key in telling) for one in described]
    if len(members) == 1:
        return [members[0][0].manifest.name]
    return [
        title if titles.count(title) == 1 and runs[0].manifest.trained_here else by_runs(runs)
        for title, runs in zip(titles, members, strict=True)
    ]


def found_groups(runs: Sequence[StoredRun], names: Names) -> list[Group]:
    """Runs are pooled only where their folders show that nothing but the seed differs."""
    members: list[list[StoredRun]] = []
    for run in runs:
        if home := next((g for g in members if all(_are_seeds(run, seed) for seed in g)), None):
            home.append(run)
        else:
            members.append([run])
    groups = []
    for name, seeds in zip(_group_names(members, names), members, strict=True):
        copies = [
            f"{names[run]} and {names[earlier]} hold the same weights: they are one training."
            for run in seeds
            for earlier in runs[: runs.index(run)]
            if _is_same_training(run, earlier)
        ]
        groups.append(Group(name, seeds, [*copies, *_shared_start(seeds, name)]))
    return groups


def declared_group(name: str, runs: Sequence[StoredRun], names: Names) -> Group:
    """The user vouches for how the runs were trained. What the folders contradict is said."""
    require(runs, f"The group {name!r} has no runs. Give it some, or leave it out.")
    differences: dict[str, None] = {}
    for one, other in itertools.combinations(runs, 2):
        pair = f"{names[one]} and {names[other]}, in the group {name!r},"
        require(
            not _is_same_training(one, other),
            f"{pair} hold the same weights, so they are one training and not two seeds. Leave "
            "one out.",
        )
        settings = list(_signal_differences(one, other))
        require(
            not settings,
            f"{pair} were measured with other settings ({', '.join(settings)}), so their values "
            "cannot be averaged. Replay them with the same.",
        )
        found = [*_subject_differences(one, other), *_code_differences(one, other)]
        if one.manifest.trained_here and other.manifest.trained_here:
            found += _training_differences(one, other)
        differences |= dict.fromkeys(found)
    cautions = []
    if differences:
        listed = ", ".join(differences)
        cautions.append(f"The runs of {name} are pooled as declared, but differ in: {listed}.")
    return Group(name, list(runs), cautions + _shared_start(runs, name))


@dataclasses.dataclass(frozen=True)
class Pooled:
    group: Group
    findings: list[Findings]  # of each run
    glossaries: list[Glossary]  # likewise
    steps: np.ndarray  # at which any was measured
    events: list[Event]
    curves: dict[Key, dict[int, Series]]  # for each mean, by the places of its seeds
    mean: Metrics
    seeds: AcrossSeeds
    crossing: Crossing | None  # of the means
    cautions: list[str]


def _curves(seeds: Sequence[Metrics], events: Sequence[Event]) -> dict[Key, dict[int, Series]]:
    """A head's number means nothing across seeds, so only the heads of an event are averaged."""
    shared = [key for key in seeds[0] if all(key in seed for seed in seeds)]
    plain = [key for key in shared if len(seeds) == 1 or not is_head(key)]
    return {key: {at: seed[key] for at, seed in enumerate(seeds)} for key in plain} | {
        event.key: {one.seed: seeds[one.seed][one.key] for one in event.sightings}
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
    findings, seeds = [summarise(run) for run in group.runs], [run.measured for run in group.runs]
    glossaries = [Glossary(run) for run in group.runs]
    steps = np.unique(np.concatenate([series.steps for seed in seeds for series in seed.values()]))
    start, end = int(steps[0]), int(steps[-1])
    events = list(events_of(findings, glossaries, start))
    curves = _curves(seeds, events)
    means = {key: mean_over_seeds(list(own.values())) for key, own in curves.items()}
    mean = {key: found for key, found in means.items() if found}
    return Pooled(
        group=group,
        findings=findings,
        glossaries=glossaries,
        steps=steps,
        events=events,
        curves=curves,
        mean=mean,
        seeds=across_seeds(events, [one.stages for one in findings], start, end),
        crossing=crossing(mean, glossaries[0]),
        cautions=list(_cautions(group, curves, mean)),
    )
