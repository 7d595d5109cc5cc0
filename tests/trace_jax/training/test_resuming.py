"""Our steps from a Trainer's checkpoint, against its later checkpoints."""

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers

from trace_data import Split
from trace_jax import trees
from trace_jax.checkpoints.trained import trained_at
from trace_jax.errors import CannotResume
from trace_jax.training.interventions import Clamp, Freeze
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.resuming import likeliest_reading, origin_of_trainer
from trainer_runs import IDS, REAL, examples, network_over, opened, rows, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on its options


def resumed(folder, network, arguments):
    train(folder, network_over(folder, **network), **arguments)
    model, saved = opened(folder)
    origin = origin_of_trainer(model, saved, examples())
    return model, saved, origin, trainer_of(origin)


def trainer_of(origin):
    given = origin.model, origin.examples, origin.updater, origin.batch_size
    return Trainer(*given, fixed=origin.fixed)


def reached(origin, trainer, start, *change):
    (end,) = next(trainer.train([Lane(origin.state_at(start), 0, *change)], [origin.last]))
    return jax.device_get(origin.measured(end.variables))


def miss(ours, saved, start):
    """How far we end from the last checkpoint, as a share of how far the training went."""
    ours, first, last = (
        np.concatenate([x.ravel() for x in trees.named_leaves(one).values()])
        for one in (ours, saved.load(start), saved.load(saved.steps[-1]))
    )
    return np.linalg.norm(ours - last) / np.linalg.norm(last - first)


WARM_COSINE = {"warmup_steps": 2, "lr_scheduler_type": "cosine", "weight_decay": 0.5}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
# After a first step at a rate of 0, the first checkpoint has the very A that was drawn.
FROM_A = WARM_COSINE | {"save_steps": 1}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
TRAININGS = {
    "whole": ({"family": "gpt_neox"}, WARM_COSINE | ACCUMULATED | {"adam_beta2": 0.9}),
    "frozen block": (
        {"frozen": ["layers.0.mlp", "embed"]},
        {"optim": "sgd", "optim_args": "momentum=0.8", "learning_rate": 0.3, "weight_decay": 0.1}
        | {"label_smoothing_factor": 0.2, "max_grad_norm": 0},
    ),
    "dora": (
        {"family": "gpt2", "config": NO_DROPOUT}
        | {"lora": {"use_dora": True, "modules_to_save": ["ln_f", "lm_head"]}},
        FROM_A,
    ),
}
LORA = {"use_rslora": True, "rank_pattern": {"0.attention.dense": 3}, "bias": "all"}
LORA |= {"alpha_pattern": {"dense_h_to_4h": 7}, "exclude_modules": ["1.mlp.dense_4h_to_h"]}


@pytest.mark.parametrize("name", TRAININGS)
def test_we_reach_the_trainers_last_checkpoint_from_step_0_and_from_a_later_one(tmp_path, name):
    _, saved, origin, trainer = resumed(tmp_path, *TRAININGS[name])
    assert not origin.assumed
    for start in (0, 2):
        assert miss(reached(origin, trainer, start), saved, start) < 2e-4


def test_lora_goes_on_as_in_peft_and_its_parts_can_be_frozen_and_clamped(tmp_path):
    model, saved, origin, trainer = resumed(tmp_path, {"family": "gpt_neox", "lora": LORA}, FROM_A)
    for start in (0, 2):
        assert miss(reached(origin, trainer, start, Freeze()), saved, start) < 2e-4
    before, last = (model.state_dict.take_apart(saved.load(step)) for step in (2, 6))
    trained = {name for name, x in before.items() if abs(last[name] - x).max() > 1e-6}
    for part, words in {"layer_1": "layers.1.", "feed_forward_0": "layers.0.mlp"}.items():
        after = model.state_dict.take_apart(reached(origin, trainer, 2, Freeze(part)))
        moved = {name for name, x in before.items() if abs(after[name] - x).max() > 1e-6}
        assert moved == {name for name in trained if words not in name} != trained
    factors = trained_at(model, saved, 2)
    running, base = factors.running(factors.params, factors.fixed), factors.fixed["base"]
    kernels = (x["params"]["layers"]["attention"]["out"]["kernel"] for x in (running, base))
    assert next(kernels) is next(kernels)  # no merged copy is made
    merging = jax.jit(origin.measured).lower(origin.state_at(2).variables).as_text()
    assert merging.count("precision = [HIGHEST, HIGHEST]") == merging.count("dot_general") > 0
    assert "shares its trained tensors" in origin.unfreezable["L1H0"]
    assert "not trained" in origin.unfreezable["embedding"] and "layer_1" not in origin.unfreezable
    codes = trainer.arrays(Clamp("L1H0:uniform"), origin.state_at(2).variables)
    assert sum(map(np.count_nonzero, jax.tree.leaves(codes))) == 1


