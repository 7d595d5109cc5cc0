"""Models as people build them. A result does not depend on how the same model is written down."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import trace_analysis
import trace_experiments
import trace_jax
from helpers import (
    KEY,
    LABELS,
    POINTS,
    assert_same_values,
    curve,
    dense_model,
    dense_task,
    measured,
    nnx_network,
    save,
    small_model,
    task_of,
    weights,
)
from trace_jax import TraceError
from trace_jax.checkpoints.trajectory import open_checkpoints

RNG = np.random.default_rng(0)
N, T, V = 40, 6, 12
IDS, TARGETS = RNG.integers(1, V, (2, N, T))
REAL = np.arange(T) < RNG.integers(2, T + 1, N)[:, None]
PARAMS = {
    name: RNG.standard_normal(shape, np.float32)
    for name, shape in (("emb", (V, 4)), ("out", (4, V)))
}
CHEAP = {"curvature__k": 2, "curvature__trace_samples": 128}
SPECTRUM = ("curvature/eigenvalue/train/1", "curvature/trace/train", "curvature/score/train")


def only(rows, *parts):
    return {name: row for name, row in rows.items() if any(part in name for part in parts)}


def padded(seed, *arrays):
    """The same examples with more padding, split between the two sides at random."""
    rng = np.random.default_rng(seed)
    width = T + (1 + seed) * bool(seed)
    shifts = rng.integers(0, 1 + width - REAL.sum(1)) * bool(seed)
    wide = [np.pad(x * REAL, ((0, 0), (0, width - T))) for x in (REAL, *arrays)]
    return [np.stack([np.roll(*pair) for pair in zip(x, shifts, strict=True)]) for x in wide]


def encoder(params, ids):
    """It sees both ways, and knows its padding by the id 0."""
    real, x = (ids > 0)[..., None], params["emb"][ids]
    hidden = jnp.tanh(x + (x * real).sum(1, keepdims=True) / real.sum(1, keepdims=True))
    return hidden @ params["out"], {"h": hidden}


def test_the_side_and_amount_of_padding_change_nothing():
    def rows(seed):
        real, ids, targets = padded(seed, IDS, TARGETS)
        labels = {"kind": np.where(real, ids % 3, -1)}
        task = task_of(ids, np.where(real, targets, -100), mask=real, annotations=labels)
        signals = "performance", "dimension", "probes", *["curvature"] * (seed < 2)
        return measured(
            trace_jax.from_function(encoder), task, {"params": PARAMS}, *signals, **CHEAP
        )[0]

    plain = rows(0)
    logits = encoder(PARAMS, IDS * REAL)[0]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS)
    assert plain["performance/loss/val"].value == pytest.approx(
        float(losses[REAL].mean()), rel=1e-5
    )
    assert_same_values(only(rows(1), *SPECTRUM, "/val"), only(plain, *SPECTRUM, "/val"))
    assert_same_values(only(rows(2), "/val"), only(plain, "/val"))


def test_nor_do_they_for_one_label_a_sequence_or_for_our_transformer():
    def classifier(params, inputs):
        logits, hidden = encoder(params, inputs["input_ids"])
        return (logits * inputs["attention_mask"][..., None]).sum(1), hidden

    def rows(seed):
        real, ids, targets = padded(seed, IDS, TARGETS)
        task = task_of({"input_ids": ids, "attention_mask": real}, TARGETS[:, 0])
        found = measured(trace_jax.from_function(classifier), task, {"params": PARAMS}, "dimension")
        task = task_of(ids, targets, mask=real)
        model, variables = small_model(task)
        ours = measured(model, task, variables, "performance", "dimension")[0]
        return found[0] | {f"ours {name}": row for name, row in ours.items()}

    assert_same_values(rows(1), rows(0))


def test_padding_that_is_not_marked_is_pointed_out():
    model = trace_jax.from_function(encoder)
    (caveat,) = measured(model, task_of(IDS * REAL, TARGETS, REAL), {"params": PARAMS})[1]
    assert "input 0 looks like padding" in caveat
    assert measured(model, task_of(IDS, TARGETS, REAL), {"params": PARAMS})[1] == []


@pytest.mark.parametrize("marker", [np.nan, 255])
def test_a_target_without_weight_counts_for_nothing(marker):
    def squared(outputs, targets):
        return (outputs[:, 0] - targets) ** 2

    scored, labels = np.arange(96) % 8 == 3, LABELS.astype(type(marker))
    model = dense_model(criterion=squared) if np.isnan(marker) else dense_model()
    found, wanted = (
        only(
            measured(model, task, weights(0), "performance", "curvature", **CHEAP)[0],
            "loss",
            *SPECTRUM,
        )
        for task in (
            task_of(POINTS, np.where(scored, labels, marker), scored),
            task_of(POINTS[scored], labels[scored]),
        )
    )
    assert_same_values(found, wanted)


class Block(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, h, _):
        return h + nn.relu(nn.Dense(4, dtype=self.dtype)(h)), None


class Stack(nn.Module):
    layers: int
    kind: str = "unrolled"

    @nn.compact
    def __call__(self, h, scale):
        h = h * scale[:, None]
        if self.kind == "unrolled":
            for index in range(self.layers):
                h, _ = Block(name=f"blocks_{index}")(h, None)
        else:
            axes = {"params": 0} | ({"intermediates": 0} if self.kind == "listed" else {})
            block = nn.remat(Block) if self.kind == "remat in bfloat16" else Block
            scan = nn.scan(
                block, variable_axes=axes, split_rngs={"params": True}, length=self.layers
            )
            h, _ = scan(jnp.bfloat16 if "bfloat16" in self.kind else jnp.float32, name="blocks")(
                h, None
            )
        return {"features": h, "logits": h[:, :2]}


# Four layers, four features and the preflight's four examples: no axis can be told by its length.
PAIR = POINTS[:, :4], np.ones(96, np.float32)
STACKED = {
    "kernel": 0.5 * RNG.standard_normal((4, 4, 4), np.float32),
    "bias": RNG.standard_normal((4, 4), np.float32),
}


def by_layer(model, params):
    rows, _ = measured(
        model, task_of(PAIR, LABELS), {"params": params}, "dimension", "curvature", **CHEAP
    )
    return {
        n.replace("blocks_", "blocks/"): row for n, row in only(rows, "two_nn", *SPECTRUM).items()
    }


@pytest.fixture(scope="module")
def unrolled():
    params = {f"blocks_{i}": {"Dense_0": {k: v[i] for k, v in STACKED.items()}} for i in range(4)}
    return by_layer(trace_jax.from_linen(Stack(4), PAIR, hidden=list(params)), params)


@pytest.mark.parametrize("kind", ["listed", "remat in bfloat16"])
def test_stacked_layers_equal_unrolled_ones(unrolled, kind):
    model = trace_jax.from_linen(Stack(4, kind), PAIR, hidden=["blocks"])
    assert_same_values(by_layer(model, {"blocks": {"Dense_0": STACKED}}), unrolled)


def test_and_so_do_layers_under_nnx_scan(unrolled):
    nnx, _ = nnx_network()

    class Layer(nnx.Module):
        def __init__(self):
            self.kernel, self.bias = nnx.Param(STACKED["kernel"]), nnx.Param(STACKED["bias"])

        def __call__(self, h):
            return h + nnx.relu(h @ self.kernel[...] + self.bias[...])

    class Net(nnx.Module):
        def __init__(self):
            self.blocks = Layer()

        def __call__(self, h, scale):
            through = nnx.scan(
                nnx.remat(lambda h, block: block(h)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
            )
            h = through(h * scale[:, None], self.blocks)
            return h, h[:, :2]

    model = trace_jax.from_nnx(Net(), hidden=["blocks"], output=1)
    assert_same_values(by_layer(model, model.init(KEY)["params"]), unrolled)


@pytest.mark.parametrize("length", [4, 5])
def test_a_state_may_have_its_positions_first_or_merged(length):
    def network(params, ids):
        h = jnp.cumsum(params["emb"][ids], axis=1)
        return h @ params["out"], {"a": h, "b": h.swapaxes(0, 1), "c": h.reshape(-1, 4)}

    task = task_of(IDS[:, :length], TARGETS[:, :length])
    rows, _ = measured(trace_jax.from_function(network), task, {"params": PARAMS}, "dimension")
    a, b, c = (rows[f"dimension/two_nn/val/{name}"].value for name in "abc")
    assert a == b == c


def test_the_loss_scale_and_the_order_and_kinds_of_leaves_change_nothing():
    def rows(scale, first, second, **others):
        def network(params, x):
            return jnp.tanh(x @ (params[first] * params.get("keep", True))) @ params[second]

        def criterion(logits, labels):
            return scale * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

        params = {first: weights(0)["params"]["layer_0"], second: weights(0)["params"]["head"]}
        model = trace_jax.from_function(network, criterion=criterion)
        return measured(model, dense_task(), {"params": params | others}, "curvature", **CHEAP)[0]

    plain = rows(1.0, "a", "z")
    tiny = rows(1e-22, "z", "a", keep=np.ones((6, 4), bool), count=np.int32(3))
    for name in (*SPECTRUM, "curvature/gradient_norm/train", "curvature/gradient_in_top_1/train"):
        scale = 1 if "in_top" in name else 1e-22
        assert tiny[name].value / scale == pytest.approx(plain[name].value, rel=5e-3)
        assert tiny[name].stderr / scale == pytest.approx(plain[name].stderr, rel=0.2)
    assert set(only(tiny, "by_layer")) == set(only(plain, "by_layer")) != set()


@pytest.mark.parametrize("margin", [5, 18])
def test_a_saturated_softmax_has_its_true_loss_and_no_curvature(margin):
    model, task = trace_jax.from_function(lambda w, x: x @ w), task_of(np.eye(2), np.arange(2))
    variables = {"params": margin * np.eye(2, dtype=np.float32)}
    rows, _ = measured(model, task, variables, "performance", "curvature", curvature__k=1)
    loss, top = rows["performance/loss/val"], rows[SPECTRUM[0]]
    assert (loss.value, loss.note) == (pytest.approx(np.log1p(np.exp(-margin)), rel=1e-5), "")
    wrong = 1 / (1 + np.exp(margin))
    expected = wrong * (1 - wrong) if margin == 5 else np.nan
    assert top.value == pytest.approx(expected, rel=1e-3, nan_ok=True)
    assert ("rounding" in top.note) == (margin == 18)


def test_training_leaves_masks_alone_and_descends_in_complex_weights(tmp_path, undrawn):
    def init(key):
        return {
            "z": jnp.zeros(2, jnp.complex64),
            "keep": jnp.array([True, False]),
            "n": jnp.int32(7),
        }

    model = trace_jax.from_function(
        lambda p, x: x["signal"] @ (p["z"] * p["keep"]),
        init,
        criterion=lambda outputs, y: jnp.abs(outputs - y * (1 + 2j)) ** 2,
    )
    task = task_of({"signal": POINTS[:, 2:4]}, POINTS[:, 2])
    options = {"optimiser": optax.sgd(0.2, momentum=0.5), "checkpoint_every": 40, "signals": []}
    trace_experiments.train(model, task, tmp_path, steps=40, **options)
    last = open_checkpoints(tmp_path / "checkpoints").load(40)["params"]
    np.testing.assert_allclose(last["z"], [1 + 2j, 0], atol=1e-3)
    assert (last["keep"].tolist(), last["n"]) == ([True, False], 7)


def test_a_list_of_twelve_blocks_is_matched_by_name(tmp_path, undrawn):
    nnx, _ = nnx_network()
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(6, 6, rngs=rngs) for _ in range(12)]
    network = nnx.Sequential(*layers, nnx.BatchNorm(6, use_running_average=True, rngs=rngs))
    task, model = (
        task_of(POINTS, np.asarray(network(POINTS).argmax(1))),
        trace_jax.from_nnx(network),
    )
    save(tmp_path / "whole" / "0", nnx.state(network))
    trace_analysis.analyse(
        model, task, open_checkpoints(tmp_path / "whole"), tmp_path / "run", signals=["performance"]
    )
    assert curve(tmp_path / "run", metric="token_accuracy", split="val") == {0: 1.0}
    save(tmp_path / "pure" / "0", model.init(KEY))
    outputs, _ = model.apply(open_checkpoints(tmp_path / "pure").load(0), POINTS, None)
    np.testing.assert_allclose(outputs, network(POINTS), rtol=1e-5)


def linear(x, w):
    return x @ w[:, :1]


@pytest.mark.parametrize(
    ("network", "criterion", "targets", "message"),
    [
        (linear, lambda o, y: ((o - y) ** 2).mean(-1), np.zeros(96), "broadcasts them"),
        (linear, lambda o, y: (o - y) ** 2, POINTS[:, 0], r"returns shape \(4, 4\)"),
        (linear, None, 0 * LABELS, "one logit"),
        (lambda x, w: (x @ w, x), None, LABELS, "which are the logits.*output=0"),
        (lambda x, w: (x @ w).T, None, LABELS, "needs logits of shape"),
        (lambda x, w: (x @ w, {"table": w[:4]}), None, LABELS, "'table' has shape"),
        (
            lambda x, w: (x @ w, {"s": {"attention": x, "z": x}}),
            None,
            LABELS,
            "as in 's:attention'",
        ),
        (linear, lambda o, y: o[:, 0] - y, np.where(np.arange(96) == 7, np.nan, 0), "weight 0"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_its_cause(network, criterion, targets, message):
    model = trace_jax.from_function(lambda w, x: network(x, w))
    model = dataclasses.replace(model, criterion=criterion or model.criterion)
    with pytest.raises(TraceError, match=message):
        measured(model, task_of(POINTS, targets), {"params": weights(0)["params"]["layer_0"]})


@pytest.mark.parametrize(("sign", "costs"), [(-1, [1, 1]), (1, [1, 100])])
def test_the_answer_is_the_lowest_output_only_if_the_criterion_wants_it_low(sign, costs):
    def criterion(outputs, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(sign * outputs, labels)
        return jnp.array(costs)[labels] * losses

    model = dense_model(criterion=criterion)
    rows, _ = measured(model, dense_task(), weights(0), "performance")
    answers = np.argmax(sign * model.apply(weights(0), POINTS[48:])[0], 1)
    found, expected = rows["performance/token_accuracy/val"], np.mean(answers == LABELS[48:])
    assert expected != 0.5
    assert (found.value, found.note) == (pytest.approx(expected), "")


@pytest.mark.parametrize(("right", "wrong"), [(0.2, 0.03), (0.8, 0.95)])
def test_outputs_that_equal_their_target_rates_are_right_at_any_level(right, wrong):
    def rates(labels):
        return wrong + (right - wrong) * jax.nn.one_hot(labels, 3)

    model = trace_jax.from_function(
        lambda w, x: x @ w, criterion=lambda outputs, y: ((outputs - rates(y)) ** 2).sum(-1)
    )
    labels = np.arange(12) % 3
    task = task_of(np.asarray(rates(labels)), labels)
    rows, _ = measured(model, task, {"params": np.eye(3, dtype=np.float32)}, "performance")
    assert rows["performance/token_accuracy/val"].value == 1


def test_a_recurrent_cells_steps_are_positions_and_not_layers():
    class Reader(nn.Module):
        @nn.compact
        def __call__(self, ids, mask=None):
            states = nn.RNN(nn.GRUCell(3, name="cell"), name="rnn")(nn.Embed(V, 4)(ids))
            return nn.Dense(V)((states * mask[..., None]).sum(1))

    model = trace_jax.from_linen(Reader(), (IDS, REAL), hidden=["cell:1", "rnn"])
    task = task_of((IDS, REAL), TARGETS[:, 0], mask=REAL)
    rows, _ = measured(model, task, jax.jit(model.init)(KEY), "dimension")
    assert rows["dimension/two_nn/val/cell:1"].value == rows["dimension/two_nn/val/rnn"].value


def test_a_single_logit_has_no_accuracy():
    def criterion(outputs, labels):
        return optax.sigmoid_binary_cross_entropy(outputs[:, 0], labels)

    model = trace_jax.from_function(lambda w, x: linear(x, w), criterion=criterion)
    rows, _ = measured(model, dense_task(), {"params": np.eye(6, dtype="f4")}, "performance")
    assert set(rows) == {"performance/loss/train", "performance/loss/val"}
