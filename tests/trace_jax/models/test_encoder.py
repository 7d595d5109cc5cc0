import jax
import numpy as np
import pytest
import torch
from jax.flatten_util import ravel_pytree
from safetensors.torch import save_file

import trace_jax
from encoder_models import tiny_with
from torch_models import IDS, edit, opened, product_as_weights
from trace_jax import trees
from trace_jax.models import layers
from trace_jax.models.huggingface import reads

REAL = np.arange(12) < np.array([[12], [7], [9]])
TYPES = (np.arange(12) >= np.array([[5], [3], [12]])).astype(int)
NAMES = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification"])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_logits_and_hessian_products_are_pytorchs(family, head, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "MOST_LOGITS", 0)  # the bias must follow its tile
    monkeypatch.setattr(layers, "VOCABULARY_TILE_LOGITS", 600)
    network, direction = (
        tiny_with(head, family, seed, hidden_act="silu", pad_token_id=2, **NAMES) for seed in (0, 1)
    )
    ids = np.where(REAL, IDS, 2)
    ids[0, 4] = 2  # RoBERTa does not count a pad token, even one that is read
    inputs = {"input_ids": ids, "attention_mask": REAL.astype(int), "token_type_ids": TYPES}
    is_masked = head == "MaskedLM"
    weights = REAL & (IDS % 3 == 0) if is_masked else np.ones(3, bool)
    targets = IDS[::-1] if is_masked else np.array([2, 0, 1])
    labels = torch.tensor(np.where(weights, targets, -100))
    model, variables = opened(network, tmp_path / "weights")
    _, vector = opened(direction, tmp_path / "vector")
    tensors = {name: torch.tensor(x) for name, x in inputs.items()}
    theirs = network(**tensors, labels=labels, output_hidden_states=True)
    _, expected = opened(product_as_weights(network, theirs.loss, direction), tmp_path / "product")
    batch = trace_jax.Batch(inputs, targets, weights / weights.sum(), None)

    @jax.jit
    def ours(variables, vector):
        product = trace_jax.hvp(lambda v: model.loss(v, batch)[0], variables, vector)
        return *model.apply(variables, inputs, None), product

    with jax.default_matmul_precision("highest"):
        logits, hidden, found = ours(variables, vector)
    kept = REAL if is_masked else weights
    np.testing.assert_allclose(logits[kept], theirs.logits.detach()[kept], atol=2e-5)
    for state, their_state in zip(hidden.values(), theirs.hidden_states, strict=True):
        np.testing.assert_allclose(state[REAL], their_state.detach()[REAL], atol=2e-5)
    found, expected = ravel_pytree(found)[0], ravel_pytree(expected)[0]
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
    assert list(model.state_dict.parameters) == [name for name, _ in network.named_parameters()]
    assert model.profile == reads(tmp_path / "weights")
    assert (model.profile.objective, model.profile.context, model.profile.classes) == (
        "masked" if is_masked else "classes",
        20 if family == "bert" else 17,
        () if is_masked else ("no", "maybe", "yes"),
    )


def test_a_pretraining_checkpoint_with_tensorflows_names_is_read(tmp_path):
    network = tiny_with("PreTraining", "bert")
    model, variables = opened(network, tmp_path)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for name, x in network.state_dict().items()
    }
    old["bert.embeddings.position_ids"] = torch.arange(20)[None]
    save_file(old, tmp_path / "model.safetensors")
    assert trees.digest(model.init(None)) == trees.digest(variables)
    with jax.default_matmul_precision("highest"):
        logits, _ = jax.jit(model.apply)(variables, IDS, None)
    theirs = network(torch.tensor(IDS)).prediction_logits
    np.testing.assert_allclose(logits, theirs.detach(), atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "it is a BertForTokenClassification"),
        ({"architectures": ["BertModel"]}, "has no head"),
        ({"id2label": {"0": "score"}}, "head is for regression"),
        ({"problem_type": "multi_label_classification"}, "head is for multi_label"),
    ],
)
def test_a_head_with_another_loss_is_refused(changes, message, tmp_path):
    tiny_with("SequenceClassification", "bert").save_pretrained(tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(trace_jax.TraceError, match=message):
        trace_jax.from_pretrained(tmp_path)
