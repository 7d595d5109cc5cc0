"""The top of the Hessian's spectrum, TRACE's score (equation 1), the trace and the gradient."""

import dataclasses

import jax
import jax.numpy as jnp

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_data import Task
from trace_jax import Batch, Model
from trace_jax.estimators import operators
from trace_jax.estimators.hessian import hutchinson
from trace_jax.models.groups import KINDS
from trace_jax.models.model import Variables
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class CurvatureSettings(shared.LanczosSettings):
    trace_samples: int = setting(16, "Random vectors for the full trace.", least=2)


def _measure(
    model: Model, variables: Variables, batches: Batch, settings: CurvatureSettings, key: jax.Array
) -> list[Reading]:
    lanczos_key, trace_key = jax.random.split(key)
    gradient, matvec = operators.curvature(model, variables, batches, settings.operator)
    top = shared.eigenpairs(matvec, gradient, settings, lanczos_key)
    groups = {by: operators.group_parameters(model, variables["params"], by) for by in KINDS}
    traces = hutchinson(
        matvec,
        gradient,
        key=trace_key,
        samples=settings.trace_samples,
        reduce=lambda diagonal: jnp.concatenate(
            [diagonal.sum()[None], *(g.sums(diagonal) for g in groups.values())]
        ),
        known=top,
    )
    norm = jnp.linalg.norm(gradient)
    along = (top.vectors @ gradient / norm) ** 2
    readings = [
        *shared.spectrum_readings(top, "train"),
        Reading("trace", traces.value[0], traces.stderr[0], split="train"),
        Reading("gradient_norm", norm, split="train"),
        Reading("products", top.products, split="train"),
    ]
    flags = shared.unconverged(top.converged)
    for metric, share in (("gradient_in_top_1", along[0]), ("gradient_in_top_k", along.sum())):
        readings.append(
            Reading(metric, share, split="train", flags=flags, undefined="the gradient is zero")
        )
    start = 1
    for by, group in groups.items():
        part = slice(start, start := start + len(group.names))
        readings.append(
            Reading(
                f"trace_by_{by}",
                traces.value[part],
                traces.stderr[part],
                split="train",
                labels=group.names,
            )
        )
    return readings


def curvature(task: Task) -> Signal:
    """Top 10 Hessian eigenvalues, the score and the trace. About 70 Hessian-vector products."""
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
