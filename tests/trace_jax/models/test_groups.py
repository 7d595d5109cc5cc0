import pytest

from trace_jax import Model, TraceError
from trace_jax.models.groups import guess_layers, leaves_of_layer, owners_of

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
