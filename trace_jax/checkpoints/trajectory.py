"""A trajectory: step numbers, and a way to load each one."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from trace_jax.checkpoints import files
from trace_jax.checkpoints.matching import find_second_moment, find_variables
from trace_jax.errors import TraceError, require
from trace_jax.models.model import Model, Variables
from trace_jax.trees import Tree

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # the defaults of Adam


class AdamState(NamedTuple):
    second_moment: Tree
    learning_rate: float = float("nan")  # of the last update, where it is known
    updates: int | None = None  # in the moment, which under accumulation is not the step


def adam_in(optimiser_state: Any, params: Tree) -> AdamState | None:
    """Adam's part of any tree that holds an optimiser's state, if it has one."""
    if optimiser_state is None or isinstance(optimiser_state, AdamState):
        return optimiser_state
    found = find_second_moment(optimiser_state, params)
    return None if found is None else AdamState(found[0], updates=found[1])


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """The checkpoints of one training, in any storage.

    Attributes:
        steps: the step numbers, rising.
        load: a step to its variables, as `{"params": ...}` and any other collections.
        stamp: a step to cheap text that changes when its checkpoint does. It spares loading one
            that was measured before.
        optimiser_state: a step to a tree that holds optax's Adam state, or to None where that was
            not kept. Only the `sharpness` signal reads it.

    Example:
        >>> import numpy as np, trace_jax
        >>> kept = {step: {"params": np.full(3, step / 10)} for step in (0, 10, 20)}
        >>> trace_jax.Trajectory(sorted(kept), kept.get).load(10)
        {'params': array([1., 1., 1.])}
    """

    steps: Sequence[int]
    load: Callable[[int], Variables]
    _: dataclasses.KW_ONLY
    stamp: Callable[[int], str] | None = None
    optimiser_state: Callable[[int], Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedTrajectory(Trajectory):
    """One that knows where it was read from."""

    folder: Path
    subtree: str


def open_checkpoints(
    folder: str | Path, *, like: Variables | None = None, subtree: str = ""
) -> Trajectory:
    """Open step-numbered orbax checkpoints, or safetensors or npz files, read-only.

    Args:
        folder: holds entries such as `100/`, `step_100/` or `model_100.safetensors`.
        like: the model's variables, or their shapes. They are then found wherever they lie in a
            checkpoint, and any difference is refused.
        subtree: where to look, such as `state/ema_params`, if a checkpoint holds several copies.

    Example:
        >>> import os, numpy as np, trace_jax
        >>> os.mkdir("saved")
        >>> for step in (0, 50):
        ...     np.savez(f"saved/step_{step}.npz", w=np.ones(2))
        >>> trace_jax.open_checkpoints("saved").steps
        [0, 50]
    """
    require(
        like is None or (isinstance(like, Mapping) and "params" in like),
        "`like` must be a dict with the key 'params'. Pass {'params': your_parameters}.",
    )
    folder = Path(folder).expanduser().resolve()
    return open_paths(folder, files.list_steps(folder), like, subtree)


def open_paths(
    folder: Path, paths: Mapping[int, Path], like: Variables | None, subtree: str = ""
) -> Trajectory:
    """A path that is absent counts as a damaged checkpoint."""
    require(
        paths,
        f"{folder} holds no checkpoints. Give the folder whose entries are named by step, such as "
        "100/, step_100/ or model_100.safetensors.",
    )

    def load(step: int) -> Variables:
        tree = files.read_tree(paths[step])
        try:
            return find_variables(tree, like, subtree)
        except TraceError as error:
            raise TraceError(f"Checkpoint {paths[step]}: {error}") from None

    return SavedTrajectory(
        sorted(paths),
        load,
        stamp=lambda step: files.stamp(paths[step]) + subtree,
        optimiser_state=lambda step: files.read_tree(paths[step]),
        folder=folder,
        subtree=subtree,
    )


def last_sound(trajectory: Trajectory) -> Variables:
    """The last checkpoint that can be read."""
    require(len(trajectory.steps), "The trajectory has no steps.")
    for step in trajectory.steps[:0:-1]:
        with contextlib.suppress(files.DamagedCheckpoint):  # replay names it
            return trajectory.load(step)
    return trajectory.load(trajectory.steps[0])


def open_for(model: Model, folder: str | Path, subtree: str = "") -> Trajectory:
    like = model.init and jax.eval_shape(model.init, jax.random.key(0))
    return open_checkpoints(folder, like=like, subtree=subtree)
