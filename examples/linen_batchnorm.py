"""Your own Linen model with BatchNorm, trained by plain optax and saved by plain orbax.

python examples/linen_batchnorm.py runs/spirals
"""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn

import trace_analysis
import trace_data
import trace_jax


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for layer in range(2):
            norm = nn.BatchNorm(use_running_average=not train, momentum=0.9, name=f"norm_{layer}")
            x = nn.tanh(norm(nn.Dense(32)(x)))
        return nn.Dense(3)(x)


def spirals(count: int, seed: int) -> trace_data.Split:
    rng = np.random.default_rng(seed)
    arm, radius = rng.integers(3, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * arm / 3 + 6 * radius + rng.normal(0, 0.15, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return trace_data.Split(points, arm, annotations={"arm": arm})


def task() -> trace_data.Task:
    splits = {"train": spirals(1024, 0), "val": spirals(512, 1)}
    return trace_data.Task(splits, name="spirals", labels={"arm": ["first", "second", "third"]})


def model(task: trace_data.Task) -> trace_jax.Model:
    example = task.splits["train"].inputs[:1]
    return trace_jax.from_linen(
        Classifier(),
        example,
        hidden=["norm_0", "norm_1"],
        eval_kwargs={"train": False},
        train_kwargs={"train": True},
    )


def train(data: trace_data.Split, folder: Path) -> None:
    """An ordinary training loop, which knows nothing of trace-jax."""
    optimiser, state = optax.adam(1e-2), Classifier().init(jax.random.key(0), data.inputs, False)
    state = {**state, "opt_state": optimiser.init(state["params"])}

    def loss(params: Any, stats: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": stats}
        logits, updated = Classifier().apply(variables, data.inputs, True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, data.targets).mean(), updated

    @jax.jit
    def step(state: Any) -> Any:
        gradient, updated = jax.grad(loss, has_aux=True)(state["params"], state["batch_stats"])
        change, moments = optimiser.update(gradient, state["opt_state"])
        return {
            "params": optax.apply_updates(state["params"], change),
            "opt_state": moments,
            **updated,
        }

    options = ocp.CheckpointManagerOptions(save_interval_steps=15, step_prefix="step")
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        for number in range(241):
            manager.save(number, args=ocp.args.StandardSave(state))
            state = step(state)


if __name__ == "__main__":
    out, data = Path(sys.argv[1]), task()
    train(data.splits["train"], out / "checkpoints")
    print(trace_analysis.analyse(model(data), data, out / "checkpoints", out / "analysis"))
