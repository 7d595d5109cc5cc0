"""Every built-in signal through the real replay loop, against direct computations."""

import dataclasses
import functools
import json

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import read_rows, small_model, small_task
from trace_analysis import Reading, Signal, analyse, load_metrics, signals, write_tensorboard
from trace_analysis.replay.meter import Meter
from trace_analysis.signals.points import PointSettings, choose_points, hidden_points
from trace_analysis.signals.study import Study
from trace_data import Split, Task
from trace_jax import TraceError, Trajectory, trees
from trace_jax.checkpoints.trajectory import AdamState

QUICKLY = {"information.steps": 10, "paper_probes.epochs": 2, "paper_probes.width": 8}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((96, 6)).astype(np.float32) * np.array([3, 2, 1, 1, 0.5, 0.2], np.float32)
LABELS = (X[:, 0] > 0).astype(int)


def two_layers(params, x):
    hidden = jnp.tanh(x @ params["layer_0"])
    return hidden @ params["head"], {"input": x, "hidden": hidden}


def weights(step):
    rng = np.random.default_rng(step)
    return {
        "params": {
            "head": rng.standard_normal((4, 2), np.float32),
            "layer_0": rng.standard_normal((6, 4), np.float32),
        }
    }


def dense_task():
    splits = {
        name: Split(X[rows], LABELS[rows], annotations={"side": LABELS[rows]})
        for name, rows in (("train", slice(48)), ("val", slice(48, None)))
    }
    return Task(splits, labels={"side": ["=1+1", "<b>$x^$</b>"]})


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    out = tmp_path_factory.mktemp("signals")
    moment = jax.tree.map(lambda w: w**2 + 0.1, weights(9)["params"])
    trajectory = Trajectory(
        [0, 5, 10],
        weights,
        optimiser_state=lambda step: AdamState(moment, 0.01) if step != 5 else None,
    )
    with pytest.warns(UserWarning, match="Skipped events: the task defines no events"):
        analyse(
            trace_jax.from_function(two_layers),
            dense_task(),
            trajectory,
            out,
            signals=signals.BUILT_IN,
            settings=QUICKLY
            | {
                "curvature.trace_samples": 32,
                "curvature_detail.trace_samples": 32,
                "density.samples": 32,
            },
        )
    return out


def values(folder, **wanted):
    return np.array([float(row["value"]) for row in read_rows(folder, **{"step": "10"} | wanted)])


@functools.cache
def dense(split):
    data = dense_task().splits[split]
    flat, unravel = jax.flatten_util.ravel_pytree(weights(10)["params"])

    def loss(w):
        return -jax.nn.log_softmax(two_layers(unravel(w), data.inputs)[0])[
            np.arange(48), data.targets
        ].mean()

    return np.asarray(jax.hessian(loss)(flat), float), np.asarray(jax.grad(loss)(flat), float)


def leading(matrix, count):
    eigenvalues = np.linalg.eigvalsh(matrix)
    return eigenvalues[np.argsort(-abs(eigenvalues))][:count]


@pytest.mark.parametrize(("signal", "split"), [("curvature", "train"), ("curvature_detail", "val")])
def test_the_score_is_equation_1(replayed, signal, split):
    top = leading(dense(split)[0], 10)
    shares = abs(top) / abs(top).sum()
    np.testing.assert_allclose(values(replayed, signal=signal, metric="eigenvalue"), top, rtol=1e-3)
    assert values(replayed, signal=signal, metric="score") == pytest.approx(
        top.sum() / np.exp(-shares @ np.log(shares)) ** 0.5, rel=1e-3
    )
    assert values(replayed, signal=signal, metric="trace") == pytest.approx(
        np.trace(dense(split)[0]), rel=1e-4
    )


def test_blocks_and_the_gradient(replayed):
    hessian, gradient = dense("train")
    for layer, block in (("head", hessian[:8, :8]), ("layer_0", hessian[8:, 8:])):
        assert values(replayed, metric="trace_by_layer", label=layer) == pytest.approx(
            np.trace(block), rel=1e-4
        )
        np.testing.assert_allclose(
            values(replayed, metric="eigenvalue_by_layer", layer=layer),
            leading(block, 3),
            rtol=1e-3,
        )
    eigenvalues, vectors = np.linalg.eigh(hessian)
    share = (vectors[:, abs(eigenvalues).argmax()] @ gradient) ** 2 / (gradient @ gradient)
    assert values(replayed, metric="gradient_in_top_1") == pytest.approx(share, abs=1e-3)
    assert values(replayed, metric="gradient_norm") == pytest.approx(
        np.linalg.norm(gradient), rel=1e-5
    )
    assert values(replayed, metric="negative_mass") == pytest.approx(
        -eigenvalues.clip(max=0).sum() / abs(eigenvalues).sum(), abs=0.06
    )


