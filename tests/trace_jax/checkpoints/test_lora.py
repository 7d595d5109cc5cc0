"""Adapters that peft wrote, against the logits that peft gave with them."""

import json
import shutil
import subprocess
import sys
import tracemalloc
import warnings

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import trace_jax
from torch_models import IDS, SmallGPT, edit, tiny
from trace_jax.checkpoints import read
from trace_jax.checkpoints.huggingface import beside_weights, config_of
from trace_jax.checkpoints.optimisers import NotAdam
from trace_jax.checkpoints.trainer import with_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on its options
TEXT = IDS % 50  # which a shrunken vocabulary still has


def with_lora(network, seed=0, name="default", **options):
    """All that peft would train is moved, as training does."""
    options = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | options
    network = peft.get_peft_model(network, peft.LoraConfig(**options), name)
    random = torch.Generator().manual_seed(seed)
    for weight in filter(lambda weight: weight.requires_grad, network.parameters()):
        weight.data += 0.2 * torch.randn(weight.shape, generator=random)
    return network.eval()


def trained(folder, family="llama", tokens=None, config=None, **options):
    tiny(family, **config or {}).save_pretrained(folder / "base")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if tokens:
        network.resize_token_embeddings(tokens, mean_resizing=False)
    network = with_lora(network, **options)
    network.save_pretrained(folder / "run" / "checkpoint-5")
    return network


def logits(model, variables):
    return np.asarray(jax.jit(model.apply)(variables, TEXT, None)[0])


def assert_alike(ours, network):
    with torch.no_grad():
        theirs = network(torch.tensor(TEXT))[0].numpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def steps_of(folder, model=None, base="", warn=pytest.fail, **how):
    model = model or trace_jax.from_pretrained(folder)
    return model, with_base(
        trace_jax.open_checkpoints(folder, model=model, **how), model, base, warn
    )


def change_options(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


BOTH = ["embed_tokens", "lm_head"]
HONOURED = {
    "scales": {
        "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\..*": 1},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 7, "o_proj": 0.5},
        "use_rslora": True,
        "lora_dropout": 0.5,
        "init_lora_weights": "gaussian",
        "bias": "lora_only",
    },
    "biases": {"lora_bias": True, "bias": "all", "modules_to_save": ["norm", "up_proj"]},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "down_proj", *BOTH]},
    "conv1d": {"family": "gpt2", "use_dora": True},
    "square conv1d before a linear head": {
        "family": "gpt2",
        "target_modules": r".*attn\.c_proj|lm_head",
    },
    "tied embedding alone": {"target_modules": ["embed_tokens"], "init_lora_weights": "mica"},
    "tied head copied": {"modules_to_save": ["lm_head"]},
    "tying ensured": {"target_modules": BOTH, "ensure_weight_tying": True},
    "copies tied": {"modules_to_save": BOTH, "ensure_weight_tying": True, "tokens": 64},
    "grown": {"tokens": 64},
    "grown under an update": {"tokens": 64, "target_modules": ["embed_tokens"]},
    "grown and copied": {"tokens": 64, "modules_to_save": ["embed_tokens"]},
    "shrunk, with a renamed head": {
        "family": "gpt_neox",
        "tokens": 55,
        "modules_to_save": ["lm_head", "embed_out"],
    },
    "tokens": {"trainable_token_indices": [int(TEXT[0, 1]), 3]},
    "added tokens": {"trainable_token_indices": [63, int(TEXT[0, 1])], "tokens": 64},
    "tokens by side": {"trainable_token_indices": {"embed_tokens": [1, 13], "lm_head": [4]}},
    "parameters": {
        "target_modules": [],
        "target_parameters": ["q_proj.weight", "up_proj.weight"],
        "alpha_pattern": {"q_proj.weight": 9},
        "init_lora_weights": "nora",
    },
    "some layers": {
        "target_modules": ["q_proj", "v_proj"],
        "layers_to_transform": [1],
        "init_lora_weights": "orthogonal",
    },
}


