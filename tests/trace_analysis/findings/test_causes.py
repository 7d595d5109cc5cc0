import numpy as np
import pytest

from helpers import series
from made_up import logged, loss_curve, made_up, rise
from trace_analysis import Metric
from trace_analysis.findings.causes import epoch_starts, flips, kinks, shared_spikes
from trace_analysis.findings.explanations import moments_of
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.summary import summarise
from trace_analysis.logs.log import Log
from trace_analysis.store import logs
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun

STEPS = np.arange(1, 401)
COSINE = (1 + np.cos(np.pi * (STEPS - 40).clip(0) / 360)) / 2
SCHEDULES = {
    "constant": (np.ones(400), []),
    "linear decay": (1 - STEPS / 400, []),
    "cosine": (np.minimum(STEPS / 40, COSINE), [(40, "warm-up")]),
    "plateau": (np.interp(STEPS, [0, 40, 300, 400], [0, 1, 1, 0]), [(40, "warm"), (301, "decay")]),
    "stairs": (0.1 ** (STEPS // 120), [(120, "drops"), (240, "drops"), (360, "drops")]),
    "restarts": (1 + np.cos(np.pi * (STEPS % 150) / 150), [(150, "jumps"), (300, "jumps")]),
    "second warm-up": (
        np.interp(STEPS, [0, 200, 230, 400], [1, 0.1, 1, 0]),
        [(201, "rise again"), (230, "warm-up")],
    ),
}


def causes(found, metric="loss"):
    own = (one for one in found.transitions if one.key.metric == metric)
    return [change.cause for one in own for change in one.landmarks]


@pytest.mark.parametrize("digits", [3, 17])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_has_its_kinks_and_no_others(name, digits):
    rates, expected = SCHEDULES[name]
    found = kinks(series([float(f"{3e-4 * rate:.{digits}g}") for rate in rates], STEPS))
    assert [one.step for one in found] == [step for step, _ in expected]
    assert all(word in one.what for one, (_, word) in zip(found, expected, strict=True))


def test_epochs_start_where_a_whole_or_a_rounded_count_says():
    steps = np.arange(10, 9001, 10)
    for epochs in (steps / 3000, np.round(steps / 3000, 2), (steps - 1) // 3000):
        starts = [one.step for one in epoch_starts(series(epochs, steps)) if one.step < 8900]
        assert starts == pytest.approx([3001, 6001], abs=10)


def test_stairs_in_training_are_put_down_to_epochs_but_a_held_out_gain_is_not(tmp_path):
    stairs = loss_curve(400) - 0.3 * ((STEPS - 1) // 100)
    gain = 0.2 + 0.6 * (STEPS > 200) + np.random.default_rng(1).normal(0, 0.01, 400)
    found, _ = logged(tmp_path, {"loss": stairs, "eval_accuracy": gain, "epoch": STEPS / 100})
    assert (causes(found), causes(found, "eval_accuracy")) == (["epoch"] * 3, [None])
    assert [[x.key.metric for x in phase.evidence] for phase in found.phases] == [["eval_accuracy"]]
    assert [x["cause"] for x in found.as_json()["transitions"][0]["landmarks"]] == ["epoch"] * 3


@pytest.mark.parametrize("epoch_steps", [130, 2])
def test_an_epoch_that_starts_elsewhere_or_everywhere_is_no_cause(tmp_path, epoch_steps):
    curves = {"loss": loss_curve(400) - 0.5 * (STEPS > 200), "epoch": STEPS / epoch_steps}
    assert causes(logged(tmp_path, curves)[0]) == [None]


def test_a_drop_of_the_rate_and_a_resume_are_causes(tmp_path):
    loss = loss_curve(400) - 0.5 * (STEPS > 300) + 0.5 * (STEPS > 150)
    rate = np.where(STEPS > 300, 1e-4, 1e-3)
    found, said = logged(tmp_path, {"eval_loss": loss, "learning_rate": rate}, resumes=(151,))
    assert set(causes(found, "eval_loss")) == {"resume", "schedule"}
    assert not found.phases
    assert "where training is resumed (step 151)" in said["Went wrong"][0]
    assert "where the learning rate drops, at step 301" in said["Dull causes"][0]


def test_a_dull_landmark_of_the_inside_does_not_lead_the_report(tmp_path):
    norms = loss_curve(400) - 0.5 * (STEPS > 300)
    rate = np.where(STEPS > 300, 1e-4, 1e-3)
    found, said = logged(tmp_path, {"grad_norm": norms, "learning_rate": rate})
    assert (causes(found, "grad_norm"), said["Dull causes"]) == (["schedule"], [])


def test_only_spikes_that_other_runs_share_are_put_down_to_batches(tmp_path):
    def run(seed, *spikes):
        return {"loss": loss_curve(400, seed) + 2 * np.isin(STEPS, spikes)}

    found, _ = logged(tmp_path, run(0, 100, 200, 300), run(1, 100, 200), run(2, 250))
    assert causes(found) == ["batch", "batch", None, "batch", "batch", None]


def test_runs_that_often_spike_share_some_by_chance():
    rng = np.random.default_rng(0)
    spikes = {run: rng.choice(STEPS, 40, replace=False).tolist() for run in "ab"}
    assert set(spikes["a"]) & set(spikes["b"])
    assert shared_spikes(spikes, dict.fromkeys("ab", STEPS)) == {"a": {}, "b": {}}


def test_a_flip_to_the_complement_is_neither_learning_nor_forgetting(tmp_path):
    yes, no = [66 / 104] * 12, [38 / 104] * 12
    for name, values in (("up", no + yes), ("down", yes + no)):
        found, said = logged(tmp_path / name, {"eval_accuracy": np.array(values)})
        assert causes(found, "eval_accuracy") == ["constant_answer"]
        assert (found.phases, found.troubles) == ((), ())
        assert "This is not learning" in said["Dull causes"][0]
    for learned in (no + [0.7] * 12, [0.0] * 5 + [1.0] * 5):
        assert flips(series(learned)) == []


@pytest.mark.parametrize(("resume", "moments"), [(401, 0), (101, 1)])
def test_a_logs_resume_explains_a_jump_at_checkpoints(tmp_path, undrawn, resume, moments):
    metrics = [Metric("right", role="score")]
    folder = RunFolder.at(made_up(tmp_path, 0, {"right": rise(405)}, metrics=metrics))
    log = Log("run", "", {"runtime": series(STEPS, STEPS)}, (resume,))
    logs.save(folder.logs, logs.KeptLogs([log]))
    found = summarise(run := StoredRun(folder))
    assert len(moments_of(Glossary(run), (), found.transitions)) == len(found.phases) == moments
