import jax
import numpy as np
import pytest

from helpers import (
    curve,
    dense_model,
    dense_task,
    measured,
    read_rows,
    small_model,
    small_task,
    weights,
)
from trace_analysis import Monitor, Signal, analyse
from trace_jax import Trajectory, from_function
from trace_jax.estimators.numerics import largest_singular_value

pytestmark = pytest.mark.usefixtures("undrawn")


def apart(first, second):
    ours, theirs = (weights(step)["params"]["layer_0"] for step in (first, second))
    return np.linalg.norm(ours.astype(float) - theirs)


def of_layer(folder, metric):
    return curve(folder, metric=f"{metric}_by_layer", label="layer_0")


def replay(folder, steps, **options):
    trajectory = Trajectory(steps, weights)
    analyse(dense_model(), dense_task(), trajectory, folder, signals=["weights"], **options)


def test_values_follow_the_checkpoints_that_are_added_and_outlast_those_that_are_deleted(tmp_path):
    replay(tmp_path, [10, 30])
    replay(tmp_path, [0, 10, 20, 30])
    replay(tmp_path, [0, 30])
    replay(tmp_path, [20, 30, 50])
    distances = {step: apart(step, 0) for step in (0, 10, 20, 30)} | {50: np.nan}
    moves = {0: np.nan, 10: apart(0, 10), 20: apart(10, 20), 30: apart(20, 30), 50: apart(30, 50)}
    assert of_layer(tmp_path, "distance") == pytest.approx(distances, nan_ok=True)
    assert of_layer(tmp_path, "movement") == pytest.approx(moves, nan_ok=True)
    notes = [row["note"] for row in read_rows(tmp_path, metric="movement")]
    assert ["gap between" in note for note in notes] == [False] * 4 + [True]
    singular = np.linalg.svd(weights(50)["params"]["layer_0"], compute_uv=False)
    rank = np.sum(singular**2) / singular[0] ** 2
    assert of_layer(tmp_path, "stable_rank")[50] == pytest.approx(rank, rel=1e-5)


def test_a_resumed_monitor_does_not_take_its_first_step_for_the_start(tmp_path):
    for steps in ([0, 1, 2], [2], [3, 4]):
        how = {"signals": ["weights"], "continues": True}
        with Monitor(dense_model(), dense_task(), tmp_path, **how) as monitor:
            for step in steps:
                monitor.measure(step, weights(step))
    distances = [0, apart(0, 1), apart(0, 2), np.nan, np.nan]
    assert list(of_layer(tmp_path, "distance").values()) == pytest.approx(distances, nan_ok=True)
    assert of_layer(tmp_path, "movement")[4] == pytest.approx(apart(3, 4))


def test_layers_that_a_scan_stacks_have_their_own_stable_ranks():
    stack = np.einsum(
        "li,lj->lij", *np.random.default_rng(0).standard_normal((2, 5, 6), np.float32)
    )

    def function(params, x):
        return jax.lax.scan(lambda y, w: (jax.numpy.tanh(y @ w), None), x, params["w"])[0][:, :2]

    rows, _ = measured(
        from_function(jax.jit(function)), dense_task(), {"params": {"w": stack}}, "weights"
    )
    assert rows["weights/stable_rank"].value == pytest.approx(1)


def test_heads_and_components_add_up():
    model, variables = small_model(small_task())
    rows, _ = measured(model, small_task(), variables, "weights")
    heads = sum(rows[f"weights/norm_by_head/L0H{head}"].value ** 2 for head in (0, 1))
    bias = variables["params"]["layer_0"]["attention"]["out"]["bias"]
    assert heads + bias @ bias == pytest.approx(
        rows["weights/norm_by_component/attention"].value ** 2
    )
    assert np.isnan(rows["weights/stable_rank_by_component/norm"].value)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_large_matrix_has_the_singular_value_of_a_dense_solver(scale):
    matrix = np.random.default_rng(0).standard_normal((700, 300))
    found = largest_singular_value((scale * matrix).astype(np.float32))
    assert found / scale == pytest.approx(np.linalg.norm(matrix, 2), rel=1e-4)


def test_a_released_program_may_call_a_signal_of_its_own_weights(tmp_path):
    for factor in (1, 2):

        def measure(model, variables, batch, context, key, factor=factor):
            return {"mine": factor}

        mine = Signal("weights", measure)
        analyse(dense_model(), dense_task(), Trajectory([0], weights), tmp_path, signals=[mine])
        assert curve(tmp_path, signal="weights") == {0: factor}
