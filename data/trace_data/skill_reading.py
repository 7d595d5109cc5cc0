"""Skills from files: their examples, on a model's own tokens."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trace_data import skill_rows
from trace_data.chat import ChatTemplate, load_chat_template
from trace_data.encoder_skills import encoder_skill
from trace_data.errors import require
from trace_data.formats.skill_examples import Draft, LeftOut
from trace_data.formats.skill_files import skill_files
from trace_data.formats.skills import Examples, Omissions, meant_for, read_examples, some_places
from trace_data.skill import CHOSEN, Example, Skill
from trace_data.skill_rows import Row, Scored
from trace_data.split import MAX_SEQUENCE
from trace_data.tokenizer import Tokenizer, load_tokenizer, opening_ids

OBJECTIVES = ("next_token", "masked", "classes")
# Rows are padded to the longest. Past this many cells, none may be so many times the mean length.
_CELLS, _LONGEST = 2**23, 8
_CHARACTERS = 8192  # of text, for each example that `max_examples` allows


def read_skills(
    path: str | Path,
    tokenizer: Tokenizer | str | Path,
    *,
    name: str = "",
    columns: Mapping[str, str] = {},
    objective: str = "next_token",
    window: int = 2048,
    classes: Sequence[str] = (),
    max_examples: int = 2500,
    seed: int = 0,
    end_token: bool = False,
) -> list[Skill]:
    """Read a file of pairs, multiple choice, completions, conversations or text, or a folder.

    The kind is told from the names of the columns, as docs/skills.md lists them. Each skill's
    `notes` say how its examples were written out, and which were left out.

    Args:
        path: A file of JSON Lines, JSON, CSV, TSV, parquet or text, compressed or not, which is one
            skill. Or a folder, which is a skill for each such file, all in one `group`.
        tokenizer: The model's `tokenizer.json`, or its folder, where its chat template is too.
        name: Of the file's skill or the folder's group. By default the file's stem or the folder's.
        columns: By role, the columns that have other names than usual: `{"prompt": "Q"}`.
        objective: The model's: `next_token`, `masked` or `classes`.
        window: The most tokens that the model can read. A longer example is left out, and a longer
            document is read in several windows.
        classes: A classifier's names for its classes, in order.
        max_examples: A file with more gives a random sample of so many. 0 takes all.
        seed: Decides that sample.
        end_token: Whether to add one after each completion and score it, as TRL trains it.

    Raises:
        DataError: If a file is malformed or ambiguous, or most of its examples cannot be scored.

    Examples:
        >>> import tokenizers
        >>> from pathlib import Path
        >>> from trace_data import read_skills
        >>> words = tokenizers.models.WordLevel({"dogs": 0, "bark": 1, "barks": 2})
        >>> tokenizer = tokenizers.Tokenizer(words)
        >>> tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> tokenizer.save("tokenizer.json")
        >>> _ = Path("verbs.csv").write_text("prompt,chosen,rejected\\ndogs,bark,barks")
        >>> (skill,) = read_skills("verbs.csv", "tokenizer.json")
        >>> skill.name, skill.kind, skill.split.targets.tolist()
        ('verbs', 'pairs', [[1, 2]])
    """
    require(objective in OBJECTIVES, f"objective is {objective!r}; give {', '.join(OBJECTIVES)}.")
    require(window >= 2, f"window is {window}; give 2 or more.")
    require(max_examples >= 0, f"max_examples is {max_examples}; give 0 or more.")
    classes = classes if objective == "classes" else ()
    require(objective != "classes" or len(classes) > 1, "Give the names of the model's `classes`.")
    path, window = Path(path).expanduser(), min(window, MAX_SEQUENCE)
    loaded = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
    writer = _Writer(loaded, end_token)
    group = (name or path.resolve().name) if path.is_dir() else ""
    files, skills = skill_files(path), []
    meant = meant_for(files.values(), columns) or files.values()  # which then refuse them
    for stem, file in files.items():
        own_name = stem if group else name or stem
        read = read_examples(file, columns if file in meant else {}, classes, max_examples, seed)
        if read.kind == "text":
            read = _within(read, _CHARACTERS * max_examples, seed)
        if objective == "next_token":
            skill = _next_token_skill(own_name, file, read, writer, window)
        else:
            require(
                not any(draft.conversations for draft in read.drafts),
                f"{file} holds conversations, which a masked model has no format for. Give each "
                "record a `prompt` and a `completion` as text.",
            )
            skill = encoder_skill(
                own_name,
                read.kind,
                read.examples,
                loaded,
                objective=objective,
                window=window,
                classes=classes,
                seed=seed,
            )
        skills.append(dataclasses.replace(skill, group=group, notes=(*read.notes, *skill.notes)))
    return skills


def _within(read: Examples, characters: int, seed: int) -> Examples:
    """A random sample of documents that together have about so many, unless that is 0."""
    order = np.random.default_rng(seed).permutation(len(read.examples))
    sizes = np.cumsum([len(read.examples[index].options[0]) for index in order])
    kept = sorted(order[: np.searchsorted(sizes, characters) + 1])
    if not characters or len(kept) == len(order):
        return read
    note = f"The documents are long, so {len(kept):,} of them are drawn (--max_examples)."
    examples, drafts = [read.examples[i] for i in kept], [read.drafts[i] for i in kept]
    return Examples(read.kind, examples, drafts, [*read.notes, note])


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Turns examples into the tokens of a model that predicts the next one."""

    tokenizer: Tokenizer
    end_token: bool

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return load_chat_template(self.tokenizer)

    @functools.cached_property
    def opening(self) -> list[int]:
        return opening_ids(self.tokenizer)

    def options(self, draft: Draft, kind: str) -> tuple[list[Scored], list[str]]:
        """With notes on how they were made."""
        if draft.conversations:
            chats = list(map(self.template.render, draft.conversations))
            notes = [*self.template.notes, *chats[0].notes]
            notes.append("Only the assistant's turns are scored, with the tokens that end them.")
            return skill_rows.chat_options(chats, self.tokenizer), notes
        notes, is_completion = [], kind == "completions"
        if draft.is_whole or not (draft.prompt or draft.fillers):
            token = "".join(map(self.tokenizer.inner.id_to_token, self.opening))
            # lm-evaluation-harness puts its delimiter there too, so published scores have it.
            if kind in CHOSEN and _is_prose(draft.prompt + draft.options[0]):
                draft, token = draft._replace(prompt=f" {draft.prompt}"), f"{token} and a space"
            notes.append(f"A text with no prompt opens with {token}.")
        if draft.fillers:
            notes.append("Only the text after the gap is scored.")
        # A model may know an answer and go on after it, so stopping is no part of a skill.
        end = self.tokenizer.end if is_completion and self.end_token else []
        if is_completion:
            notes.append(f"Only the answer is scored{', with the end token' if end else ''}.")
        options = skill_rows.text_options(draft, self.tokenizer, self.opening, is_completion, end)
        return options, notes


