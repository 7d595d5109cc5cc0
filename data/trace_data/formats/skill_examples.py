"""One record as an example: its prompt, its options, and which of them its answer may mean."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trace_data.corpus import encodable
from trace_data.errors import require
from trace_data.formats.messages import (
    Conversation,
    Message,
    conversation,
    is_conversation,
    messages_of,
)
from trace_data.formats.skill_columns import Layout, usual_columns
from trace_data.formats.skill_files import unprinted

SECOND_TEXT = "\x1e"  # between the two texts of a classifier's example
_LETTERS = string.ascii_uppercase
_LETTERED = re.compile(r"\s*\(?([A-Za-z])\s?(?:\)|[.:](?=\s))\s*")
_PROMPT_PARTS = ("instruction", "context", "text", "input", "question", "prompt")
_HELLASWAG = ("activity_label", "ctx_a", "ctx_b")
_UNLABELLED = "have no answer or label"
UNWANTED = "are marked as unwanted by a false `label`"


class LeftOut(Exception):
    """The record is sound but cannot be scored. The message goes on from "3 records"."""


class Draft(NamedTuple):
    """An example before the whole file has said how its answer is written.

    The model reads `prompt + option`, or else the option's conversation.
    """

    prompt: str
    options: Sequence[str]
    form: str = ""  # a sentence on how the text was put together
    rights: Mapping[str, int] | None = None  # by each way to read the answer that fits it
    conversations: Sequence[Conversation] = ()
    fillers: Sequence[str] = ()  # what opens each option, and is read but not scored
    is_whole: bool = False  # the prompt is only how its options begin, and opens as they would


class Fields(NamedTuple):
    record: Mapping[str, Any]
    layout: Layout

    def has(self, role: str) -> bool:
        return role in self.layout.roles

    def column(self, role: str) -> str:
        return self.layout.roles[role][0]

    def value(self, role: str) -> Any:
        return self.record[self.column(role)] if self.has(role) else None

    def text(self, role: str) -> str:
        return _text(self.value(role), self.column(role)) if self.has(role) else ""

    def messages(self, role: str, speaker: str = "") -> list[Message]:
        """Plain text is one turn of the `speaker`, if there is one."""
        value = self.value(role)
        if speaker and not is_conversation(value):
            value = {"role": speaker, "content": self.text(role)}
        return messages_of(value or [], self.column(role))


def _text(value: Any, column: str) -> str:
    require(
        isinstance(value, str | int | float | None),
        f"`{column}` holds {ascii(value)[:40]}, which is not text. Give text, or name another "
        "column with --skill_columns.",
    )
    is_blank = value is None or value != value  # pandas writes NaN
    return "" if is_blank else encodable(str(value))


def _filled(texts: Sequence[Any], what: str) -> None:
    if not all(texts):
        raise LeftOut(f"have an empty {what}")


def _prompt(fields: Fields) -> tuple[str, str]:
    """As text, and the form that it was given."""
    roles = list(filter(fields.has, _PROMPT_PARTS))
    if roles[-1:] == ["question"]:
        before = "".join(fields.text(role).lstrip() + "\n" for role in roles[:-1])
        _filled([question := fields.text("question").strip()], "question")
        form = "".join(f"{role.upper()}\\n" for role in roles[:-1])
        return f"{before}Question: {question}\nAnswer:", f"{form}Question: QUESTION\\nAnswer:"
    form = "\\n\\n".join(map(str.upper, roles))
    return "\n\n".join(filter(None, map(fields.text, roles))), form


def _spaced(prompt: str, options: Sequence[str]) -> list[str]:
    """With a space before each, unless the file has put white space there."""
    is_joined = not prompt or prompt[-1].isspace()
    return [text if is_joined or text[0].isspace() else f" {text}" for text in options]


def _is_chat(fields: Fields, *answers: str) -> bool:
    """An instruction or a system prompt is meant for a chat model."""
    is_instructed = any(map(fields.has, ("messages", "instruction", "system")))
    return is_instructed or any(is_conversation(fields.value(x)) for x in ("prompt", *answers))


def _opening_turns(fields: Fields) -> list[Message]:
    if is_conversation(fields.value("prompt")):
        return fields.messages("prompt")
    if fields.has("messages") and (turns := fields.messages("messages")):
        # Beside a pair, they may end with the chosen answer.
        return turns[:-1] if turns[-1]["role"] == "assistant" else turns
    roles = ("instruction", "question", "context", "input", "prompt")
    asked = "\n\n".join(filter(None, map(fields.text, roles)))
    earlier = unprinted(fields.record.get("history") or [], "history")  # as Alpaca may have
    require(
        isinstance(earlier, list) and all(isinstance(x, list) and len(x) == 2 for x in earlier),
        "`history` must be a list of [instruction, response] pairs.",
    )
    said = [turn for pair in earlier for turn in zip(("user", "assistant"), pair, strict=True)]
    said += [("user", asked)] if asked else []
    return messages_of([{"role": role, "content": text} for role, text in said], "history")


def _chat(fields: Fields, context: list[Message], answers: Sequence[list[Message]]) -> Draft:
    """`answers` has the turns of each option, which all follow the `context`."""
    if fields.text("system") and all(turn["role"] != "system" for turn in context + answers[0]):
        context = fields.messages("system", "system") + context
    chats = [conversation(context, answer, fields.record) for answer in answers]
    for chat in chats:
        said = (chat.messages[place] for place in chat.scored)
        if not any(turn["content"].strip() or turn.get("tool_calls") for turn in said):
            raise LeftOut("have no words of the assistant's to score")
    first = min(chat.scored[0] for chat in chats)
    options = [_transcript(chat.messages[first:]).removeprefix("assistant: ") for chat in chats]
    form = "The instruction and any input are the user's turn." if fields.has("instruction") else ""
    return Draft(_transcript(chats[0].messages[:first]), options, form, conversations=chats)


def _transcript(turns: Sequence[Message]) -> str:
    return "\n".join(f"{t['role']}: {t['content'] or t.get('tool_calls', '')}" for t in turns)


def _wanted(fields: Fields) -> None:
    """In TRL's unpaired preferences, `label` says whether the answer is a good one."""
    label = str(fields.value("label")).strip().lower().removesuffix(".0")
    if label in ("false", "0"):
        raise LeftOut(UNWANTED)
    require(
        label == "1" or not label.isdecimal(),
        f"the label is {label[:40]}, but a label beside an answer says whether that is wanted, and "
        "0 leaves it out. Give --skill_columns=label= to score every answer.",
    )


