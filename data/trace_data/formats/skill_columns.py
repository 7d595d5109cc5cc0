"""What kind of example a record holds, and which of its columns has each role."""

import collections
import re
import string
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from trace_data.errors import DataError, require

# Each role's usual columns, in lower case. Two of one group are ambiguous; an earlier group wins.
_USUAL = {
    "prompt": ("prompt", "question_stem startphrase ctx"),
    "question": ("question query goal problem stem",),
    "instruction": ("instruction",),
    "context": ("context passage support article paragraph premise",),
    "input": ("input inputs",),
    "system": ("system system_prompt",),
    "messages": ("messages", "conversations conversation"),
    "completion": ("completion", "response output answer target targets solution"),
    "chosen": ("chosen preferred_output sentence_good good_sentence good",),
    "rejected": ("rejected non_preferred_output sentence_bad bad_sentence bad",),
    "choices": ("choices options endings candidates",),
    "answer": (
        "answerkey answer_key answer_idx answer_index correct_option cop",
        "answer correct correct_answer label gold target",
    ),
    "text": ("text sentence", "sentence1 text1 premise question1 document content review"),
    "second_text": ("sentence2 text2 hypothesis question2 text_pair",),
    "label": ("label labels",),
}
# Roles that name the column of answers, and say how it is written.
READINGS = {
    "answer_letter": "a letter",
    "answer_from_0": "a number from 0",
    "answer_from_1": "a number from 1",
    "answer_text": "the option's text",
}
KNOWN = frozenset(name for groups in _USUAL.values() for name in " ".join(groups).split())
_ASKING = ("prompt", "question", "instruction", "input", "context")
# The roles that each shape of record needs, and those that it may have. The first that fits is it.
_SHAPES = {
    "pairs": (("chosen", "rejected"), (*_ASKING, "system", "messages")),
    "choices": (("choices", "answer"), (*_ASKING, "text")),
    "conversations": (("messages",), ("system", "label")),
    "completions": (("completion",), (*_ASKING, "system", "label")),
    "text": (("text",), ("second_text", "label")),
}
_ANSWER = {"completions": "completion", "text": "label"}  # what a user's `answer` is in those
_OPTION = re.compile(r"(|option|opt?|choice|sol|ending|answer|ans|distractor)[ _]?([a-j]|\d)")
_FLAG = "--skill_columns"
_EXAMPLES = (
    f"Name their roles, as in {_FLAG}=prompt=Q,completion=A, or chosen=G,rejected=B, or "
    "question=Q,choices=X+Y+Z,answer=A, or messages=M, or text=T."
)


class Layout(NamedTuple):
    shape: str
    roles: Mapping[str, Sequence[str]]  # only `choices` may have several columns
    unread: Sequence[str]


def column_names(columns: Mapping[str, str]) -> set[str]:
    """All that a user's `columns` name, in lower case."""
    for role, name in columns.items():
        require(
            role in (*_USUAL, *READINGS) and isinstance(name, str),
            f"{_FLAG} has {role}={name}. Give a role and then a column's name, as in prompt=Q. The "
            f"roles are {', '.join([*_USUAL, *READINGS])}.",
        )
    return {name for role in columns for name in _named(role, columns[role])}


def _named(role: str, name: str) -> list[str]:
    parts = name.split("+") if role == "choices" else [name]
    return [part.strip().lower() for part in parts if part.strip()]


