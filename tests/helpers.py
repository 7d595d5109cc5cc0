"""Small runs and models that several test files use."""

import csv
import functools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn

import trace_jax
from trace_analysis.replay.meter import Meter
from trace_analysis.selection import select
from trace_analysis.signals.checking import checked_study
from trace_analysis.store.results import Series
from trace_data import Split, Task, generate_corpus, language_task
from trace_jax import trees
from trace_jax.checkpoints.discover import numbered_folders
from trace_jax.checkpoints.read import read_tree
from trace_jax.models.transformer import transformer
from trace_jax.models.transformer_config import TransformerConfig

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


def series(values, steps=None):
    values = np.array(values, float)
    steps = np.arange(len(values)) if steps is None else np.array(steps)
    return Series(steps, values, 0 * values, {})


def read_rows(folder, **wanted):
    """Never none, so that an assertion about a missing metric cannot pass."""
    with (Path(folder) / "metrics.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if wanted.items() <= row.items()]
    assert rows, f"{folder} has no row with {wanted}"
    return rows


def value(folder, **wanted):
    (row,) = read_rows(folder, **wanted)
    return float(row["value"])


def curve(folder, **wanted):
    """By step; the validation loss unless another series is named."""
    rows = read_rows(folder, **wanted or {"metric": "loss", "split": "val"})
    return {int(row["step"]): float(row["value"]) for row in rows}


def measured(model, task, variables, *signals, **settings):
    """Each row by its path, as a `Monitor` would measure it, with no folder and no report."""
    settings = {name.replace("__", "."): value for name, value in settings.items()}
    chosen, rows = select(task, signals, settings).signals, {}
    study, caveats = checked_study(model, task, variables, chosen)
    for signal in chosen:
        (result,) = Meter(signal, study, variables, chunk=1).results([variables])
        rows |= {row.key(signal.name).path: row for row in result.rows}
    return rows, caveats


def assert_same_values(rows, expected, rel=1e-3):
    assert rows.keys() == expected.keys()
    values = {name: row.value for name, row in rows.items()}
    wanted = {name: row.value for name, row in expected.items()}
    assert values == pytest.approx(wanted, rel=rel, nan_ok=True)
    assert np.isfinite(list(values.values())).mean() > 0.5


def task_of(*arrays, **options):
    split = Split(*arrays, **options)
    labels = {name: list("abcdefghijklmnop") for name in split.annotations}
    return Task({"train": split, "val": split}, labels=labels)


def findings(folder):
    return json.loads((Path(folder) / "findings.json").read_text())


def digests(folder):
    steps = numbered_folders(Path(folder))
    assert steps, f"{folder} has no steps"
    return {step: trees.digest(read_tree(path)) for step, path in steps.items()}


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)


# A Linen network with batch statistics and dropout, and a batch for it.
KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((16, 3)).astype(np.float32) + 2
BATCH = trace_jax.Batch(
    X, (X[:, 0] > 2).astype(np.int32), np.ones(16, np.float32), np.ones(16, bool)
)


class Network(nn.Module):
    dropout: float = 0.5

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5, name="norm")(x)
        x = nn.relu(nn.Dense(5, name="inner")(x))
        self.sow("intermediates", "active", x)
        return nn.Dense(2, name="outer")(nn.Dropout(self.dropout, deterministic=not train)(x))


def linen(dropout=0.5, **options):
    modes = {"eval_kwargs": {"train": False}, "train_kwargs": {"train": True}}
    return trace_jax.from_linen(Network(dropout), X, **modes | options)


def nnx_network():
    from flax import nnx

    rngs = nnx.Rngs(0)
    return nnx, nnx.Sequential(
        nnx.BatchNorm(3, momentum=0.5, rngs=rngs),
        nnx.Linear(3, 5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(5, 2, rngs=rngs),
    )


# A plain two-layer function, with made-up weights for any step, and a task for it.
QUICKLY = {"information.steps": 10, "paper_probes.epochs": 2, "paper_probes.width": 8}
POINTS = np.random.default_rng(0).standard_normal((96, 6)).astype(np.float32)
POINTS *= np.array([3, 2, 1, 1, 0.5, 0.2], np.float32)
LABELS = (POINTS[:, 0] > 0).astype(int)


def two_layers(params, x):
    hidden = jnp.tanh(x @ params["layer_0"])
    return hidden @ params["head"], {"input": x, "hidden": hidden}


def two_layer_init(key):
    first, second = jax.random.split(key)
    return {
        "head": 0.1 * jax.random.normal(first, (4, 2)),
        "layer_0": 0.1 * jax.random.normal(second, (6, 4)),
    }


def dense_model(**options):
    return trace_jax.from_function(two_layers, two_layer_init, **options)


def weights(step):
    rng = np.random.default_rng(step)
    head, layer = (rng.standard_normal(shape, np.float32) for shape in ((4, 2), (6, 4)))
    return {"params": {"head": head, "layer_0": layer}}


def dense_task():
    splits = {
        name: Split(POINTS[rows], LABELS[rows], annotations={"side": LABELS[rows]})
        for name, rows in (("train", slice(48)), ("val", slice(48, None)))
    }
    return Task(splits, labels={"side": ["=1+1", "<b>$x^$</b>"]})


def true_loss(variables):
    """On the validation split, in float64 and without the product's code."""
    params = variables["params"]
    logits = np.tanh(POINTS[48:].astype(float) @ params["layer_0"]) @ params["head"]
    return np.mean(np.logaddexp(*logits.T) - logits[np.arange(48), LABELS[48:]])
