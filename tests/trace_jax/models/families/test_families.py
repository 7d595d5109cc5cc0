import contextlib
import json

import jax
import numpy as np
import pytest
import torch
import transformers
from jax.flatten_util import ravel_pytree

import trace_jax
from torch_models import (
    IDS,
    edit,
    next_token_loss,
    opened,
    product_as_weights,
    save_tokenizer,
    tiny,
)
from trace_jax import trees
from trace_jax.models import decoder, layers
from trace_jax.models.families import FAMILIES, NotBuiltIn, architecture_of
from trace_jax.models.huggingface import model_of
from trace_jax.models.parts import owners_of

BATCH = trace_jax.Batch(IDS[:, :-1], IDS[:, 1:], np.ones((3, 11), np.float32), None)
# The encoders and the multimodal Gemma 3 have tests of their own.
DECODERS = [family for family in FAMILIES if family not in ("bert", "roberta", "gemma3")]


def their_logits(network, ids=BATCH.inputs, **more):
    return network(torch.tensor(ids), **more).logits


@pytest.mark.parametrize("family", DECODERS)
def test_logits_and_hessian_products_are_pytorchs(family, tmp_path, monkeypatch):
    if family in ("gpt2", "llama", "gemma2"):  # as if large; 61 words need a padded last tile
        monkeypatch.setattr(decoder, "MOST_KEPT", 0)
        monkeypatch.setattr(layers, "MOST_LOGITS", 0)
        monkeypatch.setattr(layers, "VOCABULARY_TILE_LOGITS", 600)
    network, direction = tiny(family), tiny(family, seed=1)
    model, variables = opened(network, tmp_path / "weights")
    _, vector = opened(direction, tmp_path / "vector")
    theirs = their_logits(network)
    product = product_as_weights(network, next_token_loss(theirs, IDS), direction)
    _, expected = opened(product, tmp_path / "product")

    @jax.jit
    def ours(variables, vector):
        product = trace_jax.hvp(lambda v: model.loss(v, BATCH)[0] / 33, variables, vector)
        return model.apply(variables, BATCH.inputs, None)[0], product

    with jax.default_matmul_precision("highest"):
        logits, found = ours(variables, vector)
    np.testing.assert_allclose(logits, theirs.detach(), atol=2e-5)
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    for name, leaf in trees.named_leaves(expected).items():
        np.testing.assert_allclose(trees.named_leaves(found)[name], leaf, atol=2e-5 * largest)
    assert trees.count(variables) == network.num_parameters()
    names = [model.state_dict.aliases.get(name, name) for name, _ in network.named_parameters()]
    assert list(model.state_dict.parameters) == names
    apart = model.state_dict.take_apart(variables)
    for name, weight in zip(names, network.parameters(), strict=True):
        np.testing.assert_array_equal(apart[name], weight.detach())


