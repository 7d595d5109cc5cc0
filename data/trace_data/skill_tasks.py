"""Skills' right answers as splits, for the signals that read `train` and `val`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trace_data.corpus import SPLITS
from trace_data.errors import require
from trace_data.formats.skills import record_splits
from trace_data.skill import Skill
from trace_data.split import Split, joined_rows, mapped, real_positions
from trace_data.task import Task, predicts_next_token
from trace_data.token_ids import NOT_ITS_SPLITS
from trace_data.tokenizer import Tokenizer, load_tokenizer

NO_CORPUS = "With no corpus"  # opens a note, by which a report knows such a task
_TYPES = "token_type_ids"


def skills_named(task: Task, name: str) -> list[Skill]:
    """The one of that name, or those of that group."""
    return [skill for skill in task.skills if name in (skill.name, skill.group)]


def _alike(splits: Sequence[Split]) -> list[Split]:
    """Beside pairs of texts, all of a single text has the first token type."""
    if any(isinstance(x.inputs, dict) and _TYPES in x.inputs for x in splits):
        splits = [
            dataclasses.replace(x, inputs={_TYPES: 0 * x.inputs["input_ids"]} | x.inputs)
            for x in splits
        ]
    forms = {(repr(mapped(np.ndim, x.inputs)), x.weights.ndim, x.mask is None) for x in splits}
    require(
        len(forms) == 1,
        "The skills differ in the names or axes of their inputs or weights, so their answers make "
        "no one split. Give them one form, or give them to a Task that has splits of its own.",
    )
    return list(splits)


def answers_of(skills: Sequence[Skill]) -> tuple[Split, np.ndarray]:
    """The right answers of them all, and for each row its example, counting through the skills."""
    splits, owners = zip(*(skill.right_answers() for skill in skills), strict=True)
    firsts = np.cumsum([0, *map(len, skills)])
    differ = len({real_positions(split).shape[1:] for split in splits}) > 1
    joined = joined_rows([(split, np.arange(len(split))) for split in _alike(splits)], trim=differ)
    return joined, np.concatenate([first + own for first, own in zip(firsts, owners, strict=False)])


def _divided(skills: Sequence[Skill], val_share: float, seed: int) -> dict[str, Split]:
    """Examples with the same text stay on one side. A lone example is on both."""
    answers, owners = answers_of(skills)
    texts = [(x.prompt, x.options[x.right]) for skill in skills for x in skill.examples]
    first_copy: dict[object, int] = {}
    copies = [first_copy.setdefault(text if any(text) else i, i) for i, text in enumerate(texts)]
    distinct = np.random.default_rng([seed, 4]).permutation(list(first_copy.values()))
    is_val = np.isin(copies, distinct[: max(1, round(val_share * len(distinct)))])[owners]
    sides = {"train": is_val if is_val.all() else ~is_val, "val": is_val}
    return {
        name: joined_rows([(answers, np.flatnonzero(side))], trim=False)
        for name, side in sides.items()
    }


def _task(
    splits: Mapping[str, Split], name: str, notes: Sequence[str], tokenizer: Tokenizer | None
) -> Task:
    names = tokenizer.names() if tokenizer else ()
    is_masked = splits["val"].weights.ndim == 2 and not predicts_next_token(splits["val"])
    return Task(
        splits,
        name=name,
        notes=notes,
        token_names=names,
        class_names=names if is_masked else (),
        tokenizer=tokenizer,
    )


def skill_task(
    skills: Sequence[Skill], tokenizer: Tokenizer | str | Path | None = None, *, seed: int = 0
) -> Task:
    """A task that has only these skills. Each of `train` and `val` is half of their right answers.

    To measure skills beside other data, give that data's `Task` its `skills`.

    Args:
        skills: from `read_skills`, or your own.
        tokenizer: the one that made them, or its folder, so that the report can quote tokens.
        seed: decides the halves.

    Examples:
        >>> from trace_data import Skill, Split, skill_task
        >>> task = skill_task([Skill("counting", Split([[1, 2], [2, 3]], [[2, 3], [3, 4]]))])
        >>> task.name, len(task.splits["val"])
        ('counting', 1)
    """
    require(
        isinstance(skills, Sequence) and skills and all(isinstance(s, Skill) for s in skills),
        "Give a list of one or more trace_data.Skill, such as read_skills returns.",
    )
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(tokenizer)
    name = ", ".join(dict.fromkeys(skill.group or skill.name for skill in skills))
    notes = [f"{NO_CORPUS}, the other signals read the right answers of {name}.", NOT_ITS_SPLITS]
    task = _task(_divided(skills, 0.5, seed), name, notes, tokenizer)
    return dataclasses.replace(task, skills=skills)


def by_own_split(skill: Skill, path: Path) -> dict[str, Skill]:
    """By the `split` of its file's records, or whole under "" if they have none."""
    if not (splits := record_splits(path)):
        return {"": skill}
    own = np.array([splits[example.place] for example in skill.examples])
    return {name: skill.part(np.flatnonzero(own == name)) for name in SPLITS if name in own}


def records_task(
    by_split: Mapping[str, Sequence[Skill]],
    tokenizer: Tokenizer,
    *,
    name: str,
    val_share: float,
    seed: int,
) -> Task:
    """A corpus of records that were read as skills are. Those under "" are divided at random."""
    require(
        set(by_split) == {""} or {"train", "val"} <= set(by_split) <= SPLITS.keys(),
        "Name a train and a val file, as in --corpus=train=FILE --corpus=val=FILE, or give every "
        "record a `split` of those, or name no split.",
    )
    if "" in by_split:
        splits = _divided(by_split[""], val_share, seed)
    else:
        splits = {split: answers_of(skills)[0] for split, skills in by_split.items()}
    notes = [note for skills in by_split.values() for skill in skills for note in skill.notes]
    return _task(splits, name, [*dict.fromkeys(notes), NOT_ITS_SPLITS], tokenizer)
