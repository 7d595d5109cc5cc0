"""A Trainer's folder as it lives: rotated, resumed, overwritten and moved."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

import trace_jax
from helpers import curve, findings
from torch_models import tiny
from trace_analysis import open_run

pytestmark = pytest.mark.usefixtures("undrawn")
IDS = np.random.default_rng(0).integers(61, size=(40, 9))
SMALL = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def train(folder, steps, rate=0.01, seed=0, resume=None, **how):
    how = {"save_steps": 1, "logging_steps": 1, "lr_scheduler_type": "constant"} | how
    how |= {"max_steps": steps, "learning_rate": rate, "seed": seed, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], use_cpu=True, **how)
    data = [{"input_ids": row, "labels": row} for row in IDS.tolist()]
    trainer = transformers.Trainer(tiny("gpt_neox", **SMALL), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Every checkpoint of some trainings from one base. `resumed` leaves `first` after step 5."""
    root = tmp_path_factory.mktemp("trainings")
    np.save(root / "ids.npy", IDS)
    tiny("gpt_neox", **SMALL).save_pretrained(root / "base")
    train(root / "first", 7)
    shutil.copytree(root / "first", root / "resumed")
    train(root / "resumed", 7, resume=5, max_grad_norm=0.01, per_device_train_batch_size=4, seed=3)
    train(root / "second", 7, seed=1)
    train(root / "by twos", 7, logging_steps=2, save_steps=2)
    train(root / "by threes", 7, logging_steps=3, save_steps=3, seed=1)
    train(root / "unlogged", 7, logging_steps=500)
    train(root / "unlogged second", 7, logging_steps=500, seed=1)
    return root


@pytest.fixture
def place(saved, tmp_path):
    """Makes a folder hold just these steps of a training."""

    def holding(name, training, steps):
        shutil.rmtree(folder := tmp_path / name, ignore_errors=True)
        for step in steps:
            shutil.copytree(saved / training / f"checkpoint-{step}", folder / f"checkpoint-{step}")
        return f"--checkpoints={folder}"

    return holding


@pytest.fixture
def run(saved, cli, tmp_path):
    def begin(*flags, out=tmp_path / "run"):
        flags += f"--corpus={saved}/ids.npy", "--signals=weights", f"--out={out}"
        status, _, said = cli("run", *flags)
        assert status == 0, said
        return out

    return begin


def flat(folder):
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)]).astype(float)


def norms(saved, **steps_by_training):
    """They tell the trainings apart, and are worked out here from the Trainer's own files."""
    found = {
        step: np.linalg.norm(flat(saved / training / f"checkpoint-{step}"))
        for training, steps in steps_by_training.items()
        for step in steps
    }
    return pytest.approx(found, rel=1e-6)


def shown(out):
    return curve(out, metric="norm")


def log_in(checkpoint):
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    return {entry["step"]: entry["loss"] for entry in state["log_history"]}


def test_the_log_that_joins_is_of_the_training_that_is_shown(saved, place, run, cli):
    first, resumed = (log_in(saved / name / "checkpoint-7") for name in ("first", "resumed"))
    assert first != resumed
    given = place("here", "first", [2, 5])
    out = run(given)
    shutil.copy(saved / "second/checkpoint-7/trainer_state.json", out.parent / "here")
    assert cli("replay", out)[0] == 0
    assert curve(out, signal="log", metric="loss") == log_in(saved / "first/checkpoint-5")
    assert open_run(out)._document.time.steps.tolist() == [2, 5]
    for words, log in (
        (["replay", out, place("later", "first", [7])], first),
        (["replay", out, place("other", "resumed", [7])], resumed),
        (["restore", out], first),
    ):
        assert cli(*words)[0] == 0
        assert curve(out, signal="log", metric="loss") == log


def test_a_log_that_cannot_be_read_is_a_caution(saved, place, run, tmp_path):
    given = place("here", "first", [2, 5])
    (tmp_path / "here/checkpoint-5/trainer_state.json").write_text('{"log_history": [{"lo')
    out = run(given)
    assert shown(out) == norms(saved, first=[2, 5])
    assert "The Trainer's log at step 5 is left out" in findings(out)["cautions"][0]
    assert curve(out, signal="log", metric="loss") == log_in(saved / "first/checkpoint-2")


def test_a_rotated_folder_that_is_moved_is_one_history_and_is_remembered(saved, place, run, cli):
    out = run(place("here", "first", [1, 2, 3, 4]))
    shutil.rmtree(out.parent / "here")
    assert "Say where the checkpoints are now" in cli("replay", out)[2]
    status, _, said = cli("replay", out, place("there", "first", [5, 6]))
    assert (status, "warning" in said) == (0, False)
    assert shown(out) == norms(saved, first=range(1, 7))
    place("there", "first", [6, 7])
    assert cli("replay", out)[0] == 0
    assert shown(out) == norms(saved, first=range(1, 8))