def layout_of(found: Sequence[str], columns: Mapping[str, str], is_classifier: bool) -> Layout:
    """Of a record whose columns are `found`. A role that `columns` leaves empty has no column."""
    given = {"answer" if r in READINGS else r: _named(r, name) for r, name in columns.items()}
    taken, listed = column_names(columns), f"the columns are {', '.join(found)[:300]}"
    missing = sorted(taken - set(found))
    require(not missing, f"{_FLAG} names {', '.join(missing)}, but {listed}. Mend the name.")
    free = [name for name in found if name not in taken]
    usual = {role: usual_columns(role, free) for role in _USUAL}
    options = [] if usual["choices"] else _option_columns(free)
    roles = {r: names for r, names in (usual | given).items() if names}
    if options and "choices" not in given:
        roles["choices"] = options
    if is_classifier and set(found) >= {"question", "sentence"} and not given:  # as QNLI has
        roles |= {"text": ["question"], "second_text": ["sentence"]}
    for shape, (needed, optional) in _SHAPES.items():
        named = {_ANSWER.get(shape, r) if r == "answer" else r: x for r, x in given.items() if x}
        own = {r: x for r in (*needed, *optional) if (x := named.get(r) or roles.get(r))}
        has_all = own.keys() >= {*needed, *named}
        is_asked = shape != "completions" or own.keys() & _ASKING
        if has_all and is_asked and (not is_classifier or (shape == "text" and "label" in own)):
            break
    else:
        if is_classifier:
            raise DataError(
                f"the model is a classifier, which needs a text and a label, but {listed}. Name "
                f"them, as in {_FLAG}=text=T,label=L, with second_text=S for a pair of texts."
            )
        raise DataError(f"the kind of skill cannot be told: {listed}. {_EXAMPLES}")
    own = {role: own[role] for role in own if role in named or not _is_replaced(role, own, named)}
    for role, names in own.items():
        require(
            len(names) == 1 or role in named or names is options,
            f"the {role} could be {' or '.join(names)}: {listed}. Name one, as in "
            f"{_FLAG}={role}={names[0]}.",
        )
    read = {name for names in own.values() for name in names}
    layout = Layout(shape, own, [name for name in found if name not in read])
    if shape == "choices" and "text" in roles.keys() - given.keys() - own.keys():
        text = roles["text"][0]
        require(
            text in read or "prompt" in own,
            f"`{text}` could be a passage that the question is about: {listed}. Give "
            f"{_FLAG}=context={text} to have it read, or {_FLAG}=text= to leave it out.",
        )
    if not any(given.values()):
        _refuse_halves(layout, roles, listed, "prompt" in given)
    return layout


def _is_replaced(role: str, found: Collection[str], named: Collection[str]) -> bool:
    """A `prompt` is all that the model reads, as in TRL, unless the user names what is asked."""
    has_prompt = "prompt" in named or (
        "prompt" in found and {"question", "instruction", "messages"}.isdisjoint(named)
    )
    if role == "prompt":
        return not has_prompt
    if role == "text":
        return any(other in found for other in _ASKING)
    return has_prompt and role in (*_ASKING, "messages")


def _refuse_halves(
    layout: Layout, roles: Mapping[str, Sequence[str]], listed: str, has_no_prompt: bool
) -> None:
    """A record with a part of a richer shape would be scored as something that it is not."""
    if layout.shape == "choices" and not has_no_prompt:
        require(
            layout.roles.keys() & {*_ASKING, "text"},
            f"no column is known to hold the question: {listed}. Name it, as in "
            f"{_FLAG}=question=Q, or give {_FLAG}=prompt= if there is none.",
        )
    if layout.shape in ("completions", "text"):
        halves = [("choices", "answer"), ("rejected", "chosen"), ("chosen", "rejected")]
        if layout.shape == "text" and "label" not in layout.roles:
            halves.append(("completion", "prompt"))
        for role, other in halves:
            require(
                role not in roles,
                f"there is a column of {role} but none of {other}: {listed}. {_EXAMPLES}",
            )


def usual_columns(role: str, found: Sequence[str]) -> list[str]:
    groups = ([name for name in found if name in group.split()] for group in _USUAL[role])
    return next(filter(None, groups), [])


def _option_columns(found: Sequence[str]) -> list[str]:
    """Such as A to D, or sol1 and sol2, in their order."""
    series: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for match in filter(None, map(_OPTION.fullmatch, found)):
        series[match[1]][match[2]] = match[0]
    if "correct_answer" in found and "distractor" in series:
        return [*sorted(series["distractor"].values()), "correct_answer"]
    runs = []
    for prefix, names in series.items():
        marks = "".join(sorted(names))
        orders = (string.ascii_lowercase, *((string.digits, string.digits[1:]) if prefix else ()))
        if len(marks) > 1 and any(order.startswith(marks) for order in orders):
            runs.append([names[mark] for mark in marks])
    require(
        len(runs) < 2,
        f"the options could be {' or '.join(map('+'.join, runs))}. Name one with {_FLAG}=choices=.",
    )
    return runs[0] if runs else []
