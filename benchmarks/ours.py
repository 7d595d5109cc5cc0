"""Our side of each case, and matfree on our own Hessian-vector product."""

import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import trace_jax
from benchmarks.cases import RESIDUAL, STEPS, VOCABULARY
from benchmarks.inputs import (
    PROBE_CLASSES,
    PROBE_RIDGE,
    Done,
    Work,
    manifold,
    opening_tokens,
    probe_trajectory,
)
from trace_analysis.replay.meter import Meter
from trace_analysis.signals import registry as signals
from trace_analysis.signals.study import Study
from trace_data import Split, Task, alchemy_task, generate_corpus, generate_episodes, language_task
from trace_experiments.experiment import initial_variables
from trace_jax import Model, from_pretrained, host, trees
from trace_jax.checkpoints.write import StepWriter
from trace_jax.estimators import dimension, numerics, operators
from trace_jax.estimators.few_vectors import few_vector_lanczos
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


def floor(size: str) -> Work:
    """The matrix products of the steps' real tokens, at the rate of one large product."""
    study, variables = language_study(size)
    tokens = STEPS * 128 * study.task.splits["train"].weights.sum(1).mean()
    leaves = trees.named_leaves(variables)
    operations = 6 * tokens * sum(leaves[name].size for name in leaves if name.endswith("kernel"))
    matrix, product = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x)

    def seconds() -> float:
        start = time.perf_counter()
        product(matrix).block_until_ready()
        return time.perf_counter() - start

    def work() -> Done:
        rate = 2 * len(matrix) ** 3 / float(np.median([seconds() for _ in range(5)]))
        return Done(seconds=float(operations / rate), note=f"at {rate / 1e9:.0f} GFLOP/s")

    return work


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


def train_large(folder: Path) -> None:
    trainer, start = trainer_of("large")
    for (state,) in trainer.train([Lane(start, 0)], [n * TRACKED_STEPS for n in (1, 2, 3)]):
        StepWriter(folder / "checkpoints").save(state.step, state.variables)


def large_checkpoints(folder: Path) -> list[Any]:
    saved = trace_jax.open_checkpoints(folder / "checkpoints", like=language_study("large")[1])
    return [saved.load(step) for step in saved.steps]


def _by_size(values: Any) -> list[float]:
    """Magnitudes, since the last one wanted and the next can tie with opposite signs."""
    return sorted(map(abs, np.asarray(values).tolist()), reverse=True)


def _solver(study: Study, variables: Any, k: int, *, basis: bool) -> Callable[[Any], list[float]]:
    """From variables to eigenvalues. Either solver makes the eigenvectors too, as in replay."""
    batches = study.batches("train", 128, tokens=4096)
    goal: dict[str, Any] = {"k": k, "key": jax.random.key(0), "tolerance": RESIDUAL}

    @jax.jit
    @full_precision
    def solve(variables: Any, batches: Any) -> jax.Array:
        like, matvec = operators.curvature(study.model, variables, batches, "hessian", flat=basis)
        if basis:
            return lanczos(matvec, like, **goal).values
        return few_vector_lanczos(matvec, like, numerics.length, held=2, **goal)[0].values

    compiled = solve.lower(variables, batches).compile()
    host.return_freed_memory()  # as replay does
    return lambda variables: _by_size(compiled(variables, batches))


def eigenvalues(folder: Path) -> Work:
    solve, saved = _solver(*language_study("large"), 10, basis=True), large_checkpoints(folder)
    return lambda: [value for variables in saved for value in solve(variables)]


def pretrained_eigenvalues(name: str, k: int, *, basis: bool = True) -> Work:
    model, ids = from_pretrained(name), opening_tokens(name)
    split, variables = Split(ids[:, :-1], ids[:, 1:]), initial_variables(model, 0)
    study = Study(model, Task({"train": split, "val": split}), variables)
    return functools.partial(_solver(study, variables, k, basis=basis), variables)


without_a_basis = functools.partial(pretrained_eigenvalues, basis=False)


def matfree_eigenvalues(folder: Path) -> Work:
    """It has no stopping rule, so it is told the fewest steps that reach the residual, for free."""
    from matfree import decomp

    study = language_study("large")[0]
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

    def told(variables: Any) -> Callable[[], Any]:
        for most in (64, 128, 300):
            matrix = np.asarray(tridiagonal(variables, batches, most), float)
            if count := next((count for count in range(11, most) if enough(matrix, count)), 0):
                compiled = tridiagonal.lower(variables, batches, count).compile()
                return lambda: np.linalg.eigvalsh(compiled(variables, batches))
        raise RuntimeError("matfree did not reach the residual in 300 steps.")

    solvers = list(map(told, large_checkpoints(folder)))
    return lambda: [value for solve in solvers for value in _by_size(solve())[:10]]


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
