import contextlib

import numpy as np
import pytest

from helpers import curve, dense_model, dense_task, findings, read_rows, true_loss, weights
from trace_analysis import Monitor, analyse, open_run
from trace_jax import TraceError, Trajectory

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("error::UserWarning")]


def first(step):
    return weights(step)


def second(step):
    """Another training from the same start."""
    return weights(step and 1000 + step)


def losses(training, steps):
    return pytest.approx({step: true_loss(training(step)) for step in steps}, rel=1e-5)


def analysed(out, training, steps, signals=("performance",), **options):
    analyse(
        dense_model(), dense_task(), Trajectory(steps, training), out, signals=signals, **options
    )
    return curve(out)


def monitored(out, training, steps, **options):
    with Monitor(dense_model(), dense_task(), out, signals=["performance"], **options) as monitor:
        for step in steps:
            monitor.measure(step, training(step))
    return curve(out)


def setting_aside():
    return pytest.warns(UserWarning, match="set aside, not deleted")


@pytest.mark.parametrize("steps", [[0, 10], [0, 15, 25], [5, 15], [40, 50]])
def test_the_later_training_stands_alone_and_the_earlier_is_kept(tmp_path, steps):
    analysed(tmp_path, first, [0, 10, 20, 30])
    with setting_aside():
        assert analysed(tmp_path, second, steps) == losses(second, steps)
    kept = open_run(tmp_path).superseded.query("metric == 'loss' and split == 'val' and step > 0")
    assert dict(zip(kept.step, kept.value, strict=True)) == losses(first, [10, 20, 30])


def test_one_training_grows_and_a_part_of_it_removes_nothing(tmp_path):
    analysed(tmp_path, first, [0, 10, 20])
    assert analysed(tmp_path, first, [20, 30]) == losses(first, [0, 10, 20, 30])
    assert analysed(tmp_path, first, [10]) == losses(first, [0, 10, 20, 30])
    assert analysed(tmp_path, first, [40], continues=True) == losses(first, [0, 10, 20, 30, 40])


def test_checkpoints_that_rotate_in_one_folder_are_joined_with_a_caution(tmp_path):
    saved = tmp_path / "saved"
    saved.mkdir()
    for step, expectation in (
        (10, contextlib.nullcontext()),
        (20, pytest.warns(match="same training")),
    ):
        for old in saved.iterdir():
            old.unlink()
        np.savez(saved / f"{step}.npz", **first(step)["params"])
        with expectation:
            analyse(dense_model(), dense_task(), saved, tmp_path / "run", signals=["performance"])
    assert curve(tmp_path / "run") == losses(first, [10, 20])
    assert "Step 20 is taken to be" in findings(tmp_path / "run")["cautions"][0]
    how = {"signals": ["performance"], "continues": False}
    with setting_aside():
        analyse(dense_model(), dense_task(), saved, tmp_path / "run", **how)
    assert curve(tmp_path / "run") == losses(first, [20])
    assert findings(tmp_path / "run")["cautions"] == []


def test_a_signal_that_read_the_earlier_trainings_checkpoints_is_withheld(tmp_path):
    analysed(tmp_path, first, [0, 10], signals=["performance", "similarity"])
    with pytest.warns(UserWarning) as warned:
        analysed(tmp_path, second, [0, 10])
    assert "Skipped similarity: its results read checkpoints" in str(warned[-1].message)
    assert set(open_run(tmp_path).metrics.signal) == {"performance"}


@pytest.mark.parametrize("steps", [[0, 10], [0, 15, 25], [5, 15], [0, 40]])
def test_a_monitor_that_starts_again_stands_alone(tmp_path, steps):
    monitored(tmp_path, first, [0, 10, 20, 30])
    with setting_aside():
        assert monitored(tmp_path, second, steps) == losses(second, steps)


def test_a_monitor_that_resumes_keeps_its_past(tmp_path):
    def resumed(step):
        return first(step) if step <= 10 else second(step)

    monitored(tmp_path, first, [0, 10, 20, 30])
    with setting_aside():
        assert monitored(tmp_path, resumed, [10, 20]) == losses(resumed, [0, 10, 20])
    with setting_aside():
        assert monitored(tmp_path, first, [15], continues=True) == losses(first, [0, 10, 15])
    with pytest.warns(UserWarning, match="taken to be of the same training"):
        assert monitored(tmp_path, first, [25]) == losses(first, [0, 10, 15, 25])
    with setting_aside():
        assert monitored(tmp_path, second, [35], continues=False) == losses(second, [35])
    assert findings(tmp_path)["cautions"] == []