@pytest.mark.parametrize("options", HONOURED.values(), ids=HONOURED)
def test_logits_are_pefts_and_step_0_is_the_base(tmp_path, options):
    network = trained(tmp_path, **options)
    model, saved = steps_of(tmp_path / "run")
    assert saved.steps == [0, 5]
    assert_alike(logits(model, saved.load(5)), network)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if "tokens" not in options:
        assert_alike(logits(model, saved.load(0)), base)
    else:  # the added rows are those that were drawn, and not what training made of them
        with network.disable_adapter():
            assert_alike(logits(model, saved.load(0)), network)


def test_over_a_half_precision_base_saved_without_its_head_and_with_rows_not_kept(tmp_path):
    tiny("gpt2").transformer.to(torch.bfloat16).save_pretrained(tmp_path / "base")
    network = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base", dtype=torch.float32)
    network.resize_token_embeddings(64, mean_resizing=False)
    network = with_lora(network, modules_to_save=["wte", "lm_head"])
    network.save_pretrained(tmp_path / "checkpoint-5", save_embedding_layers=False)
    model, saved = steps_of(tmp_path)
    assert_alike(logits(model, saved.load(5)), network)
    head = saved.load(0)["params"]["head"]
    np.testing.assert_allclose(head[63], head[:61].mean(0), atol=1e-6)


def test_a_pair_stays_tied_unless_it_was_trained_apart(tmp_path):
    trained(tmp_path, tokens=64, trainable_token_indices=[63])
    config, _ = config_of(tmp_path / "run")
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (True, 64)
    trained(tmp_path, target_modules=["lm_head"])
    tied = trace_jax.from_pretrained(tmp_path / "base")
    with pytest.raises(trace_jax.TraceError, match="tied is False there"):
        trace_jax.open_checkpoints(tmp_path / "run", model=tied).load(5)


def test_a_module_of_ones_own_takes_a_file_as_its_base_and_keeps_its_tie(tmp_path):
    torch.save(SmallGPT().state_dict(), base := tmp_path / "base.pt")
    model = trace_jax.from_torch(SmallGPT(seed=1), TEXT, output=0)
    network = with_lora(SmallGPT(), target_modules=["c_attn", "c_proj"])
    network.save_pretrained(tmp_path / "checkpoint-1", safe_serialization=False)
    with_lora(SmallGPT(), target_modules=["wte"]).save_pretrained(tmp_path / "checkpoint-2")
    with pytest.raises(trace_jax.TraceError, match=r"names no base model.*--base"):
        trace_jax.open_checkpoints(tmp_path, model=model).load(1)
    saved = trace_jax.open_checkpoints(tmp_path, model=model, base=base)
    assert_alike(logits(model, saved.load(1)), network)
    with pytest.raises(trace_jax.TraceError, match=r"wte.weight and lm_head.weight differ"):
        saved.load(2)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, trained(folder)


@pytest.fixture
def copied(plain, tmp_path):
    """The checkpoint of a run that still names the base where it was trained."""
    return shutil.copytree(plain[0] / "run", tmp_path / "run") / "checkpoint-5"


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"task_type": "NEW"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"use_qalora": True},
        {"kasa_config": {"beta": 1}},
        {"use_something_new": True},
        *({"init_lora_weights": x} for x in ("pissa_niter_4", "olora", "corda", "loftq", "new")),
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_refused_by_name(copied, option):
    change_options(copied, **option)
    with pytest.raises(trace_jax.TraceError, match=f"{next(iter(option))} = "):
        trace_jax.from_pretrained(copied)


def test_every_option_of_this_peft_is_read_or_off_and_so_may_a_new_one_be(copied):
    change_options(copied, use_something_new=False, new_config=None)
    assert trace_jax.from_pretrained(copied).init(None)


def test_a_tensor_with_no_place_and_a_config_that_does_not_fit_are_refused(copied):
    file, layer = copied / "adapter_model.safetensors", "base_model.model.model.layers"
    tensors, model = safetensors.numpy.load_file(file), trace_jax.from_pretrained(copied)
    first = f"{layer}.0.mlp.up_proj.lora_A.weight"
    for changed, message in (
        (
            tensors | {"base_model.model.v_head.weight": np.ones(2)},
            "v_head.weight, which the model",
        ),
        (tensors | {first.replace("_A", "_diag"): np.ones(2)}, "lora_diag"),
        (tensors | {first: np.ones((2, 5), np.float32)}, r"shape \[.*\], and the model's"),
        (tensors | {first: np.ones((3, 16), np.float32)}, "has rank 3"),
        ({name: x for name, x in tensors.items() if name != first}, "calls for lora_A, lora_B"),
        ({}, "tensors are empty"),
    ):
        safetensors.numpy.save_file(changed, file)
        with pytest.raises(trace_jax.TraceError, match=message):
            model.init(None)


