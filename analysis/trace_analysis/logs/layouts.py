"""The runs and metrics of a table, be it wide, long, or a wandb chart with a column to a run."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trace_analysis.logs.history import log_of
from trace_analysis.logs.log import Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.logs.steps import counted, is_measure, measured_rows, step_names, steps_of
from trace_analysis.logs.table import Column, Table, as_text, distinct, listed, parsed

_RUNS = {"run", "run_name", "run_id", "model", "model_name", "experiment", "name", "seed"}
_METRICS = ("metric", "metric_name", "tag", "key", "variable", "name")
_VALUES = ("value", "metric_value", "score")
_ERRORS = ("stderr", "se", "sem", "std_err")
_SCOPES = {"split", "task", "dataset", "subset", "benchmark"}
_SPLIT = re.compile(r"val(id(ation)?)?|eval(uation)?|dev|test", re.IGNORECASE)
_REPEATS = 1.25  # records to a step, from which a table is taken to hold more than one run
_FEW_REPEATS = 1.1  # records to a step of a run, up to which the runs have been told apart
_OF_CHART = " - "


def logs_of(table: Table, step: str | None) -> Iterator[Log]:
    """A run's name is empty where the table gives none."""
    if not len(measured_rows(table)):
        return
    for charted, whole in _charted(table).items():
        wide = _scoped(_with_labels(whole, step), step)
        for run, own in _by_run(wide, _labels_of_runs(wide, step)).items():
            if len(measured_rows(own)):
                yield log_of(charted or run, own, steps_of(own, step))


def _charted(table: Table) -> dict[str, Table]:
    """A chart has one column for its axis. The rest are `RUN - METRIC`, with bands around them."""
    axes = {name: column for name, column in table.numbers.items() if _OF_CHART not in name}
    if len(axes) != 1 or len(table.numbers) == 1:
        return {"": table}
    runs: dict[str, dict[str, Column]] = collections.defaultdict(lambda: dict(axes))
    for name, column in table.numbers.items():
        if name not in axes and not name.endswith(("__MIN", "__MAX")):
            run, _, metric = name.rpartition(_OF_CHART)
            runs[run][metric] = column
    return {run: dataclasses.replace(table, numbers=own) for run, own in runs.items()}


def _first_named(columns: Mapping[str, Column], wanted: Sequence[str]) -> str | None:
    return next((name for word in wanted for name in columns if name.lower() == word), None)


def _with_labels(table: Table, step: str | None) -> Table:
    """Less the texts that change with the step, such as a checkpoint's name. A seed is a text."""
    named = [name for name in table.numbers if name.lower() in _RUNS and name != step]
    texts = table.texts | {name: as_text(table.numbers[name]) for name in named}
    numbers = {name: own for name, own in table.numbers.items() if name not in named}
    table = _widened(dataclasses.replace(table, numbers=numbers, texts=texts))
    steps, rows = counted(table, step_names(table, step)), measured_rows(table)
    lasting = {x: own for x, own in table.texts.items() if _is_lasting(own, steps, rows)}
    return dataclasses.replace(table, texts=lasting)


def _is_lasting(labels: Column, steps: Column, rows: np.ndarray) -> bool:
    own = labels.where(np.isin(labels.rows, rows))
    pairs = set(zip(own.values, np.nan_to_num(steps.at(own.rows)), strict=True))
    return len(pairs) > len(set(own.values))


def _widened(table: Table) -> Table:
    """A long table, with a column to each of its metrics."""
    metric, value = _first_named(table.texts, _METRICS), _first_named(table.numbers, _VALUES)
    if not metric or not value:
        return table
    numbers, texts = dict(table.numbers), dict(table.texts)
    names = [texts.pop(metric)]
    metrics = _grouped(numbers.pop(value), names)
    if error := _first_named(numbers, _ERRORS):
        metrics |= {f"{x}_stderr": own for x, own in _grouped(numbers.pop(error), names).items()}
    return dataclasses.replace(table, numbers=metrics | numbers, texts=texts)


