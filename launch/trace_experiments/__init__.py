"""Training, resuming, sweeping and freezing, for any model, task and optax optimiser."""

from trace_experiments.api import batches, freeze, sweep, train

__all__ = ["batches", "freeze", "sweep", "train"]
