"""Our side of each case, and matfree on our own Hessian-vector product."""

import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import trace_jax
from benchmarks.cases import RESIDUAL, STEPS, VOCABULARY
from benchmarks.inputs import (
    PROBE_CLASSES,
    PROBE_RIDGE,
    PYTHIA,
    Work,
    manifold,
    probe_trajectory,
    pythia_tokens,
)
from trace_analysis.replay.meter import Meter
from trace_analysis.signals import registry as signals
from trace_analysis.signals.study import Study
from trace_data import Split, Task, alchemy_task, generate_corpus, generate_episodes, language_task
from trace_experiments.experiment import initial_variables
from trace_jax import Model, from_pretrained, host, trees
from trace_jax.checkpoints.write import StepWriter
from trace_jax.estimators import dimension, operators
from trace_jax.estimators.lanczos import lanczos
from trace_jax.estimators.numerics import full_precision
from trace_jax.estimators.probes import fit_linear_probe
from trace_jax.models.transformer import transformer
from trace_jax.models.transformer_config import TransformerConfig
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import Updater, named_optimiser
from trace_jax.training.recipe import OptimiserConfig
from trace_launch.config import PRESETS, SIZES, make_config

TRACKED_STEPS = 500  # the paper's interval between checkpoints


@functools.cache
def language_study(size: str) -> tuple[Study, Any]:
    """ABSynth with a head as wide as the published corpus needs, and the weights at step 0."""
    task = dataclasses.replace(
        language_task(generate_corpus()), vocabulary=VOCABULARY, classes=VOCABULARY
    )
    model = transformer(TransformerConfig(**SIZES[size]), VOCABULARY, VOCABULARY)  # type: ignore[arg-type]
    variables = jax.device_get(jax.jit(model.init)(jax.random.key(0)))  # type: ignore[arg-type]
    return Study(model, task, variables), variables


def step_operations(size: str) -> float:
    """Multiplications and additions in the matrix products of one step's real tokens."""
    study, variables = language_study(size)
    tokens = 128 * study.task.splits["train"].weights.sum(1).mean()
    kernels = [
        x.size for name, x in trees.named_leaves(variables).items() if name.endswith("kernel")
    ]
    return float(6 * tokens * sum(kernels))


def matrix_product() -> Work:
    matrix, product = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x)
    return lambda: [float(product(matrix).block_until_ready().size * 2 * 2048)]


def trainer_of(size: str, repeatable: bool = False) -> tuple[Trainer, Any]:
    """With the state at step 0."""
    study, variables = language_study(size)
    updater = Updater(named_optimiser(OptimiserConfig()), variables["params"])
    trainer = Trainer(study.model, study.task.splits["train"], updater, 128, repeatable=repeatable)
    return trainer, updater.initial_state(variables)


def steps(size: str) -> Work:
    """The answer, as for PyTorch, is the loss at step 0 on one batch with dropout off."""
    study, variables = language_study(size)
    total, weight = jax.jit(study.model.loss)(variables, study.batch("train", 128))
    trainer, start = trainer_of(size)
    states = trainer.train([Lane(start, 0)], itertools.count(STEPS, STEPS))

    def work() -> list[float]:
        next(states)
        return [float(total / weight)]

    return work


def _top_ten(values: Any) -> list[float]:
    """Magnitudes: at step 0 the tenth and eleventh can tie with opposite signs."""
    return sorted(map(abs, np.asarray(values).tolist()), reverse=True)[:10]


def eigenvalues(size: str) -> Work:
    study, variables = language_study(size)
    return _eigenvalues(study, variables)


def pythia_eigenvalues() -> Work:
    model, ids = from_pretrained(PYTHIA), pythia_tokens()
    split, variables = Split(ids[:, :-1], ids[:, 1:]), initial_variables(model, 0)
    return _eigenvalues(Study(model, Task({"train": split, "val": split}), variables), variables)


def _eigenvalues(study: Study, variables: Any) -> Work:
    batches = study.batches("train", 128, tokens=4096)

    @jax.jit
    @full_precision
    def solve(variables: Any, batches: Any) -> jax.Array:
        gradient, matvec = operators.curvature(study.model, variables, batches, "hessian")
        return lanczos(matvec, gradient, k=10, key=jax.random.key(0), tolerance=RESIDUAL).values

    compiled = solve.lower(variables, batches).compile()
    host.return_freed_memory()  # as replay does
    return lambda: _top_ten(compiled(variables, batches))


