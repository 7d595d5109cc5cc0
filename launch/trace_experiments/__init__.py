"""Training, resuming, sweeping and freezing, for any model, task and optax optimiser."""

from trace_experiments.api import batches, explain, freeze, sweep, train

__all__ = ["batches", "explain", "freeze", "sweep", "train"]