def test_a_replicate_from_step_0_has_nothing_that_a_later_factor_learned(tmp_path):
    _, _, origin, _ = resumed(tmp_path, {"lora": {"r": 8}}, {"save_steps": 2})
    assert any("draws its own" in sentence for sentence in origin.assumed)
    start, later = origin.state_at(0), origin.state_at(2)
    assert origin.redrawn(later, 1) is later

    def factor(letter, state):
        params = state.variables["params"]
        return np.concatenate([params[x].ravel() for x in params if f"lora_{letter}" in x])

    one, again, other = (factor("A", origin.redrawn(start, seed)) for seed in (1, 1, 2))
    assert np.array_equal(one, again) and not factor("B", origin.redrawn(start, 1)).any()
    assert one.std() == pytest.approx(factor("A", later).std(), rel=1e-4)
    assert abs(np.corrcoef([one, other, factor("A", later)]) - np.eye(3)).max() < 0.3


def test_a_classifier_goes_on_from_its_adapter(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.BertConfig(num_attention_heads=2, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    network = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "dense"])
    data = [{"input_ids": ids, "labels": int(ids[0] % 2)} for ids in IDS]
    train(tmp_path, peft.get_peft_model(network, lora), data=data, weight_decay=0.5)
    model, saved = opened(tmp_path)
    origin = origin_of_trainer(model, saved, Split(IDS, IDS[:, 0] % 2))
    assert origin.starts == [2, 4, 6]  # the head that it began with was not saved
    assert miss(reached(origin, trainer_of(origin), 2), saved, 2) < 2e-4


ANSWERS = REAL & (np.arange(10) >= 3)


@pytest.fixture(scope="module")
def without_optimiser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    network = network_over(folder, config={"num_hidden_layers": 1})
    arguments = {"save_only_model": True, "max_steps": 40, "save_steps": 20, "logging_steps": 2}
    train(folder, network, data=rows(ANSWERS), learning_rate=0.01, max_grad_norm=0.2, **arguments)
    return folder, *opened(folder)


def test_a_second_moment_that_was_not_saved_is_estimated_from_clipped_gradients(without_optimiser):
    folder, model, saved = without_optimiser
    origin = origin_of_trainer(model, saved, examples(ANSWERS))
    assert "second moment estimated" in origin.assumed[0]
    network = transformers.AutoModelForCausalLM.from_pretrained(folder / "run" / "checkpoint-20")
    network(**transformers.default_data_collator(rows(ANSWERS))).loss.backward()
    assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.2) > 0.2
    state = origin.state_at(20).optimiser_state
    ours = model.state_dict.take_apart({"params": optax.tree_utils.tree_get(state, "nu")})
    for name, weight in network.named_parameters():
        np.testing.assert_allclose(ours[name], (1 - 0.999**20) * weight.grad**2, 1e-2, 1e-11)


def test_the_logged_loss_tells_which_tokens_had_one(without_optimiser):
    _, model, saved = without_optimiser
    readings = {"all": examples(), "answers": examples(ANSWERS)}
    assert likeliest_reading(model, saved, readings) == "answers"
    assert likeliest_reading(model, saved, {"all": examples(), "same": examples()}) is None


def test_other_data_than_the_trainings_is_noticed_and_packed_rows_count_as_their_examples(tmp_path):
    trainer = train(tmp_path, network_over(tmp_path), per_device_train_batch_size=2, max_steps=2)
    model, saved = opened(tmp_path)
    more = Split(np.tile(IDS, (3, 1)), np.tile(IDS, (3, 1)))
    origin = origin_of_trainer(model, saved, more)
    assert origin.batch_size == 2 and "24 examples" in origin.assumed[0]
    assert "had about 8." in origin.assumed[0]
    trainer.args.train_sampling_strategy = "sequential"
    torch.save(trainer.args, saved.paths[2] / "training_args.bin")
    assert "order 'sequential'" in origin_of_trainer(model, saved, more).assumed[0]
    trainer.args.packing = True
    torch.save(trainer.args, saved.paths[2] / "training_args.bin")
    assert origin_of_trainer(model, saved, more).batch_size == 6
    trainer.args.optim = "adafactor"
    torch.save(trainer.args, saved.paths[2] / "training_args.bin")
    with pytest.raises(CannotResume, match="optim='adafactor'"):
        origin_of_trainer(model, saved, more)
