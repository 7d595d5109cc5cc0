import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen as nn
from flax.training.train_state import TrainState

import trace_jax
from helpers import read_rows, small_model, small_task
from trace_analysis import Monitor, Plot, Signal, Study, analyse
from trace_analysis.replay.fingerprint import fingerprint
from trace_data import DataError, Split, Task
from trace_jax import Batch, TraceError, trees
from trace_jax.checkpoints.files import DamagedCheckpoint, stamp
from trace_jax.checkpoints.trajectory import adam_in
from trace_jax.models.preflight import preflight
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import TrainConfig, initial_state

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((16, 3)).astype(np.float32) + 2
BATCH = Batch(X, (X[:, 0] > 2).astype(np.int32), np.ones(16, np.float32), np.ones(16, bool))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5, name="norm")(x)
        x = nn.relu(nn.Dense(5, name="inner")(x))
        self.sow("intermediates", "active", x)
        return nn.Dense(2, name="outer")(nn.Dropout(0.5, deterministic=not train)(x))


def linen(**options):
    modes = {"eval_kwargs": {"train": False}, "train_kwargs": {"train": True}}
    return trace_jax.from_linen(Network(), X, **modes | options)


def nnx_network():
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("flax.nnx does not import with this jax")
    rngs = nnx.Rngs(0)
    return nnx, nnx.Sequential(
        nnx.BatchNorm(3, momentum=0.5, rngs=rngs),
        nnx.Linear(3, 5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(5, 2, rngs=rngs),
    )


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)


def test_linen_states_by_name_and_in_order():
    model = linen(hidden=["norm", "active", "inner"])
    variables = model.init(KEY)
    outputs, hidden = jax.jit(model.apply)(variables, X)
    assert list(hidden) == ["norm", "active", "inner"]
    np.testing.assert_allclose(hidden["active"], np.maximum(hidden["inner"], 0))
    np.testing.assert_allclose(outputs, Network().apply(variables, X, train=False), rtol=1e-5)
    assert preflight(model, variables, BATCH, 2) == []
    with pytest.raises(TraceError, match="Did you mean 'inner'"):
        linen(hidden=["iner"]).apply(variables, X)


def test_nnx_states_checkpoints_and_an_untouched_module(tmp_path):
    nnx, module = nnx_network()
    model = trace_jax.from_nnx(module, hidden=["layers/1"])
    variables = model.init(KEY)
    _, hidden = jax.jit(model.apply)(variables, X)
    np.testing.assert_allclose(hidden["layers/1"], module.layers[1](X), rtol=1e-4, atol=1e-5)
    assert preflight(model, variables, BATCH, 2) == []
    assert not module.layers[2].deterministic
    save(tmp_path / "3", nnx.state(module, nnx.Not(nnx.RngState)))
    assert trees.digest(
        trace_jax.open_checkpoints(tmp_path, like=variables).load(3)
    ) == trees.digest(variables)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_training_updates_batch_statistics(kind):
    model = linen() if kind == "linen" else trace_jax.from_nnx(nnx_network()[1])
    trainer = Trainer(model, Split(X, BATCH.targets), TrainConfig(16, 0.05, 0))
    start = initial_state(model.init(KEY))
    (state,) = next(trainer.train([Lane(start, 0)], [40]))
    (mean,) = (
        leaf for name, leaf in trees.named_leaves(state.variables).items() if name.endswith("mean")
    )
    np.testing.assert_allclose(mean, X.mean(0), rtol=1e-4)
    assert model.loss(state.variables, BATCH)[0] < model.loss(start.variables, BATCH)[0] / 2


def test_the_preflight_says_what_to_change():
    rng, params = np.random.default_rng(0), {"params": np.full((3, 2), 0.1, np.float32)}
    cube = jax.custom_vjp(lambda w: w**3)
    cube.defvjp(lambda w: (w**3, w), lambda w, g: (g * jax.lax.stop_gradient(3 * w**2),))
    faults = {
        "needs logits of shape": lambda w, x: (x @ w).T,
        "'wrong' has shape": lambda w, x: (x @ w, {"wrong": w}),
        "different outputs": lambda w, x: (x * (rng.random(x.shape) < 0.5)) @ w,
        "second derivative": lambda w, x: x @ cube(w),
        "cannot be traced": lambda w, x: np.tanh(x @ w),
    }
    for message, function in faults.items():
        with pytest.raises(TraceError, match=message):
            preflight(trace_jax.from_function(function), params, BATCH, 2)
    with pytest.raises(TraceError, match="training mode"):
        preflight(linen(eval_kwargs={}), linen().init(KEY), BATCH, 2)