def _conversation(fields: Fields) -> Draft:
    _wanted(fields)
    turns = fields.messages("messages")
    for column in usual_columns("completion", fields.layout.unread):
        require(
            not turns or turns[-1]["role"] == "assistant",
            f"the last turn's answer seems to be in `{column}`. Give --skill_columns=prompt="
            f"{fields.column('messages')},completion={column}, or take that column out.",
        )
    return _chat(fields, [], [turns])


def _completion(fields: Fields) -> Draft:
    _wanted(fields)
    if _is_chat(fields, "completion"):
        return _chat(fields, _opening_turns(fields), [fields.messages("completion", "assistant")])
    (prompt, form), answer = _prompt(fields), fields.text("completion")
    _filled([answer.strip()], "answer")
    if form.endswith("Answer:"):
        return Draft(prompt, _spaced(prompt, [answer]), _read_as(f"{form} ANSWER"))
    return Draft(prompt, [answer], f"{_read_as(form)} The answer follows it with no space added.")


def _read_as(form: str) -> str:
    return f'The model reads "{form.strip()}".'


def _pair(fields: Fields) -> Draft:
    roles = ("chosen", "rejected")
    if _is_chat(fields, *roles):
        answers = [fields.messages(role, "assistant") for role in roles]
        _filled(answers, "option")
        if answers[0][0]["role"] == "assistant" or answers[0][0] != answers[1][0]:
            return _chat(fields, _opening_turns(fields), answers)
        # Each holds the whole conversation. A `prompt` beside them only repeats how it opens.
        shared = min(shared_length(*answers), *(len(answer) - 1 for answer in answers))
        return _chat(fields, answers[0][:shared], [answer[shared:] for answer in answers])
    (prompt, form), options = _prompt(fields), [fields.text(role) for role in roles]
    _filled(options, "option")
    if prompt and not all(option.startswith(prompt) and option != prompt for option in options):
        return Draft(prompt, _spaced(prompt, options), _read_as(f"{form} OPTION"))
    if fields.column("chosen") != "chosen" and not prompt:
        return Draft("", options, "Each option is scored whole.")
    opening = options[0][: shared_length(*map(str.rstrip, options))]
    prompt = prompt or opening[: max(opening.rfind(" "), opening.rfind("\n"), 0)]
    form = "The words that both options open with are the prompt."
    return Draft(prompt, [option[len(prompt) :] for option in options], form, is_whole=True)


def shared_length(*sequences: Sequence[Any]) -> int:
    """Of the beginning that all of them have."""
    differing = (n for n, x in enumerate(zip(*sequences, strict=False)) if x.count(x[0]) < len(x))
    return next(differing, min(map(len, sequences)))