def test_a_base_that_is_quantised_or_of_another_model_is_refused(plain, copied, tmp_path):
    quantised = shutil.copytree(plain[0] / "base", tmp_path / "quantised")
    edit(quantised, quantization_config={"load_in_4bit": True})
    change_options(copied, base_model_name_or_path=str(quantised))
    with pytest.raises(trace_jax.TraceError, match=r"is quantised.*--base"):
        trace_jax.from_pretrained(copied)
    model = trace_jax.from_pretrained(plain[0] / "base")
    assert_alike(logits(model, steps_of(copied, model, plain[0] / "base")[1].load(5)), plain[1])
    tiny("llama", num_hidden_layers=3).save_pretrained(deeper := tmp_path / "deeper")
    (deeper / "config.json").unlink()
    with pytest.raises(trace_jax.TraceError, match=r"beyond the model's, model.layers.2"):
        steps_of(copied, model, deeper)


def test_a_base_is_found_by_a_relative_path_after_a_move_and_in_the_hubs_cache(
    plain, copied, tmp_path, monkeypatch
):
    snapshot = tmp_path / "cache" / "models--org--tiny" / "snapshots" / ("a" * 40)
    for place in (tmp_path / "models" / "tiny", snapshot):
        shutil.copytree(plain[0] / "base", place)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, revision, found in (
        ("models/tiny", None, str(tmp_path / "models" / "tiny")),
        ("/gone/models/tiny", None, str(tmp_path / "models" / "tiny")),
        ("org/tiny", "a" * 40, f"hf://org/tiny at revision {'a' * 40}"),
        (f"/gone/{snapshot.relative_to(tmp_path)}", None, f"hf://org/tiny at revision {'a' * 40}"),
    ):
        change_options(copied, base_model_name_or_path=name, revision=revision)
        assert config_of(copied.parent)[1] == found
        assert steps_of(copied.parent)[1].load(5)
    change_options(copied, base_model_name_or_path="/gone/models/tiny")
    with pytest.warns(match="is taken for it"):
        steps_of(copied.parent)
    shutil.copytree(plain[0] / "base", copied.parent, dirs_exist_ok=True)  # as a merged result is
    for name in ("/gone/run", "org/absent"):
        change_options(copied, base_model_name_or_path=name, revision=None)
        with pytest.raises(trace_jax.TraceError, match="--base=FOLDER"):
            config_of(copied.parent)


