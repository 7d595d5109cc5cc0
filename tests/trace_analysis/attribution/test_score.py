"""A skill's score and its gradient, against PyTorch running each option by itself."""

import jax
import numpy as np
import pytest
import torch

import trace_jax
from planted_skills import branched, random_cases
from torch_models import opened, tiny
from trace_analysis import Study
from trace_analysis.attribution.score import score_of
from trace_data import Skill, Split, skill_task
from trace_data.skill import Example


def score_for(model, variables, skill):
    return score_of(Study(model, skill_task([skill]), variables), skill)


def in_torch(logits_of, cases, rights, metric):
    found, tokens = [], 0
    for (prompt, *options), right in zip(cases, rights, strict=True):
        sums = []
        for option in options:
            ids = torch.tensor([*prompt, *option])
            sums.append(logits_of(ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum())
        tokens += len(prompt) + len(options[right]) - 1
        rivals = sums[:right] + sums[right + 1 :]
        found.append(sums[right] - max(rivals) if metric == "margin" else sums[right])
    return torch.stack(found) / (1 if metric == "margin" else tokens / len(cases))


@pytest.mark.parametrize("options", [1, 2, 4])
def test_values_and_the_gradients_of_folds_are_torchs(options):
    cases, rights = random_cases(0, 21, max(2, options), 5)
    if options == 1:
        cases, rights = [case[:2] for case in cases], [0] * len(cases)
    table = torch.randn(12, 12, generator=torch.Generator().manual_seed(0), requires_grad=True)
    variables = {"params": {"table": table.detach().numpy(), "count": np.arange(3)}}
    model = trace_jax.from_function(lambda params, ids: params["table"][ids])
    score = score_for(model, variables, branched("a", cases, rights))
    assert score.metric == ("loss" if options == 1 else "margin")
    assert sorted(np.concatenate(score.folds)) == list(range(21))
    expected = in_torch(lambda ids: table[ids], cases, rights, score.metric)
    np.testing.assert_allclose(score.values(variables), expected.detach(), atol=1e-5)
    chosen = np.concatenate([score.folds[1], score.folds[6]])
    (expected[chosen].sum() / 21).backward()
    np.testing.assert_allclose(score.gradient(variables, [1, 6])["table"], table.grad, atol=1e-6)
    assert np.flatnonzero(score.values(variables, [1, 6])).tolist() == sorted(chosen)


def test_a_packed_model_has_torchs_gradient(tmp_path):
    network, (cases, rights) = tiny("llama"), random_cases(1, 11, 3, 6)
    model, variables = opened(network, tmp_path)
    in_torch(lambda ids: network(ids[None]).logits[0], cases, rights, "margin").mean().backward()
    gradient = score_for(model, variables, branched("a", cases, rights)).gradient(variables)
    found = model.state_dict.take_apart({"params": jax.device_get(gradient)})
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, atol=2e-4, rtol=1e-3, err_msg=name)


def test_labels_that_all_tie_have_a_gradient():
    x, y = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32), np.arange(9) % 2
    examples = [Example(i, "", ("no", "yes"), int(y[i])) for i in range(9)]
    skill = Skill("a", Split(x, y), kind="labels", examples=examples)
    variables = {"params": np.zeros((3, 2), np.float32)}
    score = score_for(trace_jax.from_function(lambda w, x: x @ w), variables, skill)
    expected = x.T @ (2 * np.eye(2)[y] - 1) / 9
    np.testing.assert_allclose(score.gradient(variables), expected, atol=1e-6)


def test_a_gradient_that_has_no_room_is_taken_in_groups(monkeypatch):
    rng, (cases, rights) = np.random.default_rng(0), random_cases(0, 8, 3, 5)
    shapes = {"a": (12, 6), "b": (6, 12), "c": (12,)}
    variables = {"params": {n: rng.standard_normal(x, np.float32) for n, x in shapes.items()}}
    model = trace_jax.from_function(lambda p, ids: p["a"][ids] @ p["b"] + p["c"])
    whole = score_for(model, variables, branched("a", cases, rights)).gradient(variables)
    monkeypatch.setattr("trace_jax.devices.free_memory", lambda: 3 * 4 * (72 + 12))
    score, held = score_for(model, variables, branched("a", cases, rights)), set()
    step = score._with_gradient
    score._with_gradient = lambda total, *x, **k: held.add(tuple(total)) or step(total, *x, **k)
    for name, leaf in score.gradient(variables).items():
        np.testing.assert_allclose(leaf, whole[name], atol=1e-6)
    assert held == {("params/a", "params/c"), ("params/b",)}