def test_sharpness_is_that_of_the_preconditioned_hessian(replayed):
    moment = jax.flatten_util.ravel_pytree(weights(9))[0] ** 2 + 0.1
    eigenvalues = np.linalg.eigvals(
        dense("train")[0] / np.sqrt(moment / (1 - 0.999**10))[:, None]
    ).real
    assert values(replayed, metric="preconditioned") == pytest.approx(eigenvalues.max(), rel=2e-3)
    assert values(replayed, metric="threshold") == pytest.approx(38 / 0.01)
    (missing,) = read_rows(replayed, step="5", metric="preconditioned")
    assert (missing["value"], missing["note"]) == (
        "nan",
        "undefined: Adam has no saved state at this step",
    )


def test_representation_signals_read_the_right_states(replayed):
    first, last = (two_layers(weights(step)["params"], X[48:])[1]["hidden"] for step in (0, 10))
    assert values(replayed, metric="two_nn", layer="hidden") == pytest.approx(
        float(trace_jax.two_nn(last).value), rel=1e-4
    )
    assert values(replayed, metric="gride", layer="hidden", label="n = 1") == pytest.approx(
        float(trace_jax.two_nn(last).value), rel=1e-4
    )
    assert values(replayed, metric="cka_between_steps", layer="hidden", label="0") == pytest.approx(
        float(trace_jax.cka(first, last)), abs=1e-4
    )
    assert values(replayed, metric="cka_between_layers") == pytest.approx(
        float(trace_jax.cka(X[48:], last)), abs=1e-4
    )
    assert values(replayed, signal="probes", metric="side/accuracy", layer="input") > 0.85
    assert values(replayed, metric="side/control_task", layer="input") < 0.7
    assert values(replayed, metric="side/majority_class") == pytest.approx(
        np.mean(LABELS[48:] == LABELS[:48].mean().round())
    )
    np.testing.assert_array_equal(
        values(replayed, metric="side/count", layer="input"), np.bincount(LABELS[48:])
    )


