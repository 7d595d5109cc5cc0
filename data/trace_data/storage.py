"""A task, or its skills, as one `.npz` file: arrays and a JSON header, with nothing pickled."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trace_data.errors import DataError
from trace_data.skill import Example, Skill
from trace_data.split import GROUPS, Link, Split, arrays_of, real_positions
from trace_data.task import Event, Task
from trace_data.token_ids import AS_WRITTEN, OPENED

_NAMES = ("token_names", "class_names")
_ARRAYS = ("inputs", "targets", "weights", "branches", "logprobs")
_CORRECTED_IDS = (
    "if the corpus and the tokenizer are the same, the cause is that the earlier release that made "
    "this folder did not always give a model its tokenizer's own ids (it could change accents, "
    "spaces or a treebank's contractions, leave BPE dropout on, ignore the tokenizer or its "
    "config, leave the start token out of a window, or score a space in place of a word), so "
    "measure again into a new --out folder"
)


def _numbered(split: Split, arrays: list[np.ndarray]) -> dict[str, Any]:
    """Its fields, with each array added to `arrays` and replaced by its number there."""

    def number(array: Any) -> Any:
        if array is None:
            return None
        if isinstance(array, dict):
            return {"dict": {name: number(part) for name, part in array.items()}}
        if isinstance(array, tuple):
            return {"tuple": list(map(number, array)), "fields": getattr(array, "_fields", ())}
        arrays.append(np.ascontiguousarray(array))
        return len(arrays) - 1

    return (
        {field: number(getattr(split, field)) for field in _ARRAYS}
        | {group: {k: number(v) for k, v in getattr(split, group).items()} for group in GROUPS}
        | {"exchangeable": split.exchangeable}
        | ({} if split.mask is None else {"mask": number(split.mask)})
    )


def _contents(task: Task) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The header, in which each array is replaced by its number, and the arrays."""
    arrays: list[np.ndarray] = []
    splits = {name: _numbered(split, arrays) for name, split in task.splits.items()}
    header = {
        "name": task.name,
        "labels": {name: list(labels) for name, labels in task.labels.items()},
        "events": [dataclasses.asdict(event) for event in task.events],
        "vocabulary": task.vocabulary,
        "classes": task.classes,
        "notes": list(task.notes),
        "splits": splits,
    }
    return header, arrays


def _hash(header: Any, arrays: list[np.ndarray]) -> str:
    hasher = hashlib.sha256(json.dumps(header).encode())
    for array in arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:32]


def task_digest(task: Task) -> str:
    """A hash of all that can affect training, so not of the name, the notes or the extras."""
    header, arrays = _contents(task)
    return _hash(header | {"name": "", "notes": []}, arrays)


def split_digest(split: Split) -> str:
    """Of what a model reads and is scored on."""
    real = real_positions(split)
    return _hash("split", [*arrays_of(split.inputs), split.targets, split.weights, real])


def links_digest(split: Split) -> str:
    return _hash(list(split.links), [part for pair in split.links.values() for part in pair])


def _extras(task: Task) -> dict[str, Any]:
    """What only explains a run, and may be added to its folder later: names of ids, and links."""
    extras = {field: list(map(str, getattr(task, field))) for field in _NAMES}
    links = {name: [links_digest(s), *s.links] for name, s in task.splits.items() if s.links}
    return {name: found for name, found in (extras | {"links": links}).items() if found}


def has_new_extras(task: Task, path: Path) -> bool:
    """Whether the file, which holds this task, lacks any of its extras."""
    if not (extras := _extras(task)):
        return False
    with _reading(path) as (header, _):
        return any(header.get("extras", {}).get(name) != new for name, new in extras.items())


def _bytes(arrays: Any) -> list[bytes]:
    return [array.tobytes() for array in arrays_of(arrays) if array is not None]


def task_differences(old: Task, new: Task) -> list[str]:
    """What tells two tasks apart, in words."""
    found = [
        f"{name} is {getattr(old, name):,} there and {getattr(new, name):,} here"
        for name in ("vocabulary", "classes")
        if getattr(old, name) != getattr(new, name)
    ]
    for name in dict.fromkeys([*old.splits, *new.splits]):
        before, after = (task.splits.get(name, ()) for task in (old, new))
        if len(before) != len(after):
            found.append(f"{name} has {len(before):,} examples there and {len(after):,} here")
        elif fields := [
            field
            for field in (*_ARRAYS, "mask")
            if _bytes(getattr(before, field)) != _bytes(getattr(after, field))
        ]:
            found.append(f"the {' and '.join(fields)} of {name} differ")
    found = found or ["its labels, annotations or events differ"]
    if {AS_WRITTEN, OPENED} & {*new.notes} and not {AS_WRITTEN, OPENED} & {*old.notes}:
        found.append(_CORRECTED_IDS)
    return found


