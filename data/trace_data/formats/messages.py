"""Conversations as TRL, OpenAI and ShareGPT write them, in the form that chat templates read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trace_data.corpus import encodable
from trace_data.errors import require
from trace_data.formats.skill_files import unprinted

Message = dict[str, Any]
_SPEAKERS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    "developer": "system",
    "observation": "tool",
}
_ROLES = ("system", "user", "assistant", "tool", "function", "ipython", "environment")
_PRINTED = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")


class Conversation(NamedTuple):
    messages: Sequence[Message]
    scored: Sequence[int]  # the places of the assistant's turns that count
    variables: Mapping[str, Any]  # for the template, such as `tools`


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | dict) or bool(isinstance(value, str) and _PRINTED.match(value))


def messages_of(value: Any, column: str) -> list[Message]:
    value = unprinted(value, column)
    return [_message(turn, column) for turn in (value if isinstance(value, list) else [value])]


def _message(turn: Any, column: str) -> Message:
    require(
        isinstance(turn, dict)
        and turn.keys() & {"role", "from"}
        and turn.keys() & {"content", "value", "tool_calls", "function_call"},
        f"`{column}` holds {ascii(turn)[:60]}. Give each turn a `role` and a `content`.",
    )
    # Parquet gives every turn the keys of all, as nulls.
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("from", message.get("role"))).strip().lower()
    role = _SPEAKERS.get(speaker, speaker)
    require(role in _ROLES, f"a turn's role is {speaker[:40]!r}. Use {', '.join(_ROLES[:4])}.")
    require(message.get("weight", 1) in (0, 1), "a turn's `weight` must be 0 or 1.")
    if "function_call" in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    content = message.pop("value", message.get("content", ""))
    return message | {"role": role, "content": _content(content)}


def _content(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    require(
        all(isinstance(text, str | int | float) for text in texts),
        f"a turn holds {ascii(content)[:60]}, and only text is read. Leave that record out.",
    )
    return encodable("".join(map(str, texts)))


def conversation(
    context: Sequence[Message], answer: Sequence[Message], record: Mapping[str, Any]
) -> Conversation:
    """The assistant's turns in `answer` are scored, but for those of weight 0."""
    scored = [
        place
        for place, turn in enumerate(answer, len(context))
        if turn["role"] == "assistant" and turn.get("weight", 1)
    ]
    name = "chat_template_kwargs"
    variables = unprinted(record.get(name) or {}, name)
    require(isinstance(variables, dict), f"`{name}` must be an object.")
    # An empty list would make some templates write their preamble for tools.
    tools = unprinted(record.get("tools") or record.get("functions") or None, "tools") or None
    variables = {key: value for key, value in variables.items() if value is not None}
    return Conversation([*context, *answer], scored, {"tools": tools, **variables})