def _is_prose(text: str) -> bool:
    """It has no opening of its own, such as a space or a special token."""
    return not text[0].isspace() and text[0] != "<"


def _next_token_skill(name: str, path: Path, read: Examples, writer: _Writer, window: int) -> Skill:
    omissions, notes = Omissions(), dict[str, None]()
    kept: dict[Example, list[Scored]] = {}
    for example, draft in zip(read.examples, read.drafts, strict=True):
        try:
            options, own_notes = writer.options(draft, read.kind)
        except LeftOut as why:
            omissions.add(str(why), example.place)
            continue
        notes |= dict.fromkeys(own_notes)
        if not all(any(option.is_scored) for option in options):
            omissions.add("have no token to score", example.place)
        elif read.kind != "text" and max(len(option.ids) for option in options) > window + 1:
            omissions.add(f"are longer than the model's {window:,} tokens", example.place)
        else:
            kept[example] = options
    omissions.refuse_most(path, len(read.examples))
    if read.kind == "text":
        width = min(window, _widest([len(option.ids) for (option,) in kept.values()]))
        start = writer.tokenizer.start
        rows = {x: skill_rows.window_rows(option, width, start) for x, (option,) in kept.items()}
        if any(len(own) > 1 for own in rows.values()):
            notes[f"A long document is read in windows of {width:,} tokens."] = None
    else:
        rows = _narrow_rows({x: skill_rows.row_of(own) for x, own in kept.items()}, omissions)
        omissions.refuse_most(path, len(read.examples))
    return Skill(
        name,
        skill_rows.split_of([row for own in rows.values() for row in own]),
        kind=read.kind,
        examples=list(rows),
        owners=np.repeat(np.arange(len(rows)), list(map(len, rows.values()))),
        notes=[*notes, *omissions.notes(len(read.examples)), *_ties(kept)],
    )


def _widest(lengths: Sequence[int]) -> int:
    return min(MAX_SEQUENCE, max(_CELLS, _LONGEST * sum(lengths)) // len(lengths))


def _narrow_rows(rows: Mapping[Example, Row], omissions: Omissions) -> dict[Example, list[Row]]:
    width = _widest([len(row.inputs) for row in rows.values()])
    for example, row in rows.items():
        if len(row.inputs) > width:
            omissions.add(f"need over {width:,} tokens, too many to pad all to", example.place)
    return {example: [row] for example, row in rows.items() if len(row.inputs) <= width}


def _ties(kept: Mapping[Example, Sequence[Scored]]) -> list[str]:
    places = [x.place for x, options in kept.items() if options.count(options[x.right]) > 1]
    note = (
        f"In {len(places):,} examples a wrong option is the same as the right one, so no model can "
        f"prefer it ({some_places(places, len(places))})."
    )
    return [note] if places else []