def test_a_resume_sets_aside_only_the_steps_that_it_rewrote(saved, place, run, cli):
    out = run(place("here", "first", range(1, 8)))
    place("here", "resumed", [6, 7])
    status, _, said = cli("replay", out)
    assert (status, "held 2 steps from 6 to 7 of another training" in said) == (0, True)
    assert shown(out) == norms(saved, first=range(1, 6), resumed=[6, 7])
    assert shown(out) != norms(saved, first=range(1, 8))
    assert cli("restore", out)[0] == 0
    assert shown(out) == norms(saved, first=range(1, 8))
    assert cli("restore", out)[0] == 0
    assert shown(out) == norms(saved, first=range(1, 6), resumed=[6, 7])
    status, _, said = cli("restore", out, "--training=2")
    assert (status, "1 has 7 steps from 1 to 7" in said) == (2, True)


def test_later_steps_of_another_training_in_the_same_folder_are_not_joined(saved, place, run, cli):
    out = run(place("here", "first", [1, 2, 3, 4]))
    place("here", "second", [5, 6])
    assert cli("replay", out)[0] == 0
    assert shown(out) == norms(saved, second=[5, 6])
    # Going back restores steps whose checkpoints are gone, with no step in common.
    assert cli("replay", out, place("elsewhere", "first", [7]))[0] == 0
    assert shown(out) == norms(saved, first=[1, 2, 3, 4, 7])


@pytest.mark.parametrize(
    ("ours", "theirs", "step"),
    [(("first", [5, 6, 7]), "second", 2), (("by threes", [3, 6]), "by twos", 4)],
)
def test_a_folder_that_holds_two_trainings_is_refused(
    saved, place, cli, tmp_path, ours, theirs, step
):
    flags = place("here", *ours), f"--corpus={saved}/ids.npy", f"--out={tmp_path}/run"
    shutil.copytree(saved / theirs / f"checkpoint-{step}", tmp_path / "here" / f"checkpoint-{step}")
    status, _, said = cli("run", *flags, "--signals=weights", "--continues")
    assert (status, "of two trainings" in said, f"at step {step}" in said) == (2, True, True)


def test_a_resume_that_changes_only_a_mean_loss_is_no_other_training(saved, place, run, cli):
    """After a resume between two entries, the next is a mean over fewer steps."""
    out = run(place("here", "first", [3, 4, 5, 6]))
    place("here", "first", [7])
    state = json.loads((path := out.parent / "here/checkpoint-7/trainer_state.json").read_text())
    state["log_history"][3]["loss"] += 0.1
    path.write_text(json.dumps(state))
    assert (cli("replay", out)[0], shown(out)) == (0, norms(saved, first=range(3, 8)))


