"""Measuring signals, on saved checkpoints or while a model trains.

`run` loads each checkpoint that `plan` says is lacking, has a `meter` measure it, and stores that.
"""
