"""Small runs and models that several test files use."""

import csv
import functools
import sys
from pathlib import Path

import jax
import numpy as np

from trace_data import generate_corpus, language_task
from trace_jax import trees
from trace_jax.checkpoints.files import list_steps, read_tree
from trace_jax.models.transformer import TransformerConfig, transformer

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "trace_launch"]
TINY = [
    "--preset=quick",
    "--sentences=200",
    "--width=8",
    "--ffn=8",
    "--batch_size=16",
    "--warmup_steps=5",
    "--learning_rate=0.02",
    "--checkpoint_every=10",
    "--early_checkpoints=0",
]


@functools.cache
def small_task(objective="next_token"):
    corpus = generate_corpus(200, lexicon="compact")
    return language_task(corpus, objective=objective, max_vocabulary=20)


def small_model(task, **changes):
    config = TransformerConfig(**{"layers": 1, "width": 8, "heads": 2, "ffn": 8} | changes)
    model = transformer(config, task.vocabulary, task.classes)
    return model, jax.device_get(jax.jit(model.init)(jax.random.key(0)))


def planted(values, seed=0):
    """A symmetric matrix with the given eigenvalues."""
    rotation, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(values),) * 2))
    return rotation * np.asarray(values, float) @ rotation.T


def quadratic(matrix):
    matrix = np.asarray(matrix, np.float32)
    return (lambda w: 0.5 * w @ matrix @ w), np.ones(len(matrix), np.float32)


def read_rows(folder, **wanted):
    with (Path(folder) / "metrics.csv").open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def digests(folder):
    return {step: trees.digest(read_tree(path)) for step, path in list_steps(Path(folder)).items()}
