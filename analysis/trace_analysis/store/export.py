"""A run's measurements as CSV, a DataFrame or TensorBoard events."""

import csv
import importlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trace_analysis.store.files import atomic_write
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index, Row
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


def write_csv(folder: RunFolder, index: Index) -> None:
    rows = (
        (step, signal, *row[:5], row.stderr if math.isfinite(row.stderr) else "", row.note)
        for step, signal, row in index.rows(folder)
    )
    write_table(folder.path / "metrics.csv", COLUMNS, rows)


def _optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise TraceError(
            f"This needs {module}. Install it, or the extra: pip install '.[{extra}]' in a clone."
        ) from error


def _rows_of(path: str | Path) -> Iterable[tuple[int, str, Row]]:
    folder = RunFolder.at(path)
    folder.manifest()
    return Index.read(folder).rows(folder)


def load_metrics(run: str | Path) -> Any:
    """A run's measurements as a pandas DataFrame with the columns of `metrics.csv`."""
    rows = [(step, signal, *row) for step, signal, row in _rows_of(run)]
    return _optional("pandas", "pandas").DataFrame(rows, columns=COLUMNS)


def write_tensorboard(run: str | Path, out: str | Path) -> None:
    """Write a run's defined values as scalars, tagged `signal/metric/split/layer/label`."""
    rows = _rows_of(run)
    # One name, so that writing again replaces the events and does not double them.
    records = _optional("tensorboardX.record_writer", "tensorboard")
    events, summaries = (
        _optional(f"tensorboardX.proto.{m}_pb2", "tensorboard") for m in ("event", "summary")
    )
    Path(out).mkdir(parents=True, exist_ok=True)
    writer = records.RecordWriter(str(Path(out) / "events.out.tfevents.trace-jax"))
    writer.write(events.Event(file_version="brain.Event:2").SerializeToString())
    for step, signal, row in rows:
        if math.isfinite(row.value):
            tag = "/".join(filter(None, (signal, *row[:4])))
            summary = summaries.Summary(
                value=[summaries.Summary.Value(tag=tag, simple_value=row.value)]
            )
            writer.write(events.Event(step=step, summary=summary).SerializeToString())
    writer.close()
