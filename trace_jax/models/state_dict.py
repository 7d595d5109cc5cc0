"""A model whose checkpoints are PyTorch's, which name and shape the weights in their own way."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trace_jax.models.model import Model, Variables, is_packed


@dataclasses.dataclass(frozen=True, eq=False)
class StateDict:
    """What a model's state dict holds, and how that becomes its variables."""

    parameters: Mapping[str, tuple[int, ...]]  # shapes, in the order of `named_parameters`
    like: Variables  # the shapes of the variables
    assemble: Callable[[Mapping[str, np.ndarray]], Variables]  # only moves entries about
    take_apart: Callable[[Variables], Mapping[str, np.ndarray]]  # the other way, for the parameters
    buffers: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    # Other names of a parameter, as of a head that is tied to the embedding.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    body: str = ""  # a first part of the names that a file may leave out
    ignored: str = ""  # a regular expression for entries that may be there and are not read
    # Given a checkpoint's `config.json` and where that is, it refuses one of another model.
    check_config: Callable[[Any, str], None] | None = None
    # The same model as `save_pretrained` writes it, where that renames, joins or splits tensors.
    exported: "StateDict | None" = None
    # Given the variables and an average of their gradients, whether that has its layers mixed up.
    has_mixed_layers: Callable[[Variables, Variables], bool] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PyTorchModel(Model):
    state_dict: StateDict
    starts_saved: bool = False  # `init` gives saved weights, whatever the key


def starts_saved(model: Model) -> bool:
    return isinstance(model, PyTorchModel) and model.starts_saved


def is_built_in(model: Model) -> bool:
    """Whether it is the papers' transformer, which a run's settings describe wholly."""
    return is_packed(model) and not isinstance(model, PyTorchModel)
