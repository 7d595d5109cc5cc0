import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trace_jax
from helpers import KEY, small_model, small_task
from trace_jax import Batch, TraceError
from trace_jax.batches.layout import Packed
from trace_jax.models.families import architecture_of
from trace_jax.models.huggingface import model_of
from trace_jax.models.model import training_loss
from trace_jax.tracing import equations
from trace_jax.tracing.sites import visiting
from trace_jax.training.interventions import Clamp
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import Updater

RNG = np.random.default_rng(0)
# A sequence of 3; a trunk of 2 with two branches; padding.
SEGMENTS, BRANCHES = np.repeat([0, 1, -1], [3, 6, 1]), np.repeat([0, 1, 2, 0], [5, 2, 2, 1])
POSITIONS, TOKENS = np.r_[0:3, 0:4, 2:4, 0], RNG.integers(1, 9, 10)
PACKED = Packed(TOKENS[None], POSITIONS[None], SEGMENTS[None], BRANCHES[None], np.arange(9))
BATCH = Batch(PACKED, RNG.integers(1, 9, 9), np.ones(9, np.float32), SEGMENTS >= 0)


def assert_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), first, second)


def test_a_familys_patterns_keep_to_segments_branches_and_windows():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 3}
    model = model_of(architecture_of({"model_type": "mistral", **sizes, **heads}, (), ""))
    variables = jax.tree.map(lambda x: 30 * x, jax.jit(model.init)(KEY))
    held = Clamp("L0H1:previous_token+attention_1:uniform+L1H2:zero+feed_forward_0:zero")

    @functools.partial(jax.jit, static_argnums=0)
    def sites(model):
        run = functools.partial(model.apply, variables, PACKED, None)
        return visiting(run, lambda kind, x, _: (x, x), [None] * 6)[1]

    (first, _, fed, second, written, _), free = sites(held.measuring(model)), sites(model)
    np.testing.assert_array_equal(first[0, 1, :9], np.eye(10)[[0, 0, 1, 3, 3, 4, 5, 4, 7]])
    np.testing.assert_allclose(np.delete(first, 1, 1), np.delete(free[0], 1, 1), atol=1e-6)
    seen = [[0], [0, 1], [0, 1, 2], [3], [3, 4], [3, 4, 5], [4, 5, 6], [3, 4, 7], [4, 7, 8]]
    assert_close(second[0, :, :9], np.array([[np.eye(10)[keys].mean(0) for keys in seen]] * 4))
    assert not fed.any() and written.any((0, 1, 3)).tolist() == [True, True, False, True]


def test_with_dropout_the_built_in_model_trains_as_if_those_weights_were_zero():
    model, variables = small_model(small_task(), layers=2, dropout=0.3)
    kept = jax.tree.map(np.ones_like, variables)
    first, second = kept["params"]["layer_0"], kept["params"]["layer_1"]
    for leaf in (first["attention"]["qkv"]["kernel"].T, first["attention"]["qkv"]["bias"]):
        leaf[4:8] = 0  # the queries of L0H1
    second["attention"]["out"]["kernel"][:4] = 0
    jax.tree.map(lambda leaf: leaf.fill(0), second["feed_forward"]["down"])
    held = Clamp("L0H1:uniform+L1H0:zero+feed_forward_1:zero").measuring(model)

    def zeroed(variables):
        return training_loss(model, jax.tree.map(jnp.multiply, variables, kept), BATCH, KEY)[0]

    found = jax.jit(jax.value_and_grad(lambda v: training_loss(held, v, BATCH, KEY)[0]))(variables)
    assert_close(found, jax.jit(jax.value_and_grad(zeroed))(variables))


def layer(x, w, real, mark):
    """Of two heads, so sharp that most keys which a query may see get exactly 0."""
    q, k, v = jnp.einsum("btd,nhkd->nbthk", x, w)
    sees = real[:, :, None] @ real[:, None] * np.tri(6) + np.eye(6)
    scores = jnp.where(sees[:, None] > 0, 1e4 * jnp.einsum("bihk,bjhk->bhij", q, k), -jnp.inf)
    shares = mark(jax.nn.softmax(scores))
    return x + jnp.tanh(jnp.einsum("bhij,bjhk->bihk", shares, v)).reshape(x.shape)


