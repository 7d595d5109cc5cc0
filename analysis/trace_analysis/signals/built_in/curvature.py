"""The top of the Hessian's spectrum, TRACE's score (equation 1), the trace and the gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_data import Task
from trace_jax import Model, trees
from trace_jax.estimators import norm, operators
from trace_jax.estimators.fold_errors import Influences, curvature_influences
from trace_jax.estimators.hessian import hutchinson
from trace_jax.estimators.lanczos import Eigenpairs
from trace_jax.estimators.sampling import from_influences
from trace_jax.models.groups import KINDS
from trace_jax.models.model import Variables
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class CurvatureSettings(shared.LanczosSettings):
    trace_samples: int = setting(16, "Random vectors for the full trace.", least=2)


def _gradient_readings(gradient: jax.Array, top: Eigenpairs, pulls: Influences) -> list[Reading]:
    length = norm(gradient)
    cosines = top.vectors @ gradient / length
    shares = cosines**2
    moved = 2 * (cosines * pulls.along - shares * pulls.gradient_norm[:, None]) / length
    where: dict[str, Any] = {
        "split": "train",
        "flags": shared.unconverged(top.converged),
        "undefined": "the gradient is zero",
    }
    return [
        Reading("gradient_norm", *from_influences(length, pulls.gradient_norm), split="train"),
        Reading("gradient_in_top_1", *from_influences(shares[0], moved[:, 0]), **where),
        Reading("gradient_in_top_k", *from_influences(shares.sum(), moved.sum(1)), **where),
    ]


def _measure(
    model: Model,
    variables: Variables,
    rows: shared.Rows,
    settings: CurvatureSettings,
    key: jax.Array,
) -> list[Reading]:
    lanczos_key, trace_key = jax.random.split(key)
    curvature_of = shared.curvature_of(model, variables, settings)
    gradient, matvec = curvature_of(rows.batches)
    top = shared.eigenpairs(matvec, gradient, settings, lanczos_key)
    groups = {by: operators.group_parameters(model, variables["params"], by) for by in KINDS}

    def sums(diagonal: jax.Array) -> jax.Array:
        return jnp.concatenate([diagonal.sum()[None], *(g.sums(diagonal) for g in groups.values())])

    how: dict[str, Any] = {"key": trace_key, "samples": settings.trace_samples, "reduce": sums}
    pulls = curvature_influences(curvature_of, rows.folds, gradient, top, **how)
    traces = shared.with_both_errors(hutchinson(matvec, gradient, known=top, **how), pulls.sums)
    length, *shares = _gradient_readings(gradient, top, pulls)
    readings = [
        *shared.spectrum_readings(top, pulls.values, "train"),
        Reading("trace", *trees.take(traces, 0), split="train"),
        length,
        Reading("products", top.products, split="train"),
        *shares,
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
    return Signal(
        "curvature",
        _measure,
        settings=CurvatureSettings(),
        prepare=shared.prepare,
        vectorise=False,
        plots=plots,
        watch=watch,
    )