def matfree_eigenvalues(size: str) -> Work:
    """It has no stopping rule, so it is told the fewest steps that reach the residual, for free."""
    from matfree import decomp

    study, variables = language_study(size)
    batches = study.batches("train", 128, tokens=4096)

    @functools.partial(jax.jit, static_argnums=2)
    def tridiagonal(variables: Any, batches: Any, count: int) -> jax.Array:
        gradient, matvec = operators.curvature(study.model, variables, batches, "hessian")
        start = jax.random.normal(jax.random.key(0), gradient.shape)
        return decomp.tridiag_sym(count, custom_vjp=False)(matvec, start)[1]

    def enough(matrix: np.ndarray, count: int) -> bool:
        values, vectors = np.linalg.eigh(matrix[:count, :count])
        top = np.argsort(-abs(values))[:10]
        return bool(
            np.all(abs(matrix[count, count - 1] * vectors[-1, top]) <= RESIDUAL * abs(values[top]))
        )

    for most in (128, 300):
        matrix = np.asarray(tridiagonal(variables, batches, most), float)
        if count := next((count for count in range(11, most) if enough(matrix, count)), 0):
            compiled = tridiagonal.lower(variables, batches, count).compile()
            return lambda: _top_ten(np.linalg.eigvalsh(compiled(variables, batches)))
    raise RuntimeError("matfree did not reach the residual in 300 steps.")


def two_nn(count: int) -> Work:
    points = manifold(count)
    return lambda: [float(trace_jax.two_nn(points).value)]


def gride(count: int) -> Work:
    points = manifold(count)
    return lambda: dimension.gride(points, (1, 2, 4, 8, 16, 32)).value.tolist()


def probes() -> Work:
    states, labels = probe_trajectory()

    @jax.jit
    @jax.vmap
    @jax.vmap
    def accuracy(x: jax.Array) -> jax.Array:
        probe = fit_linear_probe(x, jax.numpy.asarray(labels), PROBE_CLASSES, ridge=PROBE_RIDGE)
        return (probe.logits(x).argmax(-1) == labels).mean()

    # Two checkpoints to a call, as replay does on a CPU.
    return lambda: (
        np.concatenate([accuracy(chunk) for chunk in np.split(states, 8)]).ravel().tolist()
    )


def _evaluation(kind: str, *, packed: bool) -> Work:
    task = alchemy_task(*generate_episodes(kind))
    config = make_config(PRESETS[f"alchemy-{kind}"].config, {}).transformer
    model = transformer(config, task.vocabulary, task.classes)
    model = model if packed else Model(model.apply, model.init)
    variables = jax.jit(model.init)(jax.random.key(0))  # type: ignore[arg-type]
    chemistries = 16 if kind == "withheld" else 3
    split = task.splits["val"]
    split = Split(
        *(x[:chemistries] for x in (split.inputs, split.targets, split.weights)),
        branches=split.branches[:chemistries],
    )
    study = Study(model, Task({"train": split, "val": split}), variables)
    batches = study.batches("val", 10**6)
    loss = jax.jit(lambda v, batches: jax.lax.map(lambda b: model.loss(v, b)[0], batches).sum())
    return lambda: [float(loss(variables, batches))]


def shared_support(kind: str) -> Work:
    return _evaluation(kind, packed=True)


def separate_queries(kind: str) -> Work:
    return _evaluation(kind, packed=False)


def tracked(size: str) -> Work:
    """One interval of a tracked run: train, save, load, measure loss, curvature and dimension."""
    study, variables = language_study(size)
    trainer, start = trainer_of(size)
    chosen, _ = signals.resolve(["performance", "curvature", "dimension"], study.task, {})
    meters = [Meter(signal, study, variables, chunk=1) for signal in chosen]
    for meter in meters:
        meter.results([variables])
    next(trainer.train([Lane(start, 0)], [1]))

    def work() -> list[float]:
        (state,) = next(trainer.train([Lane(start, 0)], [TRACKED_STEPS]))
        with tempfile.TemporaryDirectory() as folder:
            StepWriter(Path(folder)).save(TRACKED_STEPS, state.variables)
            loaded = trace_jax.open_checkpoints(folder, like=variables).load(TRACKED_STEPS)
        rows = [row for meter in meters for row in meter.results([loaded])[0].rows]
        return [row.value for row in rows if (row.metric, row.split) == ("loss", "val")]

    return work
