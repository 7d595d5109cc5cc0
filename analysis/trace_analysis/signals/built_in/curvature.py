"""The signals that take Hessian-vector products.

curvature         the top of the spectrum, TRACE's score (equation 1), the trace, the gradient
curvature_detail  those on validation rows, and the spectrum of each component and layer
density           the whole spectrum's density, its effective rank and its negative mass
sharpness         the top eigenvalue as Adam sees it, beside its stability threshold
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in import INTERNAL
from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.built_in._curvature import summarise
from trace_analysis.signals.display import Metric, Plot, Watch
from trace_analysis.signals.signal import Cost, Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Batch, Model, trees
from trace_jax.estimators import operators
from trace_jax.estimators.lanczos import (
    Eigenpairs,
    basis_rows,
    histogram,
    quadrature,
    spectrum_summary,
)
from trace_jax.estimators.sampling import Estimate, from_influences, mean_and_stderr, over_folds
from trace_jax.models.model import Variables
from trace_jax.models.parts import KINDS
from trace_jax.settings import BETA_1, BETA_2, EPSILON, setting
from trace_jax.trees import Tree, free_part

SIGNALS = ("curvature", "curvature_detail", "density", "sharpness")
_DENSITY_FOLDS = 8
_MOST_FLAT = 2**25  # parameters; beyond, the copies that a flat vector takes begin to matter
# Three bins a decade on each side of zero, the same for every checkpoint.
_MAGNITUDES = 10 ** (np.arange(-6, 13) / 3)
_CENTRES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
_BIN_LABELS = tuple(f"{float(f'{centre:.2g}'):g}" for centre in _CENTRES)
_BIN_EDGES = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES]) / 10 ** (1 / 6)


def _second_order(*arguments: Any, passes: float, **options: Any) -> Signal:
    cost = functools.partial(_cost, passes)
    return Signal(*arguments, needs_hessian=True, vectorise=False, cost=cost, **options)


def _cost(passes: float, model: Model, settings: shared.OperatorSettings) -> Cost:
    """`passes` is with a typical number of products."""
    smaller = [{"chunk_tokens": max(1, settings.chunk_tokens // factor)} for factor in (4, 16)]
    cost = Cost(passes=passes, budget=4e9, tokens=(256, 16_384), leaner=smaller)
    if not isinstance(settings, shared.LanczosSettings):
        return cost
    cost = dataclasses.replace(cost, leaner=[{"few_vectors": 2}, *smaller, {"few_vectors": 1}])
    if settings.few_vectors:  # eigenvectors are rebuilt from products that must repeat to the bit
        return dataclasses.replace(cost, passes=1.5 * passes, repeatable=True)
    # Beside the basis and the eigenvectors, the gradient, products and their errors take 14.
    rows = basis_rows(settings.k, settings.basis_size)
    return dataclasses.replace(cost, copies=rows + settings.k + 14)


@dataclasses.dataclass(frozen=True)
class CurvatureSettings(shared.LanczosSettings):
    trace_samples: int = setting(16, "Random vectors for the full trace.", least=2)


def _measure_curvature(
    model: Model,
    variables: Variables,
    rows: shared.Rows,
    settings: CurvatureSettings,
    key: jax.Array,
) -> list[Reading]:
    groups = {by: operators.group_parameters(model, variables["params"], by) for by in KINDS}
    found = summarise(model, variables, rows, settings, key, settings.trace_samples, groups)
    top, traces = found.top, found.traces
    where: dict[str, Any] = {
        "split": "train",
        "flags": shared.unconverged(top.converged),
        "undefined": "the gradient is zero, or an eigenvalue is undefined",
    }
    readings = [
        *shared.spectrum_readings(top, found.pulls, "train"),
        Reading("trace", *trees.take(traces, 0), split="train"),
        Reading("gradient_norm", *found.gradient_norm, split="train"),
        Reading("products", top.products, split="train"),
        Reading("gradient_in_top_1", *found.in_top_1, **where),
        Reading("gradient_in_top_k", *found.in_top_k, **where),
    ]
    start = 1
    for by, group in groups.items():
        part = trees.take(traces, slice(start, start := start + len(group.names)))
        readings.append(Reading(f"trace_by_{by}", *part, split="train", labels=group.names))
    return shared.unless_saturated(readings, model, variables, rows.batches)


def curvature(task: Task) -> Signal:
    """Top 10 Hessian eigenvalues, the score and the trace. About 100 Hessian-vector products."""
    plots = [
        Plot(
            "Curvature",
            ("score", "effective_rank", "top_sum", "trace"),
            caption="The score is the sum of the top eigenvalues over the root of their effective "
            "rank. The trace is of the whole matrix.",
            panels=("metric",),
        ),
        Plot("Eigenvalues of largest magnitude", ("eigenvalue",), y_label="Eigenvalue"),
        Plot(
            "Where the curvature is",
            ("trace_by_component", "trace_by_layer"),
            y_label="Trace of the block",
            panels=("metric",),
        ),
        Plot(
            "The gradient",
            ("gradient_norm", "gradient_in_top_1", "gradient_in_top_k"),
            caption="Its norm, and the share of its square along the top eigenvectors.",
            panels=("metric",),
        ),
    ]
    watch = [Watch("Curvature score", "score", "train"), Watch("Curvature trace", "trace", "train")]
    metrics = [
        Metric(
            "score",
            role="curvature",
            meaning="how sharply the loss bends, from the Hessian's top eigenvalues",
        ),
        Metric("trace", role="internal", meaning="the sum of all the Hessian's eigenvalues"),
        Metric("trace_by_layer", role="internal", by="layer"),
        INTERNAL,
    ]
    return _second_order(
        "curvature",
        _measure_curvature,
        settings=CurvatureSettings(),
        prepare=shared.prepare,
        plots=plots,
        watch=watch,
        passes=900,
        metrics=metrics,
        version="2",
    )


@dataclasses.dataclass(frozen=True)
class DetailSettings(shared.LanczosSettings):
    block_k: int = setting(3, "Eigenvalues to find in each block.", least=1)
    trace_samples: int = setting(16, "Random vectors for the validation trace.", least=2)


def _prepare_detail(
    study: Study, settings: DetailSettings
) -> tuple[dict[str, Any], DetailSettings]:
    return {split: shared.rows_of(study, settings, split) for split in ("train", "val")}, settings


def _blocks(
    model: Model, variables: Variables, rows: shared.Rows, settings: DetailSettings, key: jax.Array
) -> list[Reading]:
    groups = {by: operators.group_parameters(model, variables["params"], by) for by in KINDS}
    # The embedding is both a component and a layer; it is solved once.
    members, solved_as = np.unique(
        np.concatenate([g.members for g in groups.values()]), axis=0, return_inverse=True
    )
    block_settings = dataclasses.replace(settings, k=settings.block_k)
    search = shared.scaled_search(model, variables, rows, block_settings, key, ranked=True)

    def solve(member: jax.Array) -> tuple[Any, ...]:
        top, pulls = search(groups["layer"].mask(member, free_part(variables["params"])), 0)
        return from_influences(top.values, pulls), top.residuals, top.converged

    found, residuals, converged = jax.lax.map(solve, members)
    blocks = [(by, name) for by, group in groups.items() for name in group.names]
    return [
        Reading(
            f"{metric}_by_{by}",
            *trees.take(values, index),
            flags=shared.unconverged(converged[index]),
            split="train",
            layer=name,
            undefined=shared.NO_SPECTRUM,
            labels=shared.ranks(residuals.shape[1]),
        )
        for metric, values in (("eigenvalue", found), ("residual", (residuals,)))
        for (by, name), index in zip(blocks, solved_as, strict=True)
    ]


def _measure_detail(
    model: Model,
    variables: Variables,
    rows: dict[str, shared.Rows],
    settings: DetailSettings,
    key: jax.Array,
) -> list[Reading]:
    found = summarise(model, variables, rows["val"], settings, key, settings.trace_samples, {})
    of_val = [
        *shared.spectrum_readings(found.top, found.pulls, "val"),
        Reading("trace", *trees.take(found.traces, 0), split="val"),
    ]
    of_train = _blocks(model, variables, rows["train"], settings, jax.random.split(key)[0])
    return [
        *shared.unless_saturated(of_val, model, variables, rows["val"].batches),
        *shared.unless_saturated(of_train, model, variables, rows["train"].batches),
    ]


def curvature_detail(task: Task) -> Signal:
    """Validation curvature, and spectra by component and layer. A Lanczos run for each."""
    plots = [
        Plot(
            "Training against validation curvature",
            ("curvature:score", "score", "curvature:trace", "trace"),
            caption="The training lines come from the curvature signal.",
            panels=("metric",),
        ),
        *(
            Plot(
                f"Top eigenvalues by {by}",
                (f"eigenvalue_by_{by}",),
                y_label="Eigenvalue",
                panels=("layer",),
            )
            for by in KINDS
        ),
    ]
    watch = [Watch("Validation curvature score", "score", "val")]
    return _second_order(
        "curvature_detail",
        _measure_detail,
        settings=DetailSettings(),
        prepare=_prepare_detail,
        plots=plots,
        watch=watch,
        passes=10_000,
        metrics=[INTERNAL],
        version="2",
    )


@dataclasses.dataclass(frozen=True)
class DensitySettings(shared.OperatorSettings):
    samples: int = setting(4, "Random vectors.", least=2)
    iterations: int = setting(64, "Lanczos steps for each.", least=2)


def _prepare_density(
    study: Study, settings: DensitySettings
) -> tuple[shared.Rows, DensitySettings]:
    return shared.rows_of(study, settings, folds=_DENSITY_FOLDS), settings


def _measure_density(
    model: Model, variables: Variables, rows: shared.Rows, settings: DensitySettings, key: jax.Array
) -> list[Reading]:
    def summary(batches: Batch, probes: int) -> tuple[Estimate, Estimate, Estimate]:
        flat = trees.count(variables) <= _MOST_FLAT
        gradient, matvec = shared.curvature_of(model, variables, settings, flat=flat)(batches)
        rule = quadrature(matvec, gradient, key=key, probes=probes, steps=settings.iterations)
        return mean_and_stderr(histogram(rule, jnp.asarray(_BIN_EDGES))), *spectrum_summary(rule)

    # None of these is a mean over examples, so each fold gets a spectrum of its own.
    found = summary(rows.batches, settings.samples)
    by_fold = over_folds(lambda fold: [part.value for part in summary(fold, 2)], rows.folds)
    # They give no parts, since the random vectors' error is too much of a change's to leave out.
    shares, rank, negative = (x[:2] for x in map(shared.with_both_errors, found, by_fold))
    readings = [
        Reading("share", *shares, split="train", labels=_BIN_LABELS),
        Reading("effective_rank", *rank, split="train", undefined="the spectrum is zero"),
        Reading("negative_mass", *negative, split="train", undefined="the spectrum is zero"),
    ]
    return shared.unless_saturated(readings, model, variables, rows.batches)


def density(task: Task) -> Signal:
    """The whole Hessian spectrum by Lanczos quadrature. 384 Hessian-vector products."""
    plots = [
        Plot(
            "Spectral density",
            ("share",),
            y_label="Eigenvalue",
            kind="heatmap",
            log_y=True,
            caption="The share of all eigenvalues in each bin.",
        ),
        Plot(
            "The whole spectrum",
            ("effective_rank", "negative_mass"),
            caption="Negative mass is the negative eigenvalues' share of the summed magnitudes.",
            panels=("metric",),
        ),
    ]
    watch = [
        Watch("Rank of the whole spectrum", "effective_rank", "train"),
        Watch("Negative curvature", "negative_mass", "train"),
    ]
    return _second_order(
        "density",
        _measure_density,
        settings=DensitySettings(),
        prepare=_prepare_density,
        plots=plots,
        watch=watch,
        passes=2300,
        metrics=[INTERNAL],
        version="2",
    )


@dataclasses.dataclass(frozen=True)
class SharpnessSettings(shared.LanczosSettings):
    k: int = setting(2, "Eigenvalues of largest magnitude, of which the highest is taken.", least=1)
    learning_rate: float = setting(0.0, "The rate, for checkpoints that do not record it.", least=0)
    beta_1: float = setting(BETA_1, "Adam's momentum.", least=0, below=1)
    beta_2: float = setting(BETA_2, "Adam's decay of squared gradients.", least=0, below=1)
    epsilon: float = setting(EPSILON, "Adam's epsilon.", above=0)
    adam: bool = setting(
        False,
        "Your word that a state is plain Adam's or AdamW's, with these constants unless it "
        "records others.",
    )


def _with_highest(search: shared.Search, scale: Tree) -> tuple[Eigenpairs, jax.Array]:
    """If those of largest magnitude are all negative, a shifted search finds the highest."""

    def pending(last: tuple[Any, int]) -> jax.Array:
        (top, _), searches = last
        return (searches == 0) | ((searches == 1) & (top.values.max() < 0))

    def again(last: tuple[Any, int]) -> tuple[Any, int]:
        (top, _), searches = last
        return search(scale, -top.values[0]), searches + 1

    # A loop, so that the search is compiled once. Its first shift is 0.
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(search, scale, 0.0))
    return jax.lax.while_loop(pending, again, (start, 0))[0]


def _measure_sharpness(
    model: Model,
    variables: Variables,
    rows: shared.Rows,
    settings: SharpnessSettings,
    key: jax.Array,
) -> list[Reading]:
    """With P = sqrt(v) + epsilon, Adam is stable on a quadratic while the top eigenvalue of P^-1 H
    stays below (2 + 2 beta_1) / ((1 - beta_1) rate) (Cohen et al. 2022).
    """
    adam, variables = variables["adam"], {k: v for k, v in variables.items() if k != "adam"}
    known = adam["saved"] & (adam["step"] > 0)
    beta_1, beta_2, epsilon = (
        jnp.where(jnp.isnan(adam[name]), getattr(settings, name), adam[name])
        for name in ("beta_1", "beta_2", "epsilon")
    )
    correction = -jnp.expm1(adam["step"] * jnp.log(beta_2))

    def scale_of(moment: jax.Array) -> jax.Array:
        root = jnp.sqrt(moment / correction + adam["epsilon_root"])
        # A weight that never had a gradient, such as an unseen token's embedding, is left out. Its
        # first gradient would set its moment, so Adam never divides its step by epsilon alone.
        return jnp.where(known & (moment > 0), (root + epsilon) ** -0.5, 0)

    # P^-1 H is not symmetric, but has the eigenvalues of P^-1/2 H P^-1/2.
    search = shared.scaled_search(model, variables, rows, settings, key)
    top, pulls = _with_highest(search, jax.tree.map(scale_of, adam["second_moment"]))
    highest = top.values.argmax()
    value, pulls = jnp.where(known, top.values[highest], jnp.nan), pulls[:, highest]
    residual = jnp.where(known, top.residuals[highest], jnp.nan)
    is_known = adam["certain"] & ~jnp.isnan(adam["learning_rate"])
    rate = jnp.where(
        is_known, adam["learning_rate"], settings.learning_rate or adam["learning_rate"]
    )
    threshold = (2 + 2 * beta_1) / ((1 - beta_1) * rate)
    flags = shared.unconverged(top.converged) | {
        "all curvature is negative": value < 0,
        "its residual is over 5% of it: lower tolerance": residual > 0.05 * abs(value),
    }
    where: dict[str, Any] = {"split": "train", "flags": flags}
    no_state = "Adam has no saved state at this step"
    no_rate = (
        "it needs Adam's state and one rate above 0; for your own checkpoints, set "
        "sharpness.learning_rate"
    )
    over = from_influences(value / threshold, pulls / threshold)
    readings = [
        Reading("preconditioned", *from_influences(value, pulls), undefined=no_state, **where),
        Reading("threshold", threshold, split="train", undefined=no_rate),
        Reading("over_threshold", *over, undefined=no_rate, **where),
        Reading("residual", residual, undefined=no_state, **where),
    ]
    return shared.unless_saturated(readings, model, variables, rows.batches)


def sharpness(task: Task) -> Signal:
    """Adam's preconditioned sharpness. About 25 products; needs states (see --state_every)."""
    plot = Plot(
        "Sharpness as Adam sees it",
        ("preconditioned",),
        y_label="Top eigenvalue",
        caption="Above the dashed threshold, full-batch Adam on these rows would be unstable.",
        references={"threshold": ""},
        log_y=True,
    )
    return _second_order(
        "sharpness",
        _measure_sharpness,
        settings=SharpnessSettings(),
        prepare=shared.prepare,
        needs_adam=True,
        plots=[plot],
        watch=[Watch("Adam's sharpness", "preconditioned", "train")],
        passes=250,
        metrics=[INTERNAL],
        version="2",
    )
