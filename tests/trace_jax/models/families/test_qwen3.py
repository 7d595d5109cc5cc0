"""Qwen3 against transformers. The tests of every family also hold its curvature and its names."""

import jax
import numpy as np
import pytest
import torch

import trace_jax
from torch_models import IDS, opened, tiny
from trace_jax.models.parts import owners_of
from trace_jax.tracing.sites import sites_in, visiting

INPUTS = IDS[:, :-1]
BATCH = trace_jax.Batch(INPUTS, IDS[:, 1:], np.ones((3, 11), np.float32), None)
# The width is 16, and there are 4 heads.
TIED = {"head_dim": 6, "tie_word_embeddings": True, "rms_norm_eps": 0.01, "mlp_bias": True}
UNTIED = {"head_dim": 2, "num_key_value_heads": 4, "attention_bias": True}
UNTIED |= {"rope_parameters": {"rope_type": "linear", "rope_theta": 20.0, "factor": 3.0}}


@pytest.mark.parametrize("options", [TIED, UNTIED], ids=["tied", "untied"])
def test_its_logits_states_loss_and_sites_are_those_of_transformers(options, tmp_path):
    network, seen = tiny("qwen3", **options), {"states": [], "sites": []}
    model, variables = opened(network, tmp_path)
    loss = network(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.item()
    network.model.embed_tokens.register_forward_hook(lambda _, x, y: seen["states"].append(y))
    for layer in network.model.layers:
        layer.register_forward_hook(lambda _, x, y: seen["states"].append(y))
        # The module returns its attention after the heads' outputs are seen, and ours is first.
        layer.self_attn.register_forward_hook(lambda _, x, y: seen["sites"].insert(-1, y[1]))
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x: seen["sites"].append(x[0]))
        layer.mlp.register_forward_hook(lambda _, x, y: seen["sites"].append(y))
    with torch.no_grad():
        expected = network(torch.tensor(INPUTS)).logits

    def forward():
        return model.apply(variables, INPUTS, None)

    @jax.jit
    def ours():
        return visiting(forward, lambda kind, x, _: (x, x), [None] * 6), model.loss(
            variables, BATCH
        )

    with jax.default_matmul_precision("highest"):
        ((logits, hidden), sites), (total, weight) = ours()
    np.testing.assert_allclose(logits, expected, atol=2e-5)
    assert total / weight == pytest.approx(loss, rel=1e-5)
    assert list(hidden) == ["embedding", "layer_0", "layer_1"]
    assert [site.kind for site in sites_in(forward)] == ["attention", "heads", "feed_forward"] * 2
    assert sites[1].shape == (3, 11, 4, options["head_dim"])
    pairs = zip([*hidden.values(), *sites], [*seen["states"], *seen["sites"]], strict=True)
    for found, theirs in pairs:
        np.testing.assert_allclose(found.reshape(theirs.shape), theirs, atol=2e-5)
    assert ("head" in variables["params"]) == (options is UNTIED)


def test_the_scales_that_heads_share_are_norms_and_in_no_head(tmp_path):
    model, variables = opened(tiny("qwen3", **TIED), tmp_path)
    for name in ("query", "key"):
        leaf = f"layers/attention/{name}_norm/scale"
        assert owners_of(model.groups, "component", variables["params"])[f"{leaf}@1"] == "norm"
        assert owners_of(model.groups, "head", variables["params"])[leaf] == "other"
