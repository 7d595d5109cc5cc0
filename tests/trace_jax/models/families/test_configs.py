"""Configs as they are published, against what transformers makes of them. No model is run."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import trace_jax
from torch_models import OPTIONS
from trace_jax.models.families import NotBuiltIn, architecture_of
from trace_jax.models.huggingface import model_of
from trace_jax.models.parts import KINDS, owners_of, parts_of


def sized(family, width=64, heads=32, layers=30, **more):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    return {"model_type": family, "vocab_size": 32_064, "intermediate_size": 24} | sizes | more


def completed(config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def read(config):
    return architecture_of(config, (), "here")


ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 8192}
PHI = {"attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0, ORIGINAL: 4096}
PHI["auto_map"] = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM",
    "AutoTokenizer": "Xenova/gpt-4o",
}
LONG = {"type": "longrope", "short_factor": [1.05] * 48, "long_factor": [*range(1, 49)]}
LONG_PHI = PHI | {"max_position_embeddings": 131_072, "sliding_window": 262_144}
GEMMA_2 = {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}
GEMMA_2 |= {"cache_implementation": "hybrid", "sliding_window_size": 4096, "head_dim": 128}
GEMMA_3 = {"attn_logit_softcapping": None, "final_logit_softcapping": None, "rope_scaling": None}
GEMMA_3 |= {"rope_local_base_freq": 10_000, "rope_theta": 1_000_000, "sliding_window_pattern": 6}
GEMMA_3_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240}
GEMMA_3_4B |= {"num_hidden_layers": 34, "sliding_window": 1024}
GEMMA_3_4B |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
QWEN = {"max_window_layers": 21, "use_sliding_window": False, "rope_theta": 1e6}
ROUTING = {"output_router_logits": False, "router_aux_loss_coef": 0.01, "num_experts_per_tok": 8}
OLMO_3 = {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 8}
OLMO_3 |= {"rope_scaling": YARN | {"attention_factor": 1.2079, "beta_fast": 32, "beta_slow": 1}}
# The fields that each family's releases have, as transformers 4 wrote them, and some variations.
PUBLISHED = [
    sized("mistral", 4096, sliding_window=4096, rope_theta=10_000.0),
    sized("mistral", 5120, sliding_window=None, head_dim=128, rope_theta=1e6),
    sized("gemma", 2048, 8, hidden_act="gelu", num_key_value_heads=1, rope_scaling=None),
    sized("gemma2", 4608, **GEMMA_2, num_key_value_heads=16, query_pre_attn_scalar=144),
    sized("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None),
    sized("gemma3_text", 1152, 4, **GEMMA_3, num_key_value_heads=1, sliding_window=512),
    sized("gemma3_text", sliding_window_pattern=3, rope_local_base_freq=50, rope_theta=70),
    GEMMA_3_4B,
    {"model_type": "gemma3_text"},
    sized("phi3", 3072, **PHI, sliding_window=2047, rope_scaling=None),
    sized("phi3", 3072, **LONG_PHI, rope_scaling=LONG),
    sized("phi3", 3072, **LONG_PHI, rope_scaling=LONG | {"type": "su"}),
    sized("phi3", 3072, 24, **LONG_PHI, rope_scaling=LONG, partial_rotary_factor=0.75),
    sized("olmo", 4096, clip_qkv=8.0, rope_scaling=None),
    sized("olmo3", 4096, 32, 32, **OLMO_3, rope_theta=500_000, max_position_embeddings=65_536),
    sized("olmoe", 2048, 16, **ROUTING, clip_qkv=None, num_experts=64),
    sized("qwen2", **QWEN, sliding_window=32_768, use_mrope=False),
    sized("qwen2", 4096, **QWEN, rope_scaling={"type": "yarn", "factor": 4.0, ORIGINAL: 32_768}),
    sized("qwen2", use_sliding_window=True),
    sized("qwen3", use_sliding_window=True, max_window_layers=0, num_key_value_heads=None),
    sized("qwen3_moe", **QWEN, **ROUTING, decoder_sparse_step=1, mlp_only_layers=[], num_experts=9),
]
BARE = [sized(name) for name in sorted({*OPTIONS, "qwen3"} - {"gpt2", "gpt_neox"})]


@pytest.mark.parametrize("config", [*PUBLISHED, *BARE], ids=lambda config: config["model_type"])
def test_it_is_read_as_the_config_that_transformers_completes_it_to(config):
    assert vars(read(config)) == vars(read(completed(config).to_dict()))


def test_a_multimodal_config_is_read_as_its_text_config():
    config = {"model_type": "gemma3", "text_config": GEMMA_3_4B}
    assert read(config).identity() == read(GEMMA_3_4B).identity() | {"family": "gemma3"}
    assert read(config) == read(completed(config).to_dict())


def test_mistrals_layer_types_are_heeded_as_they_are_by_auto_config():
    config = sized("mistral", layers=2, layer_types=["full_attention", "sliding_attention"])
    assert read(config).attention.window[:2] == (4096, (1,))


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"factor": None},
        YARN | {"attention_factor": 0.9, ORIGINAL: 4},
        {"rope_type": "yarn", "factor": 0.5},
        LONG | {ORIGINAL: 4096},
        LONG | {ORIGINAL: 4096, "factor": 3.0},
    ],
)
def test_rotary_waves_are_those_of_transformers(rope):
    config = sized("llama", 3072, rope_scaling=rope, max_position_embeddings=65_536)
    rates, gain = ROPE_INIT_FUNCTIONS[rope.get("rope_type", "longrope")](completed(config))
    positions = np.arange(4)[None]
    cos, sin = np.array(read(config).attention.rotary.waves(positions, 0 * positions, np.float32))
    np.testing.assert_allclose(sin[0, 3], gain * torch.sin(3 * rates), rtol=1e-4)
    np.testing.assert_allclose(cos[0, 3], gain * torch.cos(3 * rates), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (sized("gemma3_text", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (sized("gemma3_text", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (sized("gemma3_text", rope_scaling=YARN | {"truncate": False}), "truncate"),
        (sized("gemma", hidden_activation="gelu"), "hidden_activation"),
        (sized("gemma3", text_config={"final_logit_softcapping": 3}), "final_logit_softcapping"),
        (sized("qwen3_moe", mlp_only_layers=[0]), "mlp_only_layers"),
        (sized("qwen3_moe", decoder_sparse_step=2), "decoder_sparse_step"),
        (sized("qwen3", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (sized("qwen3", rope_parameters={"full_attention": YARN}), "full_attention"),
    ],
)
def test_what_is_not_built_in_is_named(config, message):
    with pytest.raises(NotBuiltIn, match=message):
        read(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (sized("phi3", auto_map={"AutoModelForCausalLM": "mine.Model"}), "auto_map"),
        (sized("phi3", rope_scaling=LONG), "short_factor needs 1 positive"),
        (sized("gemma2", sliding_window=None), "lacks sliding_window"),
        (sized("gemma2", final_logit_softcapping=0), "needs a positive number"),
        (sized("gemma2", layer_types=["full_attention"]), "30 layers and 1 layer_types"),
        (sized("qwen2", layers=1, layer_types=["sliding_attention"]), "use_sliding_window"),
        (sized("olmoe", num_experts=4), "picks 8 of 4 experts"),
        (sized("olmo3", rope_theta=10_000), "versions of transformers differ.*rope_theta"),
        (sized("olmo3", rope_parameters=YARN), "differ in what they make of its rope_parameters"),
        (sized("gemma3_text", rope_scaling={"type": "linear", "factor": 8}), r"rope_scaling\.type"),
    ],
)
def test_a_broken_config_is_no_matter_for_a_fallback(config, message):
    with pytest.raises(trace_jax.TraceError, match=message) as refusal:
        read(config)
    assert not isinstance(refusal.value, NotBuiltIn)


@pytest.mark.parametrize("family", ["gemma3_text", "olmo", "olmoe", "phi3"])
@pytest.mark.parametrize("tied", [True, False])
def test_every_weight_is_in_a_part(family, tied):
    config = sized(family, 16, 4, 2, num_key_value_heads=2, tie_word_embeddings=tied)
    model = model_of(read(config))
    params = model.state_dict.like["params"]
    for kind in KINDS:
        assert "other" not in owners_of(model.groups, kind, params).values()
    for piece, owner in owners_of(model.groups, "component", params).items():
        assert (owner == "norm") == ("_norm/" in piece)
    counts = [len(parts_of(model.groups, kind, params)) for kind in ("block", "head", "key_value")]
    assert counts == [4, 8, 4]