def test_a_language_model_that_sees_the_future_is_refused():
    split = small_task().splits["train"]
    batch = Batch(split.inputs[:4], split.targets[:4], split.weights[:4], split.weights[:4] > 0)

    def check(mask, **options):
        inner, variables = small_model(small_task(), mask=mask)
        model = trace_jax.from_function(lambda p, x: inner.apply({"params": p}, x), **options)
        return preflight(model, variables, batch, small_task().classes)

    assert check("causal") == []
    with pytest.raises(TraceError, match="sees the future"):
        check("inverted")


def test_a_train_state_in_bfloat16_opens_read_only_by_a_relative_path(tmp_path, monkeypatch):
    variables = linen().init(KEY)
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), variables["params"])
    state = TrainState.create(apply_fn=None, params=half, tx=optax.adam(0.1))
    options = ocp.CheckpointManagerOptions(step_prefix="run2_ckpt")
    with ocp.CheckpointManager(tmp_path / "mes poids é", options=options) as manager:
        for step in (5, 40):
            items = {
                "state": ocp.args.StandardSave(state),
                "batch_stats": ocp.args.StandardSave(variables["batch_stats"]),
            }
            manager.save(step, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"a": 1})))
    (tmp_path / "mes poids é" / "run2_ckpt_7").mkdir()
    monkeypatch.chdir(tmp_path)
    before = stamp(tmp_path)
    trajectory = trace_jax.open_checkpoints("mes poids é", like=variables)
    assert trajectory.steps == [5, 7, 40]
    widened = jax.tree.map(lambda x: np.asarray(x, np.float32), half)
    assert trees.digest(trajectory.load(40)) == trees.digest({**variables, "params": widened})
    assert trees.digest(
        trace_jax.open_checkpoints("mes poids é", subtree="state/params").load(5)
    ) == trees.digest({"params": widened})
    assert not any(
        leaf.any()
        for leaf in jax.tree.leaves(adam_in(trajectory.optimiser_state(5), half).second_moment)
    )
    with pytest.raises(DamagedCheckpoint, match="run2_ckpt_7"):
        trajectory.load(7)
    with pytest.raises(TraceError, match="holds no checkpoints"):
        trace_jax.open_checkpoints("absent")
    assert stamp(tmp_path) == before
    assert not (tmp_path / "absent").exists()


def test_safetensors_and_npz_files(tmp_path):
    kernel = np.arange(6, dtype=np.float32).reshape(3, 2)
    safetensors.numpy.save_file(
        {"dense.kernel": kernel.astype(jnp.bfloat16)}, tmp_path / "model-10.safetensors"
    )
    np.savez(tmp_path / "9.npz", **{"params/dense/kernel": kernel})
    trajectory = trace_jax.open_checkpoints(tmp_path)
    assert trajectory.steps == [9, 10]
    for step in trajectory.steps:
        assert trees.digest(trajectory.load(step)) == trees.digest(
            {"params": {"dense": {"kernel": kernel}}}
        )


def test_a_checkpoint_of_another_model_is_refused_by_its_leaves(tmp_path):
    def variables(**sizes):
        return small_model(small_task(), **sizes)[1]

    saved = variables(layers=3)
    save(tmp_path / "0", {"online": saved["params"], "ema": saved["params"]})
    faults = {
        "has, beyond the model's, ema/layer_2/": {"layers": 2},
        "lacks params/layer_3/": {"layers": 4},
        "another shape.*feed_forward": {"layers": 3, "ffn": 4},
    }
    for message, sizes in faults.items():
        with pytest.raises(TraceError, match=message):
            trace_jax.open_checkpoints(tmp_path, like=variables(**sizes), subtree="ema").load(0)
    with pytest.raises(TraceError, match="at ema, online"):
        trace_jax.open_checkpoints(tmp_path, like=saved).load(0)


def test_live_measurement_never_alters_training(tmp_path, unrendered):
    model = trace_jax.from_function(
        lambda w, x: x @ w["w"], criterion=lambda y, t: jnp.sum((y - t) ** 2, -1) / 2
    )
    split, optimiser = Split(X, X[:, :2]), optax.adam(0.1)

    def step(params, moments):
        change, moments = optimiser.update(
            jax.grad(lambda w: jnp.mean((X @ w["w"] - X[:, :2]) ** 2))(params), moments
        )
        return optax.apply_updates(params, change), moments

    def train(measure):
        params = {"w": jnp.zeros((3, 2))}
        moments, donating = optimiser.init(params), jax.jit(step, donate_argnums=(0, 1))
        for number in range(1, 4):
            params, moments = donating(params, moments)
            last = measure(number, {"params": params}, moments)
        return trees.digest(params), last

    with Monitor(
        model,
        Task({"train": split, "val": split}),
        tmp_path,
        signals=["performance", "curvature", "sharpness"],
    ) as monitor:
        weights, last = train(monitor.measure)
    assert weights == train(lambda *_: None)[0]
    assert last["curvature/eigenvalue/train/1"] == pytest.approx(
        np.linalg.eigvalsh(X.T @ X / 16)[-1], rel=1e-4
    )
    assert last["sharpness/preconditioned/train"] > 0
    assert [row["step"] for row in read_rows(tmp_path, metric="loss", split="val")] == [
        "1",
        "2",
        "3",
    ]
    assert (tmp_path / "report.html").exists()


