"""PyTorch baselines on our data and starting weights: the paper's recipe, and a tuned one."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse.linalg
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import ours
from benchmarks.cases import RESIDUAL, STEPS, VOCABULARY
from benchmarks.inputs import Work
from trace_data import Split
from trace_jax import trees
from trace_jax.batches import sampling
from trace_jax.batches.layout import make_layout
from trace_jax.models.transformer import sinusoids, visibility
from trace_launch.config import SIZES

PADDED_LENGTH, IGNORED = 16, -100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_NAMES = {
    "self_attn.in_proj_": "attention/qkv",
    "self_attn.out_proj.": "attention/out",
    "linear1.": "feed_forward/up",
    "linear2.": "feed_forward/down",
    "norm1.": "attention_norm",
    "norm2.": "feed_forward_norm",
}


def _tensor(array: Any) -> torch.Tensor:
    array = np.array(array)
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "i" else array).to(DEVICE)


class Decoder(nn.Module):
    def __init__(self, size: str, variables: Any = None) -> None:
        super().__init__()
        layers, width, self.heads, ffn = SIZES[size].values()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, self.heads, ffn, batch_first=True)
            for _ in range(layers)
        )
        self.dropout, self.waves = nn.Dropout(0.1), _tensor(sinusoids(PADDED_LENGTH, width)).float()
        given = trees.named_leaves((variables or ours.language_study(size)[1])["params"])
        names = {"head.": "head"} | {
            f"layers.{i}.{k}": f"layer_{i}/{v}" for i in range(layers) for k, v in _NAMES.items()
        }
        weights = {"embedding.weight": given["embedding"]}
        for theirs, own in names.items():
            weights[f"{theirs}weight"] = given.get(f"{own}/kernel", given.get(f"{own}/scale")).T  # type: ignore[union-attr]
            weights[f"{theirs}bias"] = given[f"{own}/bias"]
        self.load_state_dict({name: _tensor(array) for name, array in weights.items()})
        self.to(DEVICE)

    def states(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(PADDED_LENGTH, device=DEVICE)
        states = [self.dropout(self.embedding(tokens) + self.waves)]
        for layer in self.layers:
            states.append(layer(states[-1], mask, is_causal=True))
        return states[1:]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.states(tokens)[-1]).flatten(0, 1)

    def packed_loss(
        self, tokens: Any, positions: Any, sees: Any, readout: Any, targets: Any
    ) -> torch.Tensor:
        x, hidden = (
            self.dropout(self.embedding(tokens) + self.waves[positions]),
            ~sees.repeat_interleave(self.heads, 0),
        )
        for layer in self.layers:
            x = layer(x, hidden)
        return functional.cross_entropy(self.head(x.flatten(0, 1)[readout]), targets)


def _padded(split: Split, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    padding = ((0, 0), (0, PADDED_LENGTH - split.inputs.shape[1]))
    targets = np.where(split.weights[rows] > 0, split.targets[rows], IGNORED)
    return _tensor(np.pad(split.inputs[rows], padding)), _tensor(
        np.pad(targets, padding, constant_values=IGNORED)
    ).flatten()


def _split(size: str, name: str = "train") -> Split:
    return ours.language_study(size)[0].task.splits[name]


def _measured_batch(size: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The 128 sentences that our signals read."""
    return _padded(_split(size), np.random.default_rng(0).permutation(len(_split(size)))[:128])


def _loss(model: Decoder, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(tokens), targets)


def _train(
    model: Decoder, loss: Callable[..., torch.Tensor], batches: Iterator[Any], **options: Any
) -> Callable[[int], None]:
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, (step + 1) / 1000))

    def advance(count: int) -> None:
        model.train()
        for batch in itertools.islice(batches, count):
            optimiser.zero_grad()
            (value := loss(*batch)).backward()
            optimiser.step()
            schedule.step()
        value.item()

    return advance


def _recipe_training(model: Decoder, size: str) -> Callable[[int], None]:
    layout = make_layout(_split(size), packed=False)
    chosen = (sampling.units_at(layout, 128, 0, step) for step in itertools.count())
    return _train(
        model,
        lambda *batch: _loss(model, *batch),
        (_padded(_split(size), rows[rows >= 0]) for rows in chosen),
    )


