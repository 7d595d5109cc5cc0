import json

import flax.serialization
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from helpers import curve, dense_model, dense_task, weights
from trace_analysis import analyse
from trace_jax import TraceError, open_checkpoints


def saved(folder, names, **extra):
    """Each checkpoint holds its place among the names."""
    for place, name in enumerate(names.split()):
        np.savez(folder / f"{name}.npz", w=np.float32(place), **extra)
    return folder


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("step500-tokens2B step1000-tokens4B", [500, 1000]),
        ("epoch=1-step=400-val_loss=0.91 epoch=2-step=800-val_loss=0.85", [400, 800]),
        ("step_500 step_1k Step_1.5K step_2,000 step_1e4 step_2M", [500, 1e3, 1500, 2e3, 1e4, 2e6]),
        ("global_step20_v2 global_step100_v2", [20, 100]),
        ("iter_0000300_rank_7", [300]),
        ("900steps-seed3 1000steps-seed3", [900, 1000]),
        ("gpt2_100", [100]),
        ("step_1_000 step_2_500", [1000, 2500]),
        ("ckpt9 ckpt10 ckpt100", [9, 10, 100]),
        ("pythia-70m-v2-90 pythia-70m-v2-1000", [90, 1000]),
        ("100_lr3e-4_L12 200_lr3e-4_L12", [100, 200]),
        ("model_50_0.91 model_100_0.85", [50, 100]),
        ("epoch1_350 epoch2_700", [350, 700]),
        ("gpt2_100 gpt2_200", [100, 200]),
        ("mlp_5k mlp_10k", [5000, 10000]),
        ("my_model_100 my_model_200", [100, 200]),
        ("0 model_100 checkpoint-200 run2_ckpt_300_ema", [0, 100, 200, 300]),
        ("ckpt_512_100 ckpt_512_200", [100, 200]),
        ("2024-01-01_100 2024-01-02_200", [100, 200]),
        ("model.ckpt-100 model.ckpt-2000", [100, 2000]),
    ],
)
def test_the_step_is_what_the_name_calls_the_step(tmp_path, names, steps):
    trajectory = open_checkpoints(saved(tmp_path, names))
    assert trajectory.steps == steps
    assert [trajectory.load(step)["params"]["w"] for step in steps] == list(range(len(steps)))


@pytest.mark.parametrize(
    "odd", ["gpt2_final", "best", "final_bf16", "best_v2", "m_70m_final", "gpt2_epoch_3"]
)
def test_a_checkpoint_without_a_step_is_named_and_left_out(tmp_path, odd):
    (tmp_path / "tokenizer_v3").mkdir()
    numbered = "gpt2_step_100" if "epoch" in odd else "gpt2_100"
    with pytest.warns(UserWarning, match=f"Left out {odd}.npz"):
        assert open_checkpoints(saved(tmp_path, f"{numbered} {odd}")).steps == [100]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("m_1_300 m_2_600", "Nothing tells the step"),
        ("ckpt_1_300 ckpt_2_600", "Nothing tells the step"),
        ("stage1-step900 stage2-step100", "differ in their stage"),
        ("step100_seed1 step200_seed2", "differ in their seed"),
        ("step_100_512 step_200_512", "could be 100 or 100512"),
        ("epoch_1_reward_120 epoch_2_reward_250", "Nothing tells the step"),
        ("ckpt_2024-01-01_23-00 ckpt_2024-01-01_23-30", "Nothing tells the step"),
        ("step_5 step_5_ema", "both step 5"),
        ("epoch1-step90 epoch2-step10", "start again in each epoch"),
        ("model-00001-of-00002 model-00002-of-00002", "Nothing tells the step"),
    ],
)
def test_two_readings_are_refused(tmp_path, names, message):
    with pytest.raises(TraceError, match=message):
        open_checkpoints(saved(tmp_path, names))


@pytest.mark.parametrize(
    "name",
    [
        "model_width#",
        "model_hidden_#",
        "width_#",
        "model_#_layers",
        "pythia-#m",
        "llama-#b-sft",
        "epoch_#",
        "run-#",
        "final_#_epochs",
        "model_v#",
        "model_17123456#",
        "model_202401#",
        "llama-#-finetuned",
    ],
)
def test_a_number_that_nothing_calls_a_step_is_none(tmp_path, name):
    saved(tmp_path, " ".join(name.replace("#", number) for number in ("12", "24")))
    with pytest.raises(TraceError, match=r"Nothing tells the step.*step_pattern"):
        open_checkpoints(tmp_path)


def test_epochs_give_way_to_the_recorded_steps_unless_a_pattern_asks_for_them(tmp_path):
    for epoch in (1, 2):
        saved(tmp_path, f"epoch_{epoch}", step=350 * epoch)
    assert open_checkpoints(tmp_path).steps == [350, 700]
    assert open_checkpoints(tmp_path, step_pattern=r"_(\d+)").steps == [1, 2]


