"""A record of a training file as the text that a trainer made of it.

Where a record has the columns that TRL's `SFTTrainer` knows, this follows it. Any other is written
as a skill's right answer is.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_data import formats
from trace_data.chat import ChatTemplate, Span, load_chat_template
from trace_data.corpus import Sentence
from trace_data.errors import require
from trace_data.files import read_document
from trace_data.formats.messages import Conversation, conversation, is_conversation
from trace_data.formats.records import sentence_of
from trace_data.formats.skill_columns import KNOWN, column_names
from trace_data.formats.skill_examples import Fields, LeftOut
from trace_data.formats.skill_files import read_records, text_lines, unprinted
from trace_data.formats.skills import Reader, flat_record
from trace_data.split import IGNORED
from trace_data.subwords import text_of
from trace_data.tokenizer import Tokenizer

# A record with several of these, as Alpaca's with a `text` beside its parts, is read by the first.
_TRL_COLUMNS = (("prompt", "completion"), ("messages",), ("text",))
_FOR_TEMPLATES = ("tools", "functions", "chat_template_kwargs")
_ALL = "The loss is on every token."
_ANSWERS = "The loss is on the answers only, with the tokens that end them."
_ENDED = "The end token follows each text."
_GUESSED = "If training wrote these columns out in another way, give each record that as `text`."
_CHOSEN = (
    "Only each pair's chosen answer is read, as supervised fine-tuning would read it. What a "
    "preference loss such as DPO's learns from the rejected one is not scored."
)


class Corpus(NamedTuple):
    """How trace-jax read a file of text that it trained on itself."""

    format: str = ""
    text_column: str = ""
    has_words: bool = False  # and not a model's tokenizer
    has_labels: bool = False  # of words, so that its sentences were not joined
    role_ids: Mapping[str, int] = {}  # if it learned to write each sentence's frame


class Record(NamedTuple):
    text: str
    read: Sequence[str]  # the columns that it is made of
    notes: Sequence[str] = ()
    prompt: str | None = None  # how the text opens, if that has no loss
    spans: Sequence[Span] | None = None  # or else the characters that have one, if not all do
    is_chat: bool = False  # the template has written its special tokens
    label: int = 0  # a classifier's
    roles: Sequence[str | None] = ()  # of its words, for a frame
    ids: Sequence[int] = ()  # if the file gives them
    labels: Sequence[int] = ()  # of each of those


@dataclasses.dataclass
class RecordReader:
    path: Path
    tokenizer: Tokenizer
    objective: str
    classes: Sequence[str]
    scored: str | None
    columns: Mapping[str, str]
    corpus: Corpus | None
    answers: str = ""  # how a label or a right choice is written, once the whole file has told

    def __post_init__(self) -> None:
        # To a language model's trainer a `label` means nothing, so it leaves no record out.
        unlabelled = {} if self.classes else {"label": ""}
        self.skills = Reader(unlabelled | dict(self.columns), self.classes)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return load_chat_template(self.tokenizer)

    @functools.cached_property
    def vocabulary(self) -> int:
        return 1 + max(self.tokenizer.inner.get_vocab().values())

    def each(self, parse: Callable[[Any], Any]) -> Iterator[Any]:
        """`parse` of each record as the file has it, whose refusal then names its line."""
        names = {*KNOWN, *column_names(self.columns), "input_ids"}
        if self.corpus and not formats.is_parquet(self.path, self.corpus.format):
            form, text_column = self.corpus.format, self.corpus.text_column
            document = read_document(self.path)
            form = form or formats.format_of(document, text_column)
            if form == "text":
                return map(parse, text_lines(document))
            if form in ("conllu", "columns"):
                found = formats.stream_corpus(self.path, form, text_column)
                return (parse(sentence) for _, sentence in found)
            names = {text_column.lower()} if text_column else names
        return read_records(self.path, names, parse, blanks=True)

    def flat(self, given: Any) -> dict[str, Any]:
        """Its columns. A corpus's sentence may be a bare list of words."""
        has_none = given is None or (self.corpus and isinstance(given, Sentence | list))
        return {} if has_none else flat_record(given)

    def record(self, given: Any) -> Record:
        """Of a record as the file has it. It may be `LeftOut`."""
        if self.corpus:
            return self._sentence(given, self.corpus)
        flat = self.flat(given)
        filled = {name for name, value in flat.items() if value is not None}
        if not any(str(flat[name]).strip() for name in filled):
            raise LeftOut("are blank")
        if self.objective == "next_token" and not self.columns:
            if "input_ids" in filled:
                return self._tokenised(flat)
            if known := next((x for x in _TRL_COLUMNS if filled.issuperset(x)), ()):
                flat = {name: flat[name] for name in (*known, *_FOR_TEMPLATES) if name in flat}
        fields = self.skills.fields(flat)
        read = [name for names in fields.layout.roles.values() for name in names]
        if fields.layout.shape == "conversations":
            record = self._chat(fields)
        elif fields.layout.roles.keys() == {"prompt", "completion"}:
            record = self._completion(fields)
        else:
            record = self._as_skill(fields)
        note = f"The columns that are read are {', '.join(read)}."
        return record._replace(read=read, notes=[note, *record.notes])

    def _sentence(self, given: Any, corpus: Corpus) -> Record:
        sentence = given if isinstance(given, Sentence) else sentence_of(given, corpus.text_column)
        if not sentence.tokens:
            raise LeftOut("are blank")
        if sentence.split not in ("", "train"):
            raise LeftOut("are of another `split` than train")
        text = " ".join(sentence.tokens) if corpus.has_words else text_of(sentence)
        read = [corpus.text_column.lower(), "text", "sentence", "split", "end_logprob"]
        return Record(text, read, roles=sentence.labels.get("roles", ()))

    def _tokenised(self, flat: Mapping[str, Any]) -> Record:
        masks = ["assistant_masks"]
        if self.scored == "answers" or (
            not self.scored and {"prompt", "completion"} <= flat.keys()
        ):
            masks.append("completion_mask")
        names = [x for x in ("input_ids", "labels", "attention_mask", *masks) if flat.get(x)]
        lists = {name: unprinted(flat[name], name) for name in names}
        if not (ids := lists.get("input_ids")):
            raise LeftOut("are blank")
        for name, values in lists.items():
            require(
                isinstance(values, list)
                and len(values) == len(ids)
                and all(isinstance(x, int) for x in values)
                and all(
                    0 <= x < self.vocabulary for x in values if (name, x) != ("labels", IGNORED)
                ),
                f"`{name}` must be a list with a whole number from 0 to {self.vocabulary - 1} for "
                "each token. Give the ids that this model's tokenizer made.",
            )
        marks = zip(ids, *(lists[name] for name in masks if name in lists), strict=True)
        labels = lists.get("labels") or [token if all(own) else IGNORED for token, *own in marks]
        real = [
            i for i, is_real in enumerate(lists.get("attention_mask", [1] * len(ids))) if is_real
        ]
        note = f"The tokens and their loss are as {', '.join(names)} give them."
        return Record(
            "", names, [note], ids=[ids[i] for i in real], labels=[labels[i] for i in real]
        )

    def _chat(self, fields: Fields) -> Record:
        turns = fields.messages("messages")
        if not turns:
            raise LeftOut("are blank")
        if fields.text("system") and turns[0]["role"] != "system":
            turns = fields.messages("system", "system") + turns
        return self._rendered(conversation([], turns, fields.record), self.scored == "answers")

    def _rendered(self, chat: Conversation, answers_only: bool) -> Record:
        text, spans, notes = self.template.render(
            chat if answers_only else chat._replace(scored=())
        )
        notes = [*self.template.notes, *notes, _ANSWERS if answers_only else _ALL]
        return Record(text, (), notes, spans=spans if answers_only else None, is_chat=True)

    def _completion(self, fields: Fields) -> Record:
        if not any(is_conversation(fields.value(role)) for role in ("prompt", "completion")):
            return self._plain(fields.text("prompt"), fields.text("completion"))
        asked = conversation(fields.messages("prompt", "user"), [], fields.record)
        whole = conversation(
            asked.messages, fields.messages("completion", "assistant"), fields.record
        )
        record = self._rendered(whole, answers_only=False)
        if self.scored == "all":
            return record
        prompt = self.template.render(asked, cued=True).text
        return record._replace(prompt=prompt, notes=[*record.notes[:-1], _ANSWERS])

    def _plain(self, prompt: str, answer: str) -> Record:
        if not prompt or self.scored == "all":
            return Record(prompt + answer, (), [_ENDED, _ALL])
        return Record(prompt + answer, (), [_ENDED, _ANSWERS], prompt)

    def _as_skill(self, fields: Fields) -> Record:
        draft, shape = self.skills.draft(fields), fields.layout.shape
        right = (draft.rights or {}).get(self.answers, 0)
        if self.classes:
            return Record(draft.prompt, (), label=right)
        if draft.conversations:
            record = self._rendered(draft.conversations[right], self.scored != "all")
        else:
            record = self._plain(draft.prompt, draft.options[right])
        notes = {"text": [], "pairs": [_CHOSEN]}.get(shape, [draft.form, _GUESSED])
        return record._replace(notes=[*filter(None, notes), *record.notes])