def change_configs(folder, **changes):
    for path in folder.glob("*/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_resume_with_other_dropout_is_the_same_model(saved, place, run, cli, tmp_path):
    out = run(place("here", "first", [1, 2]))
    place("here", "first", [3, 4])
    change_configs(tmp_path / "here", hidden_dropout=0.3)
    assert cli("replay", out)[0] == 0
    assert shown(out) == norms(saved, first=range(1, 5))


def test_a_final_copy_is_no_step(saved, place, run, cli, tmp_path):
    flag, here = place("here", "first", [5, 6, 7]), tmp_path / "here"
    for copy in (here, here / "model-1"):
        copy.mkdir(exist_ok=True)
        for name in ("config.json", "model.safetensors"):
            shutil.copy(here / "checkpoint-7" / name, copy)
    out = run(flag)
    assert shown(out) == norms(saved, first=[5, 6, 7])
    for folder in [path for path in here.iterdir() if path.is_dir()]:
        shutil.rmtree(folder)
    status, _, said = cli("replay", out)
    assert (status, "holds one model and no checkpoints" in said) == (2, True)
    assert (cli("report", out)[0], shown(out)) == (0, norms(saved, first=[5, 6, 7]))


def test_the_best_weights_are_not_given_the_last_step(saved, tmp_path):
    folder = shutil.copytree(saved / "first" / "checkpoint-2", tmp_path / "output")
    state = {"global_step": 7, "best_model_checkpoint": "output/checkpoint-2"}
    for log, steps in (([], [7]), ([{"step": 7, "train_runtime": 1.0}], [0])):
        (folder / "trainer_state.json").write_text(json.dumps(state | {"log_history": log}))
        assert trace_jax.open_checkpoints(folder).steps == steps


def test_with_no_log_yet_the_trainers_arguments_decide_or_the_user_is_asked(saved, place, run, cli):
    out = run(place("here", "unlogged", [1, 2]))
    assert cli("replay", out, place("there", "unlogged", [3, 4]))[0] == 0
    assert shown(out) == norms(saved, unlogged=range(1, 5))

    other = place("other", "unlogged second", [5, 6])
    status, _, said = cli("replay", out, other)
    assert (status, "--continues" in said, "--nocontinues" in said) == (2, True, True)
    assert cli("replay", out)[0] == 0  # the folder that was refused is not remembered
    assert shown(out) == norms(saved, unlogged=range(1, 5))
    assert cli("replay", out, other, "--nocontinues")[0] == 0
    assert shown(out) == norms(saved, **{"unlogged second": [5, 6]})
    assert cli("restore", out)[0] == 0
    assert shown(out) == norms(saved, unlogged=range(1, 5))
    assert cli("replay", out, place("there", "first", [6]), "--continues")[0] == 0
    assert shown(out) == norms(saved, unlogged=range(1, 5), first=[6])


def distances(saved, start, steps):
    return {s: np.linalg.norm(flat(saved / "first" / f"checkpoint-{s}") - start) for s in steps}


def test_distance_is_from_the_base_and_never_0_at_a_later_step(saved, place, run, cli):
    out, base = run(place("here", "first", [2, 3, 4])), flat(saved / "base")
    from_2 = distances(saved, flat(saved / "first" / "checkpoint-2"), [3, 4]) | {2: np.nan}
    assert curve(out, metric="distance") == pytest.approx(from_2, rel=1e-5, nan_ok=True)
    place("here", "first", [4, 5])
    assert cli("replay", out, f"--base={saved}/base")[0] == 0
    # Step 3 is gone, and was measured from step 2, so its distance has no place in this curve.
    expected = distances(saved, base, [4, 5]) | {0: 0, 2: np.nan, 3: np.nan}
    assert curve(out, metric="distance") == pytest.approx(expected, rel=1e-5, nan_ok=True)
    step_3 = flat(saved / "first" / "checkpoint-3")
    assert curve(out, metric="movement")[4] == pytest.approx(distances(saved, step_3, [4])[4], 1e-5)
    place("here", "first", [7])
    assert cli("replay", out)[0] == 0
    assert curve(out, metric="distance")[7] == pytest.approx(distances(saved, base, [7])[7], 1e-5)


def test_a_wrong_base_is_replaced_alone_and_a_base_stays_with_its_checkpoints(
    saved, place, run, cli, tmp_path
):
    tiny("gpt_neox", seed=5, **SMALL).save_pretrained(tmp_path / "wrong")
    tiny("gpt_neox", **SMALL | {"hidden_size": 4}).save_pretrained(tmp_path / "unfit")
    out = run(place("here", "first", [1, 2]), f"--base={tmp_path}/wrong")
    place("here", "first", [4, 5])
    assert cli("replay", out, f"--base={tmp_path}/unfit")[0] == 2
    assert cli("replay", out)[0] == 0
    assert np.isnan(curve(out, metric="movement")[4])  # and not its distance from step 0
    assert cli("replay", out, f"--base={saved}/base")[0] == 0
    expected = distances(saved, flat(saved / "base"), [4, 5]) | {0: 0, 1: np.nan, 2: np.nan}
    assert curve(out, metric="distance") == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert cli("replay", out, place("there", "second", [6, 7]))[0] == 0
    assert shown(out) == norms(saved, second=[6, 7])


def name_base(folder, name):
    """As transformers 4 did."""
    change_configs(folder, _name_or_path=str(name))


@pytest.mark.parametrize("named_in", ["config", "card"])
def test_the_base_that_a_folder_names_is_step_0(saved, place, run, tmp_path, monkeypatch, named_in):
    flag = place("here", "first", [5, 6])
    if named_in == "config":
        name_base(tmp_path / "here", saved / "base")
    else:
        (tmp_path / "here" / "README.md").write_text("---\nbase_model: org/tiny\n---\n")
        cached = tmp_path / "cache" / "models--org--tiny"
        shutil.copytree(saved / "base", cached / "snapshots" / ("a" * 40))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    expected = distances(saved, flat(saved / "base"), [5, 6]) | {0: 0}
    assert curve(run(flag), metric="distance") == pytest.approx(expected, rel=1e-5)


def test_a_name_that_is_not_of_the_start_gives_no_step_0(saved, place, run, tmp_path):
    tiny("gpt_neox", seed=5, **SMALL).save_pretrained(tmp_path / "only its config")
    ignored = shutil.ignore_patterns("trainer_state.json")
    shutil.copytree(saved / "first" / "checkpoint-7", tmp_path / "saved over", ignore=ignored)
    for name in (
        tmp_path / "only its config",
        tmp_path / "saved over",
        saved / "first" / "checkpoint-4",
    ):
        flag = place("here", "first", [5, 6])
        name_base(tmp_path / "here", name)
        assert list(shown(run(flag, out=tmp_path / f"run of {name.name}"))) == [5, 6]
