"""Tiny models of transformers, each with options that are not its family's defaults."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers

import trace_jax

VOCABULARY = 61
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0}
_LLAMA_3 |= {"low_freq_factor": 0.5, "high_freq_factor": 2.0}
_SHARED = {"num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 9.0, "factor": 4.0, "beta_fast": 2}
_YARN |= {"original_max_position_embeddings": 24}
_WINDOW = {"sliding_window": 3}
_ONE_WINDOW = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SHARED | {"head_dim": 8, "pad_token_id": 51, "rms_norm_eps": 0.01}
_TWO_ROPES = {"full_attention": _YARN, "sliding_attention": {"rope_theta": 20.0}}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "experts_implementation": "eager"}
OPTIONS = {
    "gpt2": {
        "n_inner": 16,  # square, so that only the values show a missing transposition
        "scale_attn_by_inverse_layer_idx": True,
        "layer_norm_epsilon": 0.01,
    },
    "gpt_neox": {
        "rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 0.5},
        "layer_norm_eps": 0.01,
    },
    "llama": {
        "num_key_value_heads": 2,
        "head_dim": 6,
        "pad_token_id": 51,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": _LLAMA_3 | {"original_max_position_embeddings": 16},
    },
    "qwen2": {
        "num_key_value_heads": 1,
        "pad_token_id": 51,  # the first of IDS
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 20.0, "factor": 3.0},
    },
    "olmo2": {"num_key_value_heads": 2, "hidden_act": "gelu_pytorch_tanh"},
    "mistral": _SHARED | _WINDOW | {"head_dim": 8, "rope_parameters": _YARN},
    "gemma": _GEMMA | {"attention_bias": True},
    "gemma2": _GEMMA
    | _WINDOW
    | {"query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | _ONE_WINDOW
    | {"query_pre_attn_scalar": 50, "rope_parameters": _TWO_ROPES},
    "phi3": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 5,
        "original_max_position_embeddings": 9,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 20.0}
        | {"partial_rotary_factor": 0.75, "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 7]},
    },
    "olmo": _SHARED | {"clip_qkv": 1.0, "tie_word_embeddings": True},
    "olmo3": _SHARED | _ONE_WINDOW | {"head_dim": 8, "rope_parameters": _TWO_ROPES},
    "olmoe": _SHARED | _EXPERTS | {"clip_qkv": 1.0},
    "qwen3_moe": _SHARED
    | _EXPERTS
    | _WINDOW
    | {"use_sliding_window": True, "moe_intermediate_size": 16, "norm_topk_prob": True},
}
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 12))


def tiny(family, seed=0, **changes):
    """Biases and norms are random too, so that a swapped or dropped one shows."""
    options = _SIZES | copy.deepcopy(OPTIONS.get(family, {"num_key_value_heads": 2})) | changes
    if family == "gpt2":
        del options["intermediate_size"]
    config = transformers.AutoConfig.for_model(family, **options)
    network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    random = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data = 0.3 * torch.randn(weight.shape, generator=random) + is_scale
    return network.eval()


def opened(network, folder):
    network.save_pretrained(folder)
    model = trace_jax.from_pretrained(folder)
    return model, trace_jax.open_checkpoints(folder, model=model).load(0)


def edit(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in removed}
    (folder / "config.json").write_text(json.dumps(config | changes))


def next_token_loss(logits, ids):
    targets = torch.tensor(ids[:, 1:]).reshape(-1)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets)


def product_as_weights(network, loss, direction):
    """Overwrites `direction`, a network of the same kind, with the Hessian times its weights."""
    weights = list(network.parameters())
    gradient = torch.autograd.grad(loss, weights, create_graph=True)
    product = torch.autograd.grad(gradient, weights, [v.data for v in direction.parameters()])
    for weight, part in zip(direction.parameters(), product, strict=True):
        weight.data = part.contiguous()
    return direction


class _Block(torch.nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.ln_1, self.ln_2 = (torch.nn.LayerNorm(width, bias=False) for _ in range(2))
        self.attn = torch.nn.ModuleDict(
            {"c_attn": torch.nn.Linear(width, 3 * width), "c_proj": torch.nn.Linear(width, width)}
        )
        layers = torch.nn.Linear(width, 16), torch.nn.GELU(), torch.nn.Linear(16, width)
        self.mlp, self.fused = torch.nn.Sequential(*layers, torch.nn.Dropout(0.3)), fused
        self.register_buffer("mask", torch.ones(1, 1, 32, 32).tril())

    def forward(self, x):
        rows, length, width = x.shape
        parts = self.attn["c_attn"](self.ln_1(x)).split(width, dim=2)
        q, k, v = (part.view(rows, length, 2, -1).transpose(1, 2) for part in parts)
        if self.fused:
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) * k.size(-1) ** -0.5
            hidden = self.mask[:, :, :length, :length] == 0
            mixed = scores.masked_fill(hidden, float("-inf")).softmax(-1) @ v
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).contiguous().view(x.shape))
        return x + self.mlp(self.ln_2(x))


class SmallGPT(torch.nn.Module):
    """In the manner of nanoGPT: a tied head, masks as buffers, dropout, and a pair returned."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        parts = {"wte": torch.nn.Embedding(VOCABULARY, width), "wpe": torch.nn.Embedding(32, width)}
        blocks = torch.nn.ModuleList(_Block(width, fused) for fused in (True, False))
        self.transformer = torch.nn.ModuleDict(parts | {"h": blocks})
        self.lm_head = torch.nn.Linear(width, VOCABULARY, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, ids):
        positions = torch.arange(0, ids.size(1), dtype=torch.long, device=ids.device)
        x = self.transformer.wte(ids) + self.transformer.wpe(positions)
        for block in self.transformer.h:
            x = block(x)
        return self.lm_head(x), None


TEXT = ["The dogs don't bark.", "A cat (unfed) sleeps,\n  and dogs bark!", "Ünder the ☃ it sleeps"]


def save_tokenizer(folder, starts=False):
    """Byte-level, as GPT-2's is, and saved with the cutting and padding of some last call."""
    inner = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    inner.train_from_iterator(TEXT * 2, 275, special_tokens=["</s>", "<s>"], show_progress=False)
    if starts:
        template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        inner.post_processor = template
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()),
        eos_token="</s>",
        pad_token="</s>",
    )
    wrapped(TEXT, truncation=True, max_length=4, padding="max_length")
    wrapped.save_pretrained(folder)
    return wrapped
