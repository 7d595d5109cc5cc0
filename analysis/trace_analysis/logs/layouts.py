"""The runs and metrics of a table, be it wide, long, or a wandb chart with a column to a run."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trace_analysis.logs.history import log_of
from trace_analysis.logs.log import Log
from trace_analysis.logs.steps import counted, is_measure, measured_rows, step_names, steps_of
from trace_analysis.logs.table import Column, Table, as_text, listed, plain

_RUNS = {"run", "run_name", "run_id", "model", "model_name", "experiment", "name", "seed"}
_METRICS = ("metric", "metric_name", "tag", "key", "variable", "name")
_VALUES = ("value", "metric_value", "score")
_ERRORS = ("stderr", "se", "sem", "std_err")
_SCOPES = {"split", "mode", "phase", "stage", "task", "dataset", "subset", "benchmark"}
_OF_CHART = " - "


def logs_of(table: Table, step: str | None) -> Iterator[Log]:
    """A run's name is empty where the table gives none."""
    if not len(measured_rows(table)):
        return
    for charted, whole in _charted(table).items():
        whole, runs = _with_named_metrics(whole, step)
        for run, own in _by_run(whole, runs).items():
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


def _with_named_metrics(table: Table, step: str | None) -> tuple[Table, dict[str, Column]]:
    """With a column to each metric, as `SPLIT/METRIC`; and the columns that name runs."""
    numbers, texts = dict(table.numbers), dict(table.texts)
    for name in table.numbers:
        if name.lower() in _RUNS and name != step:
            texts[name] = as_text(numbers.pop(name))
    table = dataclasses.replace(table, numbers=dict(numbers))
    counters = step_names(table, step)
    steps, rows = counted(table, counters), measured_rows(table)
    metric, value = _first_named(texts, _METRICS), _first_named(numbers, _VALUES)
    if metric and value:
        values, error = numbers.pop(value), _first_named(numbers, _ERRORS)
        parts = {"": values} | ({"_stderr": numbers.pop(error)} if error else {})
        names = texts.pop(metric)
        for suffix, part in parts.items():
            numbers |= {name + suffix: own for name, own in _grouped(part, [names]).items()}
    # A column that changes with the step, such as the name of a checkpoint, tells nothing apart.
    texts = {name: own for name, own in texts.items() if _is_lasting(own, steps, rows)}
    scopes = [texts.pop(name) for name in list(texts) if name.lower() in _SCOPES]
    measures = [name for name in numbers if is_measure(name) and name not in counters]
    if any(_tells_apart(scope, steps, [numbers[x] for x in measures]) for scope in scopes):
        for name in measures:
            for scope, own in _grouped(numbers.pop(name), scopes).items():
                numbers[f"{scope}/{name}" if scope else name] = own
    columns = [own for name, own in numbers.items() if is_measure(name) and name not in counters]
    runs = {
        name: own
        for name, own in texts.items()
        if name.lower() in _RUNS or _ends_repeats(own, steps, columns)
    }
    return dataclasses.replace(table, numbers=numbers, texts={}), runs


def _is_lasting(labels: Column, steps: Column, rows: np.ndarray) -> bool:
    own = labels.where(np.isin(labels.rows, rows))
    pairs = set(zip(own.values, np.nan_to_num(steps.at(own.rows)), strict=True))
    return len(pairs) > len(set(own.values))


def _tells_apart(scope: Column, steps: Column, columns: Sequence[Column]) -> bool:
    return any(len(set(scope.at(column.rows, ""))) > 1 for column in columns)


def _ends_repeats(labels: Column, steps: Column, columns: Sequence[Column]) -> bool:
    """Whether most steps that a metric has more than once differ in this label."""
    if not columns:
        return False
    rows = max(columns, key=lambda column: len(column.rows)).rows
    at = np.nan_to_num(steps.at(rows))
    distinct = len(set(at))
    return len(set(zip(at, labels.at(rows, ""), strict=True))) >= 1.25 * distinct


def _grouped(column: Column, labels: Sequence[Column]) -> dict[str, Column]:
    """By the labels of its rows, which are joined with slashes."""
    places = collections.defaultdict(list)
    for place, parts in enumerate(zip(*(own.at(column.rows, "") for own in labels), strict=True)):
        places[parts].append(place)
    return {"/".join(filter(None, parts)): column.where(own) for parts, own in places.items()}


def _by_run(table: Table, labels: Mapping[str, Column]) -> dict[str, Table]:
    varying = {name: own for name, own in labels.items() if len(set(own.values)) > 1}
    if not varying:
        names = [own.values[0] for name, own in labels.items() if plain(name) != "seed"]
        return {names[0] if names else "": table}
    columns = [
        Column(own.rows, "seed " + own.values) if plain(name) == "seed" else own
        for name, own in varying.items()
    ]
    runs: dict[str, dict[str, Column]] = collections.defaultdict(dict)
    for name, column in table.numbers.items():
        for run, own in _grouped(column, columns).items():
            runs[run][name] = own
    notes = (*table.notes, f"Runs are told apart by {listed(varying)}.")
    return {run: dataclasses.replace(table, numbers=own, notes=notes) for run, own in runs.items()}
