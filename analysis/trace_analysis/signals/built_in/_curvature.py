"""What the curvature signals share: their rows, their operator and the spectrum's summary."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.signal import Reading
from trace_analysis.signals.study import Study
from trace_jax import Batch, trees
from trace_jax.estimators import Matvec
from trace_jax.estimators.lanczos import Eigenpairs, effective_rank, lanczos
from trace_jax.estimators.operators import OPERATORS
from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class OperatorSettings(Settings):
    examples: int = setting(128, "Examples whose mean loss is differentiated.", least=1)
    operator: str = setting("hessian", "The matrix to measure.", choices=OPERATORS)
    chunk_tokens: int = setting(
        4096, "Tokens held at once. More is faster, in more memory.", least=1
    )


@dataclasses.dataclass(frozen=True)
class LanczosSettings(OperatorSettings):
    k: int = setting(10, "Eigenvalues of largest magnitude to find.", least=1)
    tolerance: float = setting(
        1e-3, "Residual at which one counts as found, relative to it.", above=0
    )
    max_iterations: int = setting(300, "Products allowed.", least=1)
    basis_size: int = setting(0, "Lanczos vectors kept; 0 is 2k + 8.", least=0)


def batches_of(study: Study, settings: OperatorSettings, split: str = "train") -> Batch:
    return study.batches(split, settings.examples, tokens=settings.chunk_tokens)


def prepare(study: Study, settings: OperatorSettings) -> tuple[Batch, OperatorSettings]:
    return batches_of(study, settings), settings


def eigenpairs(
    matvec: Matvec, like: jax.Array, settings: LanczosSettings, key: jax.Array
) -> Eigenpairs:
    return lanczos(
        matvec,
        like,
        k=min(settings.k, trees.count(like)),
        key=key,
        tolerance=settings.tolerance,
        max_iterations=settings.max_iterations,
        basis_size=settings.basis_size,
    )


def unconverged(converged: jax.Array) -> dict[str, jax.Array]:
    return {"unconverged: raise max_iterations": ~converged}


def ranks(count: int) -> tuple[str, ...]:
    return tuple(str(rank) for rank in range(1, count + 1))


def spectrum_readings(top: Eigenpairs, split: str) -> list[Reading]:
    """Errors are the Lanczos residuals, carried through each formula to first order."""
    where: dict[str, Any] = {"split": split, "flags": unconverged(top.converged)}
    formulas: dict[str, Any] = {
        "top_sum": jnp.sum,
        "effective_rank": effective_rank,
        "score": lambda values: values.sum() / jnp.sqrt(effective_rank(values)),
    }
    readings = [
        Reading("eigenvalue", top.values, top.residuals, labels=ranks(len(top.values)), **where)
    ]
    for name, formula in formulas.items():
        value, slopes = jax.value_and_grad(formula)(top.values)
        error = jnp.linalg.norm(jnp.where(top.residuals > 0, slopes * top.residuals, 0))
        readings.append(
            Reading(name, value, error, undefined="the spectrum is zero or not finite", **where)
        )
    return readings
