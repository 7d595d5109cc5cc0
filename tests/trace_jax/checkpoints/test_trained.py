"""What was trained and its moments, against the Trainer's live optimiser, which knows each name."""

import jax
import numpy as np
import optax
import pytest
import torch

import trace_jax
from trace_jax import trees
from trace_jax.checkpoints.trained import trained_at
from trace_jax.errors import CannotResume
from trainer_runs import network_over, opened, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on its options
BOTH = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
KINDS = {
    "tables": {"lora": {"target_modules": ["q_proj", *BOTH]}},
    "tied copies": {"lora": {"modules_to_save": BOTH, "ensure_weight_tying": True}},
    "tokens": {"lora": {"trainable_token_indices": [3, 13], "lora_bias": True}},
    "frozen A": {"lora": {}, "frozen": ["lora_A"]},
    "experts": {"family": "olmoe", "lora": {"target_modules": [], "target_parameters": EXPERTS}},
    "frozen router": {"family": "olmoe", "frozen": ["mlp.gate."]},
    "not built in": {"family": "starcoder2", "lora": {}},
}


def assert_moments_lie_with_their_weights(trained, trainer):
    theirs = {
        weight.detach().float().numpy().tobytes(): state
        for weight, state in trainer.optimizer.state.items()
    }
    assert len(trained.params) == len(theirs)
    for name, weight in trained.params.items():
        state = theirs[np.ascontiguousarray(weight).tobytes()]
        np.testing.assert_array_equal(trained.momentum[name], state["exp_avg"].float())
        np.testing.assert_array_equal(trained.adam.second_moment[name], state["exp_avg_sq"].float())


@pytest.mark.parametrize("kind", KINDS)
def test_the_optimisers_tensors_and_no_others_make_up_each_checkpoint(tmp_path, kind):
    trainer = train(tmp_path, network_over(tmp_path, **KINDS[kind]), max_steps=4)
    model, saved = opened(tmp_path)
    start, end = (trained_at(model, saved, step) for step in (0, 4))
    assert_moments_lie_with_their_weights(end, trainer)
    assert start.adam is None and start.assemble is end.assemble
    assemble = jax.jit(end.assemble)
    for step, trained in ((0, start), (4, end)):
        ours, theirs = assemble(trained.params, trained.fixed), saved.load(step)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), ours, theirs)


def test_a_norm_that_half_precision_kept_from_moving_still_has_its_moments(tmp_path):
    network = network_over(tmp_path, frozen=["layers.0.", "embed"]).bfloat16()
    norm = network.model.layers[1].input_layernorm.weight
    norm.data += 8
    before = norm.detach().clone()
    trainer = train(tmp_path, network, max_steps=4)
    assert torch.equal(norm, before)
    assert_moments_lie_with_their_weights(trained_at(*opened(tmp_path), 4), trainer)


def test_the_moments_of_an_optimiser_in_another_order_are_not_used(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48}
    network = network_over(tmp_path, lora={"r": 4}, config=sizes)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    half = len(weights) // 2
    train(tmp_path, network, torch.optim.AdamW(weights[half:] + weights[:half]), max_steps=4)
    trained = trained_at(*opened(tmp_path), 4)
    assert trained.adam is None and "not hold its parameters in the model's" in trained.assumed[0]


def test_factors_that_the_embedding_and_the_head_share_are_refused(tmp_path):
    lora = {"target_modules": BOTH, "ensure_weight_tying": True}
    network_over(tmp_path, lora=lora).save_pretrained(tmp_path / "run" / "checkpoint-1")
    with pytest.raises(CannotResume, match="between the embedding and the head"):
        trained_at(*opened(tmp_path), 1)


def test_of_any_trajectory_all_free_parameters_are_trained():
    variables = {"params": {"w": np.arange(3.0), "mask": np.arange(2)}, "stats": np.ones(1)}
    free, adam = trees.free_part(variables["params"]), optax.adam(0.1)
    _, state = adam.update(free, adam.init(free))
    kept = trace_jax.Trajectory([1], lambda _: variables, optimiser_state=lambda _: state)
    trained = trained_at(trace_jax.from_function(np.dot), kept, 1)
    assert trees.count(trained.params) == 3
    np.testing.assert_allclose(trained.adam.second_moment["w"], [0, 0.001, 0.004], 1e-4)
    ours = trained.assemble(trained.params, trained.fixed)
    jax.tree.map(np.testing.assert_array_equal, ours, variables)
