"""A training whose facts enter at known steps, and what twelve checkpoints say of their order."""

from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from calibration.page import Table
from trace_analysis import Run, analyse, open_run
from trace_data import Skill, Split, skill_task
from trace_data.skill import Example
from trace_jax import Trajectory, from_function

ENTERS = {"always": 0, "early": 200, "late": 400, "never": np.inf}
FACTS, WORDS, WIDTH, BATCH, STEPS, EVERY = 200, 40, 128, 64, 770, 70
ANSWERS = ("north", "east", "south", "west")
Params = dict[str, jax.Array]


def _logits(params: Params, ids: jax.Array) -> jax.Array:
    """[B, 2] to [B, answers]: a fact's answer depends on both of its words."""
    hidden = params["words"][0, ids[:, 0]] + params["words"][1, ids[:, 1]]
    return jax.nn.gelu(hidden) @ params["answers"]


def trained(seed: int, folder: Path) -> Run:
    """Each set of facts is a skill of multiple choice."""
    rng, count = np.random.default_rng(seed), FACTS * len(ENTERS)
    prompts = np.stack(np.divmod(rng.permutation(WORDS**2)[:count], WORDS), 1)
    right = rng.integers(0, len(ANSWERS), count)
    params = {
        "words": jnp.asarray(rng.normal(0, 1, (2, WORDS, WIDTH)), jnp.float32),
        "answers": jnp.asarray(rng.normal(0, 0.02, (WIDTH, len(ANSWERS))), jnp.float32),
    }
    adam = optax.adam(0.03)

    @jax.jit
    def step(params: Params, state: optax.OptState, facts: jax.Array) -> tuple:
        def loss(params: Params) -> jax.Array:
            logits, answers = _logits(params, jnp.array(prompts)[facts]), jnp.array(right)[facts]
            return optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean()

        updates, state = adam.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    state, saved = adam.init(params), {}
    for at in range(STEPS + 1):
        if at % EVERY == 0:
            saved[at] = {"params": params}
        entered = FACTS * sum(at >= first for first in ENTERS.values())
        params, state = step(params, state, rng.integers(0, entered, BATCH))

    skills = []
    for index, name in enumerate(ENTERS):
        own = slice(index * FACTS, (index + 1) * FACTS)
        examples = [Example(i, "", ANSWERS, int(answer)) for i, answer in enumerate(right[own])]
        skills.append(
            Skill(name, Split(prompts[own], right[own]), kind="labels", examples=examples)
        )
    model, checkpoints = from_function(_logits), Trajectory(list(saved), saved.__getitem__)
    analyse(model, skill_task(skills[1:]), checkpoints, folder, signals=["skills"])
    return open_run(folder)


def _row(seed: int, work: Path) -> list[str]:
    found = trained(seed, work / f"facts-{seed}").findings
    timings = [skill.overall.timing for skill in found.skills]
    cells = [f"{x.half:.0f} ({x.low} to {x.high})" if x.changed else "no change" for x in timings]
    orders = [
        f"{x.confidence:.1%}" for x in found.orders if (x.first, x.second) == ("early", "late")
    ]
    return [str(seed), *cells, *(orders or ["no"])]


def tables(work: Path) -> Iterator[Table]:
    header = ["Seed", "Enters at 200", "Enters at 400", "Never enters", "In that order"]
    yield Table("order", header, [_row(seed, work) for seed in range(5)])