def test_a_users_labels_stay_text(replayed, tmp_path):
    page = (replayed / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;$x^$&lt;/b&gt;" in page
    assert {row["label"] for row in read_rows(replayed, metric="side/count")} == {
        "'=1+1",
        "<b>$x^$</b>",
    }
    assert all("\n=" not in table.read_text() for table in (replayed / "tables").iterdir())
    frame = load_metrics(replayed)
    assert len(frame) == len(read_rows(replayed))
    assert "=1+1" in set(frame.label)
    write_tensorboard(replayed, tmp_path)
    assert next(tmp_path.iterdir()).read_bytes().count(b"curvature/score/train") == 3


def test_every_signal_is_drawn_and_watched(replayed):
    watched = {
        series["signal"]
        for series in json.loads((replayed / "findings.json").read_text())["transitions"]
    }
    assert watched == set(signals.BUILT_IN) - {"events"}
    figures = {path.name for path in (replayed / "figures").iterdir()}
    assert {
        "spectral-density.png",
        "similarity-between-checkpoints.pdf",
        "local-learning-coefficient.pdf",
    } <= figures


@pytest.mark.parametrize("name", ["dimension", "probes", "information", "curvature"])
def test_vmapped_checkpoints_equal_one_at_a_time(name):
    study = Study(trace_jax.from_function(two_layers), dense_task(), trees.shapes(weights(0)))
    (signal,), _ = signals.resolve([name], study.task, QUICKLY)
    snapshots, single = [weights(0), weights(1)], Meter(signal, study, weights(0), chunk=1)
    together = Meter(signal, study, weights(0), chunk=3).rows(snapshots)
    assert together[0] != together[1]
    for rows, snapshot in zip(together, snapshots, strict=True):
        np.testing.assert_allclose(
            [r.value for r in rows], [r.value for r in single.rows([snapshot])[0]], atol=1e-3
        )


def test_performance_equals_a_direct_count():
    task = small_task()
    model, variables = small_model(task)
    study, split = Study(model, task, variables), task.splits["val"]
    split = dataclasses.replace(split, logprobs=-0.5 * split.weights)
    study = dataclasses.replace(
        study, task=dataclasses.replace(task, splits=task.splits | {"val": split})
    )
    variables["params"]["head"]["bias"] = (
        np.bincount(split.targets[split.weights > 0], minlength=task.classes).astype(np.float32)
        / 40
    )
    (rows,) = Meter(signals.find("performance")(task), study, variables, chunk=1).rows([variables])
    found = {(row.metric, row.label): row.value for row in rows if row.split == "val"}
    logits, scored = np.asarray(jax.jit(model.apply)(variables, split.inputs)[0]), split.weights > 0
    losses = -np.take_along_axis(
        np.asarray(jax.nn.log_softmax(logits)), split.targets[..., None], -1
    )[..., 0]
    predicted, noun = logits.argmax(-1), task.labels["pos"].index("NOUN")
    nouns = np.concatenate(
        [s.targets[s.target_annotations["pos"] == noun] for s in task.splits.values()]
    )
    assert found["perplexity", ""] == pytest.approx(np.exp(losses[scored].mean()), rel=1e-4)
    assert found["floor_loss", ""] == pytest.approx(0.5)
    assert (
        0
        < found["token_accuracy", ""]
        == pytest.approx(np.mean((predicted == split.targets)[scored]))
    )
    assert (
        0
        < found["pos/category_accuracy", "NOUN"]
        == pytest.approx(np.isin(predicted[split.target_annotations["pos"] == noun], nouns).mean())
    )


def test_points_leave_out_padding_and_repeated_prefixes():
    inputs, lengths = np.array([[1, 2, 3], [1, 2, 4], [5, 6, 0], [1, 2, 3]]), np.array([3, 3, 2, 3])
    split = Split(inputs, inputs, lengths=lengths)
    task = Task({"train": split, "val": split})
    model, variables = small_model(task)
    states = np.asarray(model.apply(variables, inputs)[1]["layer_0"]) * split.weights[..., None]
    expected = {
        "sentence": (states.sum(1)[:3] / lengths[:3, None], 1),
        "flat": (states.reshape(4, -1)[:3], 1),
        "token": (np.vstack([states[0], states[1, 2:], states[2, :2]]), 5),
    }
    for kind, (points, repeats) in expected.items():
        chosen, _, dropped = choose_points(
            Study(model, task, variables), PointSettings(points=kind)
        )
        found = hidden_points(model, variables, chosen)["layer_0"]
        np.testing.assert_allclose(np.sort(found, 0), np.sort(points, 0), atol=1e-5)
        assert dropped == repeats


def test_replay_computes_only_what_is_missing(tmp_path, unrendered):
    @dataclasses.dataclass(frozen=True)
    class Factor:
        times: int = 1

    calls, stored = [], {step: weights(step) for step in range(4)}

    def counting(name):
        def measure(model, variables, batch, settings, key):
            calls.append(name)
            return [Reading("sum", settings.times * variables["params"]["head"].sum())]

        return Signal(name, measure, settings=Factor(), jit=False)

    def replay(steps, names, **options):
        calls.clear()
        analyse(
            trace_jax.from_function(two_layers),
            dense_task(),
            Trajectory(steps, stored.get),
            tmp_path,
            signals=[counting(n) for n in names],
            **options,
        )
        return "".join(sorted(calls))

    assert replay([0, 1], "a") == "aa"
    assert replay([0, 1, 2], "ab") == "abbb"
    assert replay([0, 1, 2], "ab", settings={"b.times": 2}) == "bbb"
    assert values(tmp_path, step="2", signal="b") == 2 * values(tmp_path, step="2", signal="a")
    stored[1] = stored[3]
    with pytest.warns(UserWarning, match="Steps 1 and 3 hold the same weights"):
        assert replay([0, 1, 2, 3], "ab") == "aabb"
    with pytest.raises(TraceError, match="Did you mean 'times'"):
        replay([0], "a", settings={"a.tims": 2})
