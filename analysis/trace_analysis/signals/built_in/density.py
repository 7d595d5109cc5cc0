"""The Hessian's spectral density, the effective rank of all of it, and its negative mass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Batch, Model, trees
from trace_jax.estimators import Estimate, mean_and_stderr
from trace_jax.estimators.density import histogram, quadrature, spectrum_summary
from trace_jax.estimators.fold_errors import over_folds
from trace_jax.models.model import Variables
from trace_jax.settings import setting

_FOLDS = 8
_MOST_FLAT = 2**25  # parameters; beyond, the copies that a flat vector takes begin to matter
# Three bins a decade on each side of zero, the same for every checkpoint.
_MAGNITUDES = 10 ** (np.arange(-6, 13) / 3)
_CENTRES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
_LABELS = tuple(f"{float(f'{centre:.2g}'):g}" for centre in _CENTRES)
_EDGES = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES]) / 10 ** (1 / 6)


@dataclasses.dataclass(frozen=True)
class DensitySettings(shared.OperatorSettings):
    samples: int = setting(4, "Random vectors.", least=2)
    iterations: int = setting(64, "Lanczos steps for each.", least=2)


def _prepare(study: Study, settings: DensitySettings) -> tuple[shared.Rows, DensitySettings]:
    return shared.rows_of(study, settings, folds=_FOLDS), settings


def _measure(
    model: Model, variables: Variables, rows: shared.Rows, settings: DensitySettings, key: jax.Array
) -> list[Reading]:
    def summary(batches: Batch, probes: int) -> tuple[Estimate, Estimate, Estimate]:
        flat = trees.count(variables) <= _MOST_FLAT
        gradient, matvec = shared.curvature_of(model, variables, settings, flat=flat)(batches)
        rule = quadrature(matvec, gradient, key=key, probes=probes, steps=settings.iterations)
        return mean_and_stderr(histogram(rule, jnp.asarray(_EDGES))), *spectrum_summary(rule)

    # None of these is a mean over examples, so each fold gets a spectrum of its own.
    found = summary(rows.batches, settings.samples)
    by_fold = over_folds(lambda fold: [part.value for part in summary(fold, 2)], rows.folds)
    # They give no parts, since the random vectors' error is too much of a change's to leave out.
    shares, rank, negative = (x[:2] for x in map(shared.with_both_errors, found, by_fold))
    readings = [
        Reading("share", *shares, split="train", labels=_LABELS),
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
    return Signal(
        "density",
        _measure,
        settings=DensitySettings(),
        prepare=_prepare,
        vectorise=False,
        plots=plots,
        watch=watch,
        version="2",
    )
