"""When a network memorises addition modulo 31, and when it generalises.

python examples/grokking.py runs/grokking
"""

import sys

import jax
import numpy as np
import optax
from flax import linen as nn

import trace_data
import trace_experiments
import trace_jax

MODULUS = 31
MEMORISED = "performance/token_accuracy/train>=0.99"
GROKKED = "performance/token_accuracy/val>=0.99"


class Adder(nn.Module):
    @nn.compact
    def __call__(self, pairs: jax.Array) -> jax.Array:
        both = nn.Embed(MODULUS, 64, name="embedding")(pairs).reshape(len(pairs), -1)
        return nn.Dense(MODULUS, name="head")(nn.relu(nn.Dense(128, name="mix")(both)))


def task() -> trace_data.Task:
    """Six in ten of the sums are trained on."""
    pairs = np.random.default_rng(0).permutation(np.indices((MODULUS, MODULUS)).reshape(2, -1).T)
    train, val = (
        trace_data.Split(part, part.sum(1) % MODULUS)
        for part in np.split(pairs, [len(pairs) * 6 // 10])
    )
    return trace_data.Task({"train": train, "val": val}, name=f"addition modulo {MODULUS}")


def main(out: str, seed: str = "0") -> None:
    data = task()
    run = trace_experiments.train(
        trace_jax.from_linen(Adder(), data.splits["train"].inputs[:1], hidden=["mix"]),
        data,
        out,
        steps=4000,
        optimiser=optax.adamw(3e-3, b2=0.98, weight_decay=1.0),
        batch_size=len(data.splits["train"]),
        seed=int(seed),
        signals=["performance", "dimension"],
        stages=[MEMORISED, GROKKED],
        measure_every=20,
    )
    stages = run.findings.stages
    print(f"Memorised at step {stages[MEMORISED]}, and grokked at step {stages[GROKKED]}.")
    print(run.report)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
