"""Tiny trainings by the real Trainer. Each batch is all the data, so their order plays no part."""

import numpy as np
import peft
import torch
import transformers

import trace_jax
from torch_models import tiny
from trace_data import Split
from trace_jax.checkpoints.trainer import with_base

IDS = np.random.default_rng(0).integers(50, size=(8, 10))
REAL = np.arange(10) < np.array([10, 4, 7, 10, 6, 9, 5, 8])[:, None]
USUAL = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 8}
USUAL |= {"learning_rate": 3e-3, "disable_tqdm": True, "report_to": [], "use_cpu": True}
# A key's bias has no gradient, and a smaller epsilon would blow its rounding up into steps.
USUAL |= {"adam_epsilon": 1e-5, "bf16": False}


def examples(scored=REAL):
    return Split(IDS[:, :-1], IDS[:, 1:], weights=scored[:, 1:])


def rows(scored=REAL):
    return [
        {"input_ids": ids, "attention_mask": real * 1, "labels": np.where(own, ids, -100)}
        for ids, real, own in zip(IDS, REAL, scored, strict=True)
    ]


def network_over(folder, family="llama", lora=None, frozen=(), config=None):
    """It saves the base."""
    tiny(family, **config or {}).save_pretrained(folder / "base")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if lora is not None:
        torch.manual_seed(0)
        usual = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        network = peft.get_peft_model(network, peft.LoraConfig(**usual | lora))
    for name, weight in network.named_parameters():
        weight.requires_grad &= not any(part in name for part in frozen)
    return network


def train(folder, network, optimiser=None, data=None, **arguments):
    given = transformers.TrainingArguments(folder / "run", **USUAL | arguments)
    data, optimisers = data or rows(), (optimiser, None)
    trainer = transformers.Trainer(network, given, train_dataset=data, optimizers=optimisers)
    trainer.train()
    return trainer


def opened(folder):
    """The model, and the checkpoints after their base."""
    model = trace_jax.from_pretrained(folder / "run")
    saved = trace_jax.open_checkpoints(folder / "run", model=model)
    return model, with_base(saved, model, folder / "base", print)
