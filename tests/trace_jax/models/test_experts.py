import jax
import numpy as np
import pytest
import scipy.special
import torch

import trace_jax
from torch_models import opened, tiny
from trace_jax.models.experts import Experts


def mixture(count, chosen, width=6, units=5):
    experts = Experts(units, "relu", False, experts=count, chosen=chosen, renormalised=False)
    random = np.random.default_rng(0)
    return experts, {
        name: {"kernel": random.normal(size=shapes["kernel"]).astype(np.float32)}
        for name, shapes in experts.shapes(width).items()
    }


def with_every_expert(weights, x, chosen):
    gate, up, down, router = (weights[name]["kernel"] for name in ("gate", "up", "down", "router"))
    shares = scipy.special.softmax(x @ router.T, axis=1)
    shares *= shares >= np.sort(shares)[:, [-chosen]]
    return np.einsum("ne,enu,eud->nd", shares, (x @ gate.mT).clip(0) * (x @ up.mT), down)


@pytest.mark.parametrize(("count", "chosen", "tokens"), [(4, 1, 12), (7, 3, 10), (8, 2, 1)])
def test_no_token_is_dropped_however_unevenly_the_router_picks(count, chosen, tokens):
    experts, weights = mixture(count, chosen)
    batches = np.random.default_rng(1).normal(size=(200, tokens, 6)).astype(np.float32)
    for index, batch in enumerate(batches):  # from all tokens alike to none
        batch[index % tokens :] = batch[-1]
    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.vmap(lambda x: experts(weights, x, None)))(batches)
    expected = [with_every_expert(weights, x, chosen) for x in batches]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_it_takes_about_twice_the_arithmetic_of_the_chosen_experts():
    experts = Experts(1024, "silu", False, experts=64, chosen=8, renormalised=False)
    shapes = experts.shapes(2048).items()
    weights = {
        name: {"kernel": jax.ShapeDtypeStruct(x["kernel"], np.float32)} for name, x in shapes
    }
    tokens = jax.ShapeDtypeStruct((512, 2048), np.float32)
    cost = jax.jit(lambda w, x: experts(w, x, None)).lower(weights, tokens).cost_analysis()
    assert 1 < cost["flops"] / (2 * 512 * 8 * 3 * 1024 * 2048) < 2.05


def test_a_modules_joined_experts_are_those_that_it_saves_apart(tmp_path):
    network = tiny("olmoe")
    model, apart = opened(network, tmp_path / "saved")
    (tmp_path / "own").mkdir()
    torch.save(network.state_dict(), tmp_path / "own" / "step_0.pt")
    joined = trace_jax.open_checkpoints(tmp_path / "own", model=model).load(0)
    jax.tree.map(np.testing.assert_array_equal, joined, apart)
