"""A Trainer's folder of LoRA adapters, as it grows and as its base changes."""

import json
import shutil

import numpy as np
import peft
import pytest
import transformers

from helpers import curve
from torch_models import tiny

pytestmark = pytest.mark.usefixtures("undrawn")
IDS = np.random.default_rng(0).integers(61, size=(40, 9))
SMALL = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    np.save(root / "ids.npy", IDS)
    for seed, name in enumerate(("base", "other")):
        tiny("gpt_neox", seed, **SMALL).save_pretrained(root / name)
    network = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    network = peft.get_peft_model(network, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    how = {"save_steps": 1, "logging_steps": 1, "max_steps": 5, "learning_rate": 0.1}
    arguments = transformers.TrainingArguments(root / "all", report_to=[], use_cpu=True, **how)
    data = [{"input_ids": row, "labels": row} for row in IDS.tolist()]
    transformers.Trainer(network, arguments, train_dataset=data).train()
    return root


def norms(saved, base, steps, folder=None):
    """Of the weights as peft merges them."""
    found = {}
    for step in steps:
        network = transformers.AutoModelForCausalLM.from_pretrained(base)
        if step:
            adapter = (folder or saved / "all") / f"checkpoint-{step}"
            network = peft.PeftModel.from_pretrained(network, adapter).merge_and_unload()
        found[step] = sum(x.double().square().sum().item() for x in network.parameters()) ** 0.5
    return pytest.approx(found, rel=1e-6)


def test_a_run_grows_and_rotates_and_is_another_over_another_base(saved, cli, tmp_path):
    folder, out = tmp_path / "here", tmp_path / "run"

    def keep(*steps):
        shutil.rmtree(folder, ignore_errors=True)
        for step in steps:
            shutil.copytree(saved / "all" / f"checkpoint-{step}", folder / f"checkpoint-{step}")

    def replayed(*flags):
        status, _, said = cli("replay", out, *flags)
        assert status == 0, said
        return curve(out, metric="norm")

    keep(1, 2)
    flags = f"--corpus={saved}/ids.npy", "--signals=weights", f"--out={out}"
    status, _, said = cli("run", f"--checkpoints={folder}", *flags)
    assert status == 0, said
    keep(3, 4)
    assert replayed() == norms(saved, saved / "base", range(5))
    keep(5)  # its log vouches for the steps that are gone, but they were of the first base
    assert replayed(f"--base={saved}/other") == norms(saved, saved / "other", [0, 5])
    assert replayed(f"--base={saved}/base") == norms(saved, saved / "base", range(6))
    file = folder / "checkpoint-5" / "adapter_config.json"
    changes = {"lora_alpha": 30, "base_model_name_or_path": "/gone/away"}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert replayed() == norms(saved, saved / "base", [0, 5], folder)
