"""A run's measurements as TensorBoard events."""

import contextlib
import itertools
import math
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from trace_analysis.store.export import optional_module
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.metrics import Measured
from trace_analysis.store.stored_run import StoredRun
from trace_jax.paths import local_path

_FILE = "events.out.tfevents.trace-jax"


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


def _place(out: Path, events: set[bytes]) -> Path:
    """The first folder in which nothing would be lost. TensorBoard shows each as a run."""
    folders = itertools.chain([out], (out / f"export-{n}" for n in itertools.count(2)))
    return next(
        folder
        for folder in folders
        if not (folder / _FILE).exists() or events.issuperset(_events_in(folder / _FILE))
    )


def write_tensorboard(run: str | Path, out: str | Path) -> Path:
    """Write a run's values as TensorBoard scalars, tagged `signal/metric/split/layer/label`.

    Args:
        run: a run folder.
        out: the folder for the events. No event in it is lost. An earlier export is replaced if
            this one has all its values, and otherwise this one goes to `export-2/` and so on.

    Returns:
        The folder that has them.

    Example:
        >>> import os, trace_analysis
        >>> os.listdir(trace_analysis.write_tensorboard("runs/example", "board/example"))
        ['events.out.tfevents.trace-jax']
    """
    events = list(_events(StoredRun(RunFolder.at(run)).rows()))
    folder = _place(local_path(out), set(events))
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex[:8]}.draft"
    records = optional_module("tensorboardX.record_writer", "tensorboard")
    with contextlib.closing(records.RecordWriter(str(draft))) as writer:
        for event in events:
            writer.write(event)
    draft.replace(folder / _FILE)
    return folder
