"""Logs from files and folders, each run under a name of its own."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.logs import events, finding, harness, texts
from trace_analysis.logs.history import log_of
from trace_analysis.logs.layouts import logs_of
from trace_analysis.logs.log import Log
from trace_analysis.logs.steps import REMEDY, steps_of
from trace_analysis.logs.table import listed
from trace_analysis.store.export import optional_module
from trace_data.errors import DataError, require
from trace_data.files import Document, read_document
from trace_jax.buckets import is_bucket, readable_path

# Names that say nothing of the run, so that its folder's serves better.
_USUAL_NAME = re.compile(
    r"((trainer|train|training)_)?(state|logs?|metrics|history|scalars)|csv|tb"
)


def read_logs(path: str | Path | Sequence[str | Path], *, step: str | None = None) -> Any:
    """A DataFrame of what was logged, with columns `run`, `metric`, `step`, `value` and `stderr`.

    A value that was logged as NaN has its row, and one that was not logged has none. `stderr` is
    NaN where the log states none. Of a resumed run, the later values stand. The frame's `attrs`
    hold, by run, the steps of its `resumes` and the `notes` on what was assumed or left out.

    Args:
        path: a file or folder, or a list of them: `trainer_state.json`, TensorBoard events, CSV,
            TSV, JSON Lines, or results of lm-evaluation-harness. It may be in `gs://` or `s3://`.
        step: the column that counts steps, if a table has none of the usual names, or several.

    Examples:
        >>> import pathlib, trace_analysis
        >>> _ = pathlib.Path("small.csv").write_text("step,loss,acc\\n10,2.5,\\n20,NaN,0.5\\n")
        >>> trace_analysis.read_logs("small.csv")
             run metric  step  value  stderr
        0  small   loss    10    2.5     NaN
        1  small   loss    20    NaN     NaN
        2  small    acc    20    0.5     NaN
    """
    pandas = optional_module("pandas", "pandas")
    paths = [path] if isinstance(path, str | os.PathLike) else path
    logs = read([readable_path(x) if is_bucket(x) else Path(x) for x in paths], step=step)
    runs, metrics, series = zip(
        *((log.run, name, own) for log in logs for name, own in log.series.items()), strict=True
    )
    lengths = [len(own.steps) for own in series]
    frame = pandas.DataFrame(
        {
            "run": np.repeat(np.array(runs, object), lengths),
            "metric": np.repeat(np.array(metrics, object), lengths),
            "step": np.concatenate([own.steps for own in series]),
            "value": np.concatenate([own.values for own in series]),
            "stderr": np.concatenate([own.errors for own in series]),
        }
    )
    frame.attrs["resumes"] = {log.run: log.resumes for log in logs}
    frame.attrs["notes"] = {log.run: log.notes for log in logs}
    return frame


@dataclasses.dataclass
class _Reader:
    """Collects logs. Results of the harness wait, since one run is made of many files."""

    step: str | None
    logs: list[Log] = dataclasses.field(default_factory=list)
    results: list[harness.Results] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # on no run in particular
    seen: set[Path] = dataclasses.field(default_factory=set)

    def add_folder(self, folder: Path) -> None:
        contents, others = finding.contents_of(folder), []
        for file in contents.texts:
            if not self._add_if_log(file):
                others.append(os.path.relpath(file, folder))
        for run, files in contents.events.items():
            if not self.add_events(run, files):
                others.append(os.path.relpath(files[0], folder))
        lack = f"No steps with values were found in {listed(others)}."
        require(
            len(others) < len(contents.texts) + len(contents.events),
            f"{folder} holds no log. "
            + (
                f"{lack} Give one of them by its path, to learn why. {REMEDY}" if others else _KINDS
            ),
        )
        if others:
            self.notes.append(f"{lack} To learn why, give one by its path.")
        if copies := dict.fromkeys(os.path.relpath(copy, folder) for copy in contents.copies):
            self.notes.append(
                f"Taken for second logs of the same training, and not read: {listed(copies)}. "
                "To read one, give its path."
            )

    def _add_if_log(self, file: Path) -> bool:
        is_log = file.name == finding.STATE or texts.looks_like_log(file, self.step)
        return is_log and self.add_text(file)

    def add_events(self, run: Path, files: list[Path]) -> bool:
        """Whether they hold any scalar."""
        if run in self.seen:
            return True
        table = events.read_events(run, files)
        logs = [log_of("", table, steps_of(table, events.STEP))] if table.numbers else []
        return self._keep(run, logs)

    def add_text(self, file: Path) -> bool:
        """Whether it holds any value."""
        if file in self.seen:
            return True
        document = read_document(file, any_size=True)
        if texts.is_json_lines(document):
            return self._keep(file, logs_of(texts.read_json_lines(document), self.step))
        if not texts.is_json(document):
            return self._keep(file, logs_of(texts.read_separated(document, self.step), self.step))
        return self._add_json(document, document.parse_json(document.text))

    def _add_json(self, document: Document, content: Any) -> bool:
        if harness.is_results(content):
            self.results.append(harness.results_of(document.path, content))
            self.seen.add(document.path)
            return True
        records, step = content, self.step
        if isinstance(content, dict) and "log_history" in content:
            records, step = content["log_history"], "step"
        logs = logs_of(texts.read_records(document, records), step) if records else []
        return self._keep(document.path, logs)

    def _keep(self, source: Path, logs: Iterable[Log]) -> bool:
        if kept := [log for log in logs if log.series]:
            self.logs += kept
            self.seen.add(source)
        return bool(kept)


_KINDS = (
    "Give trainer_state.json, TensorBoard events, a CSV, TSV or JSON Lines file with a column of "
    "steps, or results of lm-evaluation-harness."
)


def read(paths: Sequence[Path], *, step: str | None = None) -> list[Log]:
    """`step` names the column of steps in the formats that do not fix it."""
    require(paths, f"No log was given. {_KINDS}")
    reader = _Reader(step)
    event_files = collections.defaultdict(list)
    # Links stay as they are: in the Hub's cache, only the link has the file's name.
    for path in dict.fromkeys(Path(os.path.abspath(x.expanduser())) for x in paths):  # noqa: PTH100
        require(path.exists(), f"{path} does not exist. Give a file or folder on this machine.")
        if path.is_dir():
            reader.add_folder(path)
        elif finding.is_events(path):
            event_files[path.parent].append(path)
        else:
            require(reader.add_text(path), f"{path} holds no values with steps. {_KINDS}")
    for run, files in event_files.items():
        require(reader.add_events(run, files), f"{listed(files)}: no scalar is logged. {_KINDS}")
    scored = [log for log in harness.logs_of(reader.results) if log.series]
    if reader.results and not scored:
        if not reader.logs:
            raise DataError(harness.lack_of_steps(reader.results))
        reader.notes.append(harness.lack_of_steps(reader.results))
    first, *others = _named(reader.logs, scored)
    return [dataclasses.replace(first, notes=(*first.notes, *reader.notes)), *others]


def _named(logs: list[Log], scored: list[Log]) -> list[Log]:
    """Each by the shortest of its names that no other has."""
    choices = [_names(log, [log.run] if log.run else []) for log in logs]
    choices += [_names(log, log.run.split("/") if log.run else []) for log in scored]
    while True:
        counts = collections.Counter(names[0] for names in choices)
        shared = [names for names in choices if counts[names[0]] > 1 and len(names) > 1]
        if not shared:
            break
        for names in shared:
            del names[0]
    pairs = zip([*logs, *scored], choices, strict=True)
    return [dataclasses.replace(log, run=names[0], source=_origin(log)) for log, names in pairs]


def _origin(log: Log) -> str:
    """A Trainer's log moves on with each checkpoint, so it is known by its output folder."""
    source = Path(log.source)
    return str(finding.run_folder(source) if source.name == finding.STATE else source)


def _names(log: Log, own: list[str]) -> list[str]:
    """From the shortest to the longest."""
    source = Path(log.source)
    stem = source.name if source.is_dir() else re.sub(r"(\.[a-z]\w*){1,2}$", "", source.name)
    place = (
        finding.run_folder(source) / stem if source.name == finding.STATE else source.parent / stem
    )
    parts = list(place.parts[1:])
    while len(parts) > 1 and _USUAL_NAME.fullmatch(parts[-1]):
        parts.pop()
    parts += own
    endings = ["/".join(parts[-count:]) for count in range(1, min(len(parts), len(own) + 3) + 1)]
    if source.name == finding.STATE:
        source = source.parent
    with_file = ["/".join([*source.parts[-count:], *own]) for count in range(1, len(source.parts))]
    return endings + with_file
