"""What the built-in signals cost, for those that do not yet declare it."""

import dataclasses
import functools
import math
from typing import Any

from trace_analysis.signals.signal import Cost, Signal
from trace_jax import Model
from trace_jax.estimators.lanczos import basis_rows

_FORWARD = Cost(budget=1e11, tokens=(4096, math.inf))
_POINTS = dataclasses.replace(_FORWARD, on_text={"points": "token"})
_PASSES = {"curvature": 900, "curvature_detail": 10_000, "density": 2300, "sharpness": 250}


def _heads(model: Model, settings: Any) -> Cost:
    heads, blocks = (len(model.groups.get(kind, ())) for kind in ("head", "block"))
    passes = 1 + heads + blocks if settings.ablate else 1
    return Cost(passes=passes, budget=1e12 / max(1, heads), counts=("examples", "repeats"))


def _curvature(passes: float, model: Model, settings: Any) -> Cost:
    smaller = [{"chunk_tokens": max(1, settings.chunk_tokens // factor)} for factor in (4, 16)]
    cost = Cost(passes=passes, budget=4e9, tokens=(256, 16_384), leaner=smaller)
    if not hasattr(settings, "few_vectors"):
        return cost
    cost = dataclasses.replace(cost, leaner=[{"few_vectors": 2}, *smaller, {"few_vectors": 1}])
    if settings.few_vectors:
        return dataclasses.replace(cost, passes=1.5 * passes, repeatable=True)
    return dataclasses.replace(cost, copies=2 * basis_rows(settings.k, settings.basis_size) + 12)


_COSTS: dict[str, Any] = {
    "performance": dataclasses.replace(_FORWARD, passes=2),
    "tokens": _FORWARD,
    "heads": _heads,
    "learning_coefficient": Cost(passes=100),
    "refined_coefficient": Cost(passes=400),
    **dict.fromkeys(("dimension", "information", "scales", "similarity"), _POINTS),
    **{name: functools.partial(_curvature, passes) for name, passes in _PASSES.items()},
}


def declared(signal: Signal) -> Signal:
    return dataclasses.replace(
        signal,
        cost=signal.cost or _COSTS.get(signal.name, Cost()),
        needs_hessian=signal.needs_hessian or signal.name in _PASSES,
    )
