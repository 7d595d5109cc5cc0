"""A file that a model was trained on, as the tokens and the loss that its trainer gave it."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_data import skill_rows
from trace_data.chat import Rendered
from trace_data.corpus import encodable
from trace_data.encoder_skills import encoder_skill
from trace_data.errors import DataError, require
from trace_data.formats.skill_examples import LeftOut, shared_length
from trace_data.formats.skills import Omissions
from trace_data.formats.training_records import Corpus, Record, RecordReader
from trace_data.language import encoded_words
from trace_data.skill import Example
from trace_data.skill_reading import OBJECTIVES
from trace_data.skill_rows import Row, Scored
from trace_data.split import IGNORED, MAX_SEQUENCE, Split
from trace_data.tokenizer import Tokenizer, load_tokenizer
from trace_data.training_data import Block, TrainingData

_MOST_COLUMNS, _LONGEST_VALUE, _MOST_NOTES = 32, 100, 20
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # as a tokenizer decodes it


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingFile(TrainingData):
    reader: RecordReader = dataclasses.field(repr=False)
    window: int
    columns: Sequence[str]
    stamp: tuple[int, int]  # of the file, when the digest was made
    kept: Collection[int] | None = dataclasses.field(default=None, repr=False)  # if not all are

    def trained_in(self, split: Split) -> "TrainingFile":
        """Without the records that a run held out of its training `split`, which taught nothing."""
        found = self._rows_by_place(split)
        rows = [row for own in found.values() for row in own]
        notes = [f"The run trained on {len(found):,} of the records, and only those are scored."]
        if len(set(rows)) < len(rows):
            notes.append("A fork without a record drops its windows, with the other text in them.")
        if strangers := len(split) - len(set(rows)):
            notes.append(
                f"{strangers:,} of its {len(split):,} training rows are of no record here."
            )
        digest = hashlib.sha256(repr((self.digest, sorted(found))).encode()).hexdigest()[:32]
        return dataclasses.replace(
            self, digest=digest, notes=[*self.notes, *notes], kept=set(found)
        )

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """A character that several tokens spell goes to the last of them, and the rest get none."""
        ids, inner = list(map(int, ids)), self.reader.tokenizer.inner
        texts, first = super().token_texts(ids), 0
        for last, text in enumerate(texts):
            if _PART_OF_A_CHARACTER in text:
                whole = inner.decode(ids[first : last + 1])
                goes_on = _PART_OF_A_CHARACTER in "".join(texts[last + 1 : last + 2])
                texts[last] = "" if goes_on and whole.endswith(_PART_OF_A_CHARACTER) else whole
            if texts[last]:
                first = last + 1
        return texts

    def _rows_by_place(
        self, split: Split, special: Sequence[int] = ()
    ) -> Mapping[int, Sequence[int]]:
        tokenizer = self.reader.tokenizer
        return super()._rows_by_place(split, tokenizer.start + tokenizer.closing + tokenizer.end)

    def _records(self) -> Iterable[Any]:
        require(
            _stamp(self.reader.path) == self.stamp,
            f"{self.reader.path} has changed since it was first read. Run the command again.",
        )
        return self.reader.each(lambda given: given)

    def _block(self, records: Mapping[int, Any]) -> Block | None:
        read: dict[int, Record] = {}
        for place, given in records.items():
            try:
                if self.kept is None or place in self.kept:
                    read[place] = self.reader.record(given)
            except LeftOut:  # the notes have counted it
                continue
        is_decoder = self.reader.objective == "next_token"
        if not read or not (made := self._decoded(read) if is_decoder else self._encoded(read)):
            return None
        places, split, owners = made
        decode = self.reader.tokenizer.inner.decode
        texts = [read[i].text or decode(read[i].ids, skip_special_tokens=False) for i in places]
        values = [_scalars(self.reader.flat(records[place])) for place in places]
        columns = {name: [own.get(name, "") for own in values] for name in self.columns}
        return Block(np.array(places), split, owners, texts, columns)

    def _decoded(self, records: Mapping[int, Record]) -> tuple[list[int], Split, np.ndarray] | None:
        rows = {place: self._rows(record) for place, record in records.items()}
        rows = {place: own for place, own in rows.items() if any(any(x.weights) for x in own)}
        if not rows:
            return None
        split = skill_rows.split_of([row for own in rows.values() for row in own])
        return list(rows), split, np.repeat(np.arange(len(rows)), list(map(len, rows.values())))

    def _encoded(self, records: Mapping[int, Record]) -> tuple[list[int], Split, np.ndarray]:
        classes = tuple(self.reader.classes)
        skill = encoder_skill(
            self.name,
            "labels" if classes else "text",
            [
                Example(place, x.text, classes, x.label)
                if classes
                else Example(place, "", [x.text])
                for place, x in records.items()
            ],
            self.reader.tokenizer,
            objective=self.reader.objective,
            window=self.window,
            classes=classes,
        )
        return [example.place for example in skill.examples], skill.split, skill.owners

    def _rows(self, record: Record) -> list[Row]:
        tokenizer, corpus, window = self.reader.tokenizer, self.reader.corpus, self.window
        if record.ids:
            ids, labels = list(record.ids[:window]), record.labels[1:window]
            weights = [label != IGNORED for label in labels]
            return [Row(ids[:-1], [max(x, 0) for x in labels], weights, [0] * len(labels))]
        if corpus and corpus.has_words:
            words = tokenizer.encode([record.text])[0].ids
            pieces = (slice(first, first + window) for first in range(0, len(words), window))
            return [_words_row(words[x], record.roles[x], corpus) for x in pieces]
        if corpus and corpus.has_labels:  # a row then had to hold its last token too
            opening, window = tokenizer.start or tokenizer.end, window - 1
            ids = opening + tokenizer.encode([record.text])[0].ids + tokenizer.closing
            is_scored = [True] * len(ids)
        else:
            ids, is_scored = _tokens(record, tokenizer)
        if corpus:
            return skill_rows.window_rows(Scored(ids, is_scored), window, tokenizer.start)
        return [skill_rows.row_of([Scored(ids[:window], is_scored[:window])])]


def _words_row(words: list[int], roles: Sequence[str | None], corpus: Corpus) -> Row:
    ids, *_, first = encoded_words(words, roles, corpus.role_ids)
    return skill_rows.row_of([Scored(ids, [place >= first for place in range(len(ids))])])


def _tokens(record: Record, tokenizer: Tokenizer) -> Scored:
    if record.spans is not None:
        return skill_rows.chat_options([Rendered(record.text, record.spans)], tokenizer)[0]
    whole, prompt = tokenizer.encode([record.text, record.prompt or ""])
    ids = whole.ids if record.is_chat else tokenizer.framed(whole)
    first = shared_length(ids, prompt.ids if record.is_chat else tokenizer.start + prompt.ids)
    first = 1 if record.prompt is None else first
    return Scored(ids, [place >= first for place in range(len(ids))])


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _scalars(flat: Mapping[str, Any]) -> dict[str, str]:
    """As text. Those of an object, such as `meta`, are named as `meta.source`."""
    objects = {name: value for name, value in flat.items() if isinstance(value, dict)}
    inner = {f"{name}.{key}": x for name, value in objects.items() for key, x in value.items()}
    found = {**flat, **inner}.items()
    return {
        encodable(k): encodable(str(x)) for k, x in found if not isinstance(x, list | dict | None)
    }


@dataclasses.dataclass
class _Survey:
    """What one reading of all the records tells, with no tokenising."""

    reader: RecordReader
    count: int = 0
    hasher: Any = dataclasses.field(default_factory=hashlib.sha256)
    omissions: Omissions = dataclasses.field(default_factory=Omissions)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    is_short: dict[str, bool] = dataclasses.field(default_factory=dict)  # of each other column

    def add(self, given: Any) -> None:
        self.count += 1
        try:
            record = self.reader.record(given)
        except LeftOut as why:
            self.omissions.add(str(why), self.count - 1)
            self.hasher.update(b"left out")
            return
        values = {
            name: x
            for name, x in _scalars(self.reader.flat(given)).items()
            if name not in record.read
        }
        self.hasher.update(ascii((given, record)).encode())
        if len(self.notes) < _MOST_NOTES:
            self.notes |= dict.fromkeys(record.notes)
        for name, value in values.items():
            if name in self.is_short or len(self.is_short) < _MOST_COLUMNS:
                self.is_short[name] = self.is_short.get(name, True) and len(value) <= _LONGEST_VALUE


def read_training_data(
    path: str | Path,
    tokenizer: Tokenizer | str | Path,
    *,
    objective: str = "next_token",
    classes: Sequence[str] = (),
    window: int = 2048,
    scored: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> TrainingData:
    """Read the file that a model was trained on, to ask which of its records taught a skill.

    Records with `input_ids`, `prompt` and `completion`, `messages` or `text` get the tokens and the
    loss that TRL's `SFTTrainer` gives them. Any other that `read_skills` knows is written as its
    right answer. The file is checked whole at once, and is never held whole.

    Args:
        path: A file of JSON Lines, JSON, CSV, TSV, parquet or text, compressed or not.
        tokenizer: The model's `tokenizer.json`, or its folder, where its chat template is too.
        objective: The model's: `next_token`, `masked` or `classes`.
        classes: A classifier's names for its classes, in order.
        window: The trainer's `max_length`. A record with more tokens is cut at its end.
        scored: Which tokens had a loss: `all`, or only those of the `answers`. By default, as in
            TRL, all of a text or of `messages`, and the answer where there is a prompt.
        columns: By role, the columns that have other names than usual: `{"prompt": "Q"}`.

    Raises:
        DataError: If the file is malformed or ambiguous, or has no record to train on.

    Examples:
        >>> import tokenizers
        >>> from pathlib import Path
        >>> from trace_data import read_training_data
        >>> words = tokenizers.models.WordLevel({"dogs": 0, "bark": 1, "bite": 2})
        >>> tokenizer = tokenizers.Tokenizer(words)
        >>> tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> tokenizer.save("tokenizer.json")
        >>> _ = Path("train.csv").write_text("text,source\\ndogs bark,web\\n,web\\ndogs bite,news")
        >>> block = read_training_data("train.csv", "tokenizer.json").whole()
        >>> block.places.tolist(), block.split.targets.tolist(), block.columns
        ([0, 2], [[1], [2]], {'source': ['web', 'news']})
    """
    require(objective in OBJECTIVES, f"objective is {objective!r}; give {', '.join(OBJECTIVES)}.")
    require(objective != "classes" or len(classes) > 1, "Give the names of the model's `classes`.")
    require(scored in (None, "all", "answers"), f"scored is {scored!r}; give all or answers.")
    require(window >= 2, f"window is {window}; give 2 or more.")
    loaded = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
    classes = tuple(classes) if objective == "classes" else ()
    path = Path(path).expanduser()
    reader = RecordReader(path, loaded, objective, classes, scored, columns or {}, None)
    return _read(reader, min(window, MAX_SEQUENCE))


def read_own_corpus(
    path: str | Path, tokenizer: Tokenizer, split: Split, corpus: Corpus | None, window: int
) -> TrainingData:
    """The records that trace-jax made a training `split` of: a `corpus`'s, or else chats or pairs.

    Of a corpus, a record that is longer than the `window` is read in several rows, as it was then.
    """
    reader = RecordReader(
        Path(path).expanduser(), tokenizer, "next_token", (), "answers", {}, corpus
    )
    return _read(reader, window).trained_in(split)


def _read(reader: RecordReader, window: int) -> TrainingFile:
    path, survey = reader.path, _Survey(reader)
    require(
        path.is_file(),
        f"{path} is not a file. Give the training data as one file, as Dataset.to_json writes.",
    )
    stamp = _stamp(path)
    try:
        for _ in reader.each(survey.add):
            pass
        reader.answers = reader.skills.reading(path)
    except DataError as error:  # the readers of skills name their own flag
        message = str(error).replace("--skill_columns", "--data_columns")
        raise DataError(message.replace("of skill", "of record")) from error
    omitted = survey.omissions.notes(survey.count)
    require(
        survey.count > survey.omissions.counts.total(),
        " ".join([f"{path} has no record to train on.", *omitted]),
    )
    tokenizer, roles = reader.tokenizer, reader.corpus.role_ids if reader.corpus else {}
    tokens = (tokenizer.inner.to_str(), tokenizer.start, tokenizer.closing, tokenizer.end)
    settings = (reader.objective, reader.classes, reader.answers, reader.corpus, window)
    survey.hasher.update(ascii((tokens, settings)).encode())
    notes = ["An example's index is its record's place in the file, from 0.", *survey.notes]
    if reader.objective == "masked":
        notes = [notes[0], "Each record is scored under one fixed draw of masks, not training's."]
    elif not reader.corpus:
        notes.append(f"A record is cut after {window:,} tokens, and left out if none has a loss.")
    return TrainingFile(
        path.name,
        survey.hasher.hexdigest()[:32],
        [*notes, *omitted],
        survey.count,
        [*tokenizer.names_in_text(), *(f" {role}" for role in roles)],
        reader,
        window,
        [name for name, is_short in survey.is_short.items() if is_short],
        stamp,
    )
