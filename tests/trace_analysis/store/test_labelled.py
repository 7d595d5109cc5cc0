import jax.numpy as jnp
import numpy as np
import pytest

from helpers import dense_model, dense_task, read_rows, true_loss, weights
from trace_analysis import Reading, analyse, open_run
from trace_jax import TraceError, Trajectory

STEPS, CLASSES = [0, 5, 10], ["yes", "no"]


def kernels(model, variables, batch, context, key):
    head, layer = variables["params"]["head"], variables["params"]["layer_0"]
    where = {"dims": ("unit", "class"), "coords": {"class": CLASSES}, "flags": {"large": head > 1}}
    return [
        Reading("head", head, jnp.abs(head) / 10, **where),
        Reading(
            "log", jnp.log(head[0, 0] * jnp.array([1, -1])).astype(jnp.bfloat16), dims=["sign"]
        ),
        Reading("sums", layer.sum(1), layer="z", dims=["row"]),
        Reading("sums", head.sum(1), layer="a", dims=["row"]),
        Reading("first", head[0], labels=CLASSES),
    ]


def replay(out, signal=kernels):
    analyse(
        dense_model(),
        dense_task(),
        Trajectory(STEPS, weights),
        out,
        signals=["performance", signal],
    )
    return open_run(out)


@pytest.fixture
def run(tmp_path, undrawn):
    return replay(tmp_path)


def test_arrays_and_rows_come_back_over_steps(run):
    heads = np.stack([weights(step)["params"]["head"] for step in STEPS])
    head = run.array("kernels", "head")
    assert (head.dims, head.step.values.tolist(), head["class"].values.tolist()) == (
        ("step", "unit", "class"),
        STEPS,
        CLASSES,
    )
    np.testing.assert_array_equal(head, heads)
    np.testing.assert_allclose(head.stderr, abs(heads) / 10, rtol=1e-6)
    np.testing.assert_array_equal(head.flagged, heads > 1)
    log = run.array("kernels", "log")
    assert np.isnan(log).sum("sign").values.tolist() == [1, 1, 1]
    assert log.note.values[0].startswith("undefined")
    sums = run.array("kernels", "sums")
    assert (sums.layer.values.tolist(), sums.sizes["row"]) == (["z", "a"], 6)
    np.testing.assert_allclose(sums.sel(layer="a").dropna("row"), heads.sum(2), rtol=1e-6)
    first = run.array("kernels", "first")
    assert first.label.values.tolist() == CLASSES
    np.testing.assert_allclose(first, heads[:, 0], rtol=1e-6)
    loss = run.array("performance", "loss").sel(split="val")
    np.testing.assert_allclose(loss, [true_loss(weights(step)) for step in STEPS], rtol=1e-5)
    assert {row["metric"] for row in read_rows(run, signal="kernels")} == {"first"}
    assert "<td>unit, class</td>" in run.report.read_text()
    with pytest.raises(TraceError, match="Did you mean 'sums'"):
        run.array("kernels", "sum")


def test_a_lost_array_is_measured_again(run):
    expected = run.array("kernels", "head")
    for path in run.path.glob("results/kernels/arrays/*"):
        path.unlink()
    assert replay(run.path).array("kernels", "head").equals(expected)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "dims that name its axes"),
        ({"dims": ["a"]}, "Name each axis once"),
        ({"dims": ["a", "step"]}, "Rename them"),
        ({"dims": ["a", "b"], "coords": {"b": ["x"]}}, "has 2 entries"),
    ],
)
def test_a_misdescribed_array_is_refused(tmp_path, options, remedy):
    def wrong(model, variables, batch, context, key):
        return [Reading("head", variables["params"]["head"], **options)]

    with pytest.raises(TraceError, match=remedy):
        replay(tmp_path, wrong)
