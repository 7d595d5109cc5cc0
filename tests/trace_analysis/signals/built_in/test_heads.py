import dataclasses

import jax
import numpy as np
import pytest
import torch

import circuits
import trace_jax
from helpers import measured, small_model, task_of
from torch_models import IDS, tiny
from trace_analysis import Unavailable
from trace_analysis.replay.meter import Meter
from trace_analysis.selection import select
from trace_analysis.signals.checking import checked_study
from trace_data import Task, alchemy_task, generate_episodes
from trace_data.token_ids import next_token_split
from trace_jax.tracing.sites import visiting


def by_head(rows, metric, field="value"):
    found = {row.label: getattr(row, field) for row in rows.values() if row.metric == metric}
    assert found
    return found


def test_a_hand_built_circuit_has_its_known_scores_and_costs():
    task = circuits.task()
    rows, _ = measured(circuits.model(), task, circuits.weights(), "heads")
    induction, previous = by_head(rows, "induction"), by_head(rows, "previous_token")
    # The first token is its own previous one, and the start token is in no block.
    assert (induction.pop("L1H2"), previous.pop("L0H1")) == pytest.approx((1, 1), abs=1e-3)
    assert max(induction.values()) < 0.5, "a head that looks a fixed way back is no induction head"
    even = np.mean(1 / np.arange(2, circuits.LENGTH + 1))
    assert (
        previous["L0H0"] == pytest.approx(even) == by_head(rows, "uniform(previous_token)")["L0H0"]
    )
    entropy = by_head(rows, "entropy")
    assert entropy["L0H0"] == pytest.approx(np.log(np.arange(1, circuits.LENGTH + 1)).mean())
    assert entropy["L0H1"] < 1e-3
    costs, blocks = by_head(rows, "ablation"), by_head(rows, "block_ablation")
    assert {head for head, cost in costs.items() if cost} == {"L0H1", "L1H2"}
    assert blocks == {"attention_0": costs["L0H1"], "attention_1": costs["L1H2"]}
    assert costs["L1H2"] > 10 * by_head(rows, "ablation", "stderr")["L1H2"] > 0


@pytest.mark.parametrize("family", ["gpt_neox", "llama"])
def test_scores_and_ablations_are_those_of_transformers_with_hooks(family, tmp_path):
    network = tiny(family)
    network.save_pretrained(tmp_path)
    model, ids = trace_jax.from_pretrained(tmp_path), np.where(np.tri(3, 12, 7), IDS, -1)
    task = Task(dict.fromkeys(("train", "val"), next_token_split(ids)))
    rows, _ = measured(model, task, model.init(None), "heads", heads__repeats=2)
    inputs, targets = torch.tensor(IDS[:, :-1]), torch.tensor(ids[:, 1:])
    real = targets >= 0

    def loss(module=None, columns=slice(None)):
        def averaged(x):
            x = x.clone()
            x[..., columns] = x[real].mean(0)[columns]
            return x

        hook = None
        if isinstance(module, torch.nn.Linear):
            hook = module.register_forward_pre_hook(lambda _, x: averaged(x[0]))
        elif module is not None:
            hook = module.register_forward_hook(lambda _, x, y: averaged(y))
        found = torch.nn.functional.cross_entropy(network(inputs).logits[real], targets[real])
        hook and hook.remove()
        return found.item()

    layer = network.base_model.layers[1]
    out = layer.attention.dense if family == "gpt_neox" else layer.self_attn.o_proj
    size, blocks = out.in_features // 4, by_head(rows, "block_ablation")
    ours = by_head(rows, "ablation")["L1H2"], blocks["attention_1"], blocks["feed_forward_1"]
    theirs = loss(out, slice(2 * size, 3 * size)), loss(out), loss(layer.mlp)
    assert ours == pytest.approx(np.subtract(theirs, loss()), abs=1e-5)
    shares = torch.cat(network(inputs, output_attentions=True).attentions, 1).detach()
    previous = shares.diagonal(-1, 2, 3).transpose(1, 2)[real[:, 1:]].mean(0)
    assert list(by_head(rows, "previous_token").values()) == pytest.approx(previous, abs=1e-5)


def test_alchemy_queries_that_share_a_support_are_scored_as_if_alone():
    train, val = generate_episodes("withheld")
    val = dataclasses.replace(val, **{name: x[:3] for name, x in vars(val).items()})
    task = alchemy_task(train, val, encoding="stones")
    model, variables = small_model(task)
    rows, _ = measured(model, task, variables, "heads", heads__ablate=False)
    inputs = task.splits["val"].inputs
    alone = np.stack([np.vstack([x[:48], q]) for x in inputs for q in np.split(x[48:], 8)])
    _, (shares, *_) = visiting(
        lambda: model.apply(variables, alone, None), lambda kind, x, _: (x, x), [None] * 3
    )
    stones = val.queries[..., 0].reshape(-1, 1, 1)
    holds = (np.repeat(val.support[..., [0, -1]], 8, axis=0) == stones).any(-1).repeat(3, axis=1)
    expected = np.einsum("nhqk,nk->h", shares[:, :, 48:, :48], holds) / (24 * 2)
    assert list(by_head(rows, "attention_to/query_stone").values()) == pytest.approx(expected, 1e-4)


