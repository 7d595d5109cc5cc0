import json

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import trace_jax
from helpers import X, digests, linen, nnx_network, task_of
from trace_analysis import open_run
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.weights import read_state, state_steps
from trace_experiments import freeze, train
from trace_jax import TraceError, trees
from trace_jax.batches import sampling
from trace_jax.checkpoints.read import stamp

pytestmark = pytest.mark.usefixtures("undrawn")
TASK, SGD = task_of(X, (X[:, 0] > 2).astype(int)), optax.sgd(0.1)
HOW = {"optimiser": SGD, "signals": [], "stages": ["performance/loss<=99"]}


def trained(out, model, steps=4, batch_size=4):
    return train(model, TASK, out, steps, batch_size=batch_size, checkpoint_every=1, **HOW)


def forked(out, model, *parts):
    return freeze(model, TASK, out, optimiser=SGD, at=[0], frozen=parts, replicates=1)


def moved_statistics(out, part):
    """By name, which entries of each differ from the start."""
    start = trees.named_leaves(trace_jax.open_checkpoints(out / "checkpoints").load(0))
    fork = RunFolder(out).fork(part, 0)
    state = read_state(fork, state_steps(fork)[-1])
    assert state["step"] > 0
    found = {name: state.get(f"variables/{name}", x) != x for name, x in start.items()}
    return {name: x for name, x in found.items() if x.any() and not name.startswith("params")}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.SpectralNorm(nn.Dense(3, name="dense"), name="sn")(x, update_stats=train)
        calls = self.variable("counters", "calls", np.zeros, (), np.float32)
        if train:
            calls.value += 1
        return nn.BatchNorm(not train, use_scale=False, use_bias=False, name="norm")(x), None


class Blocks(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for name in ("a", "b"):
            x, _ = Block(name=name)(x, train)
        return nn.Dense(2, name="head")(x)


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        axes = dict.fromkeys(("params", "batch_stats", "counters"), 0)
        how = {"split_rngs": {"params": True}, "in_axes": nn.broadcast, "length": 2}
        x, _ = nn.scan(Block, variable_axes=axes, **how)(name="blocks")(x, train)
        return nn.Dense(2, name="head")(x)


def wrapped(module, **options):
    modes = {"eval_kwargs": {"train": False}, "train_kwargs": {"train": True}}
    return trace_jax.from_linen(module, X, **modes, **options)


def test_every_collection_of_a_frozen_linen_layer_stops_and_no_other(tmp_path):
    trained(tmp_path, model := wrapped(Blocks()))
    forked(tmp_path, model, "a", "head")
    every = moved_statistics(tmp_path, "head").keys()
    assert {"batch_stats/a/norm/mean", "counters/a/calls"} < every
    assert moved_statistics(tmp_path, "a").keys() == {name for name in every if "/b/" in name}


def test_a_fork_that_freezes_nothing_has_its_twins_statistics_to_the_bit(tmp_path):
    trained(tmp_path, model := linen())
    forked(tmp_path, model, "none")
    (fork,), (twin,) = RunFolder(tmp_path).forks(), RunFolder(tmp_path).twins()
    assert moved_statistics(tmp_path, "none") and digests(fork.states) == digests(twin.states)


def test_a_frozen_nnx_layers_statistics_stop(tmp_path):
    trained(tmp_path, model := trace_jax.from_nnx(nnx_network()[1]))
    forked(tmp_path, model, "layers/0", "layers/1")
    assert [len(moved_statistics(tmp_path, f"layers/{n}")) for n in (0, 1)] == [0, 2]


def test_one_layer_of_a_stack_stops_alone(tmp_path):
    layers = {"first": ["blocks@0"], "second": ["blocks@1"], "head": ["head"]}
    trained(tmp_path, model := wrapped(Stacked(), groups={"layer": layers}))
    forked(tmp_path, model, "first")
    moved = moved_statistics(tmp_path, "first")
    assert "batch_stats/blocks/norm/mean" in moved
    assert {(x[0].any(), x[1].any()) for x in moved.values()} == {(False, True)}


def as_an_earlier_release_left_it(folder, setting):
    manifest = json.loads((folder / "run.json").read_text())
    manifest["config"].pop(setting, None)
    (folder / "run.json").write_text(json.dumps(manifest))


def test_only_earlier_forks_whose_statistics_kept_moving_are_set_aside(tmp_path):
    trained(tmp_path, model := linen(dropout=0.0))
    forked(tmp_path, model, "norm", "inner")
    for fork in RunFolder(tmp_path).forks():
        as_an_earlier_release_left_it(fork.path, "frozen_statistics")
    assert "the forks inner@0, norm@0, and let any" in open_run(tmp_path).findings.cautions[-1]
    before = stamp(tmp_path / "forks" / "inner@0" / "states")
    with pytest.warns(UserWarning, match="In the forks norm@0, an earlier release"):
        run = forked(tmp_path, model, "inner")
    assert [fork.layer for fork in run.findings.plasticity.forks] == ["inner"]
    run = forked(tmp_path, model, "norm", "inner")
    assert [fork.layer for fork in run.findings.plasticity.forks] == ["inner", "norm"]
    assert not moved_statistics(tmp_path, "norm")
    assert stamp(tmp_path / "forks" / "inner@0" / "states") == before
    assert not any("running statistics" in text for text in run.findings.cautions)


def test_a_batch_too_large_for_one_piece_has_the_statistics_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "TRAINING_CHUNK_TOKENS", 6)
    trained(tmp_path, model := linen(dropout=0.0), steps=1, batch_size=16)
    found = trace_jax.open_checkpoints(tmp_path / "checkpoints").load(1)["batch_stats"]["norm"]
    wanted = {"mean": 0.5 * X.mean(0), "var": 0.5 + 0.5 * X.var(0)}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), found, wanted)
    as_an_earlier_release_left_it(tmp_path, "batch_statistics")
    with pytest.raises(TraceError, match="over pieces of each batch"):
        trained(tmp_path, model, steps=2, batch_size=16)


class Scaled(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2, name="head")(x) * self.variable("constants", "scale", np.ones, 2).value


def test_a_constant_is_not_taken_for_statistics_that_kept_moving(tmp_path):
    trained(tmp_path, model := wrapped(Scaled()))
    assert not any(
        "earlier release" in x for x in forked(tmp_path, model, "head").findings.cautions
    )
