"""Training, resuming, sweeping and forking, for any model, task and optax optimiser."""

import typing

from trace_jax import lazy

if typing.TYPE_CHECKING:
    from trace_experiments.api import batches, explain, fork, freeze, sweep, train
else:
    __getattr__, __dir__ = lazy.exported(
        __name__,
        {
            "api": ["batches", "explain", "fork", "freeze", "sweep", "train"],
        },
    )

__all__ = ["batches", "explain", "fork", "freeze", "sweep", "train"]
