"""A skill's file as examples in text: a sample of them, with what only the whole file can tell."""

import collections
import dataclasses
import heapq
import itertools
import random
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_data.corpus import SPLIT_NAMES, SPLITS
from trace_data.errors import DataError, require
from trace_data.formats.skill_columns import KNOWN, READINGS, Layout, column_names, layout_of
from trace_data.formats.skill_examples import (
    DRAFTERS,
    UNWANTED,
    Draft,
    Fields,
    LeftOut,
    labelled,
)
from trace_data.formats.skill_files import read_records, skill_files
from trace_data.skill import Example

_CHECKED_RECORDS, _NAMED_PLACES = 20, 5
_CORPUS_COLUMNS = {"tokens", "words", "sentence", "text"}
_KEYS = {*"ABCDE", *"012345"}


@dataclasses.dataclass
class Omissions:
    """The records that are left out, by why."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    places: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def add(self, why: str, place: int) -> None:
        self.counts[why] += 1
        self.places[why] = [*self.places.get(why, ()), place][:_NAMED_PLACES]

    def notes(self, total: int) -> list[str]:
        return [f"Left out: {text}." for text in self._told(total)]

    def refuse_most(self, path: Path, total: int) -> None:
        """Those that are not meant to be scored do not count, unless there are no others."""
        wanted = total - self.counts[UNWANTED]
        require(
            wanted and 2 * (self.counts.total() - self.counts[UNWANTED]) <= wanted,
            f"{path}: {'; '.join(self._told(total))}. That leaves too few to stand for the skill. "
            "Mend or remove these records.",
        )

    def _told(self, total: int) -> list[str]:
        return [
            f"{count:,} of {total:,} records {why} ({some_places(self.places[why], count)})"
            for why, count in self.counts.items()
        ]


def some_places(places: Sequence[int], count: int) -> str:
    more = " and more" if count > _NAMED_PLACES else ""
    return f"counting from 0: {', '.join(map(str, places[:_NAMED_PLACES]))}{more}"


class Examples(NamedTuple):
    kind: str
    examples: Sequence[Example]
    drafts: Sequence[Draft]  # of each example
    notes: Sequence[str]


@dataclasses.dataclass
class Reader:
    """Parses records in turn, and keeps what they have told about their file."""

    columns: Mapping[str, str]
    classes: Sequence[str] = ()
    count: int = 0
    layouts: dict[tuple[str, ...], Layout] = dataclasses.field(default_factory=dict)
    omissions: Omissions = dataclasses.field(default_factory=Omissions)
    readings: set[str] = dataclasses.field(default_factory=lambda: set(READINGS))  # that fit all
    disputes: set[tuple[str, str]] = dataclasses.field(default_factory=set)  # between two of those

    def __post_init__(self) -> None:
        self.readings = (self.readings & self.columns.keys()) or self.readings

    @property
    def layout(self) -> Layout:
        return next(iter(self.layouts.values()))

    def drafts(self, path: Path) -> Iterator[Draft | None]:
        """Of each record, or None if it is left out."""
        yield from read_records(path, KNOWN | column_names(self.columns), self._parse)
        require(self.count, f"{path}, line 1: there are no records in the file.")

    def _parse(self, record: Any) -> Draft | None:
        fields = self.fields(flat_record(record))
        self.count += 1
        try:
            return self.draft(fields)
        except LeftOut as why:
            self.omissions.add(str(why), self.count - 1)
            return None

    def fields(self, record: Mapping[str, Any]) -> Fields:
        return Fields(record, self._layout(tuple(record)))

    def draft(self, fields: Fields) -> Draft:
        if self.classes:
            draft = labelled(fields, self.classes)
        else:
            draft = DRAFTERS[fields.layout.shape](fields)
        if draft.rights:
            self._narrow(draft.rights, draft.options)
        return draft

    def _layout(self, found: tuple[str, ...]) -> Layout:
        if found in self.layouts:
            return self.layouts[found]
        layout = layout_of(found, self.columns, bool(self.classes))
        if len(self.layouts) < 1000:  # records may each have a key of their own
            self.layouts[found] = layout
        require(
            layout.shape == self.layout.shape,
            f"the columns {', '.join(found)[:200]} are those of {layout.shape}, but the file opens "
            f"with {self.layout.shape}. Mend this record, or give each kind a file of its own.",
        )
        return layout

    def _narrow(self, rights: Mapping[str, int], options: Sequence[str]) -> None:
        require(
            self.readings & rights.keys(),
            f"this answer can only be {_either(set(rights))}, but the file's answers are "
            f"{_either(self.readings)}. Write them all in one way.",
        )
        self.readings &= rights.keys()
        for one, other in itertools.combinations(sorted(self.readings), 2):
            if options[rights[one]] != options[rights[other]]:
                self.disputes.add((one, other))

    def reading(self, path: Path) -> str:
        """The one way in which all the answers can be read."""
        readings = self.readings
        if self.classes and "answer_from_0" in readings:  # a classifier's own ids count from 0
            readings = readings - {"answer_from_1"}
        if any(readings.issuperset(dispute) for dispute in self.disputes):
            (column,) = self.layout.roles["label" if self.classes else "answer"]
            flags = " or ".join(f"--skill_columns={name}={column}" for name in sorted(readings))
            raise DataError(
                f"{path}: every answer in `{column}` could be {_either(readings)}. Say which with "
                f"{flags}."
            )
        return min(readings)


def _either(readings: set[str]) -> str:
    return " or ".join(READINGS[name] for name in sorted(readings))


def flat_record(record: Any) -> dict[str, Any]:
    """With names in lower case. ARC nests its question, and OpenAI a preference's input."""
    record = {"text": record} if isinstance(record, str) else record
    require(isinstance(record, dict), "a record must be an object with named fields, or a text.")
    flat: dict[str, Any] = {}
    for name, value in record.items():
        is_nested = name in ("question", "input") and isinstance(value, dict)
        for key, inner in value.items() if is_nested else [(name, value)]:
            key = key.strip().lower()
            require(key not in flat, f"two columns are named {key!r}. Rename one.")
            flat[key] = inner
    return flat


