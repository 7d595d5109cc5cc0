import numpy as np
import pytest

import trace_jax
from helpers import measured, small_model, small_task, task_of
from trace_analysis import analyse, open_run


def test_each_tokens_loss_is_stored_at_its_place_in_the_split(tmp_path, undrawn):
    task = small_task("frame")
    (model, variables), val = small_model(task), task.splits["val"]
    trajectory = trace_jax.Trajectory([0], lambda _: variables)
    analyse(model, task, trajectory, tmp_path, signals=["tokens"], settings={"tokens.examples": 9})
    run = open_run(tmp_path)
    stored = run.array("tokens", "loss").sel(step=0)
    logits = np.asarray(model.apply(variables, val.inputs, None)[0], float)
    losses = np.logaddexp.reduce(logits, -1)
    losses -= np.take_along_axis(logits, val.targets[..., None], -1)[..., 0]
    places = np.ix_(stored.example, stored.column)
    losses = np.where(val.weights > 0, losses, np.nan)[places]
    np.testing.assert_allclose(stored, losses, rtol=1e-4)
    is_noun = val.target_annotations["pos"][places] == task.labels["pos"].index("NOUN")
    by_label = run.array("tokens", "loss_by/pos").sel(step=0, label="NOUN")
    assert float(by_label) == pytest.approx(losses[is_noun].mean(), rel=1e-4)


@pytest.mark.parametrize("padding", ["left", "right", "unmarked"])
def test_a_next_token_has_the_label_of_the_input_that_it_is(padding):
    rng = np.random.default_rng(0)
    text, kinds = rng.integers(1, 7, (20, 9)), rng.integers(3, size=(20, 9))
    real = np.arange(8) < rng.integers(3, 9, (20, 1))
    real = real[:, ::-1] if padding == "left" else real
    ids, targets, table = text[:, :-1] * real, text[:, 1:], rng.standard_normal((7, 7), np.float32)
    mask = None if padding == "unmarked" else real
    task = task_of(ids, targets, real, mask=mask, annotations={"kind": kinds[:, :-1]})
    model = trace_jax.from_function(lambda w, x: w[x])
    rows, _ = measured(model, task, {"params": table}, "tokens", "performance")
    losses = np.logaddexp.reduce(table[ids], -1) - table[ids, targets]
    is_read = real & np.pad(real[:, 1:], ((0, 0), (0, 1)))
    for kind, name in enumerate("abc"):
        own = is_read & (kinds[:, 1:] == kind)
        loss = rows[f"tokens/loss_by/kind/val/{name}"].value
        accuracy = rows[f"performance/kind/token_accuracy/val/{name}"].value
        assert loss == pytest.approx(losses[own].mean(), rel=1e-5)
        assert accuracy == pytest.approx(np.mean((table[ids].argmax(-1) == targets)[own]))


def test_other_targets_do_not_take_the_labels_of_the_inputs():
    ids = np.random.default_rng(0).integers(2, size=(20, 8))
    task = task_of(ids, ids, annotations={"kind": ids})
    model = trace_jax.from_function(lambda w, x: w[x])
    rows, _ = measured(model, task, {"params": np.eye(2, dtype=np.float32)}, "tokens")
    assert {name.split("/")[2] for name in rows if "loss_by" in name} == {"position"}


def test_positions_count_real_tokens_whichever_side_is_padded():
    lengths = np.array([40, 40, 40, 25, 8])
    mask = np.arange(50) >= 50 - lengths[:, None]
    positions = mask.cumsum(1).astype(np.float32)
    task = task_of(positions, 0 * positions, mask, mask=mask)
    model = trace_jax.from_function(lambda w, x: w * x, criterion=lambda y, t: (y - t) ** 2)
    rows, _ = measured(model, task, {"params": np.float32(1)}, "tokens")
    assert [rows[f"tokens/in_context_position/{end}"].value for end in ("early", "late")] == [4, 40]
    assert rows["tokens/in_context/val"].value == 40**2 - 4**2
    assert rows["tokens/loss_by/position/val/1"].value == 1
    assert rows["tokens/loss_by/position/val/4 to 5"].value == (16 + 25) / 2
