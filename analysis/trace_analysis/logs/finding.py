"""The files in a folder that may be logs, and which of them make one run."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from trace_analysis.logs.events import is_one_line
from trace_data.errors import DataError
from trace_data.files import open_bytes, read_bytes, read_document, suffix_of

STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SAVED_AGAIN = re.compile(r"(best|last|final)[-_]?(checkpoint|model)?|checkpoint-(best|last|final)")
_SPLITS = {"train", "validation", "valid", "val", "eval", "test"}
_OPENING = 2**16  # bytes of a Trainer's state, by whose losses its training is known
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv"}
# What trainers and evaluators save beside their logs. Some of it is large.
_NO_LOG = re.compile(
    r"(.*config|tokenizer|vocab|special_tokens_map|added_tokens|.*\.index|.*args|wandb-\w+"
    r"|(all|train|eval|test|predict)_results)\.json|samples_.*\.jsonl"
)


@dataclasses.dataclass
class Contents:
    texts: list[Path] = dataclasses.field(default_factory=list)
    events: dict[Path, list[Path]] = dataclasses.field(default_factory=dict)  # by run
    copies: list[Path] = dataclasses.field(default_factory=list)  # of a log among the `texts`


def is_events(path: Path) -> bool:
    return "tfevents" in path.name


def trainer_states(folder: Path) -> list[Path]:
    """The furthest of each training that saved to this folder. It holds all that came before it."""
    states = [folder / STATE] if (folder / STATE).is_file() else []
    states += [
        x for x in folder.glob(f"checkpoint-*/{STATE}") if _CHECKPOINT.fullmatch(x.parent.name)
    ]
    furthest: dict[Path, list[bytes]] = {}
    for state in sorted(states, key=lambda state: _step_of(state, folder), reverse=True):
        with open_bytes(state) as file:
            losses = re.findall(rb'"loss": *([^\s,}]+)[\s,}]', file.read(_OPENING))
        if not any(own[: len(losses)] == losses[: len(own)] for own in furthest.values()):
            furthest[state] = losses
    return list(furthest)


def _step_of(state: Path, folder: Path) -> float:
    """A state that gives none counts as the newest, so that it is read and its damage is named."""
    if state.parent != folder:
        return int(state.parent.name.removeprefix("checkpoint-"))
    found = re.search(r'"global_step"\s*:\s*(\d+)', read_document(state).opening())
    return int(found[1]) if found else math.inf


def run_folder(state: Path) -> Path:
    """That of the training which saved this state."""
    is_checkpoint = _CHECKPOINT.fullmatch(state.parent.name) or _SAVED_AGAIN.fullmatch(
        state.parent.name
    )
    return state.parent.parent if is_checkpoint else state.parent


def contents_of(root: Path) -> Contents:
    contents, trainings = Contents(), set()
    events = collections.defaultdict(list)
    for folder, files in _walk(root):
        is_saved = run_folder(folder / STATE) in trainings
        if not is_saved and (states := trainer_states(folder)):
            trainings.add(folder)
            contents.texts += states
        in_training = not trainings.isdisjoint([folder, *folder.parents])
        for file in files:
            if is_events(file) and (in_training or folder / "metrics.csv" in files):
                contents.copies.append(folder)
            elif is_events(file):
                events[folder].append(file)
            elif file.name == "trainer_log.jsonl" and folder in trainings:
                contents.copies.append(file)
            elif file.name != STATE and _may_be_log(file):
                contents.texts.append(file)
    for folder, files in events.items():
        contents.events.setdefault(_run_of(folder, root, events), []).extend(files)
    return contents


def _run_of(folder: Path, root: Path, events: Mapping[Path, list[Path]]) -> Path:
    """A folder of events is a run, unless it holds one split of a run, or one line of a chart."""
    run = next((parent for parent in folder.parents if parent in events), None)
    if run and all(is_one_line(file, run) for file in events[folder]):
        return run
    is_split = folder != root and folder.name in _SPLITS and folder.with_name("train") in events
    return folder.parent if is_split else folder


def _may_be_log(file: Path) -> bool:
    is_named_so = suffix_of(file) == ".log" or (suffix_of(file) == ".txt" and "log" in file.name)
    return (suffix_of(file) in _SUFFIXES or is_named_so) and not _NO_LOG.fullmatch(file.name)


def _walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder before those inside it, with its files. Links are followed, but once."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: {error.strerror}. Give the logs' own paths.")

    seen = set()
    for place, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(place)
        if folder.resolve() in seen or (folder != root and _is_report(folder)):
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted((x for x in folders if not x.startswith(".")), key=_naturally)
        files = [folder / x for x in sorted(names, key=_naturally) if not x.startswith(".")]
        yield folder, [file for file in files if file.is_file() or not file.exists()]


def _is_report(folder: Path) -> bool:
    """One that was written inside the folder of its logs holds their values again."""
    marks = (folder / "run.json", folder / "findings.json")
    return any(x.is_file() and b'"format_version"' in read_bytes(x) for x in marks)


def _naturally(name: str) -> str:
    """So that version_2 comes before version_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
