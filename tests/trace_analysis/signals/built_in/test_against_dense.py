import functools
import json

import jax
import jax.flatten_util
import numpy as np
import pytest

import trace_jax
from helpers import LABELS, POINTS, QUICKLY, dense_task, read_rows, two_layers, value, weights
from trace_analysis import analyse, load_metrics, write_tensorboard
from trace_analysis.signals import registry
from trace_jax import Trajectory
from trace_jax.checkpoints.optimisers import AdamState


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    out = tmp_path_factory.mktemp("signals")
    moment = jax.tree.map(lambda w: w**2 + 0.1, weights(9)["params"])
    trajectory = Trajectory(
        [0, 5, 10],
        weights,
        optimiser_state=lambda step: AdamState(moment, 0.01) if step != 5 else None,
    )
    with pytest.warns(UserWarning, match="Skipped (events: the task defines no|heads: the model)"):
        analyse(
            trace_jax.from_function(two_layers),
            dense_task(),
            trajectory,
            out,
            signals=registry.BUILT_IN,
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
    assert value(replayed, step="10", signal=signal, metric="score") == pytest.approx(
        top.sum() / np.exp(-shares @ np.log(shares)) ** 0.5, rel=1e-3
    )
    assert value(replayed, step="10", signal=signal, metric="trace") == pytest.approx(
        np.trace(dense(split)[0]), rel=1e-4
    )


def test_blocks_and_the_gradient(replayed):
    hessian, gradient = dense("train")
    for layer, block in (("head", hessian[:8, :8]), ("layer_0", hessian[8:, 8:])):
        assert value(replayed, step="10", metric="trace_by_layer", label=layer) == pytest.approx(
            np.trace(block), rel=1e-4
        )
        np.testing.assert_allclose(
            values(replayed, metric="eigenvalue_by_layer", layer=layer),
            leading(block, 3),
            rtol=1e-3,
        )
    eigenvalues, vectors = np.linalg.eigh(hessian)
    share = (vectors[:, abs(eigenvalues).argmax()] @ gradient) ** 2 / (gradient @ gradient)
    assert value(replayed, step="10", metric="gradient_in_top_1") == pytest.approx(share, abs=1e-3)
    assert value(replayed, step="10", metric="gradient_norm") == pytest.approx(
        np.linalg.norm(gradient), rel=1e-5
    )
    assert value(replayed, step="10", metric="negative_mass") == pytest.approx(
        -eigenvalues.clip(max=0).sum() / abs(eigenvalues).sum(), abs=0.06
    )


def test_sharpness_is_that_of_the_preconditioned_hessian(replayed):
    moment = jax.flatten_util.ravel_pytree(weights(9))[0] ** 2 + 0.1
    eigenvalues = np.linalg.eigvals(
        dense("train")[0] / np.sqrt(moment / (1 - 0.999**10))[:, None]
    ).real
    assert value(replayed, step="10", metric="preconditioned") == pytest.approx(
        eigenvalues.max(), rel=2e-3
    )
    assert value(replayed, step="10", metric="threshold") == pytest.approx(38 / 0.01)
    (missing,) = read_rows(replayed, step="5", metric="preconditioned")
    assert (missing["value"], missing["note"]) == (
        "nan",
        "undefined: Adam has no saved state at this step",
    )


def test_representation_signals_read_the_right_states(replayed):
    first, last = (
        two_layers(weights(step)["params"], POINTS[48:])[1]["hidden"] for step in (0, 10)
    )
    assert value(replayed, step="10", metric="two_nn", layer="hidden") == pytest.approx(
        float(trace_jax.two_nn(last).value), rel=1e-4
    )
    assert value(
        replayed, step="10", metric="gride", layer="hidden", label="n = 1"
    ) == pytest.approx(float(trace_jax.two_nn(last).value), rel=1e-4)
    assert value(
        replayed, step="10", metric="cka_between_steps", layer="hidden", label="0"
    ) == pytest.approx(float(trace_jax.cka(first, last)), abs=1e-4)
    assert value(replayed, step="10", metric="cka_between_layers") == pytest.approx(
        float(trace_jax.cka(POINTS[48:], last)), abs=1e-4
    )
    assert value(replayed, step="10", signal="probes", metric="side/accuracy", layer="input") > 0.85
    assert value(replayed, step="10", metric="side/control_task", layer="input") < 0.7
    assert value(replayed, step="10", metric="side/majority_class") == pytest.approx(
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
    tables = "".join(table.read_text() for table in (replayed / "tables").iterdir())
    assert ("\n'=1+1" in tables, "\n=" in tables) == (True, False)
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
    assert watched == set(registry.BUILT_IN) - {"events", "heads", "skills", "tokens"}
    figures = {path.name for path in (replayed / "figures").iterdir()}
    assert {
        "spectral-density.png",
        "similarity-between-checkpoints.pdf",
        "local-learning-coefficient.pdf",
    } <= figures
