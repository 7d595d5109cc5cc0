"""Whether an optimiser is Adam, and with which constants, measured from its updates.

Its last update is made again, several times, with made-up moments, gradient and weights. The
constants are solved for, and Adam with those constants must then predict every trial. A rate
of 0 hides them, so they are then measured at a nearby count of updates that has a rate.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.optimisers import AdamState, NotAdam, adam_in
from trace_jax.training.optimiser import Updater
from trace_jax.trees import Tree

_SMALL, _LARGE = 2.0**-30, 2.0**20  # below any clipping, and above any epsilon
_MOST_ACCUMULATED = 2**16  # calls for one update
_SHIFTS = [0, *(sign * 2**power for power in range(20) for sign in (-1, 1))]  # of the count
_TOLERANCE = 3e-3  # of an update, whose bias correction has few digits in float32


class _Trial(NamedTuple):
    """Each is one number for all the parameters."""

    mu: float = 0.0
    nu: float = 0.0
    gradient: float = _SMALL
    weight: float = 0.0


class _Outcome(NamedTuple):
    """Each has the lowest and the highest entry of every parameter."""

    update: Any
    mu: Any
    nu: Any


Measure = Callable[[_Trial], _Outcome]
_FRESH, _COASTING = _Trial(), _Trial(_LARGE, _LARGE**2)
_AT_REST = _Trial(0.0, _LARGE**2)  # Nesterov's step is twice Adam's here
_WEIGHTED = _COASTING._replace(weight=1.0), _Trial(-_SMALL, 0.0, -_SMALL, 1.0)


def _fields(path: Any) -> list[str]:
    """Of the named tuples around a leaf. A parameter that is called `mu` is a key, and no field."""
    return [key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)]


def _moments(state: Tree, field: str) -> dict[str, jax.Array]:
    """By parameter."""
    return {
        jax.tree_util.keystr(path[index + 1 :], simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        for index in range(len(path))
        if _fields(path[index : index + 1]) == [field]
    }


def _adams_count(state: Tree) -> jax.Array:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "nu"))
    return next(node.count for node in nodes if hasattr(node, "nu"))


def _no_line_search(params: Tree) -> jax.Array:
    raise NotAdam("it is defined for Adam, and this optimiser searches for its rate")


def _outcome(updater: Updater, state: Tree, trial: _Trial, shift: int) -> _Outcome:
    def rewound(path: Any, leaf: jax.Array) -> jax.Array:
        filled = {"mu": trial.mu, "nu": trial.nu, "mini_step": 0, "acc_grads": 0}
        if fields := [field for field in _fields(path) if field in filled]:
            return jnp.full_like(leaf, filled[fields[0]])
        return jnp.maximum(leaf + shift - 1, 0) if _fields(path[-1:]) == ["count"] else leaf

    gradients, params = (
        jax.tree.map(lambda like, x=x: jnp.full(like.shape, x, like.dtype), updater.params)
        for x in (trial.gradient, trial.weight)
    )
    state = jax.tree.map_with_path(rewound, state)

    def is_accumulating(carry: Any) -> jax.Array:
        calls, _, latest = carry
        return (_adams_count(latest) == _adams_count(state)) & (calls < _MOST_ACCUMULATED)

    def call(carry: Any) -> Any:
        # The best loss yet, so that no schedule sees a plateau.
        update, latest = updater.update(gradients, carry[2], params, -jnp.inf, _no_line_search)
        return carry[0] + 1, jax.tree.map(lambda x: x.astype(jnp.float32), update), latest

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), params)
    _, update, moved = jax.lax.while_loop(is_accumulating, call, (0, zeros, state))
    names = [name for name, leaf in trees.named_leaves(params).items() if leaf.size]
    found = trees.named_leaves(update), _moments(moved, "mu"), _moments(moved, "nu")
    return _Outcome(*(jnp.array([(x[n].min(), x[n].max()) for n in names]) for x in found))


def _corrected(adam: AdamState, found: _Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The two moments, without the bias of their start at 0."""
    assert adam.updates
    mu, nu = found.mu, found.nu
    return mu / (1 - adam.beta_1**adam.updates), nu / (1 - adam.beta_2**adam.updates)


def _adams_update(adam: AdamState, rates: np.ndarray, found: _Outcome) -> np.ndarray:
    mu, nu = _corrected(adam, found)
    return -rates * mu / (np.sqrt(nu + adam.epsilon_root) + adam.epsilon)