def read_examples(
    path: Path, columns: Mapping[str, str], classes: Sequence[str], most: int, seed: int
) -> Examples:
    """All of a file's, or `most` at random if that is not 0. With `classes`, for a classifier."""
    reader, chance = Reader(columns, tuple(classes)), random.Random(seed)
    found = ((place, draft) for place, draft in enumerate(reader.drafts(path)) if draft)
    drafts = dict(
        sorted(heapq.nsmallest(most, found, lambda _: chance.random()) if most else found)
    )
    reader.omissions.refuse_most(path, reader.count)
    omitted, layout = reader.omissions.notes(reader.count), reader.layout
    reading, kind = reader.reading(path), "labels" if classes else layout.shape
    examples = [
        Example(place, draft.prompt, tuple(draft.options), (draft.rights or {}).get(reading, 0))
        for place, draft in drafts.items()
    ]
    if kind == "completions" and {"completion", "answer"}.isdisjoint(columns):
        _refuse_keys(path, examples, layout)
    notes = [_columns_note(layout)]
    notes += dict.fromkeys(draft.form for draft in drafts.values() if draft.form)
    if kind == "text" and "label" in layout.roles:
        notes.append("The model is no classifier, so its loss on the texts is measured.")
    if kind in ("choices", "labels"):
        notes.append(f"Each answer is read as {READINGS[reading]}.")
    if len(drafts) < (usable := reader.count - reader.omissions.counts.total()):
        notes.append(f"A random sample of {most:,} of the {usable:,} examples (--max_examples).")
    kind = "completions" if kind == "conversations" else kind
    return Examples(kind, examples, list(drafts.values()), notes + omitted)


def _columns_note(layout: Layout) -> str:
    read = ", ".join(f"{role}={'+'.join(names)}" for role, names in layout.roles.items())
    unread = f", and not {', '.join(layout.unread)[:120]}" if layout.unread else ""
    return f"The columns that are read are {read}{unread} (--skill_columns)."


def _refuse_keys(path: Path, examples: Sequence[Example], layout: Layout) -> None:
    """Multiple choice, if its options are in columns with unusual names, looks like completions."""
    are_keys = all(example.options[0].strip() in _KEYS for example in examples)
    (column,) = layout.roles["completion"]
    require(
        not are_keys or len(layout.unread) < 2 or column == "completion",
        f"{path}: `{column}` looks like the key to multiple choice, but no options are known among "
        f"{', '.join(layout.unread)[:200]}. Name them, as in --skill_columns=choices=X+Y+Z, or "
        f"give --skill_columns=completion={column} to score it as text.",
    )


def meant_for(paths: Collection[Path], columns: Mapping[str, str]) -> list[Path]:
    """The files or folders that have any of the columns that are named; all, if none is named."""
    named = column_names(columns)

    def has_any(path: Path) -> bool:
        records = (
            read_records(file, KNOWN | named, flat_record) for file in skill_files(path).values()
        )
        return any(named.intersection(next(own, ())) for own in records)

    return [path for path in paths if not named or has_any(path)]


def check_skill_opening(path: str | Path, columns: Mapping[str, str] = {}) -> None:
    """Refuse at once what `read_skills` would refuse in the first records of any file."""
    files = skill_files(Path(path).expanduser()).values()
    meant = meant_for(files, columns) or files
    for file in files:
        reader = Reader(columns if file in meant else {})
        list(itertools.islice(reader.drafts(file), _CHECKED_RECORDS))


def record_splits(path: Path) -> list[str]:
    """Each record's `split`. There are none if the first has none, or all have the same."""

    def split_of(record: Any) -> str:
        name = str(flat_record(record).get("split") or "").strip().lower()
        return sys.intern(SPLIT_NAMES.get(name, name))

    found = read_records(path.expanduser(), KNOWN, split_of)
    splits = [first, *found] if (first := next(found, "")) else []
    if len(names := set(splits)) < 2:
        return []
    require(
        names <= SPLITS.keys(),
        f"{path}: the `split`s are {str(sorted(names))[:120]}. Give each train, val or test.",
    )
    return splits


def holds_records(path: str | Path) -> bool:
    """Whether a corpus is of conversations, completions, pairs or choices, with no plain text."""
    try:
        found = list(next(read_records(Path(path).expanduser(), KNOWN, flat_record), {}))
        return _CORPUS_COLUMNS.isdisjoint(found) and layout_of(found, {}, False).shape != "text"
    except DataError:  # `read_corpus` has its own words for what is wrong with it
        return False
