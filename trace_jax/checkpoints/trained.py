"""A checkpoint as its optimiser saw it: what was trained, and what stayed fixed."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from trace_jax.checkpoints.optimisers import AdamState, NotAdam, adam_in
from trace_jax.checkpoints.trajectory import Trajectory, load_sound
from trace_jax.models.model import Model, Variables
from trace_jax.trees import Tree, free_part, is_free, with_free_part

Assemble = Callable[[Tree, Tree], Variables]


@dataclasses.dataclass(frozen=True)
class Trained:
    """Its structure and its functions are the same at every step, so one compiled program serves."""

    params: Tree  # real floats: LoRA's factors, or the tensors that were not frozen
    fixed: Tree  # arrays, to pass to a compiled program as an argument
    assemble: Assemble  # `params` and `fixed` to the model's variables, in pure JAX
    adam: AdamState | None  # with moments like `params`
    assumed: tuple[str, ...] = ()  # in sentences


def _with_free(params: Tree, fixed: Variables) -> Variables:
    return {**fixed, "params": with_free_part(fixed["params"], params)}


def trained_at(model: Model, trajectory: Trajectory, step: int) -> Trained:
    variables, adam = load_sound(trajectory, step), None
    params = variables["params"]
    with contextlib.suppress(NotAdam):  # another optimiser's state has no moments to give
        adam = trajectory.optimiser_state and adam_in(trajectory.optimiser_state(step), params)
    # An empty array of each free leaf's type is all that `with_free_part` reads of it.
    rest = jax.tree.map(lambda x: np.empty(0, x.dtype) if is_free(x) else x, params)
    return Trained(free_part(params), {**variables, "params": rest}, _with_free, adam)
