"""Logs from files and folders."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from trace_analysis.logs import texts
from trace_analysis.logs.layouts import logs_of
from trace_analysis.logs.log import Log
from trace_data.files import read_document, suffix_of


def read(paths: Sequence[Path], *, step: str | None = None) -> list[Log]:
    """`step` names the column of steps in tables and JSON records."""
    logs = []
    for path in paths:
        path = path / "trainer_state.json" if path.is_dir() else path
        document, name = read_document(path, any_size=True), path.stem
        if suffix_of(path) == ".json":
            table = texts.read_records(document, document.parse_json(document.text)["log_history"])
            name = path.resolve().parent.name
        elif suffix_of(path) == ".jsonl":
            table = texts.read_json_lines(document)
        else:
            table = texts.read_separated(document, step)
        logs += [dataclasses.replace(x, run=x.run or name) for x in logs_of(table, step)]
    return logs
