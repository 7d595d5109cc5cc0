"""Curvature on validation rows, and the spectrum of each component's and each layer's block."""

import dataclasses
from typing import Any

import jax
import numpy as np

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Batch, Model
from trace_jax.estimators import operators
from trace_jax.estimators.hessian import hutchinson
from trace_jax.models.groups import KINDS
from trace_jax.models.model import Variables
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class DetailSettings(shared.LanczosSettings):
    block_k: int = setting(3, "Eigenvalues to find in each block.", least=1)
    trace_samples: int = setting(16, "Random vectors for the validation trace.", least=2)


def _prepare(study: Study, settings: DetailSettings) -> tuple[dict[str, Batch], DetailSettings]:
    return {
        split: shared.batches_of(study, settings, split) for split in ("train", "val")
    }, settings


def _blocks(
    model: Model, variables: Variables, batches: Batch, settings: DetailSettings, key: jax.Array
) -> list[Reading]:
    gradient, matvec = operators.curvature(model, variables, batches, settings.operator)
    groups = {by: operators.group_parameters(model, variables["params"], by) for by in KINDS}
    # The embedding is both a component and a layer; it is solved once.
    members, solved_as = np.unique(
        np.concatenate([g.members for g in groups.values()]), axis=0, return_inverse=True
    )
    block_settings = dataclasses.replace(settings, k=settings.block_k)

    def solve(member: jax.Array) -> tuple[Any, ...]:
        mask = groups["layer"].mask(member)
        top = shared.eigenpairs(lambda v: mask * matvec(mask * v), gradient, block_settings, key)
        return top.values, top.residuals, top.converged

    values, residuals, converged = jax.lax.map(solve, members)
    blocks = [(by, name) for by, group in groups.items() for name in group.names]
    return [
        Reading(
            f"eigenvalue_by_{by}",
            values[index],
            residuals[index],
            flags=shared.unconverged(converged[index]),
            split="train",
            layer=name,
            labels=shared.ranks(values.shape[1]),
        )
        for (by, name), index in zip(blocks, solved_as, strict=True)
    ]


def _measure(
    model: Model,
    variables: Variables,
    batches: dict[str, Batch],
    settings: DetailSettings,
    key: jax.Array,
) -> list[Reading]:
    lanczos_key, trace_key = jax.random.split(key)
    gradient, matvec = operators.curvature(model, variables, batches["val"], settings.operator)
    top = shared.eigenpairs(matvec, gradient, settings, lanczos_key)
    trace = hutchinson(matvec, gradient, key=trace_key, samples=settings.trace_samples, known=top)
    return [
        *shared.spectrum_readings(top, "val"),
        Reading("trace", *trace, split="val"),
        *_blocks(model, variables, batches["train"], settings, lanczos_key),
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
    return Signal(
        "curvature_detail",
        _measure,
        settings=DetailSettings(),
        prepare=_prepare,
        vectorise=False,
        plots=plots,
        watch=watch,
    )