def _solved(adam: AdamState, measure: Measure) -> tuple[AdamState, np.ndarray]:
    """The constants of the first parameter, and the rate of each."""
    adam = adam._replace(
        beta_1=1 - measure(_FRESH).mu[0, 0] / _SMALL,
        beta_2=1 - measure(_FRESH).nu[0, 0] / _SMALL**2,
        epsilon=0.0,
        epsilon_root=0.0,
    )
    rates = measure(_COASTING).update / _adams_update(adam, np.ones(1), measure(_COASTING))

    def divisor(trial: _Trial) -> tuple[Any, Any]:
        """sqrt(nu + epsilon_root) + epsilon, and nu."""
        mu, nu = _corrected(adam, measure(trial))
        return (-rates * mu / measure(trial).update)[0, 0], nu[0, 0]

    low, low_nu = divisor(_FRESH)
    high, high_nu = divisor(_Trial(nu=float(low**2)))
    root = ((high_nu - low_nu) / (high - low) - (high - low)) / 2  # sqrt(low_nu + epsilon_root)
    root = max(np.sqrt(low_nu), min(root, low))
    epsilon, epsilon_root = np.maximum([low - root, root**2 - low_nu], 0)
    return adam._replace(epsilon=epsilon, epsilon_root=epsilon_root), rates


def _predicts(adam: AdamState, rates: np.ndarray, measure: Measure, rounding: float) -> bool:
    tolerance, agreements = max(_TOLERANCE, rounding), []
    for trial in (_FRESH, _COASTING, _AT_REST):
        found = measure(trial)
        mu = adam.beta_1 * trial.mu + (1 - adam.beta_1) * trial.gradient
        nu = adam.beta_2 * trial.nu + (1 - adam.beta_2) * trial.gradient**2
        agreements += [
            abs(found.mu - mu) <= rounding * max(trial.mu, mu),
            abs(found.nu - nu) <= rounding * max(trial.nu, nu),
            abs(found.update / _adams_update(adam, rates, found) - 1) <= tolerance,
        ]
    # The weights may add their decay, which is the same whatever the moments, and nothing else.
    first, second = (measure(x).update - _adams_update(adam, rates, measure(x)) for x in _WEIGHTED)
    size = np.maximum(*(abs(measure(trial).update) for trial in _WEIGHTED))
    return bool(np.all([*agreements, abs(first - second) <= tolerance * size]))


class AdamProbe:
    """Call it with a state of the updater's optimiser. It compiles once, when first needed."""

    def __init__(self, updater: Updater) -> None:
        self._params = updater.params
        self._outcome = jax.jit(functools.partial(_outcome, updater))

    def __call__(self, optimiser_state: Tree) -> AdamState | None:
        """None if there is no second moment, or never a rate to see it by. Raises `NotAdam`."""
        adam = adam_in(optimiser_state, self._params)
        moments = [x for field in ("mu", "nu") for x in _moments(optimiser_state, field).values()]
        if adam is None or not moments:  # a state that is no named tuple cannot be rewound
            return adam
        state = jax.device_put(optimiser_state)

        @functools.cache
        def shifted(shift: int, trial: _Trial) -> _Outcome:
            return _Outcome(*(np.asarray(x, float) for x in self._outcome(state, trial, shift)))

        # A schedule that ends at 0 may round to just below it.
        shift = next((x for x in _SHIFTS if np.all(shifted(x, _COASTING).update < 0)), 0)
        measure, updates = functools.partial(shifted, shift), max(1, (adam.updates or 0) + shift)
        if not measure(_COASTING).update.any():
            return None
        rounding = max(2e-6, *(4 * float(jnp.finfo(x.dtype).eps) for x in moments))
        with np.errstate(all="ignore"):  # another optimiser may give constants that make no sense
            solved, rates = _solved(adam._replace(updates=updates), measure)
            if not (np.all(rates > 0) and _predicts(solved, rates, measure, rounding)):
                raise NotAdam(
                    "it is defined for Adam, and this optimiser's updates were measured and are "
                    "not those of one Adam"
                )
        # The rate is not part of the preconditioner, so parameters may differ in it.
        is_shared = np.allclose(rates, rates[0, 0], rtol=rounding, atol=0)
        rate = float(rates[0, 0]) if is_shared and not shift else math.nan
        if shift:  # these may follow a schedule too, and the state then has those of its own count
            recorded = {name: getattr(adam, name) for name in ("beta_1", "beta_2", "epsilon")}
            solved = solved._replace(**{k: x for k, x in recorded.items() if not math.isnan(x)})
        return solved._replace(learning_rate=rate, updates=adam.updates, certain=True)
