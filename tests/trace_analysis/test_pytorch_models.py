import numpy as np
import pytest
import torch

import trace_jax
from helpers import findings, measured, task_of
from torch_models import IDS, next_token_loss, tiny
from trace_analysis import Monitor
from trace_jax.models.parts import part_named

TASK = task_of(IDS[:, :-1], IDS[:, 1:])


def test_shared_keys_and_values_are_parts_beside_the_heads(tmp_path):
    network = tiny("olmo2")
    network.save_pretrained(tmp_path)
    model = trace_jax.from_pretrained(tmp_path)
    variables = model.init(None)
    rows, _ = measured(model, TASK, variables, "weights")
    norms = {
        name.split("/")[-1]: row.value for name, row in rows.items() if "/norm_by_head" in name
    }
    whole = [
        x.detach().ravel()
        for name, x in network.named_parameters()
        if "self_attn" in name and "_proj" in name
    ]
    assert np.linalg.norm([*norms.values()]) == pytest.approx(torch.cat(whole).norm().item())
    attention = network.model.layers[1].self_attn
    second = torch.cat([attention.k_proj.weight[4:], attention.v_proj.weight[4:]])
    assert norms["L1KV1"] == pytest.approx(second.norm().item())
    # Freezing a head must not hold the other heads of its group.
    frozen = {
        piece.leaf.split("/")[2] for piece in part_named(model.groups, variables["params"], "L1H2")
    }
    assert (frozen, len(model.groups["head"])) == ({"query", "out"}, 8)


def test_a_monitor_skips_sharpness_for_unnamed_moments_in_another_order(tmp_path, undrawn):
    network = tiny("gpt2")
    network.save_pretrained(tmp_path / "start")
    body = network.transformer
    modules = body.wte, body.wpe, *body.h[::-1], body.ln_f
    optimiser = torch.optim.Adam([x for module in modules for x in module.parameters()])
    next_token_loss(network(torch.tensor(IDS[:, :-1])).logits, IDS).backward()
    optimiser.step()
    model = trace_jax.from_pretrained(tmp_path / "start")
    with Monitor(model, TASK, tmp_path / "run", signals=["weights", "sharpness"]) as monitor:
        monitor.measure(1, network.state_dict(), optimiser.state_dict())
    assert "the weights show" in findings(tmp_path / "run")["skipped"]["sharpness"]
