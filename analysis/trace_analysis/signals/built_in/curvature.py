"""The top of the Hessian's spectrum, TRACE's score (equation 1), the trace and the gradient."""

import dataclasses
from typing import Any

import jax

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.built_in._summary import summarise
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_data import Task
from trace_jax import Model, trees
from trace_jax.estimators import operators
from trace_jax.models.groups import KINDS
from trace_jax.models.model import Variables
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class CurvatureSettings(shared.LanczosSettings):
    trace_samples: int = setting(16, "Random vectors for the full trace.", least=2)


def _measure(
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
    return Signal(
        "curvature",
        _measure,
        settings=CurvatureSettings(),
        prepare=shared.prepare,
        vectorise=False,
        plots=plots,
        watch=watch,
        version="2",
    )
