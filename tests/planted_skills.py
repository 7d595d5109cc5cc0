"""Run folders of skills whose scores are planted."""

import numpy as np

from trace_analysis import analyse, open_run
from trace_data import Skill, Split, skill_task
from trace_data.corpus import padded
from trace_data.skill import Example
from trace_jax import Trajectory, from_function

WORDS = 12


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


def branched(name, cases, rights, texts=None, **more):
    """Each case is a prompt's ids, and then each option's. All but the first id are scored."""
    inputs, targets, branches = [], [], []
    for prompt, *options in cases:
        inputs.append([*prompt[:-1], *(x for o in options for x in (prompt[-1], *o[:-1]))])
        targets.append([*prompt[1:], *(x for option in options for x in option)])
        own = [number for number, option in enumerate(options, 1) for _ in option]
        branches.append([0] * (len(prompt) - 1) + own)
    width = max(map(len, inputs))
    split = Split(
        padded(inputs, width, 0, int),
        padded(targets, width, 0, int),
        branches=padded(branches, width, -1, int),
    )
    texts = texts or [[f"{i} {k}/{i}" for k in range(len(x) - 1)] for i, x in enumerate(cases)]
    examples = [Example(3 * i, "", own, rights[i]) for i, own in enumerate(texts)]
    return Skill(name, split, examples=examples, **more)


def random_cases(seed, count, options, longest):
    rng = np.random.default_rng(seed)

    def ids(most):
        return rng.integers(1, WORDS, rng.integers(1, most + 1)).tolist()

    counts = rng.integers(2, options + 1, count)
    cases = [[ids(longest), *([k + 1, *ids(3)] for k in range(n))] for n in counts]
    return cases, [int(rng.integers(n)) for n in counts]
