"""How many examples the signals read of a PyTorch language model, and how long that takes.

The signals' own defaults suit a small model and short sentences. These scale them down, by a budget
of parameters times tokens for each checkpoint.
"""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals import registry
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model, hardware, trees
from trace_jax.estimators import full_precision
from trace_jax.models.state_dict import PyTorchModel

_FORWARD_BUDGET, _FEWEST_FORWARD_TOKENS = 1e11, 4096
_CURVATURE_BUDGET, _CURVATURE_TOKENS = 4e9, (256, 16_384)
_FEWEST_EXAMPLES = 4  # an error needs several
_READ_POINTS = ("dimension", "information", "scales", "similarity")
# The cost of a signal in forward passes over its tokens, with typical numbers of products.
_PASSES = {"curvature": 900, "curvature_detail": 5000, "density": 2300, "sharpness": 250}
_PASSES |= {"learning_coefficient": 100, "refined_coefficient": 400}
_WITHOUT_BASIS = 1.5
_TOKENS_OF_A_READ = 80  # going through the parameters takes as long as the arithmetic of so many
_EFFICIENCY = 0.5  # of one large matrix product


def scaled_settings(model: Model, task: Task) -> dict[str, Any]:
    """As `signal.field` to value. Empty for any other kind of model or task."""
    train = task.splits["train"]
    if not isinstance(model, PyTorchModel) or train.weights.ndim != 2:
        return {}
    share = hardware.current().speed / trees.count(model.state_dict.like["params"])
    length = np.count_nonzero(train.branches >= 0) / len(train)
    tokens = {
        ("performance", "tokens", *_READ_POINTS): max(
            _FORWARD_BUDGET * share, _FEWEST_FORWARD_TOKENS
        ),
        registry.SECOND_ORDER: np.clip(_CURVATURE_BUDGET * share, *_CURVATURE_TOKENS),
        ("heads",): 10 * _FORWARD_BUDGET * share / max(1, len(model.groups.get("head", ()))),
    }
    # A window of text is no sentence, and there may be too few of them to be the points.
    settings: dict[str, Any] = {f"{name}.points": "token" for name in _READ_POINTS}
    for names, count in tokens.items():
        examples = max(_FEWEST_EXAMPLES, math.ceil(count / length))
        for name in names:
            settings[f"{name}.examples"] = min(examples, registry.default_settings(name).examples)
    settings["heads.repeats"] = min(
        settings["heads.examples"], registry.default_settings("heads").repeats
    )
    return settings


@functools.cache
@full_precision
def _operations_a_second() -> float:
    size = 1024 if hardware.current().is_host else 4096
    matrix, square = jnp.ones((size, size)), jax.jit(lambda x: x @ x)
    square(matrix).block_until_ready()
    start = time.perf_counter()
    square(matrix).block_until_ready()
    return 2 * size**3 / (time.perf_counter() - start)


def rough_seconds(name: str, settings: Any, study: Study, tokens: int) -> float:
    """For one checkpoint, from the arithmetic of the model alone."""
    passes = _PASSES.get(name, 1) * (_WITHOUT_BASIS if getattr(settings, "few_vectors", 0) else 1)
    if name == "heads" and settings.ablate:
        passes += sum(len(study.model.groups.get(kind, ())) for kind in ("head", "block"))
    return (
        2
        * trees.count(study.like)
        * (tokens + _TOKENS_OF_A_READ)
        * passes
        / (_EFFICIENCY * _operations_a_second())
    )
