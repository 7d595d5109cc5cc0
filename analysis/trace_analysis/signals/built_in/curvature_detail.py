"""Curvature on validation rows, and the spectrum of each component's and each layer's block."""

import dataclasses
from typing import Any

import jax
import numpy as np

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.built_in._summary import summarise
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model, trees
from trace_jax.estimators import operators
from trace_jax.estimators.sampling import from_influences
from trace_jax.models.groups import KINDS
from trace_jax.models.model import Variables
from trace_jax.parameters import free_part
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class DetailSettings(shared.LanczosSettings):
    block_k: int = setting(3, "Eigenvalues to find in each block.", least=1)
    trace_samples: int = setting(16, "Random vectors for the validation trace.", least=2)


def _prepare(study: Study, settings: DetailSettings) -> tuple[dict[str, Any], DetailSettings]:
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


def _measure(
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
    return Signal(
        "curvature_detail",
        _measure,
        settings=DetailSettings(),
        prepare=_prepare,
        vectorise=False,
        plots=plots,
        watch=watch,
        version="2",
    )
