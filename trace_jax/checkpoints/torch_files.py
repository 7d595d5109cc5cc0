"""Files of `torch.save`, read without running any code that they name."""

import importlib
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from trace_jax.errors import TraceError
from trace_jax.trees import Tree


class NeedsTorch(TraceError):
    """Nothing is wrong with the file."""


class _Inert:
    """Stands for a class or a function that a file names, such as that of its hyperparameters."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def import_torch(purpose: str, *also: str) -> Any:
    try:
        torch, *_ = map(importlib.import_module, ("torch", *also))
    except ImportError as error:
        raise NeedsTorch(
            f"{purpose} needs {error.name}. Run: pip install 'trace-jax[torch]'"
        ) from error
    return torch


def as_numpy(tensor: Any) -> np.ndarray:
    torch, tensor = import_torch("A tensor"), tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def as_plain(node: Any) -> Tree:
    """Arrays, numbers and text, in dicts whose keys are text and lists."""
    if hasattr(node, "detach"):
        return as_numpy(node)
    if isinstance(node, Mapping):
        return {str(name): as_plain(child) for name, child in node.items()}
    if isinstance(node, list | tuple):
        return [as_plain(child) for child in node]
    return node if isinstance(node, int | float | str | np.ndarray) else None


def read_torch(path: Path) -> Tree:
    torch = import_torch(f"Reading {path}")
    zipped = zipfile.is_zipfile(path)
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ()
    # Each needs a class of its own, or PyTorch would know only the last of the names.
    stand_ins = [(type("Inert", (_Inert,), {}), name) for name in unknown]
    try:
        with torch.serialization.safe_globals(stand_ins):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it is cut short, or holds objects that only its own code could load. Save a state_dict"
        ) from error
    if (tree := as_plain(saved)) is None:
        raise ValueError(
            "it holds a whole object, which only its code could load. Save a state_dict"
        )
    return tree