def _measures(table: Table, step: str | None) -> dict[str, Column]:
    counters = step_names(table, step)
    return {x: own for x, own in table.numbers.items() if is_measure(x) and x not in counters}


def _scoped(table: Table, step: str | None) -> Table:
    """With `val/loss` and `train/loss`, where a column says which each loss is."""
    scopes = {
        name: own
        for name, own in table.texts.items()
        if name.lower() in _SCOPES or (name.lower() not in _RUNS and _are_splits(set(own.values)))
    }
    numbers, measures = dict(table.numbers), _measures(table, step)
    pairs = itertools.product(scopes.values(), measures.values())
    if any(len(set(scope.at(measure.rows, ""))) > 1 for scope, measure in pairs):
        for name in measures:
            for scope, own in _grouped(numbers.pop(name), list(scopes.values())).items():
                numbers[f"{scope}/{name}" if scope else name] = own
    texts = {name: own for name, own in table.texts.items() if name not in scopes}
    return dataclasses.replace(table, numbers=numbers, texts=texts)


def _are_splits(labels: set[str]) -> bool:
    """As `val` is, and as `train_step` and `eval_end` are together."""
    splits = {meaning_of(label).split for label in labels}
    return any(map(_SPLIT.fullmatch, labels)) or ("train" in splits and len(splits - {""}) > 1)


def _labels_of_runs(table: Table, step: str | None) -> dict[str, Column]:
    """The columns that tell runs apart: by their names, or by telling repeated steps apart."""
    measures = _measures(table, step)
    rows = max((own.rows for own in measures.values()), key=len, default=np.empty(0, int))
    steps = np.nan_to_num(counted(table, step_names(table, step)).at(rows))
    enough = _REPEATS * len(distinct(steps))
    labels = {
        name: own
        for name, own in table.texts.items()
        if name.lower() in _RUNS or len(set(zip(steps, own.at(rows, ""), strict=True))) >= enough
    }
    if len(rows) < enough:
        return labels
    swept = {x: as_text(own) for x, own in measures.items() if _is_swept(own.at(rows), steps)}
    records = zip(steps, *(own.at(rows, "") for own in (labels | swept).values()), strict=True)
    return labels | swept if len(rows) < _FEW_REPEATS * len(set(records)) else labels


def _is_swept(values: np.ndarray, steps: np.ndarray) -> bool:
    """Whether a number, such as a rate, is a setting: each value has a run from the first step."""
    settings, counts = np.unique(values, return_counts=True)
    at_start = np.unique(values[steps == steps.min()])
    return len(settings) > 1 and counts.min() > 2 and np.array_equal(settings, at_start)


def _grouped(column: Column, labels: Sequence[Column]) -> dict[str, Column]:
    """By the labels of its rows, which are joined with slashes."""
    places = collections.defaultdict(list)
    for place, parts in enumerate(zip(*(own.at(column.rows, "") for own in labels), strict=True)):
        places[parts].append(place)
    return {"/".join(filter(None, parts)): column.where(own) for parts, own in places.items()}


def _by_run(table: Table, labels: Mapping[str, Column]) -> dict[str, Table]:
    varying = {name: own for name, own in labels.items() if len(set(own.values)) > 1}
    if not varying:
        names = [own.values[0] for own in labels.values() if not _is_numbered(own)]
        return {names[0] if names else "": table}
    columns = [
        Column(own.rows, f"{name} " + own.values) if _is_numbered(own) else own
        for name, own in varying.items()
    ]
    runs: dict[str, dict[str, Column]] = collections.defaultdict(dict)
    for name, column in table.numbers.items():
        if name not in varying:
            for run, own in _grouped(column, columns).items():
                runs[run][name] = own
    notes = (*table.notes, f"Runs are told apart by {listed(varying)}.")
    return {run: dataclasses.replace(table, numbers=own, notes=notes) for run, own in runs.items()}


def _is_numbered(labels: Column) -> bool:
    return all(isinstance(parsed("", label), float) for label in set(labels.values))
