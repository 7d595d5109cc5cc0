"""A run's measurements as CSV or a DataFrame."""

import csv
import importlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trace_analysis.store.files import atomic_write
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.metrics import Row
from trace_analysis.store.stored_run import StoredRun
from trace_jax import TraceError

COLUMNS = ("step", "signal", *Row._fields)


_FORMULA = re.compile(r"(?!-\d+(\.\d+)?(e[+-]\d+)?$)\s*[=+\-@'\t\r]")


def spreadsheet_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomic_write(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(spreadsheet_text, header))
        writer.writerows(map(spreadsheet_text, row) for row in rows)


def write_csv(run: StoredRun) -> None:
    """The caller has held the folder's `exporting` lock since it read the run."""
    rows = (
        (
            step,
            *row.key(signal),
            row.value,
            row.stderr if math.isfinite(row.stderr) else "",
            row.note,
        )
        for step, signal, row in run.rows()
    )
    write_table(run.folder.metrics_csv, COLUMNS, rows)


def refresh_csv(folder: RunFolder) -> StoredRun:
    with folder.exporting():
        write_csv(run := StoredRun(folder))
    return run


def optional_module(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise TraceError(
            f"This needs {module}. Install it, or the extra: pip install '.[{extra}]' in a clone."
        ) from error


def metrics_frame(run: StoredRun) -> Any:
    rows = [(step, signal, *row) for step, signal, row in run.rows()]
    return optional_module("pandas", "pandas").DataFrame(rows, columns=COLUMNS)


def superseded_frame(run: StoredRun) -> Any:
    rows = [
        (record.step, signal, *row, record.key, record.weights)
        for signal, record in run.superseded()
        for row in record.rows()
    ]
    return optional_module("pandas", "pandas").DataFrame(rows, columns=[*COLUMNS, "key", "weights"])


def load_metrics(run: str | Path) -> Any:
    """A run's measurements as a pandas DataFrame with the columns of `metrics.csv`.

    Args:
        run: a run folder.

    Example:
        >>> import trace_analysis
        >>> frame = trace_analysis.load_metrics("runs/example")
        >>> frame.query("metric == 'loss' and split == 'val'").step.tolist()
        [0, 10, 20]
    """
    return metrics_frame(StoredRun(RunFolder.at(run)))
