"""A metric over steps as an `xarray.DataArray`, whether it was stored as rows or as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trace_analysis.store.export import optional_module
from trace_analysis.store.metrics import Array, Key, Series
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require, unknown

_COLUMNS = ("split", "layer", "label")
_FILL = {"value": np.nan, "stderr": np.nan, "flagged": False, "note": ""}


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
    xarray = optional_module("xarray", "pandas")
    if signal not in run.keys:
        require(
            signal not in run.index.skipped, f"Skipped {signal}: {run.index.skipped.get(signal)}."
        )
        raise unknown("signal", signal, run.keys)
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
    names = {c: list(dict.fromkeys(getattr(key, c) for key in parts)) for c in _COLUMNS}
    # A label stays a dimension even alone, so that one head indexes as twelve do.
    varying = [c for c in _COLUMNS if len(names[c]) > 1 or (c == "label" and any(names[c]))]
    fixed = {c: names[c][0] for c in _COLUMNS if c not in varying and any(names[c])}
    whole = _stacked(xarray, parts, varying).sel({c: names[c] for c in varying})
    whole = whole.transpose("step", *varying, ...).assign_coords(fixed)
    return whole.set_coords([n for n in whole.data_vars if n != "value"])["value"].rename(metric)
