"""A run's measurements in other forms: CSV, pandas, xarray, TensorBoard, and a report's files."""

import csv
import functools
import importlib
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.store.files import atomic_write, read_json, write_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Array, Key, Measured, Row, Series
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import TraceError, local_path, require, unknown

COLUMNS = ("step", "signal", *Row._fields)
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?(e[+-]\d+)?$)\s*[=+\-@'\t\r]")
_EVENTS_FILE = "events.out.tfevents.trace-jax"
_COORDINATES = ("split", "layer", "label")
_FILL = {"value": np.nan, "stderr": np.nan, "flagged": False, "note": ""}


def spreadsheet_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    if not isinstance(cell, str):
        return cell
    # Before Python 3.13, `csv` does not quote a lone carriage return, which then splits its row.
    text = cell.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{text}" if _FORMULA.match(cell) else text


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomic_write(path) as file:
        cells = (map(spreadsheet_text, row) for row in itertools.chain([header], rows))
        csv.writer(file, lineterminator="\n").writerows(cells)


def read_table(path: Path) -> Iterator[list[str]]:
    """The header and rows that `write_table` wrote, as text."""
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.reader(file):
            yield [x[1:] if x[:1] == "'" and _FORMULA.match(x[1:]) else x for x in row]


def write_csv(run: StoredRun) -> None:
    """The caller has held the folder's `exporting` lock since it read the run."""

    @functools.cache  # there may be millions of rows, and few names
    def quoted(*cells: str) -> str:
        """Each after a comma."""
        csv.writer(text := io.StringIO(), lineterminator="\n").writerow(
            ["", *map(spreadsheet_text, cells)]
        )
        return text.getvalue()[:-1]

    def line(step: int, names: str, value: float, error: float, note: str) -> str:
        return f"{step}{names},{value},{error if math.isfinite(error) else ''}{quoted(note)}\n"

    with atomic_write(run.folder.metrics_csv) as file:
        file.write(",".join(COLUMNS) + "\n")
        for (signal, names), alike in itertools.groupby(run.sheets, lambda x: (x.signal, x.names)):
            texts = [quoted(signal, *name) for name in names]
            for sheet in alike:
                notes = map(sheet.notes.get, range(len(texts)), itertools.repeat(""))
                steps = itertools.repeat(sheet.step)
                file.write("".join(map(line, steps, texts, *sheet.numbers.tolist(), notes)))
        for step, signal, row in run.logged_rows():
            file.write(line(step, quoted(signal, *row[:4]), *row[4:]))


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

    Examples:
        >>> import trace_analysis
        >>> frame = trace_analysis.load_metrics("runs/example")
        >>> frame.query("metric == 'loss' and split == 'val'").step.tolist()
        [0, 10, 20]
    """
    return metrics_frame(StoredRun(RunFolder.at(run)))


def _from_series(xarray: Any, series: Series) -> Any:
    notes = np.array([series.notes.get(step, "") for step in series.steps], object)
    flagged = (notes != "") & np.isfinite(series.values)
    parts = {"value": series.values, "stderr": series.errors, "flagged": flagged, "note": notes}
    return xarray.Dataset({k: ("step", v) for k, v in parts.items()}, {"step": series.steps})


def _from_arrays(xarray: Any, by_step: dict[int, Array]) -> Any:
    def at(step: int, array: Array) -> Any:
        parts = {name: getattr(array, name) for name in ("value", "stderr", "flagged")}
        fields = {name: (array.dims, x) for name, x in parts.items() if x is not None}
        sizes = zip(array.dims, array.value.shape, strict=True)
        coords = {dim: array.coords.get(dim, np.arange(size)) for dim, size in sizes}
        note = np.array(array.note, object)
        return xarray.Dataset(fields | {"note": ((), note)}, coords).expand_dims(step=[step])

    return _joined(xarray, [at(step, array) for step, array in by_step.items()], "step")


def _joined(xarray: Any, parts: Sequence[Any], dim: str) -> Any:
    return xarray.concat(parts, dim, data_vars="all", join="outer", fill_value=_FILL)


def _stacked(xarray: Any, parts: dict[Key, Any], columns: Sequence[str]) -> Any:
    """With a dimension for each of `columns`, in the order in which its values were measured."""
    if not columns:
        return next(iter(parts.values()))
    column, *rest = columns
    slices = [
        _stacked(
            xarray, {k: x for k, x in parts.items() if getattr(k, column) == name}, rest
        ).expand_dims({column: [name]})
        for name in dict.fromkeys(getattr(key, column) for key in parts)
    ]
    return _joined(xarray, slices, column)


def array_names(run: StoredRun) -> dict[Key, Sequence[str]]:
    """The readings that are arrays, with their dimensions."""
    return {
        Key(signal, labels["metric"], labels["split"], labels["layer"]): labels["dims"]
        for signal in run.keys
        for record in run.records(signal)[-1:]
        for labels in record.array_labels()
    }


def data_array(run: StoredRun, signal: str, metric: str) -> Any:
    """A metric over steps as an `xarray.DataArray`, whether it was stored as rows or as arrays."""
    xarray = optional_module("xarray", "pandas")
    signals = dict.fromkeys([*run.keys, *(key.signal for key in run.logged)])
    if signal not in signals:
        require(
            signal not in run.index.skipped, f"Skipped {signal}: {run.index.skipped.get(signal)}."
        )
        raise unknown("signal", signal, signals)
    arrays: dict[Key, dict[int, Array]] = {}
    for record in run.records(signal):
        for labels in record.array_labels():
            if labels["metric"] == metric:
                key = Key(signal, metric, labels["split"], labels["layer"])
                arrays.setdefault(key, {})[record.step] = record.array(labels)
    parts = {key: _from_arrays(xarray, by_step) for key, by_step in arrays.items()} or {
        key: _from_series(xarray, series)
        for key, series in run.metrics.items()
        if (key.signal, key.metric) == (signal, metric)
    }
    if not parts:
        known = (key.metric for key in (*run.metrics, *array_names(run)) if key.signal == signal)
        raise unknown(f"metric of {signal}", metric, dict.fromkeys(known))
    names = {c: list(dict.fromkeys(getattr(key, c) for key in parts)) for c in _COORDINATES}
    # A label stays a dimension even alone, so that one head indexes as twelve do.
    varying = [c for c in _COORDINATES if len(names[c]) > 1 or (c == "label" and any(names[c]))]
    fixed = {c: names[c][0] for c in _COORDINATES if c not in varying and any(names[c])}
    whole = _stacked(xarray, parts, varying).sel({c: names[c] for c in varying})
    whole = whole.transpose("step", *varying, ...).assign_coords(fixed)
    return whole.set_coords([n for n in whole.data_vars if n != "value"])["value"].rename(metric)


def _events(rows: Iterable[Measured]) -> Iterator[bytes]:
    events, summaries = (
        optional_module(f"tensorboardX.proto.{m}_pb2", "tensorboard") for m in ("event", "summary")
    )
    yield events.Event(file_version="brain.Event:2").SerializeToString()
    for step, signal, row in rows:
        if math.isfinite(row.value):
            value = summaries.Summary.Value(tag=row.key(signal).path, simple_value=row.value)
            summary = summaries.Summary(value=[value])
            yield events.Event(step=step, summary=summary).SerializeToString()


def _events_in(path: Path) -> Iterator[bytes]:
    """Each lies between its length with a checksum, of 8 and 4 bytes, and a checksum of its own."""
    with path.open("rb") as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little") + 4)[:-4]


def _events_folder(out: Path, events: set[bytes]) -> Path:
    """The first folder in which nothing would be lost. TensorBoard shows each as a run."""
    folders = itertools.chain([out], (out / f"export-{n}" for n in itertools.count(2)))
    return next(
        folder
        for folder in folders
        if not (folder / _EVENTS_FILE).exists()
        or events.issuperset(_events_in(folder / _EVENTS_FILE))
    )


def write_tensorboard(run: str | Path, out: str | Path) -> Path:
    """Write a run's values as TensorBoard scalars, tagged `signal/metric/split/layer/label`.

    Args:
        run: a run folder.
        out: the folder for the events. No event in it is lost. An earlier export is replaced if
            this one has all its values, and otherwise this one goes to `export-2/` and so on.

    Returns:
        The folder that has them.

    Examples:
        >>> import os, trace_analysis
        >>> os.listdir(trace_analysis.write_tensorboard("runs/example", "board/example"))
        ['events.out.tfevents.trace-jax']
    """
    events = list(_events(StoredRun(RunFolder.at(run)).rows()))
    folder = _events_folder(local_path(out), set(events))
    checksum = optional_module("tensorboardX.record_writer", "tensorboard").masked_crc32c
    with atomic_write(folder / _EVENTS_FILE, "wb") as file:
        for event in events:
            for part in (len(event).to_bytes(8, "little"), event):
                file.write(part + checksum(part).to_bytes(4, "little"))
    return folder


def page_of(folder: Path) -> Path:
    return folder / "report.html"


def figure_file(name: str, suffix: str) -> str:
    return f"figures/{name}.{suffix}"


def table_file(name: str) -> str:
    return f"tables/{name}.csv"


class Outputs:
    """Writes the files of a report, in a run's folder or a comparison's.

    It lists them, so that the next report can remove those that it no longer has.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: list[str] = []

    def findings(self, content: dict[str, Any]) -> None:
        write_json(self._folder / "findings.json", content)

    def figure(self, name: str, by_suffix: Mapping[str, bytes]) -> None:
        for suffix, content in by_suffix.items():
            self._written.append(file_name := figure_file(name, suffix))
            with atomic_write(self._folder / file_name, "wb") as file:
                file.write(content)

    def table(self, name: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        self._written.append(file_name := table_file(name))
        write_table(self._folder / file_name, header, rows)

    def page(self, text: str) -> Path:
        """Comes last. Only files that an earlier report wrote are removed."""
        with atomic_write(page_of(self._folder)) as file:
            file.write(text)
        listing = self._folder / ".report-files.json"
        outdated = set(read_json(listing).get("files", ())) - set(self._written)
        for path in (*self._folder.glob("figures/*"), *self._folder.glob("tables/*")):
            if path.relative_to(self._folder).as_posix() in outdated:
                path.unlink(missing_ok=True)
        write_json(listing, {"files": sorted(self._written)})
        return page_of(self._folder)
