"""The top of a published model's spectrum by PyTorch's libraries, on the model of transformers."""

import functools
from typing import Any

import curvlinops
import hessian_eigenthings
import scipy.sparse.linalg
import torch
import transformers

from benchmarks import inputs
from benchmarks.cases import RESIDUAL
from benchmarks.inputs import Work


class _SiLU(torch.nn.Module):
    """PyTorch's own has no forward-mode rule for its gradient, which curvlinops needs."""

    def forward(self, x: Any) -> Any:
        return x * torch.sigmoid(x)


class _Logits(torch.nn.Module):
    def __init__(self, name: str, dtype: Any) -> None:
        super().__init__()
        self.network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        if self.network.config.hidden_act == "silu":
            for layer in self.network.model.layers:
                layer.mlp.act_fn = _SiLU()

    def forward(self, ids: Any) -> Any:
        # This kernel has a second derivative, and unlike eager attention it keeps float64.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return self.network(ids, use_cache=False).logits.flatten(0, 1)


def _batch(name: str) -> tuple[Any, Any]:
    ids = torch.tensor(inputs.opening_tokens(name))
    return ids[:, :-1], ids[:, 1:].reshape(-1)


def _by_size(values: Any) -> list[float]:
    return sorted(map(abs, values.tolist()), reverse=True)


def curvlinops_eigenvalues(
    name: str, k: int, dtype: Any = torch.float32, basis: int | None = None
) -> Work:
    model = _Logits(name, dtype).eval()
    loss, params = torch.nn.CrossEntropyLoss(), list(model.parameters())
    hessian = curvlinops.HessianLinearOperator(
        model, loss, params, [_batch(name)], check_deterministic=False
    )
    operator = hessian.to_scipy(dtype=torch.zeros(0, dtype=dtype).numpy().dtype)
    return lambda: _by_size(
        scipy.sparse.linalg.eigsh(operator, k, ncv=basis, tol=RESIDUAL, return_eigenvectors=False)
    )


exact_eigenvalues = functools.partial(curvlinops_eigenvalues, dtype=torch.float64)
# SciPy's default of 20 vectors overflows a 32-bit index at 135M parameters, and crashes.
largest_basis = functools.partial(curvlinops_eigenvalues, basis=15)
least_basis = functools.partial(curvlinops_eigenvalues, basis=6)


def eigenthings_eigenvalues(name: str, k: int) -> Work:
    """It has no stopping rule, so it is told the fewest steps that reach the residual, for free."""
    hessian = hessian_eigenthings.HessianOperator(
        _Logits(name, torch.float32).eval(),
        [_batch(name)],
        lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )

    def solve(steps: int) -> Any:
        how = {"k": k, "tol": RESIDUAL, "reorthogonalize": True, "seed": 0}
        return hessian_eigenthings.lanczos(hessian, max_iter=steps, **how)

    steps = next(steps for steps in range(25, 300, 5) if solve(steps).converged.all())
    return lambda: _by_size(solve(steps).eigenvalues)