def recipe_steps(size: str) -> Work:
    model = Decoder(size).eval()
    answer, advance = _loss(model, *_measured_batch(size)).item(), _recipe_training(model, size)
    return lambda: advance(STEPS) or [answer]  # type: ignore[func-returns-value]


def tuned_steps(size: str) -> Work:
    """Our packing and shapes, logits only where they are scored, `torch.compile` and fused Adam."""

    def tensors(batch: Any) -> list[torch.Tensor]:
        rows, targets = batch.inputs, np.where(batch.weights > 0, batch.targets, IGNORED)
        return [
            _tensor(x)
            for x in (rows.tokens, rows.positions, visibility(rows, False), rows.readout, targets)
        ]

    model, layout = Decoder(size).eval(), make_layout(_split(size), packed=True)
    answer = model.packed_loss(*tensors(ours.language_study(size)[0].batch("train", 128))).item()
    tight, arrays = sampling.capacities(layout, 128)[0], jax.device_put(sampling.arrays_of(layout))
    draws, fits = sampling.draw_steps(layout, 128, 0, range(STEPS), tight)
    plans = jax.device_get(jax.vmap(lambda x: sampling.plan_of(layout, tight, arrays, x))(draws))
    batches = [
        tensors(layout.gather(layout.table, trees.take(plans, (k, 0))))
        for k in np.flatnonzero(fits)
    ]
    advance = _train(model, torch.compile(model.packed_loss), itertools.cycle(batches), fused=True)
    return lambda: advance(STEPS) or [answer]  # type: ignore[func-returns-value]


def _eigsh(operator: Any) -> list[float]:
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        values = scipy.sparse.linalg.eigsh(operator(), 10, tol=RESIDUAL, return_eigenvectors=False)
    return sorted(map(abs, values.tolist()), reverse=True)


def _double_backward(model: Decoder, size: str) -> Any:
    """The gradient's graph is built once, and each product is one more backward pass."""
    params = list(model.eval().parameters())
    gradient = torch.cat(
        [
            g.flatten()
            for g in torch.autograd.grad(
                _loss(model, *_measured_batch(size)), params, create_graph=True
            )
        ]
    )

    def matvec(vector: np.ndarray) -> np.ndarray:
        parts = torch.autograd.grad(
            gradient, params, _tensor(vector.ravel()).float(), retain_graph=True
        )
        return torch.cat([part.flatten() for part in parts]).cpu().numpy()

    return scipy.sparse.linalg.LinearOperator((len(gradient),) * 2, matvec, dtype=np.float32)


def _at_checkpoints(folder: Path, operator_of: Callable[[Decoder], Any]) -> Work:
    models = [Decoder("large", variables).eval() for variables in ours.large_checkpoints(folder)]
    return lambda: [x for model in models for x in _eigsh(functools.partial(operator_of, model))]


def recipe_eigenvalues(folder: Path) -> Work:
    return _at_checkpoints(folder, lambda model: _double_backward(model, "large"))


def curvlinops_eigenvalues(folder: Path) -> Work:
    import curvlinops

    def operator_of(model: Decoder) -> Any:
        loss, params = nn.CrossEntropyLoss(), list(model.parameters())
        return curvlinops.HessianLinearOperator(
            model, loss, params, [_measured_batch("large")], check_deterministic=False
        ).to_scipy()

    return _at_checkpoints(folder, operator_of)


def recipe_tracked(size: str) -> Work:
    """It measures less than we do: no full trace, no BLEU, no accuracy by label."""
    import skdim

    def work() -> list[float]:
        model, total, weight = Decoder(size), 0.0, 0
        _recipe_training(model, size)(ours.TRACKED_STEPS)
        _eigsh(lambda: _double_backward(model, size))
        with torch.no_grad():
            tokens, targets = _padded(_split(size, "val"), np.arange(len(_split(size, "val"))))
            for part, wanted in zip(
                tokens.split(128), targets.split(128 * PADDED_LENGTH), strict=True
            ):
                total += functional.cross_entropy(model(part), wanted, reduction="sum").item()
                weight += int((wanted != IGNORED).sum())
            for states in model.states(tokens.unique(dim=0)):
                skdim.id.TwoNN().fit(states.flatten(1).cpu().numpy())
        return [total / weight]

    return work
