import jax
import numpy as np
import pytest

from helpers import small_model, small_task
from trace_jax import Model, TraceError, trees
from trace_jax.models.parts import (
    entries_of,
    guess_layers,
    leaves_of_layer,
    owners_of,
    part_named,
    parts_of,
)
from trace_jax.tracing.sites import visiting

GPT2 = [
    "wte/weight",
    "wpe/weight",
    "h/0/ln_1/bias",
    "h/0/attn/c_attn/bias",
    "h/10/mlp/c_fc/bias",
    "ln_f/bias",
]
LAYERS = ["wte", "wpe", "h/0", "h/0", "h/10", "ln_f"]


@pytest.mark.parametrize("root", ["", "transformer/", "Model_0/transformer/"])
@pytest.mark.parametrize("separator", "/.")
def test_gpt2s_embeddings_and_last_norm_are_layers_of_their_own(root, separator):
    leaves, layers = (
        [f"{root}{n}".replace("/", separator) for n in names] for names in (GPT2, LAYERS)
    )
    assert list(guess_layers(leaves).values()) == layers
    assert guess_layers([*leaves, "lm_head/weight"])["lm_head/weight"] == "lm_head"


def test_declared_groups_take_paths_and_patterns():
    params = dict.fromkeys(GPT2, 0)
    groups = {"layer": {"input": ["w?e"], "first": ["h/0"]}}
    owners = owners_of(groups, "layer", params)
    assert [owners[leaf] for leaf in GPT2] == ["input", "input", "first", "first", "other", "other"]
    assert owners_of(groups, "component", params)["ln_f/bias"] == "norm"
    for wrong, remedy in (
        ({"layer": {"a": ["h"], "b": ["h/0"]}}, "Put it in one"),
        ({"layer": {"a": ["h/1"]}}, "Unknown parameter path"),
        ({"layer": {"a": "wte"}}, "a list of parameter paths"),
        ({"layers": {}}, "Did you mean 'layer'"),
    ):
        with pytest.raises(TraceError, match=remedy):
            owners_of(Model(None, groups=wrong).groups, "layer", params)


def test_a_layer_can_still_be_named_as_the_first_release_guessed_it():
    params = {"transformer": dict.fromkeys(GPT2, 0)}
    expected = {f"transformer/{leaf}" for leaf in GPT2 if not leaf.startswith("h/")}
    assert leaves_of_layer({}, params, "transformer") == expected


def test_a_head_of_the_transformer_is_the_weights_that_move_it_alone():
    model, variables = small_model(small_task(), layers=2, width=12, heads=3)
    params, ids = variables["params"], np.arange(10).reshape(2, 5)

    def marked(params):
        def forward():
            return model.apply({"params": params}, ids, None)

        (logits, _), values = visiting(forward, lambda kind, x, _: (x, x), [None] * 6)
        return logits, values[3].swapaxes(0, 1), np.moveaxis(values[4], 2, 0)

    inside = entries_of(part_named(model.groups, params, "L1H1"), params)
    assert sum(x.sum() for x in jax.tree.leaves(inside)) == 4 * 12 * 4 + 3 * 4
    zeroed = jax.tree.map(lambda w, mask: np.where(mask, 0, w), params, inside)
    for old, new in zip(marked(params)[1:], marked(zeroed)[1:], strict=True):
        assert [np.allclose(a, b) for a, b in zip(old, new, strict=True)] == [True, False, True]
    # Its rows of the projection are gone, so what it computes no longer matters.
    zeroed["layer_1"]["attention"]["qkv"] = params["layer_1"]["attention"]["qkv"]
    silent = jax.tree.map(lambda w, mask: np.where(mask, 0, w), params, inside)
    np.testing.assert_allclose(marked(zeroed)[0], marked(silent)[0], atol=1e-6)


def test_parts_are_found_by_any_name_and_can_be_joined():
    model, variables = small_model(small_task(), layers=2)

    def leaves(name):
        found = entries_of(part_named(model.groups, variables["params"], name), variables["params"])
        return {leaf.rpartition("/")[0] for leaf, x in trees.named_leaves(found).items() if x.any()}

    assert leaves("feed_forward_1") == {"layer_1/feed_forward/up", "layer_1/feed_forward/down"}
    assert leaves("attention") == leaves("attention_0+L1H0") > leaves("attention_0")
    with pytest.raises(TraceError, match="Did you mean 'L1H1'"):
        leaves("L0H0+L1H11")


@pytest.mark.parametrize("pattern", ["w@:,2:5", "w@3", "w@0,0,0", "w@2:2", "v@0", "w@0:2 *@1,3"])
def test_a_head_outside_its_array_or_over_itself_is_refused(pattern):
    with pytest.raises(TraceError, match="L0H0"):
        parts_of({"head": {"L0H0": pattern.split()}}, "head", {"w": np.ones((3, 4))})