def test_a_hub_adapter_is_step_1_after_its_base(plain, copied, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--org--adapter"
    shutil.copytree(copied, repository / "snapshots" / ("b" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("b" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for source in ("hf://org/adapter", copied.rename(tmp_path / "final")):
        said = []
        model, saved = steps_of(source, warn=said.append)
        assert saved.steps == [0, 1] and "shown as step 1" in said[0]
        assert_alike(logits(model, saved.load(1)), plain[1])


def test_its_own_tokenizer_comes_whole_or_else_the_bases_does(tmp_path):
    trained(tmp_path)
    run, base = tmp_path / "run", tmp_path / "base"
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (base / name).write_text("{}")
    assert beside_weights(run, "tokenizer.json") == base / "tokenizer.json"
    shutil.copy(base / "tokenizer_config.json", run / "checkpoint-5")
    assert beside_weights(run, "tokenizer_config.json").parent.name == "checkpoint-5"
    assert beside_weights(run, "chat_template.jinja") is None


def test_named_adapters_are_chosen_as_the_subtree(plain, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(plain[0] / "base")
    network = with_lora(base, name="style")
    network.save_pretrained(tmp_path / "checkpoint-1")
    model, saved = steps_of(tmp_path)
    assert_alike(logits(model, saved.load(1)), network)
    network.add_adapter("ref", peft.LoraConfig(target_modules=["q_proj"]))
    network.save_pretrained(tmp_path / "checkpoint-1")
    with pytest.raises(trace_jax.TraceError, match=r"adapters ref, style.*--subtree"):
        steps_of(tmp_path)
    assert_alike(logits(model, steps_of(tmp_path, subtree="style")[1].load(1)), network.eval())


def test_the_base_is_read_once_and_little_is_held_beside_one_merged_model(tmp_path, monkeypatch):
    trained(tmp_path, config={"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8})
    for step in (6, 7):
        shutil.copytree(tmp_path / "run/checkpoint-5", tmp_path / f"run/checkpoint-{step}")
    (tmp_path / "run/checkpoint-7/adapter_config.json").unlink()  # peft writes it last
    reads, read_model = [], read.read_model
    monkeypatch.setattr(read, "read_model", lambda path: reads.append(path) or read_model(path))
    _, saved = steps_of(tmp_path / "run")
    size = sum(x.nbytes for x in jax.tree.leaves([saved.load(0), saved.load(5)])) / 2
    tracemalloc.start()
    saved.load(6)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (reads, most < 1.5 * size) == ([tmp_path / "base"], True)
    with pytest.raises(trace_jax.errors.DamagedCheckpoint):
        saved.load(7)


def test_the_optimisers_state_is_not_taken_for_the_models(copied):
    _, saved = steps_of(copied.parent)
    for step in saved.steps:
        with pytest.raises(NotAdam, match="LoRA adapters"):  # for which `sharpness` is skipped
            saved.optimiser_state(step)


def test_pytorch_and_peft_are_not_imported(copied):
    program = (
        f"import sys, trace_jax; trace_jax.from_pretrained({str(copied)!r}).init(None)\n"
        "assert not {'torch', 'peft', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])  # built in, and run from PyTorch
def test_experts_are_adapted_as_parameters(tmp_path, family):
    # Gate and up together are square, as in OLMoE, so only their neighbour shows how they lie.
    inner = "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"
    config = {inner: 8, "num_hidden_layers": 1}
    targets = ["experts.down_proj", "experts.gate_up_proj", "mlp.gate.weight"]
    options = {"target_parameters": targets, "rank_pattern": {"gate_up_proj": 3}}
    network = trained(tmp_path, family, config=config, target_modules=["q_proj"], **options)
    model, saved = steps_of(tmp_path / "run")
    assert_alike(logits(model, saved.load(5)), network)


def test_a_classifier_has_its_own_head_and_no_step_0(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12}
    sizes |= {"vocab_size": 50, "num_hidden_layers": 1, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model("bert", pad_token_id=0, **sizes)
    transformers.AutoModelForPreTraining.from_config(config).save_pretrained(tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification
    network = classifier.from_pretrained(tmp_path / "base", num_labels=3)
    network = with_lora(network, task_type="SEQ_CLS")
    network.save_pretrained(tmp_path / "checkpoint-5")
    said = []
    model, saved = steps_of(tmp_path, warn=said.append)
    assert saved.steps == [5] and "lacks classifier." in said[0]
    assert_alike(logits(model, saved.load(5)), network)


def test_the_text_model_of_one_that_also_sees_images(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3_text").config.to_dict(),
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    whole = transformers.Gemma3ForConditionalGeneration
    whole(config).save_pretrained(tmp_path / "base")
    network = whole.from_pretrained(tmp_path / "base")
    network = with_lora(network, target_modules=["q_proj", "embed_tokens"])
    network.save_pretrained(tmp_path / "checkpoint-5")
    model, saved = steps_of(tmp_path)
    assert_alike(logits(model, saved.load(5)), network)


def test_step_0_has_the_adapter_that_trl_went_on_from(tmp_path):
    network = trained(tmp_path)
    network.add_adapter("ref", network.peft_config["default"])
    for name, weight in network.named_parameters():
        if ".ref." in name:
            weight.data = 0.5 * network.get_parameter(name.replace(".ref.", ".default.")).data
    for folder in ("run", "run/checkpoint-5"):
        network.save_pretrained(tmp_path / folder)
    with warnings.catch_warnings(action="error"):
        model, saved = steps_of(tmp_path / "run")
    assert_alike(logits(model, saved.load(5)), network.eval())
    network.set_adapter("ref")
    assert_alike(logits(model, saved.load(0)), network)
