"""Signals, their replay over a trajectory, findings and reports."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported when first used, as JAX takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