def save_task(task: Task, file: BinaryIO) -> None:
    header, arrays = _contents(task)
    if extras := _extras(task):
        header["extras"] = extras
    arrays += [part for s in task.splits.values() for pair in s.links.values() for part in pair]
    _save(file, header, arrays)


def _save(file: BinaryIO, header: Any, arrays: list[np.ndarray]) -> None:
    np.savez_compressed(file, *arrays, header=np.frombuffer(json.dumps(header).encode(), np.uint8))


def _restored(entry: Any, file: Any) -> Any:
    if not isinstance(entry, dict):
        return None if entry is None else file[f"arr_{entry}"]
    if "dict" in entry:
        return {name: _restored(part, file) for name, part in entry["dict"].items()}
    parts = [_restored(part, file) for part in entry["tuple"]]
    if not entry["fields"]:
        return tuple(parts)
    return collections.namedtuple("Inputs", entry["fields"])(*parts)


def _restored_split(entry: dict[str, Any], file: Any, links: Mapping[str, Link]) -> Split:
    fields = {f: _restored(entry.get(f), file) for f in (*_ARRAYS, "mask")}
    fields |= {g: {k: file[f"arr_{v}"] for k, v in entry[g].items()} for g in GROUPS}
    return Split(**fields, links=links, exchangeable=entry["exchangeable"])


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            yield json.loads(file["header"].tobytes()), file
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Delete it and repeat the command that made the run."
        ) from error


def load_task(path: Path) -> Task:
    with _reading(path) as (header, file):
        extras = header.pop("extras", {})
        links = {split: names for split, (_, *names) in extras.pop("links", {}).items()}
        # The links' arrays come last, in order.
        count, linking = len(file) - 1, 2 * sum(map(len, links.values()))
        last = (file[f"arr_{number}"] for number in range(count - linking, count))
        for name, split in header["splits"].items():
            own = {link: (next(last), next(last)) for link in links.get(name, ())}
            header["splits"][name] = _restored_split(split, file, own)
    return Task(**header | extras | {"events": tuple(Event(**e) for e in header["events"])})


def _skill_contents(skills: Sequence[Skill]) -> tuple[list[dict[str, Any]], list[np.ndarray]]:
    entries, arrays = [], list[np.ndarray]()
    for skill in skills:
        entry = {field: getattr(skill, field) for field in ("name", "kind", "group", "notes")}
        entry["examples"] = [
            (int(place), prompt, list(options), int(right))
            for place, prompt, options, right in skill.examples
        ]
        entry |= {"owners": len(arrays), "options": len(arrays) + 1}
        arrays += [skill.owners, skill.options]
        entries.append(entry | {"split": _numbered(skill.split, arrays)})
    return entries, arrays


def skills_digest(skills: Sequence[Skill]) -> str:
    """Not of their notes, whose wording may change while the scores stand."""
    entries, arrays = _skill_contents(skills)
    return _hash([entry | {"notes": []} for entry in entries], arrays)


def unchanged_names(old: Sequence[Skill], new: Sequence[Skill]) -> frozenset[str]:
    """Of the skills, and of the groups of them, that are the same in both."""

    def digests(skills: Sequence[Skill]) -> set[tuple[str, str]]:
        members = collections.defaultdict(list)
        for skill in skills:
            for name in filter(None, (skill.name, skill.group)):
                members[name].append(dataclasses.replace(skill, group=""))
        return {(name, skills_digest(own)) for name, own in members.items()}

    return frozenset(name for name, _ in digests(old) & digests(new))


def save_skills(skills: Sequence[Skill], file: BinaryIO) -> None:
    entries, arrays = _skill_contents(skills)
    _save(file, {"skills": entries}, arrays)


def load_skills(path: Path) -> list[Skill]:
    with _reading(path) as (header, file):
        for entry in header["skills"]:
            entry |= {field: _restored(entry[field], file) for field in ("owners", "options")}
            entry["split"] = _restored_split(entry["split"], file, {})
            entry["examples"] = [Example(*example) for example in entry["examples"]]
    return [Skill(**entry) for entry in header["skills"]]