def test_a_signal_is_recomputed_for_what_it_reads_and_not_for_what_it_writes():
    def make(factor, reference):
        log, counts = [], {"calls": 0}

        def measure():
            log.append(factor)
            counts["calls"] += 1
            return factor * reference["w"]

        return measure

    one = make(1.0, {"w": np.ones(2000)})
    before = fingerprint(one)
    one()
    assert fingerprint(one) == before == fingerprint(make(1.0, {"w": np.ones(2000)}))
    changed = np.ones(2000)
    changed[1000] = 2
    others = make(100.0, {"w": np.ones(2000)}), make(1.0, {"w": changed})
    partials = [functools.partial(jax.jit(make), factor) for factor in (1, 2)]
    cells = [{"SCALE": scale} for scale in (1, 2)]
    for cell in cells:
        exec("def inner(): return SCALE + outer()\ndef outer(): return inner()", cell)
    functions = [one, *others, *partials, *(cell["outer"] for cell in cells)]
    assert len({fingerprint(function) for function in functions}) == len(functions)


@pytest.mark.parametrize("scored", [0, slice(None)])
def test_reordered_words_are_duplicates_and_the_mean_has_no_embedding(scored, tmp_path, unrendered):
    rng = np.random.default_rng(0)
    tokens, table = rng.integers(8, size=(256, 6)), rng.standard_normal((8, 16)).astype(np.float32)

    def network(params, x):
        states = params[x]
        return states[:, scored], {"wte": states, "block": jnp.cumsum(states, 1)}

    split = Split(tokens, tokens[:, scored])
    task, model = Task({"train": split, "val": split}), trace_jax.from_function(network)
    trajectory = trace_jax.Trajectory([0], lambda _: {"params": table})
    analyse(model, task, trajectory, tmp_path, signals=["dimension"])
    found = {r["layer"]: float(r["value"]) for r in read_rows(tmp_path, metric="two_nn")}
    bags = np.unique(np.sort(tokens, axis=1), axis=0)
    expected = float(trace_jax.two_nn(table[bags].astype(float).mean(1)).value)
    assert len(bags) < 250
    assert found["wte"] == pytest.approx(expected, rel=1e-3)
    assert found["mean"] == found["block"] != found["wte"]


def test_ordinary_mistakes_are_named(tmp_path, unrendered):
    split = Split(X, BATCH.targets)
    task, model = Task({"train": split, "val": split}), linen()
    trajectory = trace_jax.Trajectory([0], lambda _: model.init(KEY))

    def replay(signal):
        return analyse(model, task, trajectory, tmp_path, signals=[signal])

    def norm(model, variables, batch, context, key):
        return {"norm": np.linalg.norm(variables["params"]["inner"]["kernel"])}

    for mistake, remedy in [
        (lambda: analyse(task, model, trajectory, tmp_path), "task second"),
        (lambda: Monitor(Network(), task, tmp_path), "from_linen"),
        (lambda: trace_jax.open_checkpoints(tmp_path, like={"inner": X}), "key 'params'"),
        (lambda: linen(hidden="inner"), "as a list"),
        (lambda: Task({"train": (X, X), "val": (X, X)}), "trace_data.Split"),
        (lambda: Signal(norm, "norm"), "name first"),
        (lambda: Signal("norm", norm, settings=TrainConfig), "an instance"),
        (lambda: replay(Signal("norm", norm, prepare=lambda s, _: s.batch("val", 4))), "a pair"),
        (lambda: replay(Signal("norm", norm, prepare=lambda s, _: s.batch("vall", 4))), "'val'"),
        (lambda: replay(norm), "jit=False"),
    ]:
        with pytest.raises((TraceError, DataError), match=remedy):
            mistake()
    report = replay(Signal("size", norm, jit=False, plots=[Plot("Size", ["nrom"])]))
    assert "Mend the Plot" in report.read_text()
    (tmp_path / "results" / "size.jsonl").unlink()
    assert "Size" not in replay(Signal("other", norm, jit=False)).read_text()


def test_the_default_batch_shrinks_for_long_sequences_and_a_requested_one_does_not():
    tokens = np.zeros((8, 2048), int)
    split = Split(tokens, tokens)
    study = Study(trace_jax.Model(None), Task({"train": split, "val": split}), {})
    default, _ = Signal("any", print).prepare(study, None)
    assert len(default.inputs) == 2
    assert len(study.batch("val", 8).inputs) == 8
