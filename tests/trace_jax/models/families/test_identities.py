"""Stored results are keyed by a model's identity and by the layer and component of each parameter.

These were written by earlier releases. If one changes, run folders lose their results.
"""

import hashlib
import json

import pytest

import trace_jax
from trace_jax import trees
from trace_jax.models.parts import owners_of

GPT2 = {"model_type": "gpt2", "vocab_size": 61, "n_embd": 16, "n_layer": 2, "n_head": 4}
SIZES = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "intermediate_size": 24}
NEOX = SIZES | {"model_type": "gpt_neox", "rotary_pct": 0.5}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50, "factor": 4, "low_freq_factor": 0.5}
LLAMA_3 |= {"high_freq_factor": 2, "original_max_position_embeddings": 16}
RELEASED = [
    (
        GPT2,
        "pretrained {'family': 'gpt2', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 4, 'head_width': 4, 'ffn': 64, 'context': 1024, 'activation': 'gelu_new', "
        "'epsilon': 1e-05, 'tied': True, 'initial_deviation': 0.02, 'attention_dropout': 0.1, "
        "'embedding_dropout': 0.1, 'update_dropout': 0.1}",
        "f007e001",
    ),
    (
        GPT2
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
        | {"tie_word_embeddings": False, "attn_pdrop": 0},
        "pretrained {'family': 'gpt2', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 4, 'head_width': 4, 'ffn': 64, 'context': 1024, 'activation': 'gelu_new', "
        "'epsilon': 1e-05, 'tied': False, 'initial_deviation': 0.02, 'embedding_dropout': 0.1, "
        "'scaled': False, 'scaled_by_depth': True, 'update_dropout': 0.1}",
        "df00419a",
    ),
    (
        NEOX,
        "pretrained {'family': 'gpt_neox', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': "
        "4, 'key_heads': 4, 'head_width': 4, 'ffn': 24, 'context': 2048, 'activation': 'gelu', "
        "'epsilon': 1e-05, 'tied': False, 'initial_deviation': 0.02, 'parallel': True, 'rotary': "
        "Rotary(base=10000.0, width=2, stretch=1.0, blend=())}",
        "45d2e082",
    ),
    (
        NEOX | {"use_parallel_residual": False, "attention_bias": False, "hidden_dropout": 0.2},
        "pretrained {'family': 'gpt_neox', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': "
        "4, 'key_heads': 4, 'head_width': 4, 'ffn': 24, 'context': 2048, 'activation': 'gelu', "
        "'epsilon': 1e-05, 'tied': False, 'initial_deviation': 0.02, 'biased': ('ffn',), "
        "'embedding_dropout': 0.2, 'rotary': Rotary(base=10000.0, width=2, stretch=1.0, "
        "blend=()), 'update_dropout': 0.2}",
        "f2facb8e",
    ),
    (
        SIZES | {"model_type": "llama"},
        "pretrained {'family': 'llama', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 4, 'head_width': 4, 'ffn': 24, 'context': 2048, 'activation': 'silu', "
        "'epsilon': 1e-06, 'tied': False, 'initial_deviation': 0.02, 'biased': (), 'gated': True,"
        " 'rms': True, 'rotary': Rotary(base=10000.0, width=4, stretch=1.0, blend=())}",
        "e17f8806",
    ),
    (
        SIZES
        | {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "pad_token_id": 0}
        | {"head_dim": 6, "num_key_value_heads": 2, "rope_parameters": LLAMA_3},
        "pretrained {'family': 'llama', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 2, 'head_width': 6, 'ffn': 24, 'context': 2048, 'activation': 'silu', "
        "'epsilon': 1e-06, 'tied': False, 'initial_deviation': 0.02, 'gated': True, 'padding': 0,"
        " 'rms': True, 'rotary': Rotary(base=50.0, width=6, stretch=4.0, blend=(0.03125, 0.125))}",
        "4c1bfa60",
    ),
    (
        SIZES
        | {"model_type": "qwen2", "attention_dropout": 0.1, "tie_word_embeddings": True}
        | {"rope_scaling": {"type": "linear", "factor": 3}},
        "pretrained {'family': 'qwen2', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 4, 'head_width': 4, 'ffn': 24, 'context': 2048, 'activation': 'silu', "
        "'epsilon': 1e-06, 'tied': True, 'initial_deviation': 0.02, 'attention_dropout': 0.1, "
        "'biased': ('qkv',), 'gated': True, 'rms': True, 'rotary': Rotary(base=10000.0, width=4, "
        "stretch=3.0, blend=())}",
        "7aaa9b6b",
    ),
    (
        SIZES | {"model_type": "olmo2"},
        "pretrained {'family': 'olmo2', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 4, 'head_width': 4, 'ffn': 24, 'context': 2048, 'activation': 'silu', "
        "'epsilon': 1e-05, 'tied': False, 'initial_deviation': 0.02, 'biased': (), 'gated': True,"
        " 'norms_updates': True, 'padding': 1, 'rms': True, 'rotary': Rotary(base=10000.0, "
        "width=4, stretch=1.0, blend=())}",
        "ad7c9cdd",
    ),
    (
        SIZES | {"model_type": "olmo2", "attention_bias": True, "pad_token_id": None},
        "pretrained {'family': 'olmo2', 'vocabulary': 61, 'layers': 2, 'width': 16, 'heads': 4, "
        "'key_heads': 4, 'head_width': 4, 'ffn': 24, 'context': 2048, 'activation': 'silu', "
        "'epsilon': 1e-05, 'tied': False, 'initial_deviation': 0.02, 'biased': ('qkv', 'out'), "
        "'gated': True, 'norms_updates': True, 'rms': True, 'rotary': Rotary(base=10000.0, "
        "width=4, stretch=1.0, blend=())}",
        "10d85ab0",
    ),
]


@pytest.mark.parametrize(("config", "identity", "parameters"), RELEASED)
def test_a_model_keeps_the_keys_of_earlier_releases(config, identity, parameters, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = trace_jax.from_pretrained(tmp_path, fresh=True)
    params = model.state_dict.like["params"]
    shapes = [(name, leaf.shape) for name, leaf in trees.named_leaves(params).items()]
    owners = [owners_of(model.groups, kind, params) for kind in ("component", "layer")]
    assert model.identity == identity
    assert hashlib.sha256(json.dumps([shapes, owners]).encode()).hexdigest()[:8] == parameters
