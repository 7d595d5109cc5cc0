"""The Hessian's spectral density, the effective rank of all of it, and its negative mass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_data import Task
from trace_jax import Batch, Model
from trace_jax.estimators import mean_and_stderr, operators
from trace_jax.estimators.density import histogram, quadrature, spectrum_summary
from trace_jax.models.model import Variables
from trace_jax.settings import setting

# Three bins a decade on each side of zero, the same for every checkpoint.
_MAGNITUDES = 10 ** (np.arange(-6, 13) / 3)
_CENTRES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
_LABELS = tuple(f"{float(f'{centre:.2g}'):g}" for centre in _CENTRES)
_EDGES = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES]) / 10 ** (1 / 6)


@dataclasses.dataclass(frozen=True)
class DensitySettings(shared.OperatorSettings):
    samples: int = setting(4, "Random vectors.", least=2)
    iterations: int = setting(64, "Lanczos steps for each.", least=2)


def _measure(
    model: Model, variables: Variables, batches: Batch, settings: DensitySettings, key: jax.Array
) -> list[Reading]:
    gradient, matvec = operators.curvature(model, variables, batches, settings.operator)
    rule = quadrature(matvec, gradient, key=key, probes=settings.samples, steps=settings.iterations)
    rank, negative = spectrum_summary(rule)
    shares = mean_and_stderr(histogram(rule, jnp.asarray(_EDGES)))
    return [
        Reading("share", *shares, split="train", labels=_LABELS),
        Reading("effective_rank", *rank, split="train", undefined="the spectrum is zero"),
        Reading("negative_mass", *negative, split="train", undefined="the spectrum is zero"),
    ]


def density(task: Task) -> Signal:
    """The whole Hessian spectrum by Lanczos quadrature. 256 Hessian-vector products."""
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
        prepare=shared.prepare,
        vectorise=False,
        plots=plots,
        watch=watch,
    )
