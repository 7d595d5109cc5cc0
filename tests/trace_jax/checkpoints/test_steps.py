import flax.serialization
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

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
        ("epoch_3 epoch_12", [3, 12]),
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
        ("m_1_300 m_2_600", "could be 1 or 300"),
        ("step_100_512 step_200_512", "could be 100 or 100512"),
        ("epoch_1_reward_120 epoch_2_reward_250", "could be 1 or 120"),
        ("ckpt_2024-01-01_23-00 ckpt_2024-01-01_23-30", "Nothing tells the step"),
        ("step_5 step_5_ema", "both step 5"),
        ("epoch1-step90 epoch2-step10", "start again in each epoch"),
        ("model-00001-of-00002 model-00002-of-00002", "Nothing tells the step"),
    ],
)
def test_two_readings_are_refused(tmp_path, names, message):
    with pytest.raises(TraceError, match=message):
        open_checkpoints(saved(tmp_path, names))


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


def test_a_recorded_step_is_not_mixed_with_epochs(tmp_path):
    saved(tmp_path, "epoch_1 epoch_2 best", step=200)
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