def own_model(mark=lambda shares: trace_jax.site(shares, "attention")):
    def forward(params, inputs):
        step = jax.checkpoint(lambda x, w: (layer(x, w, inputs["real"], mark), None))
        return jax.lax.scan(step, inputs["x"], params)[0]

    return trace_jax.from_function(forward)


REAL = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]], np.float32)
INPUTS = {"x": RNG.standard_normal((2, 6, 4), np.float32), "real": REAL}
STACKED = RNG.standard_normal((2, 3, 2, 2, 4), np.float32)


def test_a_users_masks_are_found_however_sharp_its_heads_and_its_remat_is_kept():
    held = Clamp("attention_0:uniform+L1H0:previous_token+L1H1:zero").measuring(own_model())
    sees = np.array([np.tri(6), np.tri(6)])
    sees[0, :, :2] = np.eye(6, 2)
    previous = np.eye(6)[np.array([[0, 1, 2, 2, 3, 4], [0, 0, 1, 2, 3, 4]])]

    def by_hand(params):
        uniform = np.stack([sees / sees.sum(-1, keepdims=True)] * 2, 1)
        x = layer(INPUTS["x"], params[0], REAL, lambda _: uniform)
        return layer(x, params[1], REAL, lambda _: np.stack([previous, 0 * previous], 1)).std()

    ours = jax.value_and_grad(lambda p: held.apply({"params": p}, INPUTS, None)[0].std())
    assert_close(jax.jit(ours)(STACKED), jax.jit(jax.value_and_grad(by_hand))(STACKED))
    backward = equations.nested(jax.make_jaxpr(ours)(STACKED).eqns)
    assert any(equation.params.get("differentiated") for equation in backward)


def test_lanes_train_under_their_own_clamps():
    model, variables = small_model(small_task(), dropout=0.0)
    updater = Updater(optax.sgd(0.1), variables["params"])
    trainer = Trainer(model, small_task().splits["train"], updater, 8)
    start, changes = updater.initial_state(variables), [Clamp(), Clamp("L0H1:previous_token")]
    reached = next(trainer.train([Lane(start, 0, change) for change in changes], [3]))
    kernels = [
        v["params"]["layer_0"]["attention"]["qkv"]["kernel"]
        for v in (variables, *(x.variables for x in reached))
    ]
    # For each of the queries, the keys and the values: whether each head's weights moved.
    twin, fork = ((x != kernels[0]).reshape(8, 3, 2, 4).any((0, 3)).tolist() for x in kernels[1:])
    assert (twin, fork) == ([[True, True]] * 3, [[True, False], [True, False], [True, True]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("L0H0", "Give PART:PATTERN"),
        ("../L0H0:zero", "Give PART:PATTERN"),
        ("L0H0:previous", "Did you mean 'previous_token'"),
        ("L2H0:zero", "Unknown head or block 'L2H0'"),
        ("attention_0:zero+L0H1:uniform", "clamped twice"),
    ],
)
def test_a_bad_clamp_is_refused(text, message):
    with pytest.raises(TraceError, match=message):
        Clamp(text).measuring(own_model()).apply({"params": STACKED}, INPUTS, None)


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        (lambda shares: [trace_jax.site(shares, "attention"), shares][1], "drops what"),
        (lambda shares: trace_jax.site(shares[0], "attention") + 0 * shares, "the axes"),
        (lambda shares: shares, "marks no sites"),
    ],
)
def test_a_site_that_cannot_be_held_is_refused(mark, message):
    held = Clamp("L0H0:uniform").measuring(own_model(mark))
    with pytest.raises(TraceError, match=message):
        held.apply({"params": STACKED}, INPUTS, None)
