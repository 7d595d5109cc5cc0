from .api import batches, explain, fork, freeze, sweep, train

__all__ = ["batches", "explain", "fork", "freeze", "sweep", "train"]
