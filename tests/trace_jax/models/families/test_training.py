import jax
import numpy as np
import optax
import pytest
import torch

import trace_jax
from helpers import curve, task_of
from torch_models import IDS, next_token_loss, tiny
from trace_experiments import freeze, train
from trace_jax import trees
from trace_jax.checkpoints.discover import numbered_folders
from trace_jax.checkpoints.read import read_tree


def test_it_trains_as_pytorch_does_and_a_fork_holds_one_layer_of_the_stack(tmp_path, undrawn):
    network, out = tiny("qwen2"), tmp_path / "run"
    network.save_pretrained(tmp_path / "start")
    model, task = trace_jax.from_pretrained(tmp_path / "start"), task_of(IDS[:, :-1], IDS[:, 1:])
    how = {"steps": 4, "checkpoint_every": 1, "signals": [], "stages": ["performance/loss<=4.1"]}
    with jax.default_matmul_precision("highest"):
        train(model, task, out, optimiser=optax.sgd(0.1), state_every=1, **how)
        freeze(model, task, out, optimiser=optax.sgd(0.1), at=[1], frozen=["layer_1"], replicates=1)
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    for step in range(5):
        loss = next_token_loss(network(torch.tensor(IDS[:, :-1])).logits, IDS)
        assert curve(out)[step] == pytest.approx(loss.item(), rel=1e-4)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    (fork,) = out.glob("forks/**/*layer_1*/states")
    ended = read_tree(numbered_folders(fork)[4])["variables"]["params"]["layers"]
    began = trace_jax.open_checkpoints(out / "checkpoints", model=model).load(1)["params"]["layers"]
    for name, leaf in trees.named_leaves(began).items():
        moved = trees.named_leaves(ended)[name] != leaf
        assert (moved[0].any(), moved[1].any()) == (True, False), name

    network.save_pretrained(tmp_path / "start")
    with pytest.raises(trace_jax.TraceError, match="another start"):
        train(model, task, out, optimiser=optax.sgd(0.1), state_every=1, **how)


@pytest.mark.parametrize(("family", "more"), [("gpt2", {"n_inner": 64}), ("gemma", {})])
def test_fresh_weights_are_drawn_as_transformers_draws_them(family, more, tmp_path):
    config = tiny(family, hidden_size=64, **more).config
    type(tiny(family))(config).save_pretrained(tmp_path)
    theirs = trace_jax.from_pretrained(tmp_path).init(None)
    ours = jax.jit(trace_jax.from_pretrained(tmp_path, fresh=True).init)(jax.random.key(0))
    sizes = [[np.sqrt(np.mean(x**2)) for x in jax.tree.leaves(tree)] for tree in (ours, theirs)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1)
