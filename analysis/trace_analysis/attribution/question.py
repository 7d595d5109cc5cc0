"""What `explain` is asked: a change, the checkpoints around it, and the examples that show it."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from trace_analysis.signals.study import Study
from trace_analysis.store.explained import Explained, Subject
from trace_data import Skill, Split, Task
from trace_data.skill import CHOSEN, SHARED
from trace_data.skill_tasks import skills_named
from trace_data.split import joined_rows, real_positions
from trace_jax import Trajectory
from trace_jax.errors import require

_MOST_OF_A_SPLIT = 2048  # examples


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    subject: Subject
    folder: Explained
    study: Study
    trajectory: Trajectory
    skill: Skill  # whose score is explained
    say: Callable[[str], None] = lambda text: None
    command: str = ""  # the command line that asks it, or nothing in Python


def skill_of(subject: Subject, task: Task) -> Skill:
    if not subject.is_skill:
        return _of_split(subject.name, task.splits["val"])
    skills = skills_named(task, subject.name)
    return skills[0] if len(skills) == 1 else _pooled(subject.name, skills)


def _of_split(name: str, split: Split) -> Skill:
    """Its loss is the split's."""
    scored = np.flatnonzero(split.weights.reshape(len(split), -1).any(1))
    rows = np.sort(np.random.default_rng(0).permutation(scored)[:_MOST_OF_A_SPLIT])
    split = joined_rows([(split, rows)], trim=False)
    return Skill(name, split, options=np.full(split.weights.shape, SHARED))


def _pooled(name: str, skills: Sequence[Skill]) -> Skill:
    """Its score is the folder's own curve: the mean of its files' margins, or else of their losses.

    So each file counts the same, however many examples it has.
    """
    skills = [skill for skill in skills if skill.kind in CHOSEN] or skills
    kinds = {skill.kind for skill in skills}
    require(
        len(kinds) == 1 or "labels" not in kinds,
        f"The folder {name} holds skills of {' and '.join(sorted(kinds))}, which have no one "
        f"score. Name one of them, such as --skill={skills[0].name}.",
    )
    trim = len({real_positions(skill.split).shape[1:] for skill in skills}) > 1

    def joined(splits: Sequence[Split]) -> Split:
        return joined_rows([(split, np.arange(len(split))) for split in splits], trim=trim)

    # As targets, the options are cut and padded with their rows.
    options = joined([dataclasses.replace(s.split, targets=s.options - SHARED) for s in skills])
    firsts = np.cumsum([0, *map(len, skills)])
    sizes = [len(s) if s.kind in CHOSEN else float(s.split.weights.sum()) for s in skills]
    evened = [
        dataclasses.replace(s.split, weights=s.split.weights * (sum(sizes) / len(sizes) / size))
        for s, size in zip(skills, sizes, strict=True)
    ]
    return Skill(
        name,
        joined(evened),
        kind=min(kinds),
        examples=[example for skill in skills for example in skill.examples],
        owners=np.concatenate([first + s.owners for first, s in zip(firsts, skills, strict=False)]),
        options=options.targets + SHARED,
    )
