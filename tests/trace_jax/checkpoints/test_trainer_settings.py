"""A Trainer's settings, from files that transformers, TRL and PyTorch wrote."""

import json
import os

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl

import trace_jax
from trace_jax.checkpoints.read import read_trainers
from trace_jax.checkpoints.trainer_settings import settings_of
from trainer_runs import IDS, USUAL, network_over, opened

TOTAL = 23
SCHEDULES = [
    *((kind, {}) for kind in ("linear", "cosine", "constant", "constant_with_warmup")),
    ("cosine", {"num_cycles": 1.2}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {"power": 2, "lr_end": 0.01}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 7}),
    ("cosine_with_min_lr", {"min_lr": 0.02}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.3}),
    ("warmup_stable_decay", {"num_decay_steps": 6, "min_lr_ratio": 0.1, "warmup_type": "1-sqrt"}),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 6, "decay_type": "1-sqrt", "warmup_type": "cosine"},
    ),
]


def arguments_of(kind=transformers.TrainingArguments, **given):
    return kind(**USUAL | {"learning_rate": 0.1, "max_steps": TOTAL} | given)


def settings_from(folder, arguments, log=(), optimiser=None, step=20):
    (checkpoint := folder / f"checkpoint-{step}").mkdir(exist_ok=True)
    np.savez(checkpoint / "weights.npz", w=np.ones(1))
    state = {"global_step": step, "max_steps": TOTAL, "train_batch_size": 8, "log_history": log}
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    for name, saved in {"training_args.bin": arguments, "optimizer.pt": optimiser}.items():
        if saved:
            torch.save(saved, checkpoint / name)
    return settings_of(trace_jax.open_checkpoints(folder))


def rates_of(arguments):
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], arguments.learning_rate)
    warm, options = arguments.get_warmup_steps(TOTAL), arguments.lr_scheduler_kwargs
    kind = arguments.lr_scheduler_type
    schedule = transformers.get_scheduler(kind, optimiser, warm, TOTAL, options)
    return np.array([0.1 * schedule.lr_lambdas[0](step) for step in range(TOTAL + 1)])


def log_of(rates, lag, every=1):
    return [{"step": x, "learning_rate": rates[x - lag]} for x in range(every, 21, every)]


@pytest.mark.parametrize(("kind", "options"), SCHEDULES)
def test_each_schedule_is_that_of_transformers_whichever_step_it_logged(tmp_path, kind, options):
    for lag, warm in ((0, 0.2), (1, 4)):
        given = arguments_of(lr_scheduler_type=kind, lr_scheduler_kwargs=options, warmup_steps=warm)
        settings = settings_from(tmp_path, given, log_of(rates := rates_of(given), lag, every=10))
        np.testing.assert_allclose(settings.rates, rates, atol=1e-12)
        assert not settings.assumed and settings.rate(TOTAL + 5) == settings.rates[-1]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_schedule_that_the_log_contradicts_gives_way_to_the_log(tmp_path, lag):
    rates = rates_of(arguments_of(lr_scheduler_type="cosine", warmup_steps=3))
    optimiser = torch.optim.AdamW([torch.zeros(1)], rates[20]).state_dict()
    settings = settings_from(tmp_path, arguments_of(warmup_steps=3), log_of(rates, lag), optimiser)
    np.testing.assert_allclose(settings.rates[:21], rates[:21])
    assert "straight lines" in settings.assumed[0]


def test_the_batch_counts_every_process_and_accumulated_batch(tmp_path):
    arguments = arguments_of(gradient_accumulation_steps=3)
    arguments.distributed_state = transformers.TrainerControl()  # the real one is shared by all
    arguments.distributed_state.num_processes = 4
    assert settings_from(tmp_path, arguments).batch_size == 96
    arguments.accelerator_config.split_batches = True
    assert settings_from(tmp_path, arguments).batch_size == 24


def test_a_scripts_own_optimiser_overrules_the_arguments(tmp_path):
    own = torch.optim.Adam([torch.zeros(1)], 0.1, (0.5, 0.6), 1e-3, 0.2).state_dict()
    settings = settings_from(tmp_path, arguments_of(), optimiser=own)
    expected = {"kind": "adam", "betas": (0.5, 0.6), "epsilon": 1e-3, "weight_decay": 0.2}
    assert vars(settings.optimiser).items() >= expected.items() and not settings.refusal


def test_with_no_arguments_the_defaults_are_assumed_and_the_rates_are_the_logs(tmp_path):
    assert "what the learning rate was" in settings_from(tmp_path, None).refusal
    settings = settings_from(tmp_path, None, log_of(np.arange(20.0), lag=1))
    assert (settings.rate(7), settings.clip_norm, settings.is_batch_known) == (7, 1, False)
    assert "no training_args.bin" in settings.assumed[0] and not settings.refusal


def test_other_losses_and_optimisers_are_refused_with_the_reason(tmp_path):
    first, second = torch.zeros(1), torch.zeros(1)
    two_rates = torch.optim.AdamW([{"params": [first]}, {"params": [second], "lr": 1}])
    for reason, arguments, optimiser in [
        ("was by DPO", arguments_of(trl.DPOConfig), None),
        ("loss_type='dft'", arguments_of(trl.SFTConfig, loss_type="dft"), None),
        ("optim='lion_32bit'", arguments_of(optim="lion_32bit"), None),
        ("another optimiser", arguments_of(), torch.optim.RAdam([first]).state_dict()),
        ("AMSGrad", arguments_of(), torch.optim.AdamW([first], amsgrad=True).state_dict()),
        ("had several", arguments_of(), two_rates.state_dict()),
    ]:
        assert reason in settings_from(tmp_path, arguments, optimiser=optimiser).refusal


def test_a_training_by_trl_says_how_it_read_the_data(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a")
    data = datasets.Dataset.from_dict({"input_ids": IDS, "completion_mask": IDS % 2})
    given = {"max_length": 9, "completion_only_loss": True, "max_steps": 2, "max_grad_norm": 0.3}
    arguments = trl.SFTConfig(tmp_path / "run", **USUAL | given)
    network = network_over(tmp_path, lora={"lora_dropout": 0.05})
    trl.SFTTrainer(network, arguments, train_dataset=data, processing_class=tokenizer).train()
    settings = settings_of(opened(tmp_path)[1])
    assert (settings.max_length, settings.scored, settings.clip_norm) == (9, "answers", 0.3)
    assert settings.assumed == ("The training had a lora_dropout of 0.05, and forks have none.",)
    assert (settings.refusal, settings.batch_size, settings.steps_per_epoch) == ("", 8, 1)


class Remover:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.remove, (str(self.path),)


def test_a_record_is_read_as_torch_saved_it_and_none_of_its_code_is_run(tmp_path):
    path, whole = tmp_path / "optimizer.pt", torch.arange(24.0).reshape(4, 6)
    tensors = {"view": whole[1:, ::2].T, "half": whole.bfloat16(), "scalar": torch.tensor(3)}
    torch.save({**tensors, "other": Remover(path)}, path)
    read = read_trainers(path)
    assert path.exists()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read[name].astype(np.float32), tensor.float())
    del read
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(trace_jax.TraceError, match=r"optimizer\.pt cannot be read"):
        read_trainers(path)
