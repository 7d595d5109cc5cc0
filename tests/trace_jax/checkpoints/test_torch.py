import argparse
import collections
import json
import os
import re
import shutil
from copy import deepcopy

import flax.serialization
import jax
import numpy as np
import pytest
import torch

import trace_jax
from torch_models import IDS, OPTIONS, next_token_loss, tiny
from trace_jax import TraceError, trees
from trace_jax.checkpoints.optimisers import NotAdam
from trace_jax.checkpoints.trajectory import open_for, read_live
from trace_jax.errors import DamagedCheckpoint


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    network, folder = tiny("llama"), tmp_path_factory.mktemp("llama")
    network.save_pretrained(folder)
    model = trace_jax.from_pretrained(folder)
    return network, model, trees.digest(model.init(None))


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_every_kind_of_file_gives_the_same_weights_and_runs_no_code(saved, tmp_path):
    network, model, digest = saved
    state, folders = network.state_dict(), tmp_path / "folders"
    network.save_pretrained(folders / "checkpoint-1", max_shard_size="4KB")
    (folders / "checkpoint-2").mkdir()
    torch.save(state, folders / "checkpoint-2" / "pytorch_model.bin")
    torch.save(_Touches(tmp_path / "ran"), folders / "checkpoint-2" / "training_args.bin")
    (folders / "checkpoint-3").mkdir()
    for part in (1, 2):
        shard = dict(list(state.items())[part - 1 :: 2])
        torch.save(shard, folders / "checkpoint-3" / f"pytorch_model-0000{part}-of-00002.bin")
    lightning = {
        "state_dict": {f"model.{name}": x for name, x in state.items()},
        "hyper_parameters": [argparse.Namespace(rate=0.1), _Touches(tmp_path / "ran")],
        "global_step": 6,
    }
    for name in ("epoch=0-step=4.ckpt", "last.ckpt"):
        torch.save(lightning | {"global_step": 4 if "4" in name else 6}, tmp_path / name)
    torch.save(state, tmp_path / "step_5.pt", _use_new_zipfile_serialization=False)
    for folder, steps in ((folders, [1, 2, 3]), (tmp_path, [4, 5, 6])):
        trajectory = trace_jax.open_checkpoints(folder, model=model)
        assert {s: trees.digest(trajectory.load(s)) for s in trajectory.steps} == dict.fromkeys(
            steps, digest
        )
    assert not (tmp_path / "ran").exists()
    next((folders / "checkpoint-1").glob("model-00002*")).unlink()
    with pytest.raises(DamagedCheckpoint, match="shards of"):
        trace_jax.open_checkpoints(folders, model=model).load(1)


