"""A conversation as the text that a model's chat template makes, and the assistant's part of it."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.ext
import jinja2.sandbox

from trace_data.errors import DataError, require
from trace_data.formats.messages import Conversation, Message
from trace_data.formats.skill_examples import LeftOut, shared_length
from trace_data.tokenizer import FILES, Tokenizer, special_tokens

FILE_PATTERNS = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TODAY = datetime.datetime(2024, 7, 26)  # the day that Llama's templates fall back on
Span = tuple[int, int]
# Unicode keeps these for a program's own use, so no text should have them.
_OPEN, _CLOSE, _MARK = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = dict.fromkeys(map(ord, _OPEN + _CLOSE + _MARK))
# Some of Llama 3's templates end every conversation by asking for one more turn.
_UNASKED_CUE = re.compile(r"<\|\w+\|>assistant(<\|\w+\|>)?\n+\Z")
_PLAIN = """\
{{ start_text }}{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{% for turn in messages %}
{{ turn.role | capitalize + ': ' + turn.content | trim -}}
{{ turn.tool_calls | tojson if turn.tool_calls -}}
{{ end_text if turn.role == 'assistant' -}}
{{ '\\n\\n' if add_generation_prompt or not loop.last -}}
{% endfor %}
{{ 'Assistant:' if add_generation_prompt }}"""
_PLAIN_NOTE = (
    'The model has no chat template, so conversations are written as "System: ...\\n\\nUser: ...'
    "\\n\\nAssistant: ...\", with the end token after each of the assistant's turns."
)
_MERGED = "The chat template refuses a system turn, so its text opens the user's first turn."


class Rendered(NamedTuple):
    text: str
    spans: Sequence[Span]  # of the characters that are scored
    notes: Sequence[str] = ()


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which a template says what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("marked"), [], [], body).set_lineno(line)

    def marked(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": TODAY.strftime}
    return sandbox.from_string(source)


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    sources: Mapping[str, str]  # by name: `default`, and perhaps `tool_use`
    tokens: Mapping[str, str]  # the special ones that it may ask for, such as `bos_token`
    units: re.Pattern[str]  # finds a special token, or else one character
    notes: Sequence[str]

    def render(self, conversation: Conversation, cued: bool = False) -> Rendered:
        """As it is written, which is what TRL trains on; or mended, if the template refuses it.

        If `cued`, it is a prompt: it ends by asking for the assistant's turn, and has no spans.
        """
        errors = []
        for mended, notes in _versions(conversation):
            try:
                if cued:
                    return Rendered(self._text(mended, mended.messages, cued), (), notes)
                return Rendered(*self._spanned(mended), notes)
            except Exception as error:  # noqa: BLE001  (a template is a program, and may raise any)
                errors.append(error)
        raise LeftOut(f"are refused by the chat template: {str(errors[0])[:200]}") from errors[0]

    def _marked(self, chat: Conversation, turns: Sequence[Message], cued: bool = False) -> str:
        uses_tools = chat.variables.get("tools") and "tool_use" in self.sources
        template = _compiled(self.sources["tool_use" if uses_tools else "default"])
        variables = {**self.tokens, "tools": None, "documents": None, **chat.variables}
        turns = list(map(_for_template, turns))
        return template.render(variables | {"messages": turns, "add_generation_prompt": cued})

    def _text(self, chat: Conversation, turns: Sequence[Message], cued: bool = False) -> str:
        return self._marked(chat, turns, cued).replace(_OPEN, "").replace(_CLOSE, "")

    def _spanned(self, chat: Conversation) -> tuple[str, list[Span]]:
        text, tagged = _untagged(self._marked(chat, chat.messages))
        if not tagged:
            return text, [self._turn(chat, place, text) for place in chat.scored]
        for place, turn in enumerate(chat.messages):
            if turn["role"] == "assistant" and place not in chat.scored:
                first, stop = self._turn(chat, place, text)
                tagged = [(a, b) for a, b in tagged if not first <= (a + b) // 2 < stop]
        return text, tagged

    def _turn(self, chat: Conversation, place: int, text: str) -> Span:
        """From where the model would be asked to write the turn to where it has ended it."""
        if any(turn["role"] == "user" for turn in chat.messages[:place]):
            first = self._end_of(chat, place - 1, text, cued=True)
        else:  # many templates write nothing without a user's turn
            turn = chat.messages[place]
            turns = _with_content(chat.messages, place, _MARK + turn["content"])
            first = shared_length(self._text(chat, turns), text)
        stop = self._end_of(chat, place, text, cued=False)
        said = self.units.findall(text[first:stop].rstrip())
        following = self.units.match(text, stop)
        if following and len(following[0]) > 1 and all(len(unit) == 1 for unit in said[-1:]):
            # Its end is another token than a last turn's, or is just the next speaker's name.
            stop = len(text) - len(text[following.end() :].lstrip("\n"))
        return first, stop

    def _so_far(self, chat: Conversation, turns: Sequence[Message], cued: bool) -> str:
        text = self._text(chat, turns, cued)
        return text if cued else _UNASKED_CUE.sub("", text)

    def _end_of(self, chat: Conversation, place: int, text: str, cued: bool) -> int:
        """Where a turn ends in the whole `text`; if `cued`, with the cue to the assistant."""
        if place == len(chat.messages) - 1:
            return len(_UNASKED_CUE.sub("", text))
        if text.startswith(so_far := self._so_far(chat, chat.messages[: place + 1], cued)):
            return len(so_far)
        # The template writes a turn otherwise once more follow. So the two texts are compared
        # only after the turn's own words, and the place is counted back from the end.
        turns = _with_content(chat.messages, place, chat.messages[place]["content"] + _MARK)
        closing, rest = (
            self.units.findall(written.rpartition(_MARK)[2])
            for written in (self._so_far(chat, turns[: place + 1], cued), self._text(chat, turns))
        )
        after = "".join(rest[shared_length(closing, rest) :])
        require(text.endswith(after), "it does not show where the assistant's turn is")
        return len(text) - len(after)


def _with_content(turns: Sequence[Message], place: int, content: str) -> list[Message]:
    return [*turns[:place], turns[place] | {"content": content}, *turns[place + 1 :]]


def _for_template(turn: Message) -> Message:
    """transformers gives a turn's reasoning under each name that templates look for."""
    names = [name for name in ("reasoning_content", "thinking", "reasoning") if name in turn]
    if not names:
        return turn
    return {"thinking": turn[names[0]], **turn, "reasoning_content": turn[names[0]]}


def _untagged(marked: str) -> tuple[str, list[Span]]:
    text, spans = "", []
    for index, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", marked)):
        if index % 2:
            spans.append((len(text), len(text) + len(part)))
        text += part
    return text, spans


def _versions(chat: Conversation) -> Iterator[tuple[Conversation, list[str]]]:
    turns = [turn | {"content": turn["content"].translate(_MARKS)} for turn in chat.messages]
    yield chat._replace(messages=turns), []
    if any("tool_calls" in turn for turn in turns):
        # OpenAI writes a call's arguments as a string of JSON, and many templates want an object.
        turns = json.loads(json.dumps(turns, default=str), object_hook=_with_parsed_arguments)
        yield chat._replace(messages=turns), []
    if [turn["role"] for turn in turns[:2]] == ["system", "user"]:
        merged = _with_content(turns[1:], 0, f"{turns[0]['content']}\n\n{turns[1]['content']}")
        yield Conversation(merged, [place - 1 for place in chat.scored], chat.variables), [_MERGED]


def _with_parsed_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(fields.get("arguments"), str):
        return fields
    try:
        return fields | {"arguments": json.loads(fields["arguments"])}
    except ValueError:
        raise LeftOut("have a tool call whose arguments are not JSON") from None


def load_chat_template(tokenizer: Tokenizer) -> ChatTemplate:
    """The one in the tokenizer's folder, or a plain one."""
    special = [x.content for x in tokenizer.inner.get_added_tokens_decoder().values() if x.special]
    whole = map(re.escape, sorted(special, key=len, reverse=True))
    units = re.compile("|".join([*whole, "."]), re.DOTALL)
    sources = _sources(tokenizer.folder) if tokenizer.folder else {}
    if not sources:
        start, end = (
            "".join(map(tokenizer.inner.id_to_token, ids))
            for ids in (tokenizer.start, tokenizer.end)
        )
        tokens = {"start_text": start, "end_text": end}
        return ChatTemplate({"default": _PLAIN}, tokens, units, [_PLAIN_NOTE])
    notes = ["Conversations are written by the model's chat template."]
    if "strftime_now" in sources["default"]:
        notes.append(f"The template is told that the date is {TODAY:%d %B %Y}.")
    return ChatTemplate(sources, special_tokens(tokenizer), units, notes)


def _sources(folder: Path) -> dict[str, str]:
    """As transformers finds them: files of their own come before the tokenizer's config."""
    single, legacy, several = FILE_PATTERNS
    files = {file.stem: file for file in folder.glob(several)}
    if (folder / single).exists():
        files["default"] = folder / single
    try:
        sources = {name: file.read_text("utf-8") for name, file in files.items()}
        for config in (folder / FILES[1], folder / legacy):
            if not sources and config.exists():
                given = json.loads(config.read_bytes()).get("chat_template") or {}
                if isinstance(given, list):
                    given = {entry["name"]: entry["template"] for entry in given}
                sources = {"default": given} if isinstance(given, str) else given
        require(
            not sources or "default" in sources,
            f"none of {', '.join(sources)} is named default",
        )
        for name in sources.keys() & {"default", "tool_use"}:
            _compiled(sources[name])
    except (OSError, ValueError, KeyError, TypeError, jinja2.TemplateError) as error:
        raise DataError(
            f"The chat template in {folder} cannot be read ({error}). Put the model's there as "
            f"{single}."
        ) from error
    return sources
