"""Sharpness as Adam sees it, beside its stability threshold (Cohen et al. 2022).

With P = sqrt(v) + epsilon, Adam is stable on a quadratic while the top eigenvalue of P^-1 H stays
below (2 + 2 beta_1) / ((1 - beta_1) rate).
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.built_in import _curvature as shared
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_data import Task
from trace_jax import Model
from trace_jax.adam_defaults import BETA_1, BETA_2, EPSILON
from trace_jax.estimators.lanczos import Eigenpairs
from trace_jax.estimators.sampling import from_influences
from trace_jax.models.model import Variables
from trace_jax.settings import setting
from trace_jax.trees import Tree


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


def _measure(
    model: Model,
    variables: Variables,
    rows: shared.Rows,
    settings: SharpnessSettings,
    key: jax.Array,
) -> list[Reading]:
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
    is_known = adam["certain"] & ~jnp.isnan(adam["learning_rate"])
    rate = jnp.where(
        is_known, adam["learning_rate"], settings.learning_rate or adam["learning_rate"]
    )
    threshold = (2 + 2 * beta_1) / ((1 - beta_1) * rate)
    flags = shared.unconverged(top.converged) | {
        "all curvature is negative": value < 0,
        "its residual is over 5% of it: lower tolerance": top.residuals[highest]
        > 0.05 * abs(value),
    }
    where: dict[str, Any] = {"split": "train", "flags": flags}
    no_state = "Adam has no saved state at this step"
    no_rate = (
        "it needs Adam's state and one rate above 0; for your own checkpoints, set "
        "sharpness.learning_rate"
    )
    readings = [
        Reading("preconditioned", *from_influences(value, pulls), undefined=no_state, **where),
        Reading("threshold", threshold, split="train", undefined=no_rate),
        Reading(
            "over_threshold",
            *from_influences(value / threshold, pulls / threshold),
            undefined=no_rate,
            **where,
        ),
        Reading(
            "residual",
            jnp.where(known, top.residuals[highest], jnp.nan),
            undefined=no_state,
            **where,
        ),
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
    return Signal(
        "sharpness",
        _measure,
        settings=SharpnessSettings(),
        prepare=shared.prepare,
        vectorise=False,
        needs_adam=True,
        version="2",
        plots=[plot],
        watch=[Watch("Adam's sharpness", "preconditioned", "train")],
    )
