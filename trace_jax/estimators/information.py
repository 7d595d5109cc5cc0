"""Mutual information by MINE (Belghazi et al. 2018), scored on rows that the critic never saw.

A critic T is fitted to the Donsker-Varadhan bound, E[T(x, z)] - log E[exp T(x, z')]. Each restart
splits the rows afresh three ways: it fits on one part, picks the critic's stopping point and
temperature on a second, and reports the bound on the third.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trace_jax.errors import require
from trace_jax.estimators import as_points, mean_and_stderr
from trace_jax.estimators.mlp import Layers, apply_mlp, init_mlp

MIN_ROWS = 20
_CHECKS = 5
_FENCE = 10  # interquartile ranges from the median
_TEMPERATURES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SELECTION_PAIRS = 1024
_SCORING_PAIRS = 8192


class Information(NamedTuple):
    """A lower bound in nats. N scored rows cannot show more than `ceiling`, which is log N."""

    value: jax.Array
    stderr: jax.Array  # over restarts
    ceiling: jax.Array
    at_ceiling: jax.Array  # within a nat of it, where the truth may be any amount higher


def _standardised(x: jax.Array) -> jax.Array:
    """Far outliers are drawn in, keeping their order, so that they do not flatten the rest."""
    low, middle, high = jnp.quantile(x, jnp.array([0.25, 0.5, 0.75]), axis=0)
    x, fence = x - middle, _FENCE * (high - low)
    drawn_in = jnp.sign(x) * fence * (1 + jnp.log1p(jnp.log(jnp.abs(x) / fence)))
    x = jnp.where((jnp.abs(x) > fence) & (fence > 0), drawn_in, x)
    x = x / jnp.maximum(jnp.abs(x).max(0), jnp.finfo(x.dtype).tiny)
    return (x - x.mean(0)) / jnp.where(x.std(0) > 0, x.std(0), 1)


def _scores(critic: Layers, x: jax.Array, z: jax.Array, shifts: int) -> jax.Array:
    """[1 + shifts, N]: the true pairs, then `z` moved along by 1, 2, ... rows."""
    (kernel, bias), cut = critic[0], x.shape[1]
    # The first layer is linear in each side, so every pairing shares its two products.
    left, right = x @ kernel[:cut] + bias, z @ kernel[cut:]
    paired = jnp.concatenate([left + jnp.roll(right, shift, 0) for shift in range(shifts + 1)])
    return apply_mlp(critic[1:], jax.nn.relu(paired)).reshape(shifts + 1, len(x))


def _log_mean_exp(scores: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(scores) - jnp.log(scores.size)


def _bound(scores: jax.Array) -> jax.Array:
    """True pairs are 1 in N of all pairings. Counting them so keeps the bound below log N."""
    n = scores.shape[1]
    true, false = _log_mean_exp(scores[0]), _log_mean_exp(scores[1:])
    return scores[0].mean() - jnp.logaddexp(true - jnp.log(n), false + jnp.log1p(-1 / n))


def _held_out(critic: Layers, x: jax.Array, z: jax.Array, pairs: int) -> jax.Array:
    return _scores(critic, x, z, max(1, min(len(x) - 1, pairs // len(x), 32)))


@functools.partial(jax.jit, static_argnames=("steps", "batch_size", "width"))
def _restart(
    x: jax.Array,
    z: jax.Array,
    key: jax.Array,
    rate: float,
    *,
    steps: int,
    batch_size: int,
    width: int,
) -> jax.Array:
    split_key, init_key, batch_key = jax.random.split(key, 3)
    order = jax.random.permutation(split_key, len(x))
    scoring, choosing, fitting = jnp.split(order, [len(x) // 4, len(x) * 2 // 5])
    optimiser = optax.adam(rate)

    def update(carry: Any, rows: jax.Array) -> Any:
        critic, moments = carry
        gradient = jax.grad(lambda c: -_bound(_scores(c, x[rows], z[rows], 1)))(critic)
        change, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(critic, change), moments), None

    def fit_and_rate(carry: Any, batches: jax.Array) -> Any:
        carry, _ = jax.lax.scan(update, carry, batches)
        critic, _ = carry
        scores = _held_out(critic, x[choosing], z[choosing], _SELECTION_PAIRS)
        return carry, (critic, jax.vmap(lambda t: _bound(t * scores))(jnp.array(_TEMPERATURES)))

    critic = init_mlp(init_key, (x.shape[1] + z.shape[1], width, width, 1))
    batches = jax.random.choice(batch_key, fitting, (_CHECKS, -(-steps // _CHECKS), batch_size))
    _, (critics, ratings) = jax.lax.scan(fit_and_rate, (critic, optimiser.init(critic)), batches)
    check, temperature = jnp.unravel_index(jnp.argmax(ratings), ratings.shape)
    best = jax.tree.map(lambda leaf: leaf[check], critics)
    scores = _held_out(best, x[scoring], z[scoring], _SCORING_PAIRS)
    return _bound(jnp.array(_TEMPERATURES)[temperature] * scores)


def mutual_information(
    x: Any,
    z: Any,
    *,
    key: jax.Array,
    restarts: int = 4,
    steps: int = 200,
    batch_size: int = 128,
    width: int = 128,
    learning_rate: float = 1e-3,
) -> Information:
    """Estimate a lower bound on the mutual information of paired rows, by MINE.

    A small network T, the critic, is fitted to the Donsker-Varadhan bound

        I(x; z) >= E[T(x, z)] - log E[exp T(x, z')], where z' is drawn independently of x.

    It is fitted on 60% of the rows. Its stopping point and scale are chosen on 15%, and the bound
    is reported on the last 25%, so memorising pairs cannot raise it. Each column is standardised
    first, so its units do not matter, and nor do a few huge values.

    Args:
        x: [N, D], or [N] for one feature. N must be at least 20.
        z: [N, E] or [N], whose rows are paired with those of `x`.
        key: The random key for the splits, the critics and their batches.
        restarts: How many critics to average over, each with its own split. The time grows in
            proportion. A standard error needs at least 2, and is NaN with 1.
        steps: Adam steps for each critic, rounded up to a multiple of 5. Too few leave the bound
            loose. The critic is kept at the best of 5 evenly spaced stopping points.
        batch_size: Rows in a step, drawn with replacement. More give a steadier, dearer gradient.
        width: Units in each of the critic's two hidden layers. A wider one can fit a more
            intricate dependence, but costs more and overfits sooner.
        learning_rate: Adam's. A higher one needs fewer steps, and is less stable.

    Returns:
        A named tuple of `value`, in nats; `stderr`, over the restarts, which share the same rows;
        `ceiling`, log(N // 4), the most that the scored rows can show; and `at_ceiling`, whether
        `value` is within a nat of that, where the truth may be any amount higher.

    Raises:
        TraceError: If the two differ in their number of rows, or have fewer than 20.

    Example:
        A Gaussian plus as much independent noise shares log(2) / 2 = 0.35 nats with it:

        >>> import jax
        >>> import numpy as np
        >>> from trace_jax import mutual_information
        >>> x, noise = np.random.default_rng(0).standard_normal((2, 2000))
        >>> found = mutual_information(x, x + noise, key=jax.random.key(0), width=32)
        >>> 0.25 < float(found.value) < 0.45, bool(found.at_ceiling)
        (True, False)
    """
    x, z = _standardised(as_points(x)), _standardised(as_points(z))
    require(
        len(x) == len(z) >= MIN_ROWS,
        f"MINE needs the same rows on both sides, at least {MIN_ROWS}; got {len(x)} and {len(z)}.",
    )
    sizes = {"steps": steps, "batch_size": batch_size, "width": width}
    bounds = jax.lax.map(
        lambda key: _restart(x, z, key, learning_rate, **sizes), jax.random.split(key, restarts)
    )
    value, stderr = mean_and_stderr(bounds)
    ceiling = jnp.log(len(x) // 4)
    return Information(value, stderr, ceiling, value > ceiling - 1)
