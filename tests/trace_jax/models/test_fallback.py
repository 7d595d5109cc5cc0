import sys

import jax
import numpy as np
import pytest
import torch
from jax.flatten_util import ravel_pytree

import trace_jax
from encoder_models import tiny_with
from torch_models import IDS, edit, next_token_loss, opened, product_as_weights
from trace_jax.models.huggingface import reads

OPT = {"ffn_dim": 24, "word_embed_proj_dim": 16, "num_hidden_layers": 1}
REAL = np.arange(12) < np.array([[12], [7], [9]])


def test_another_family_is_run_by_transformers_own_code(tmp_path):
    network, direction = (tiny_with("CausalLM", "opt", seed, **OPT) for seed in (0, 1))
    model, variables = opened(network, tmp_path / "weights")
    theirs = network(torch.tensor(IDS[:, :-1])).logits

    def read(other):
        other.save_pretrained(tmp_path / "other")
        return jax.tree.map(
            np.array, trace_jax.open_checkpoints(tmp_path / "other", model=model).load(0)
        )

    vector = read(direction)
    expected = read(product_as_weights(network, next_token_loss(theirs, IDS), direction))
    batch = trace_jax.Batch(IDS[:, :-1], IDS[:, 1:], np.full((3, 11), 1 / 33), None)

    @jax.jit
    def ours(variables, vector):
        product = trace_jax.hvp(lambda v: model.loss(v, batch)[0], variables, vector)
        return *model.apply(variables, batch.inputs, None), product

    with jax.default_matmul_precision("highest"):
        logits, hidden, found = ours(variables, vector)
    np.testing.assert_allclose(logits, theirs.detach(), atol=2e-5)
    found, expected = ravel_pytree(found)[0], ravel_pytree(expected)[0]
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
    assert list(hidden) == ["embedding", "layer_0"]
    assert "attention heads cannot be measured" in model.profile.description
    edit(tmp_path / "other", dropout=0.5, use_cache=False, activation_function="gelu")
    with pytest.raises(
        trace_jax.TraceError,
        match=r"model: activation_function is gelu there and relu in the model\.",
    ):
        trace_jax.open_checkpoints(tmp_path / "other", model=model).load(0)


@pytest.mark.parametrize(
    ("family", "padding", "rope"),
    [
        ("llama", None, {"rope_type": "dynamic", "factor": 2.0}),  # it branches on its positions
        # This one keeps what it computes, and a traced value must not outlive its call.
        (
            "phi3",
            3,
            {"rope_type": "longrope", "short_factor": [1.0, 2.0], "long_factor": [2.0, 3.0]},
        ),
    ],
)
def test_a_decoders_classifier_reads_each_texts_last_token(family, padding, rope, tmp_path):
    options = {"pad_token_id": padding, "num_labels": 3, "num_hidden_layers": 1}
    options |= {
        "rope_parameters": {"rope_theta": 50.0, **rope},
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    network = tiny_with("SequenceClassification", family, **options)
    model, variables = opened(network, tmp_path)
    assert (model.profile.objective, len(model.profile.classes)) == ("classes", 3)
    with jax.default_matmul_precision("highest"):
        inputs = {"input_ids": IDS, "attention_mask": REAL, "token_type_ids": IDS % 2}
        logits, _ = jax.jit(model.apply)(variables, inputs, None)
    alone = [network(torch.tensor(IDS[row, REAL[row]])[None]).logits for row in range(3)]
    np.testing.assert_allclose(logits, torch.cat(alone).detach(), atol=2e-5)


def test_the_profile_of_a_masked_model_needs_only_its_config(tmp_path):
    tiny_with("MaskedLM", "xlm-roberta").config.save_pretrained(tmp_path)
    assert (reads(tmp_path).objective, reads(tmp_path).context) == ("masked", 18)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"model_type": "ours"}, "neither trace-jax nor transformers"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "both an encoder and a decoder"),
    ],
)
def test_what_transformers_cannot_stand_in_for_is_refused(changes, message, tmp_path):
    tiny_with("CausalLM", "opt", **OPT).config.save_pretrained(tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(trace_jax.TraceError, match=message):
        trace_jax.from_pretrained(tmp_path)


def test_a_model_that_padding_changes_is_refused(tmp_path):
    tiny_with("MaskedLM", "fnet", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(trace_jax.TraceError, match="Padding after a text changes"):
        trace_jax.from_pretrained(tmp_path)


def test_without_pytorch_one_message_names_the_extra(tmp_path, monkeypatch):
    tiny_with("CausalLM", "opt", **OPT).config.save_pretrained(tmp_path)
    with pytest.raises(trace_jax.TraceError, match="cannot be trained here"):
        trace_jax.from_pretrained(tmp_path, fresh=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(trace_jax.TraceError, match=r"needs transformers.*trace-jax\[torch\]"):
        trace_jax.from_pretrained(tmp_path)
