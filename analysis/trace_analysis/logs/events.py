"""The scalars in TensorBoard's event files."""

import array
import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.logs.table import Column, Table
from trace_analysis.store.export import optional_module
from trace_data.errors import require
from trace_data.files import open_bytes

STEP = "step of the event"  # a column's name that no tag is likely to have
_FRAME = 16  # bytes around each record: its length and two checksums
# Keras logs each validation metric by epoch, and once more under this name by update.
_SECOND_COPY = "_vs_iterations"


def read_events(run: Path, files: Sequence[Path]) -> Table:
    """The files of one run. Those in a folder below it have that folder's name before each tag."""
    steps, starts, notes = array.array("d"), [], []
    columns: dict[str, tuple[Any, Any]] = collections.defaultdict(
        lambda: (array.array("q"), array.array("d"))
    )
    for file in sorted(files, key=lambda file: (_opened_at(file), file.name)):
        prefix = "" if run in (file, file.parent) else f"{file.parent.name}/"
        first_row, known, own = len(steps), set(columns), set()
        for step, tag, value in _scalars(file, notes):
            rows, values = columns[prefix + tag]
            rows.append(len(steps))
            values.append(value)
            steps.append(step)
            own.add(prefix + tag)
        # A process that only evaluates, or that logs something else, resumes nothing.
        if own & known and len(set(steps[first_row:])) > 1:
            starts.append(first_row)
    numbers = {
        name: Column(*map(np.asarray, column))
        for name, column in columns.items()
        if not name.endswith(_SECOND_COPY)
    }
    if numbers:
        numbers[STEP] = Column(np.arange(len(steps)), np.asarray(steps))
    return Table(run, numbers, notes=tuple(notes), starts=tuple(starts))


def _tensorboard(module: str) -> Any:
    return optional_module(f"tensorboard.{module}", "tensorboard")


def _events(file: Path) -> Iterator[tuple[Any, int]]:
    """Each with its size in the file. The loader stops without a word where it cannot read on."""
    open_bytes(file).close()  # for the message, if it cannot be opened
    loader = _tensorboard("backend.event_processing.event_file_loader").RawEventFileLoader
    parse = _tensorboard("compat.proto.event_pb2").Event.FromString
    return ((parse(record), len(record) + _FRAME) for record in loader(str(file)).Load())


def _opened_at(file: Path) -> float:
    return next((event.wall_time for event, _ in _events(file)), 0.0)


def _scalars(file: Path, notes: list[str]) -> Iterator[tuple[int, str, float]]:
    """Step, tag and value. A note is added if the file's end cannot be read."""
    to_array = _tensorboard("util.tensor_util").make_ndarray
    plugins: dict[str, str] = {}  # by tag. A writer may name it only with the first value
    size, sound = file.stat().st_size, 0
    for event, length in _events(file):
        sound += length
        for value in event.summary.value:
            kind = value.WhichOneof("value")
            if kind == "simple_value":
                yield event.step, value.tag, value.simple_value
            elif kind == "tensor":
                plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
                if plugin == "scalars" and (number := to_array(value.tensor)).size == 1:
                    yield event.step, value.tag, float(number.item())
    require(
        sound or not size,
        f"{file} holds no event that can be read. Unpack it, copy it again, or remove it.",
    )
    if sound < size:
        notes.append(
            f"{file.name} is cut short or damaged after byte {sound:,} of {size:,}. "
            "The rest is left out."
        )