def test_a_classifier_that_looks_both_ways_is_scored_on_its_real_tokens():
    def function(params, x):
        seen = jax.numpy.where((x > 0)[:, None, None], 0.0, -1e30) + 0 * x[:, None, :, None]
        shares = trace_jax.site(jax.nn.softmax(seen), "attention")
        return shares.sum((1, 2)) @ params

    x = np.array([[0, 0, 1, 2], [0, 3, 1, 2], [0, 0, 2, 1]])
    task, model = task_of(x, np.arange(3) % 2, mask=x > 0), trace_jax.from_function(function)
    rows, _ = measured(model, task, {"params": np.eye(4, 2, dtype=np.float32)}, "heads")
    expected = (1 / 2 + 2 / 3 + 1 / 2) / 4
    assert by_head(rows, "previous_token") == {"L0H0": pytest.approx(expected)}
    assert by_head(rows, "uniform(previous_token)") == {"L0H0": pytest.approx(expected)}


@pytest.mark.parametrize(("offsets", "previous"), [((1,), 0), ((0, -1), 0.5)])
def test_neither_the_next_position_nor_a_window_passes_for_a_role(offsets, previous):
    seen = sum(np.eye(circuits.LENGTH, k=offset) for offset in offsets)
    seen[-1, -1] = 1

    def function(params, ids):
        shares = seen / seen.sum(1, keepdims=True) + 0 * ids[:, None, None]
        return trace_jax.site(shares, "attention")[:, 0] @ params

    variables = {"params": np.zeros((circuits.LENGTH, circuits.TOKENS), np.float32)}
    rows, _ = measured(trace_jax.from_function(function), circuits.task(), variables, "heads")
    assert by_head(rows, "induction") == {"L0H0": 0}
    assert by_head(rows, "previous_token") == {"L0H0": previous}
    assert by_head(rows, "uniform(previous_token)")["L0H0"] >= previous


def swapped(x, kind):
    return trace_jax.site(x.swapaxes(1, 2), kind).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("mark", "reason"),
    [
        (lambda x, kind: x, "marks no attention heads"),
        (lambda x, kind: (trace_jax.site(x, kind), x)[1], "drops what"),
        (swapped, "mark it as"),
    ],
)
def test_sites_that_would_give_wrong_values_are_refused(mark, reason):
    with pytest.raises(Unavailable, match=reason):
        measured(circuits.model(mark=mark), circuits.task(), circuits.weights(), "heads")


def test_links_of_another_shape_than_the_split_are_refused():
    val = circuits.task().splits["val"]
    task = task_of(val.inputs[:4], val.targets[:4], links={"stale": (val.inputs, val.inputs)})
    with pytest.raises(Unavailable, match="the link 'stale' has shape"):
        measured(circuits.model(), task, circuits.weights(), "heads")


def test_weights_that_are_not_shares_are_flagged():
    model = circuits.model(mark=lambda x, kind: trace_jax.site(2 * x, kind) / 2)
    rows, _ = measured(model, circuits.task(), circuits.weights(), "heads", heads__ablate=False)
    assert all("sum to 1" in note for note in by_head(rows, "induction", "note").values())


def test_the_attention_that_is_kept_is_that_of_transformers_on_the_named_tokens(tmp_path):
    network = tiny("gpt_neox")
    network.save_pretrained(tmp_path)
    model, ids = trace_jax.from_pretrained(tmp_path), np.where(np.tri(3, 12, 7), IDS, -1)
    task = Task(dict.fromkeys(("train", "val"), next_token_split(ids)))
    (signal,) = select(task, ["heads"], {"heads.ablate": False, "heads.repeats": 2}).signals
    variables = model.init(None)
    meter = Meter(signal, checked_study(model, task, variables, [signal])[0], variables, chunk=1)
    (result,) = meter.results([variables])
    assert {array.metric for array in result.arrays} == {"attention", "attention_on_repeats"}
    for array in result.arrays:
        tokens = [int(name.partition(": ")[2]) for name in array.coords["query"]]
        layers = network(torch.tensor([tokens]), output_attentions=True).attentions
        np.testing.assert_allclose(array.value, torch.cat(layers, 1)[0].detach(), atol=1e-3)