def model_folder(folder, step=None):
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file({"w": np.ones(2, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    if step:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


@pytest.mark.parametrize("name", ["olmo-1b-final", "llama-7b-sft", "llama-2", "final_3_epochs"])
def test_a_final_copy_has_no_step_whatever_its_name(tmp_path, name):
    for step in (500, 1000):
        model_folder(tmp_path / f"checkpoint-{step}", step)
    model_folder(tmp_path / name)
    with pytest.warns(UserWarning, match=f"Left out {name}"):
        assert open_checkpoints(tmp_path).steps == [500, 1000]


def test_no_step_is_guessed_beside_a_trainers_checkpoints(tmp_path):
    for number, step in ((1, 500), (2, 1000), (3, None)):
        model_folder(tmp_path / f"sft_{number}", step)
    with pytest.warns(UserWarning, match="Left out sft_3"):
        assert open_checkpoints(tmp_path).steps == [500, 1000]


def test_a_trainers_record_outweighs_a_number_after_a_name(tmp_path):
    for number in (1, 2):
        model_folder(tmp_path / f"sft_{number}", 500 * number)
    assert open_checkpoints(tmp_path).steps == [500, 1000]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["tmp-checkpoint-40", "eval-step-30", "analysis-1", "7"])
def test_what_else_is_in_a_trainers_folder_is_passed_over(tmp_path, name):
    model_folder(tmp_path)
    model_folder(tmp_path / "checkpoint-20", 20)
    if name.startswith("tmp"):
        model_folder(tmp_path / name, 40)
    else:
        (tmp_path / name).mkdir()
        saved(tmp_path / name, "data")
    assert open_checkpoints(tmp_path).steps == [20]


def test_a_run_folder_among_the_checkpoints_is_not_one(tmp_path, undrawn):
    np.savez(tmp_path / "step_5.npz", **weights(5)["params"])
    for _ in range(2):
        analyse(dense_model(), dense_task(), tmp_path, tmp_path / "1", signals=["performance"])
    assert list(curve(tmp_path / "1")) == [5]


def test_revisions_of_two_stages_need_their_steps_in_the_whole_training():
    first, second = "stage1-step1907359-tokens4001B", "stage2-ingredient1-step23852-tokens51B"
    for names in ([first, second], ["stage1-step1000", second], ["base-step900", "sft-step100"]):
        with pytest.raises(TraceError, match="two stages"):
            open_checkpoints("hf://org/name", revisions=names)
    names = ["stage1-step0-tokens0B", first, f"{second}=1931211"]
    assert open_checkpoints("hf://org/name", revisions=names).steps == [0, 1907359, 1931211]


def test_a_pattern_settles_it(tmp_path):
    saved(tmp_path, "m_1_300 m_2_600 m_2_600_ema")
    assert open_checkpoints(tmp_path, step_pattern=r"_(\d+)\.npz").steps == [300, 600]
    for pattern in ("(", r"\d+", r"(m)_", r"x(\d)"):
        with pytest.raises(TraceError, match="step pattern"):
            open_checkpoints(tmp_path, step_pattern=pattern)


def test_a_checkpoints_own_record_settles_it(tmp_path):
    saved(tmp_path, "m_100 last", step=100)
    saved(tmp_path, "final", step=np.int32(250))
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "best.safetensors", {"step": "70"})
    assert open_checkpoints(tmp_path).steps == [70, 100, 250]
    assert open_checkpoints(tmp_path, like={"params": {"w": np.float32(0)}}).load(250)


def test_a_recorded_step_is_not_mixed_with_a_count_of_saves(tmp_path):
    saved(tmp_path, "ckpt_1 ckpt_2 best", step=200)
    with pytest.warns(UserWarning, match="Left out best"):
        assert open_checkpoints(tmp_path).steps == [1, 2]


def test_an_averaged_copy_is_never_chosen_unasked(tmp_path):
    np.savez(tmp_path / "step_1.npz", **{"model/w": 1.0, "ema/params/w": 2.0})
    with pytest.raises(TraceError, match="Name one as the subtree"):
        open_checkpoints(tmp_path, like={"params": {"w": np.float32(0)}}).load(1)


@pytest.mark.parametrize("name", ["checkpoint_7", "ckpt_7.MSGPACK", "run-7/flax_model.msgpack"])
def test_flax_files_and_bfloat16_are_read(tmp_path, name):
    params = {"w": np.asarray(jnp.array([1.5, -2], jnp.bfloat16))}
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(flax.serialization.to_bytes({"params": params, "step": 7}))

    (other := tmp_path.parent / f"{tmp_path.name}-npz").mkdir()
    np.savez(other / "step_7.npz", **params)
    for folder in (tmp_path, other):
        found = open_checkpoints(folder, like={"params": params}).load(7)["params"]["w"]
        assert (found.dtype, found.tolist()) == (np.float32, [1.5, -2])
