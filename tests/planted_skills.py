"""Run folders of skills whose scores are planted."""

import numpy as np

from trace_analysis import analyse, open_run
from trace_data import Skill, Split, skill_task
from trace_data.skill import Example
from trace_jax import Trajectory, from_function


def of_margins(folder, margins, rights=None, groups=None, texts=None, signals=("skills",)):
    """`margins` are [steps, examples] by each skill's name. Steps are 0, 10, and so on."""
    skills, logits, first = [], [], 0
    for name, own in margins.items():
        count = own.shape[1]
        right = (rights or {}).get(name, np.arange(count) % 2)
        options = texts or ("no", "yes")
        examples = [Example(2 * i, f"is {i}?", options, int(right[i])) for i in range(count)]
        split = Split(first + np.arange(count)[:, None], right)
        group = (groups or {}).get(name, "")
        skills.append(Skill(name, split, kind="labels", examples=examples, group=group))
        logits.append(own[..., None] * np.eye(2)[right])
        first += count
    tables = np.concatenate(logits, 1).astype(np.float32)
    saved = Trajectory(range(0, 10 * len(tables), 10), lambda step: {"params": tables[step // 10]})
    model = from_function(lambda table, x: table[x[:, 0]])
    analyse(model, skill_task(skills), saved, folder, signals=list(signals))
    return open_run(folder)


def around(levels, count=200, seed=0, jitter=0.2):
    """[steps, examples]: each example keeps its own difficulty."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=count) + jitter * rng.normal(size=(len(levels), count))
    return (np.array(levels)[:, None] + noise).astype(np.float32)