def _choice(fields: Fields) -> Draft:
    written, marks = _options(fields)
    options = _without_letters(written)
    if len(options) < 2:
        raise LeftOut("have under two options")
    _filled([option.strip() for option in options], "option")
    if fields.column("answer") in fields.layout.roles["choices"]:  # SciQ's is its last option
        rights = {"answer_text": len(options) - 1}
    else:
        rights = _rights(fields.text("answer"), [written, options], marks)
    prompt, form = _prompt(fields)
    if "ctx" in fields.layout.roles.get("prompt", ()) and fields.record.keys() >= {*_HELLASWAG}:
        activity, first, second = (_text(fields.record[name], name) for name in _HELLASWAG)
        prompt = _without_headings(f"{activity}: {first} {second.capitalize()}")
        options, form = [_without_headings(x) or x for x in options], "ACTIVITY: CONTEXT"
    if form == "TEXT" and (gap := re.fullmatch(r"([^_]*)_+([^_]*[^_\s])\s*", prompt)):
        # The options fill a gap, and what is scored is how likely each makes the rest.
        before = gap[1].rstrip()
        fillers = [gap[1][len(before) :] + option for option in options]
        form = "Each option fills the sentence's gap."
        return Draft(before, [f"{x} {gap[2].strip()}" for x in fillers], form, rights, (), fillers)
    return Draft(prompt, _spaced(prompt, options), _read_as(f"{form} OPTION"), rights)


def _without_headings(text: str) -> str:
    """HellaSwag keeps WikiHow's markup, which lm-evaluation-harness takes out."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _options(fields: Fields) -> tuple[list[str], list[str]]:
    """Their texts, and the marks that the file gives them, if it does."""
    column, *others = columns = fields.layout.roles["choices"]
    marks: Any = []
    if others:
        texts = [_text(fields.record[name], name) for name in columns]
        while texts and not texts[-1].strip() and "correct_answer" not in columns:
            texts.pop()  # a question with fewer options than the table has columns
        return [text.strip() for text in texts], marks
    found = unprinted(fields.value("choices") or [], column)
    if isinstance(found, dict) and "text" in found:
        found, marks = found["text"], found.get("label") or []
    elif isinstance(found, dict):
        marks = [mark for mark in found if found[mark] is not None]
        found = [found[mark] for mark in marks]
    require(
        isinstance(found, list | tuple) and len(marks) in (0, len(found)),
        f"`{column}` holds {ascii(found)[:40]}. Give a list of the options.",
    )
    if all(isinstance(option, dict) and "text" in option for option in found):
        found, marks = [x["text"] for x in found], [x["label"] for x in found if "label" in x]
    return [_text(option, column) for option in found], [str(mark).upper() for mark in marks]


def _without_letters(options: Sequence[str]) -> list[str]:
    """The "B)" of "B)600" says nothing where the prompt does not list the options."""
    found = [_LETTERED.match(option) for option in options]
    letters = "".join(match[1].upper() if match else "?" for match in found)
    if not _LETTERS.startswith(letters):
        return list(options)
    return [match.string[match.end() :] for match in found if match]


def _rights(
    answer: str, spellings: Sequence[Sequence[str]], marks: Sequence[str]
) -> dict[str, int]:
    """The option that `answer` means, under each reading by which it means one."""
    answer, count, rights = answer.strip(), len(spellings[0]), dict[str, int]()
    for same in (str.strip, lambda text: text.strip().casefold()):
        for texts in spellings:
            if same(answer) in (alike := list(map(same, texts))):
                rights.setdefault("answer_text", alike.index(same(answer)))
    mark, letters = answer.strip("().").upper(), list(marks or _LETTERS[:count])
    if mark in letters:
        rights["answer_letter"] = letters.index(mark)
    elif number := re.fullmatch(r"(\d{1,9})(\.0)?", answer):
        for first in (0, 1):
            if 0 <= int(number[1]) - first < count:
                rights[f"answer_from_{first}"] = int(number[1]) - first
    if not answer or (not rights and answer in ("-1", "-1.0", "-")):
        raise LeftOut(_UNLABELLED)
    require(
        rights,
        f"the answer {answer[:40]!r} is no letter, number or text of one of the {count} options "
        f"{ascii(spellings[0])[:160]}. Mend it, or name another column with --skill_columns.",
    )
    return rights


def _document(fields: Fields) -> Draft:
    text = "\n".join(filter(None, map(fields.text, ("text", "second_text"))))
    _filled([text.strip()], "text")
    return Draft("", [text])


def labelled(fields: Fields, classes: Sequence[str]) -> Draft:
    """For a classifier, whose options are its classes."""
    texts = [fields.text(role) for role in ("text", "second_text") if fields.has(role)]
    _filled([text.strip() for text in texts], "text")
    label = fields.text("label")
    if label.lower() in ("false", "true") and label.lower() not in map(str.lower, classes):
        label = str(int(label.lower() == "true"))
    prompt = SECOND_TEXT.join(text.replace(SECOND_TEXT, " ") for text in texts)
    # A class's mark is its name, since no letter stands for one.
    rights = _rights(label, [classes], [SECOND_TEXT] * len(classes))
    return Draft(prompt, classes, rights=rights)


DRAFTERS = {
    "pairs": _pair,
    "choices": _choice,
    "conversations": _conversation,
    "completions": _completion,
    "text": _document,
}
