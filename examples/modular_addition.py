"""A task of your own: a + b modulo 24, with its accuracy factorised into stages.

    trace-jax run --task=examples/modular_addition.py:task --steps=4000 --weight_decay=1 \
        --dropout=0 --warmup_steps=10 --measure_every=50 --out=runs/addition
"""

import numpy as np

from trace_data import Split, Task, nested_events

MODULUS = 24


def task() -> Task:
    pairs = np.random.default_rng(0).permutation(np.indices((MODULUS, MODULUS)).reshape(2, -1).T)

    def split(pairs: np.ndarray) -> Split:
        answers = pairs.sum(1) % MODULUS
        return Split(
            np.pad(pairs, ((0, 0), (0, 1)), constant_values=MODULUS),  # the last token is "="
            answers,
            annotations={"parity": answers % 2},
            # A holds the numbers with the answer's parity, and B those equal to it modulo 6.
            candidates={
                "A": answers[:, None] % 2 + np.arange(0, MODULUS, 2),
                "B": answers[:, None] % 6 + np.arange(0, MODULUS, 6),
            },
        )

    cut = len(pairs) * 3 // 4
    return Task(
        {"train": split(pairs[:cut]), "val": split(pairs[cut:])},
        name=f"addition modulo {MODULUS}",
        labels={"parity": ["even", "odd"]},
        events=nested_events("A", "B"),
    )
