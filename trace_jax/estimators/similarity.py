"""What two representations of the same N examples share: linear CKA, and mutual information.

Centred kernel alignment (CKA) is made from the unbiased HSIC estimator (Song et al. 2012).

Mutual information is bounded by MINE (Belghazi et al. 2018), which fits a network, the critic.
Each restart splits the rows afresh three ways: it fits on one part, picks the critic's stopping
point and temperature on a second, and reports the bound on the third.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trace_jax.devices import split_evenly
from trace_jax.errors import require
from trace_jax.estimators.numerics import as_points, centred_on_bulk, full_precision, unit_of
from trace_jax.estimators.probes import Layers, apply_mlp, init_mlp
from trace_jax.estimators.sampling import Estimate, jackknife_error, mean_and_stderr

_JACKKNIFE_BLOCKS = 8
_BLOCK_ROWS, _MOST_BLOCKS = 64, 1024

MIN_ROWS = 20  # for mutual information
_CHECKS = 5  # stopping points of a critic
_FENCE = 10  # interquartile ranges from the median
_TEMPERATURES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SELECTION_PAIRS = 1024
_SCORING_PAIRS = 8192


@full_precision
def cka(x: Any, y: Any) -> jax.Array:
    """Measure how alike two representations of the same examples are, by debiased linear CKA.

        CKA(x, y) = HSIC(x, y) / sqrt(HSIC(x, x) HSIC(y, y))

    HSIC is the unbiased estimator of Song et al. (2012). With K = x x' and L = y y', both with
    their diagonals set to 0, it is proportional to

        tr(K L) + sum(K) sum(L) / ((N - 1) (N - 2)) - 2 sum(K L) / (N - 2).

    Args:
        x: [N, D] features of N examples, or [N] for one feature. N must be at least 4.
        y: [N, E] or [N], other features of the same examples in the same order.

    Returns:
        A scalar. It is 1 for features that differ by a rotation, a shift and one overall scale,
        about 0 (perhaps just below) for independent ones at any width, and NaN for constant ones.

    Raises:
        TraceError: If the two differ in their number of rows, or have fewer than 4.

    Examples:
        >>> import numpy as np
        >>> from trace_jax import cka
        >>> x, unrelated = np.random.default_rng(0).standard_normal((2, 200, 8))
        >>> round(float(cka(x, 3 * x[:, ::-1] + 1)), 3)
        1.0
        >>> abs(float(cka(x, unrelated))) < 0.05
        True
    """
    x, y = _centred(as_points(x)), _centred(as_points(y))
    require(
        len(x) == len(y) >= 4,
        f"CKA needs the same rows on both sides, at least 4; it got {len(x)} and {len(y)}.",
    )
    scale = jnp.sqrt(_hsic(x, x)) * jnp.sqrt(_hsic(y, y))
    return jnp.where(scale > 0, _hsic(x, y) / scale, jnp.nan)


def cka_with_error(x: jax.Array, y: jax.Array) -> Estimate:
    """With a jackknife standard error over blocks of rows."""
    block = len(x) // _JACKKNIFE_BLOCKS

    def without(start: jax.Array) -> jax.Array:
        return cka(jnp.roll(x, -start, 0)[block:], jnp.roll(y, -start, 0)[block:])

    rest = jax.lax.map(without, jnp.arange(_JACKKNIFE_BLOCKS) * block)
    return Estimate(cka(x, y), jackknife_error(rest) if block else jnp.full((), jnp.nan))


def _centred(x: jax.Array) -> jax.Array:
    x = centred_on_bulk(x)
    return x / unit_of(x)


def _hsic(x: jax.Array, y: jax.Array) -> jax.Array:
    """Up to a factor that cancels, for `x` [N, D] and `y` [N, E].

    No term ever holds a row's product with itself. For a row with a massive activation, or with
    wide features, that would swamp the rest, and could not be subtracted again in float32.
    """
    n = len(x)
    # With more features than rows, the Gram matrix is the smaller one, and is made whole.
    x, y = (x[None], y[None]) if n * n <= x.shape[1] * y.shape[1] else map(_in_blocks, (x, y))
    products = jnp.sum(_gram(x) * _gram(y)) + (_between_blocks(x, y) if len(x) > 1 else 0)
    of_x, of_y = _row_sums(x), _row_sums(y)
    totals = of_x.sum() * of_y.sum() / ((n - 1.0) * (n - 2.0))
    return products + totals - 2 * jnp.vdot(of_x, of_y) / (n - 2.0)


def _in_blocks(x: jax.Array) -> jax.Array:
    """[N, D] to [blocks, rows, D], padded with zeros."""
    blocks, rows = split_evenly(len(x), max(_BLOCK_ROWS, len(x) // _MOST_BLOCKS))
    return jnp.pad(x, ((0, blocks * rows - len(x)), (0, 0))).reshape(blocks, rows, -1)


def _gram(blocks: jax.Array) -> jax.Array:
    """[blocks, rows, rows], with zeros on the diagonal."""
    return jnp.where(jnp.eye(blocks.shape[1], dtype=bool), 0, blocks @ blocks.mT)


def _row_sums(blocks: jax.Array) -> jax.Array:
    """[blocks, rows], of the whole Gram matrix less its diagonal."""
    # Not by cumulative sums of a padded array, which XLA's CPU compiler gets wrong for one block.
    others = (1 - jnp.eye(len(blocks), dtype=blocks.dtype)) @ blocks.sum(1)
    return _gram(blocks).sum(2) + jnp.einsum("brd,bd->br", blocks, others)


def _between_blocks(x: jax.Array, y: jax.Array) -> jax.Array:
    """The sum of K_ij L_ij over the pairs of rows that lie in different blocks."""

    def add(earlier: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        cross = pair[0].T @ pair[1]
        return earlier + cross, jnp.vdot(earlier, cross)

    zeros = jnp.zeros((x.shape[2], y.shape[2]), jnp.result_type(x, y))
    return 2 * jax.lax.scan(add, zeros, (x, y))[1].sum()


class Information(NamedTuple):
    """A lower bound in nats. N scored rows cannot show more than `ceiling`, which is log N."""

    value: jax.Array
    stderr: jax.Array  # over restarts
    ceiling: jax.Array
    at_ceiling: jax.Array  # within a nat of it, where the truth may be any amount higher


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

    Examples:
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


def _standardised(x: jax.Array) -> jax.Array:
    """Far outliers are drawn in, keeping their order, so that they do not flatten the rest."""
    low, middle, high = jnp.quantile(x, jnp.array([0.25, 0.5, 0.75]), axis=0)
    x, fence = x - middle, _FENCE * (high - low)
    drawn_in = jnp.sign(x) * fence * (1 + jnp.log1p(jnp.log(jnp.abs(x) / fence)))
    x = jnp.where((jnp.abs(x) > fence) & (fence > 0), drawn_in, x)
    x = x / jnp.maximum(jnp.abs(x).max(0), jnp.finfo(x.dtype).tiny)
    return (x - x.mean(0)) / jnp.where(x.std(0) > 0, x.std(0), 1)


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


def _scores(critic: Layers, x: jax.Array, z: jax.Array, shifts: int) -> jax.Array:
    """[1 + shifts, N]: the true pairs, then `z` moved along by 1, 2, ... rows."""
    (kernel, bias), cut = critic[0], x.shape[1]
    # The first layer is linear in each side, so every pairing shares its two products.
    left, right = x @ kernel[:cut] + bias, z @ kernel[cut:]
    paired = jnp.concatenate([left + jnp.roll(right, shift, 0) for shift in range(shifts + 1)])
    return apply_mlp(critic[1:], jax.nn.relu(paired)).reshape(shifts + 1, len(x))


def _held_out(critic: Layers, x: jax.Array, z: jax.Array, pairs: int) -> jax.Array:
    return _scores(critic, x, z, max(1, min(len(x) - 1, pairs // len(x), 32)))


def _bound(scores: jax.Array) -> jax.Array:
    """True pairs are 1 in N of all pairings. Counting them so keeps the bound below log N."""
    n = scores.shape[1]
    true, false = _log_mean_exp(scores[0]), _log_mean_exp(scores[1:])
    return scores[0].mean() - jnp.logaddexp(true - jnp.log(n), false + jnp.log1p(-1 / n))


def _log_mean_exp(scores: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(scores) - jnp.log(scores.size)
