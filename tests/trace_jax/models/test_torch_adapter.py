import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import Chunk, Transpose, WeightConverter

import trace_jax
from helpers import measured, task_of
from torch_models import IDS, SmallGPT, next_token_loss, product_as_weights, tiny
from trace_jax import trees
from trace_jax.checkpoints.trajectory import read_live

X = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)


def test_a_small_gpt_has_pytorchs_loss_and_hessian_product(tmp_path):
    network, direction = SmallGPT(), SmallGPT(seed=1)
    model = trace_jax.from_torch(network, IDS[:1], hidden=["transformer.h.1"])
    assert network.training
    assert type(network.lm_head.weight) is torch.nn.Parameter

    def save(step, module):
        compiled = {f"_orig_mod.{name}": x for name, x in module.state_dict().items()}
        torch.save({"model": compiled, "iter_num": step}, tmp_path / f"ckpt_{step}.pt")

    save(0, network)
    save(1, direction)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = next_token_loss(network.eval()(torch.tensor(IDS[:, :-1]))[0], IDS)
        save(2, product_as_weights(network, loss, direction))
    variables, vector, expected = map(
        trace_jax.open_checkpoints(tmp_path, model=model).load, range(3)
    )
    batch = trace_jax.Batch(IDS[:, :-1], IDS[:, 1:], np.ones((3, 11), np.float32), None)

    def ours(params):
        return model.loss({**variables, "params": params}, batch)[0] / 33

    found = jax.jit(lambda p, v: trace_jax.hvp(ours, p, v))(variables["params"], vector["params"])
    for name, leaf in trees.named_leaves(expected["params"]).items():
        np.testing.assert_allclose(trees.named_leaves(found)[name], leaf, atol=2e-5)
    rows, caveats = measured(model, task_of(IDS[:, :-1], IDS[:, 1:]), variables, "performance")
    assert (rows["performance/loss/val"].value, caveats) == (pytest.approx(loss.item()), [])


class _Split(transformers.PreTrainedModel):
    """It saves two of its matrices as one, and a third transposed under its own name."""

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig())
        self.first, self.second, self.third = (torch.nn.Linear(3, 3, bias=False) for _ in range(3))
        self.post_init()
        self._weight_conversions = [
            WeightConverter("both.weight", ["first.weight", "second.weight"], [Chunk(0)]),
            WeightConverter("third.weight", "third.weight", [Transpose(0, 1)]),
        ]

    def forward(self, x):
        return self.third(self.first(x) * self.second(x))


@pytest.mark.parametrize(
    ("make", "example"), [(lambda: tiny("gpt_neox", num_hidden_layers=1), IDS[:1]), (_Split, X)]
)
def test_what_save_pretrained_renames_or_joins_is_read_back(make, example, tmp_path):
    network = make()
    model = trace_jax.from_torch(network, example)
    network.save_pretrained(tmp_path / "1")
    (tmp_path / "2").mkdir()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "2" / "model.safetensors")
    written = safetensors.torch.load_file(tmp_path / "1" / "model.safetensors")
    assert written.keys() != network.state_dict().keys()
    trajectory = trace_jax.open_checkpoints(tmp_path, model=model)
    assert {trees.digest(trajectory.load(s)) for s in (1, 2)} == {trees.digest(model.init(None))}


def test_a_trainer_still_trains_beside_it(tmp_path):
    trace_jax.from_torch(torch.nn.Linear(3, 2), X)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True)
    rows = [{"input_ids": row, "labels": row} for row in IDS.tolist()]
    assert (
        transformers.Trainer(tiny("gpt2"), arguments, train_dataset=rows).train().global_step == 1
    )


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, slope: -slope)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (torch.no_grad()(torch.tanh), "gradient would be"),
        (_Reversed.apply, "gradient would be"),
        (lambda x: x * x.max().item(), "cannot be run in JAX"),
    ],
)
def test_what_jax_would_get_wrong_is_refused(middle, message):
    class Network(torch.nn.Sequential):
        def forward(self, x):
            return self[1](middle(self[0](x)))

    network = Network(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    torch.nn.init.zeros_(network[1].weight)
    with pytest.raises(trace_jax.TraceError, match=message):
        trace_jax.from_torch(network, X)
    assert type(torch.ones(1) + 1) is torch.Tensor


def test_running_statistics_come_from_the_checkpoint_and_a_state_from_before_an_overwrite(tmp_path):
    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU(inplace=True)
    network = torch.nn.Sequential(*layers)
    model = trace_jax.from_torch(network, torch.tensor(X), hidden=["1"])
    network(torch.tensor(5 * X + 1))
    torch.save(network.state_dict(), tmp_path / "step_1.pth")
    live = read_live(network.state_dict(), model)
    assert trees.digest(live) == trees.digest(
        trace_jax.open_checkpoints(tmp_path, model=model).load(1)
    )
    with jax.default_matmul_precision("highest"):
        _, hidden = model.apply(trace_jax.open_checkpoints(tmp_path, model=model).load(1), X, None)
    np.testing.assert_allclose(hidden["1"], network.eval()[:2](torch.tensor(X)).detach(), atol=1e-5)
