"""The scalars in TensorBoard's event files."""

import array
import collections
import re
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
# Keras and Megatron log a metric once more under such a name, with another count as its step.
_SECOND_COPY = re.compile(r".*[ _]vs[ _](iterations|samples|tokens)")


def read_events(run: Path, files: Sequence[Path]) -> Table:
    """The files of one run. Those in a folder below it have that folder's name in each tag."""
    steps, starts = array.array("d"), []
    notes: list[str] = []
    columns: dict[str, tuple[Any, Any]] = collections.defaultdict(
        lambda: (array.array("q"), array.array("d"))
    )
    for file in sorted(files, key=lambda file: (_opened_at(file), file.name)):
        folder = "/".join(file.relative_to(run).parts[:-1])
        first_row, known, own = len(steps), set(columns), set()
        for step, tag, value in _scalars(file, notes):
            rows, values = columns[name := _name(folder, tag)]
            rows.append(len(steps))
            values.append(value)
            steps.append(step)
            own.add(name)
        # A process that only evaluates, or that logs something else, resumes nothing.
        if own & known and len(set(steps[first_row:])) > 1:
            starts.append(first_row)
    numbers = {
        name: Column(*map(np.asarray, column))
        for name, column in columns.items()
        if not _SECOND_COPY.fullmatch(name)
    }
    if numbers:
        numbers[STEP] = Column(np.arange(len(steps)), np.asarray(steps))
    return Table(run, numbers, notes=tuple(notes), starts=tuple(starts))


def _name(folder: str, tag: str) -> str:
    if not folder:
        return tag
    return f"{tag}/{folder[len(tag) + 1 :]}" if _is_named_for(folder, tag) else f"{folder}/{tag}"


def _is_named_for(folder: str, tag: str) -> bool:
    return folder.replace("/", "_").startswith(tag.replace("/", "_") + "_")


def is_one_line(file: Path, run: Path) -> bool:
    """Whether `add_scalars` wrote it, which gives each line of a chart a folder: TAG_LINE."""
    folder = file.parent.relative_to(run).as_posix()
    return all(_is_named_for(folder, tag) for _, tag, _ in _scalars(file, []))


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
