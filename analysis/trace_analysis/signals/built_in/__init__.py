"""The module `x` here has a function `x(task)` that returns the signal `x`."""
