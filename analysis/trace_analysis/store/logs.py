"""The logs that a run folder keeps: one file of arrays, which is replaced whole."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.logs.log import SIGNAL, Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.store.files import atomic_write
from trace_analysis.store.results import Key, Metrics, Series
from trace_jax.errors import TraceError

_COLUMNS = ("steps", "values", "errors")


@dataclasses.dataclass(frozen=True)
class KeptLogs:
    logs: list[Log] = dataclasses.field(default_factory=list)
    chosen: list[str] = dataclasses.field(default_factory=list)  # metrics to report; if none, all

    def metrics(self) -> Metrics:
        """With several runs, each one's name is the label of its series."""
        return {
            Key(SIGNAL, name, meaning_of(name).split, label=log.run if self.logs[1:] else ""): own
            for log in self.logs
            for name, own in log.series.items()
        }


def save(path: Path, kept: KeptLogs) -> None:
    """Each column holds all the series end to end, and `contents` says which they are."""
    every = [series for log in kept.logs for series in log.series.values()]
    columns = {name: np.concatenate([getattr(x, name) for x in every]) for name in _COLUMNS}
    contents = {"chosen": kept.chosen, "logs": [_entry(log) for log in kept.logs]}
    columns["contents"] = np.frombuffer(json.dumps(contents).encode(), np.uint8)
    with atomic_write(path, "wb") as file:
        np.savez(file, allow_pickle=False, **columns)


def _entry(log: Log) -> dict[str, Any]:
    series = [
        {"name": name, "length": len(own.steps), "notes": {int(k): v for k, v in own.notes.items()}}
        for name, own in log.series.items()
    ]
    resumes = [int(step) for step in log.resumes]
    return vars(log) | {"series": series, "resumes": resumes}


def load(path: Path) -> KeptLogs:
    if not path.exists():
        return KeptLogs()
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            contents = json.loads(file["contents"].tobytes())
            steps, values, errors = (file[name] for name in _COLUMNS)
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise TraceError(
            f"{path} cannot be read ({error}). Delete it and repeat the command that made the run."
        ) from error
    logs, end = [], 0
    for entry in contents["logs"]:
        series = {}
        for one in entry["series"]:
            own = slice(end, end := end + one["length"])
            notes = {int(step): note for step, note in one["notes"].items()}
            series[one["name"]] = Series(steps[own], values[own], errors[own], notes)
        lists = {name: tuple(entry[name]) for name in ("resumes", "notes")}
        logs.append(Log(**entry | lists | {"series": series}))
    return KeptLogs(logs, contents["chosen"])