@pytest.mark.parametrize(("before", "join_is_noted"), [([0, 10], False), ([0], True)])
def test_the_caution_of_a_join_lasts_as_long_as_the_join(tmp_path, before, join_is_noted):
    monitored(tmp_path, first, before)
    with pytest.warns(UserWarning, match="taken to be of the same training"):
        monitored(tmp_path, first, [20, 30])
    if not join_is_noted:  # as release 007566f left its journals
        for journal in tmp_path.glob("results/journal-*"):
            lines = journal.read_text().splitlines(keepends=True)
            journal.write_text("".join(line for line in lines if '"kind": "join"' not in line))
    with pytest.warns(UserWarning, match="set aside, not deleted|taken to be of the same"):
        assert list(monitored(tmp_path, second, [30], continues=True)) == [*before, 20, 30]
    assert "Step 20 is taken to be" in " ".join(findings(tmp_path)["cautions"])
    with setting_aside():
        monitored(tmp_path, second, [5])
    assert findings(tmp_path)["cautions"] == []


def test_live_measurements_are_not_set_aside_on_a_doubt(tmp_path):
    monitored(tmp_path, first, [0, 5, 10])
    assert analysed(tmp_path, first, [0, 10]) == losses(first, [0, 5, 10])
    with pytest.raises(TraceError, match="continues=True"):
        analysed(tmp_path, first, [7])
    assert analysed(tmp_path, first, [7], continues=True) == losses(first, [0, 5, 7, 10])


def test_checkpoints_that_a_second_training_is_overwriting_are_refused(tmp_path):
    def overwritten_to(last):
        return lambda step: second(step) if step <= last else first(step)

    steps = [0, 10, 20, 30]
    analysed(tmp_path, first, steps)
    for last, span in {10: "step 10", 20: "2 steps from 10 to 20"}.items():
        with pytest.raises(TraceError, match=f"new weights at {span}, but old ones after"):
            analysed(tmp_path, overwritten_to(last), steps)
    assert curve(tmp_path) == losses(first, steps)
    with setting_aside():
        assert analysed(tmp_path, second, steps) == losses(second, steps)
    assert findings(tmp_path)["cautions"] == []


def test_going_back_restores_the_steps_whose_checkpoints_are_gone(tmp_path):
    analysed(tmp_path, first, [0, 10, 20, 30])
    with setting_aside():
        analysed(tmp_path, second, [0, 15])
    with setting_aside():
        assert analysed(tmp_path, first, [30, 40]) == losses(first, [0, 10, 20, 30, 40])


def test_steps_that_went_on_a_doubt_come_back_on_the_users_word(tmp_path):
    analysed(tmp_path, first, [0, 10])
    with pytest.warns(UserWarning, match="may yet follow on from 2 steps.*continues=True"):
        assert analysed(tmp_path, first, [20]) == losses(first, [20])
    with pytest.warns(UserWarning, match="shows 2 steps from 0 to 10 again"):
        assert analysed(tmp_path, first, [20], continues=True) == losses(first, [0, 10, 20])


def test_the_users_last_word_stands(tmp_path):
    analysed(tmp_path, first, [0, 10])
    with setting_aside():
        assert analysed(tmp_path, first, [20], continues=False) == losses(first, [20])
    with pytest.warns(UserWarning, match="again, as part of this training"):
        assert analysed(tmp_path, first, [30], continues=True) == losses(first, [0, 10, 20, 30])


def test_a_step_that_is_replaced_on_the_users_word_can_be_restored(tmp_path, cli):
    def mended(step):
        return second(step) if step == 10 else first(step)

    analysed(tmp_path, first, [0, 10, 20])
    with setting_aside():
        assert analysed(tmp_path, mended, [0, 10, 20], continues=True) == losses(
            mended, [0, 10, 20]
        )
    assert (cli("restore", tmp_path)[0], curve(tmp_path)) == (0, losses(first, [0, 10, 20]))


def test_a_restored_training_has_the_signals_that_read_its_checkpoints(tmp_path, cli):
    analysed(tmp_path, first, [0, 10], signals=["performance", "similarity"])
    before = read_rows(tmp_path)
    with setting_aside():
        analysed(tmp_path, second, [0, 10], signals=["performance", "similarity"])
    assert read_rows(tmp_path) != before
    assert cli("restore", tmp_path)[0] == 0
    assert read_rows(tmp_path) == before