@pytest.mark.parametrize(
    ("family", "options", "old"),
    [
        (
            "gpt_neox",
            {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "relu"},
            {"rotary_pct": 0.5, "rotary_emb_base": 30, "rope_scaling": None},
        ),
        (
            "gpt_neox",
            {"rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 0.0}},
            {"rotary_pct": 0},
        ),
        ("qwen2", {}, {"rope_theta": 20, "rope_scaling": {"type": "linear", "factor": 3}}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}, {"n_ctx": 32}),
    ],
)
def test_a_config_of_transformers_4_and_left_padding(family, options, old, tmp_path):
    network = tiny(family, **options)
    network.save_pretrained(tmp_path)
    edit(tmp_path, "rope_parameters", **old)
    model, real = trace_jax.from_pretrained(tmp_path), np.arange(11) >= np.arange(3)[:, None]
    with jax.default_matmul_precision("highest"):
        inputs = {"input_ids": BATCH.inputs, "attention_mask": real}
        logits, _ = jax.jit(model.apply)(model.init(jax.random.key(0)), inputs, None)
    for row in range(3):
        alone = their_logits(network, BATCH.inputs[row : row + 1, row:])[0]
        np.testing.assert_allclose(logits[row, row:], alone.detach(), atol=5e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "falcon"}, "model_type is 'falcon'"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "'chunked_attention' in layer_"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic' is not impl"),
        ({"rope_parameters": {"mrope_section": [1]}}, "rope_parameters.mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"hidden_act": "xielu"}, "'xielu' is not implemented"),
        ({"is_causal": False}, "is_causal = False is not implemented"),
        ({"quantization_config": {"bits": 4}}, "--ignore_options=quantization_config"),
        ({"hidden_size": "16"}, "hidden_size is '16'"),
        ({"vocab_size": None}, "lacks vocab_size"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(changes, message):
    config = tiny("qwen2").config.to_dict() | changes
    with pytest.raises(trace_jax.TraceError, match=message) as refusal:
        architecture_of(config, (), "here")
    is_final = changes.keys() & {"quantization_config", "hidden_size", "vocab_size"}
    assert isinstance(refusal.value, NotBuiltIn) != bool(is_final)
    if "is_causal" in changes:
        architecture_of(config, ["is_causal"], "here")


@pytest.mark.parametrize("family", DECODERS)
def test_a_key_is_passed_over_only_if_transformers_logits_do_not_depend_on_it(family, tmp_path):
    network = tiny(family)
    model, _ = opened(network, tmp_path)
    written, expected = json.loads((tmp_path / "config.json").read_text()), their_logits(network)
    unread = {"n_special": 0, "predict_special_tokens": True, "loss_type": "ForCausalLMLoss"}
    edit(tmp_path, **unread, notes={"by": "me"})
    assert trace_jax.from_pretrained(tmp_path).identity == model.identity
    changes = {name: not value for name, value in written.items() if isinstance(value, bool)}
    changes |= {"is_causal": False, "hidden_size": 32, "original_max_position_embeddings": 8}
    for name, value in (changes | {"head_dim": 2, "max_position_embeddings": 16}).items():
        (tmp_path / "config.json").write_text(json.dumps(written | {name: value}))
        try:
            is_passed_over = trace_jax.from_pretrained(tmp_path).identity == model.identity
        except trace_jax.TraceError:
            is_passed_over = False
        if is_passed_over:
            changed = type(network).from_pretrained(tmp_path, attn_implementation="eager")
            np.testing.assert_allclose(their_logits(changed).detach(), expected.detach(), atol=1e-5)


def with_one_doubled(options):
    for name, x in options.items():
        if isinstance(x, dict):
            yield from (options | {name: inner} for inner in with_one_doubled(x))
        elif not isinstance(x, str):
            yield options | {name: (2 * np.array(x)).tolist()}


@pytest.mark.parametrize("family", DECODERS)
def test_every_option_that_a_family_reads_is_in_its_identity(family):
    config = tiny(family).config.to_dict()
    plain = architecture_of(config, (), "here")
    changes = [{name: not x} for name, x in config.items() if isinstance(x, bool)]
    changes += [{name: 2 * x or 0.5} for name, x in config.items() if type(x) in (int, float)]
    rope = config.get("rope_parameters") or {}
    changes += [{"rope_parameters": doubled} for doubled in with_one_doubled(rope)]
    others = []
    for change in changes:
        with contextlib.suppress(trace_jax.TraceError):
            others.append(architecture_of(config | change, (), "here"))
    identities = [model_of(other).identity for other in others if other != plain]
    assert len(identities) >= 8
    assert model_of(plain).identity not in identities


def test_a_checkpoint_of_another_model_is_refused_by_what_differs(tmp_path):
    tiny("gpt_neox").config.save_pretrained(tmp_path)
    check = trace_jax.from_pretrained(tmp_path).state_dict.check_config
    config = tiny("gpt_neox").config.to_dict()
    check(config | {"hidden_dropout": 0.3, "max_position_embeddings": 64}, "step 1")
    with pytest.raises(trace_jax.TraceError, match=r"epsilon is 0\.5 there and 0\.01 in"):
        check(config | {"layer_norm_eps": 0.5}, "step 1")
    with pytest.raises(trace_jax.TraceError, match="parallel is not set there and True in"):
        check(config | {"use_parallel_residual": False}, "step 1")


@pytest.mark.parametrize(("built_with", "start_is_kept"), [(None, True), (None, False), (0, False)])
def test_curvature_is_that_of_the_module_that_a_trainer_trained(
    built_with, start_is_kept, tmp_path
):
    def built(seed=0):
        return tiny("llama", seed, pad_token_id=built_with, tie_word_embeddings=False)

    network, direction, ids = built(), built(1), np.where(IDS < 20, 0, IDS)
    if built_with is not None:
        network.model.embed_tokens.weight.data[built_with] = 0  # as transformers draws it
    if start_is_kept:
        network.save_pretrained(tmp_path / "run" / "checkpoint-0")
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, save_steps=1, report_to=[], use_cpu=True
    )
    rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    transformers.Trainer(network, arguments, train_dataset=rows, processing_class=tokenizer).train()
    assert (network.config.pad_token_id, network.model.embed_tokens.padding_idx) == (0, built_with)
    model = trace_jax.from_pretrained(tmp_path / "run")
    trajectory = trace_jax.open_checkpoints(tmp_path / "run", model=model)
    *_, variables = map(trajectory.load, trajectory.steps)
    _, vector = opened(direction, tmp_path / "vector")
    loss = next_token_loss(their_logits(network, ids[:, :-1]), ids)
    _, expected = opened(product_as_weights(network, loss, direction), tmp_path / "product")
    batch = BATCH._replace(inputs=ids[:, :-1], targets=ids[:, 1:])
    product = jax.jit(lambda w, v: trace_jax.hvp(lambda x: model.loss(x, batch)[0] / 33, w, v))
    with jax.default_matmul_precision("highest"):
        found, expected = (ravel_pytree(x)[0] for x in (product(variables, vector), expected))
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    # Results are kept under the name that the last config alone gives.
    assert model.identity == opened(network, tmp_path / "alone")[0].identity


def test_a_declared_head_is_the_one_that_pytorch_numbers_so(tmp_path):
    network = tiny("gpt_neox")
    attention = network.gpt_neox.layers[1].attention
    for weight in (attention.query_key_value.weight, attention.query_key_value.bias):
        weight.data[24:36] = 0
    attention.dense.weight.data[:, 8:12] = 0
    model, variables = opened(network, tmp_path)
    leaves, owners = variables["params"], owners_of(model.groups, "head", variables["params"])
    zeros = {
        f"{name}@1,2": np.count_nonzero(leaf == 0) == leaf[1, 2].size and not leaf[1, 2].any()
        for name, leaf in trees.named_leaves(leaves).items()
        if not leaf.all()
    }
    assert zeros == {piece: True for piece, owner in owners.items() if owner == "L1H2"}
    assert len(zeros) == 7