def test_bfloat16_is_widened_exactly(saved, tmp_path):
    network = tiny("llama").to(torch.bfloat16)
    network.save_pretrained(tmp_path / "a")
    (tmp_path / "b").mkdir()
    torch.save(network.state_dict(), tmp_path / "b" / "step_0.pt")
    for name in "ab":
        found = trace_jax.open_checkpoints(tmp_path / name, model=saved[1]).load(0)["params"]
        expected = network.lm_head.weight.detach().float()
        np.testing.assert_array_equal(found["embedding"]["tokens"], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rms_norm_eps": 0.5}, "epsilon is 0.5 there"),
        ({"num_hidden_layers": 3}, "has, beyond the model's, model.layers.2"),
        ({"mlp_bias": False}, "lacks model.layers.0.mlp.gate_proj.bias"),
        ({"tie_word_embeddings": False}, "lm_head.weight differs from"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(changes, message, saved, tmp_path):
    tiny("llama", **changes).save_pretrained(tmp_path / "checkpoint-1")
    if "rms_norm_eps" not in changes:
        (tmp_path / "checkpoint-1" / "config.json").unlink()
    with pytest.raises(TraceError, match=message):
        trace_jax.open_checkpoints(tmp_path, model=saved[1]).load(1)


def test_one_models_folder_has_the_trainers_step(saved, tmp_path):
    saved[0].save_pretrained(tmp_path / "best")
    (tmp_path / "best" / "trainer_state.json").write_text(json.dumps({"global_step": 70}))
    (tmp_path / "best" / "flax_model.msgpack").touch()
    assert trace_jax.open_checkpoints(tmp_path / "best").steps == [70]


def test_a_checkpoint_that_is_being_written_costs_only_itself(saved, tmp_path):
    for step in (1, 2):
        saved[0].save_pretrained(tmp_path / f"checkpoint-{step}")
    os.truncate(tmp_path / "checkpoint-2" / "config.json", 40)
    assert trees.digest(trace_jax.from_pretrained(tmp_path).init(None)) == saved[2]


def test_the_last_config_is_the_models_though_it_is_shorter(tmp_path):
    for name, context in {"checkpoint-1": 100, "checkpoint-2": 99, "base-70b": 50}.items():
        tiny("llama", max_position_embeddings=context).save_pretrained(tmp_path / name)
    assert trace_jax.from_pretrained(tmp_path).architecture.context == 99


@pytest.mark.parametrize("copy", ["flax_model.msgpack", "model.fp16.safetensors", "stale"])
def test_of_several_copies_the_one_that_transformers_reads_is_read(copy, saved, tmp_path):
    network, _, digest = saved
    tiny("llama", seed=1).save_pretrained(
        tmp_path, max_shard_size="4KB" if copy == "stale" else "1GB"
    )
    if copy == "stale":
        (tmp_path / "model.safetensors.index.json").unlink()
    else:
        (tmp_path / "model.safetensors").rename(tmp_path / copy)
    if copy.startswith("flax"):
        (tmp_path / copy).write_bytes(flax.serialization.to_bytes({"kernel": np.ones(2)}))
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    assert trees.digest(trace_jax.from_pretrained(tmp_path).init(None)) == digest


class _Settings(dict):
    pass


def backward(network, ids=IDS):
    network.zero_grad()
    next_token_loss(network(torch.tensor(ids[:, :-1])).logits, ids).backward()


@pytest.mark.parametrize("zipped", [True, False])
def test_ordinary_objects_beside_the_weights_hide_nothing(zipped, saved, tmp_path):
    network = tiny("llama")
    optimiser = torch.optim.AdamW(network.parameters(), 0.0, (np.float64(0.8), 0.5))
    backward(network)
    optimiser.step()
    optimiser.param_groups[0]["lr"] = np.float32(0.25)
    contents = _Settings(model=network.state_dict(), optimizer=optimiser.state_dict())
    contents.detach = True
    contents["extra"] = [
        collections.defaultdict(list, loss=[1.0]),
        collections.deque([1.0, 2.0], 5),
        np.random.get_state(),
        (np.str_("text"), range(3), frozenset([1]), _Touches(tmp_path / "ran")),
    ]
    torch.save(contents, tmp_path / "step_1.pt", _use_new_zipfile_serialization=zipped)
    trajectory = trace_jax.open_checkpoints(tmp_path, model=saved[1])
    with torch.serialization.safe_globals([np.dtype]):
        assert trees.digest(trajectory.load(1)) == saved[2]
        assert np.dtype in torch.serialization.get_safe_globals()
    adam = trajectory.optimiser_state(1)
    assert (adam.learning_rate, adam.beta_1, (tmp_path / "ran").exists()) == (0.25, 0.8, False)


def assert_moments(found, network, optimiser, model):
    """They are put in place of the weights, which are read by name."""
    for weight in network.parameters():
        weight.data = optimiser.state[weight]["exp_avg_sq"]
    expected = read_live(network.state_dict(), model)["params"]
    assert trees.digest(found.second_moment) == trees.digest(expected)


@pytest.mark.parametrize("family", ["qwen2", "olmo2"])
def test_the_groups_of_a_trainer_of_transformers_4_are_read(family, tmp_path):
    network, groups = tiny(family), ([], [])
    for name, weight in network.named_parameters():
        groups["bias" in name or "layernorm" in name].append(weight)
    optimiser = torch.optim.AdamW([{"params": group} for group in groups])
    backward(network)
    optimiser.step()
    network.save_pretrained(tmp_path / "checkpoint-1")
    torch.save(optimiser.state_dict(), tmp_path / "checkpoint-1" / "optimizer.pt")
    model = trace_jax.from_pretrained(tmp_path)
    found = trace_jax.open_checkpoints(tmp_path, model=model).optimiser_state(1)
    assert_moments(found, network, optimiser, model)


def swapped(network, first, second):
    """Its parameters, with two modules of one shape in each other's places."""
    other = {first: second, second: first}
    return [
        network.get_parameter(re.sub("|".join(map(re.escape, other)), lambda m: other[m[0]], name))
        for name, _ in network.named_parameters()
    ]


@pytest.mark.parametrize(
    ("family", "first", "second", "steps"),
    [
        *((family, ".0.", ".1.", [3]) for family in OPTIONS),
        ("qwen2", "gate_proj", "up_proj", [10, 20]),
        ("gpt2", "mlp.c_fc", "mlp.c_proj", [10, 20]),
    ],
)
def test_unnamed_moments_in_another_order_are_found_out(family, first, second, steps, tmp_path):
    for name, pair in (("usual", (first, first)), ("swapped", (first, second))):
        network, folder, random = tiny(family), tmp_path / name, np.random.default_rng(0)
        optimiser = torch.optim.AdamW(swapped(network, *pair), 0.01)
        for step in range(1, steps[-1] + 1):
            backward(network, random.integers(20, size=IDS.shape))
            optimiser.step()
            if step in steps:
                network.save_pretrained(folder / str(step))
                torch.save(optimiser.state_dict(), folder / str(step) / "optimizer.pt")
        model = trace_jax.from_pretrained(folder)
        states = trace_jax.open_checkpoints(folder, model=model).optimiser_state
        if name == "usual":
            assert_moments(list(map(states, steps))[-1], network, optimiser, model)
    for step in steps:
        with pytest.raises(NotAdam, match=r"the weights show.*named_parameters"):
            states(step)


def test_unnamed_moments_of_any_module_are_held_against_its_movement(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16)
    network, x = torch.nn.Sequential(*layers), torch.randn(64, 16)
    optimiser = torch.optim.Adam(swapped(network, "0", "2"))
    for step in range(1, 11):
        optimiser.zero_grad()
        (network(x) - x).square().mean().backward()
        optimiser.step()
        if step % 5 == 0:
            contents = {"model": network.state_dict(), "optimizer": optimiser.state_dict()}
            torch.save(contents, tmp_path / f"step_{step}.pt")
    trajectory = trace_jax.open_checkpoints(tmp_path, model=trace_jax.from_torch(network, x))
    with pytest.raises(NotAdam, match="the weights show"):
        trajectory.optimiser_state(10)


def test_unnamed_moments_cost_one_load_for_each_step(saved):
    network, loaded, weights, states = tiny("llama"), [], {}, {}
    optimiser = torch.optim.AdamW(network.parameters(), 0.01)
    for step in range(1, 6):
        backward(network)
        optimiser.step()
        weights[step], states[step] = deepcopy((network.state_dict(), optimiser.state_dict()))

    def load(step):
        loaded.append(step)
        return weights[step]

    given = trace_jax.Trajectory(list(weights), load, optimiser_state=states.get)
    trajectory = open_for(saved[1], given, pytest.fail)
    assert [trajectory.optimiser_state(step).updates for step in weights] == list(weights)
    assert loaded == [2, 1, 2, 3, 4, 5]  # the first has no earlier one to be held against


def _by_dimension(network):
    return [{"params": [x for x in network.parameters() if (x.ndim > 1) == big]} for big in (1, 0)]


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (lambda net: torch.optim.AdamW(_by_dimension(net), 0.02, (0.8, 0.5)), ""),
        (lambda net: torch.optim.Adam([*net.named_parameters()][::-1], 0.02, (0.8, 0.5)), ""),
        (lambda net: torch.optim.Adam([*net.parameters()][::-1]), "cannot be matched"),
        (lambda net: torch.optim.Adam([*net.parameters()][1:]), "some are frozen"),
        (lambda net: torch.optim.Adam(net.parameters(), amsgrad=True), "max_exp_avg_sq"),
        (lambda net: torch.optim.SGD(net.parameters(), momentum=0.9), "momentum_buffer"),
    ],
)
def test_adams_moments_reach_their_own_weights(make, refusal, saved, tmp_path):
    network = tiny("llama")
    optimiser = make(network)
    next_token_loss(network(torch.tensor(IDS[:, :-1])).logits, IDS).backward()
    optimiser.step()
    # The squared gradient is saved as if it were the weights, so that it is read by name.
    for weight in network.parameters():
        weight.data = 0.5 * weight.grad**2
    network.save_pretrained(tmp_path / "checkpoint-1")
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-2")
    torch.save(optimiser.state_dict(), tmp_path / "checkpoint-1" / "optimizer.pt")
    trajectory = trace_jax.open_checkpoints(tmp_path, model=saved[1])
    assert trajectory.optimiser_state(2) == []
    if refusal:
        with pytest.raises(NotAdam, match=refusal):
            trajectory.optimiser_state(1)
        return
    adam = trajectory.optimiser_state(1)
    assert adam[1:] == (0.02, 1, 0.8, 0.5, 1e-8, 0, True)
    expected = trajectory.load(1)["params"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), adam.second_moment, expected)
