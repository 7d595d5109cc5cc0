"""Measuring signals, on saved checkpoints or while a model trains."""
