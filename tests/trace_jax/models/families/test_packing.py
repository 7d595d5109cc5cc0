"""Sequences that share a row or a trunk get what transformers gives each of them alone."""

import jax
import numpy as np
import pytest
import torch
import transformers

from torch_models import IDS, opened, tiny
from trace_jax.batches.layout import Packed
from trace_jax.tracing.sites import visiting

# A sequence of 9, the longest that Phi-3 takes as short; a trunk of 4 and two branches; padding.
SEGMENTS = np.repeat([0, 1, -1], [9, 17, 2])
BRANCHES = np.repeat([0, 1, 2, 0], [13, 7, 6, 2])
POSITIONS = np.r_[0:9, 0:11, 4:10, 0, 0]
TOKENS = IDS.reshape(-1)[:28]
PACKED = Packed(TOKENS[None], POSITIONS[None], SEGMENTS[None], BRANCHES[None], np.arange(28))
SEQUENCES = np.r_[0:9], np.r_[9:20], np.r_[9:13, 20:26]
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


def logits_and_sites(network, ids):
    """For each layer: its attention, its heads' outputs, and what the feed-forward block adds."""
    sites, hooks = [], []
    for layer in network.model.layers:
        last = getattr(layer, "post_feedforward_layernorm", layer.mlp)
        hooks += [
            layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x: sites.append(x[0][0])),
            layer.self_attn.register_forward_hook(lambda _, x, y: sites.insert(-1, y[1][0])),
            last.register_forward_hook(lambda _, x, y: sites.append(y[0])),
        ]
    with torch.no_grad():
        logits = network(torch.tensor(ids[None])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, sites


@pytest.mark.parametrize(
    "family", ["mistral", "gemma2", "gemma3_text", "phi3", "olmo3", "qwen2", "qwen3_moe"]
)
def test_logits_and_sites_of_packed_branches(family, tmp_path):
    network = tiny(family, **(LATE_WINDOW if family == "qwen2" else {}))
    model, variables = opened(network, tmp_path)

    @jax.jit
    def ours(variables):
        def forward():
            return model.apply(variables, PACKED, None)[0]

        return visiting(forward, lambda kind, x, _: (x, x), [None] * 6)

    with jax.default_matmul_precision("highest"):
        logits, sites = jax.device_get(ours(variables))
    for cells in SEQUENCES:
        expected, theirs = logits_and_sites(network, TOKENS[cells])
        np.testing.assert_allclose(logits[cells], expected, atol=5e-5)
        for index, (found, site) in enumerate(zip(sites, theirs, strict=True)):
            is_attention = index % 3 == 0
            own = found[0][:, cells][:, :, cells] if is_attention else found.reshape(28, -1)[cells]
            np.testing.assert_allclose(own, site, atol=5e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_of_a_multimodal_gemma_3(tied, tmp_path):
    text = tiny("gemma3_text", tie_word_embeddings=tied)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    network = transformers.Gemma3ForConditionalGeneration(config).eval()
    network.model.language_model.load_state_dict(text.model.state_dict())
    model, variables = opened(network, tmp_path)
    with jax.default_matmul_precision("highest"):
        logits, _ = jax.jit(model.apply)(variables, IDS, None)
    np.testing.assert_allclose(logits, network(torch.tensor(IDS)).logits.detach(), atol=5e-5)
