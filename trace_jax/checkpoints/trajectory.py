"""A trajectory: step numbers, and a way to load each one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from trace_jax.checkpoints import files
from trace_jax.checkpoints.matching import find_second_moment, find_variables
from trace_jax.errors import TraceError, require
from trace_jax.models.model import Model, Variables
from trace_jax.trees import Tree


class AdamState(NamedTuple):
    second_moment: Tree
    learning_rate: float = float("nan")  # of the last update, where it is known


def adam_in(optimiser_state: Any, params: Tree) -> AdamState | None:
    """Adam's part of any tree that holds an optimiser's state, if it has one."""
    if optimiser_state is None or isinstance(optimiser_state, AdamState):
        return optimiser_state
    moment = find_second_moment(optimiser_state, params)
    return None if moment is None else AdamState(moment)


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """`load(step)` gives the variables, as `{"params": ...}` and any other collections.

    `stamp(step)` is cheap text that changes when the checkpoint does, and spares loading one that
    was measured before. `optimiser_state(step)` gives a tree that holds optax's Adam state, or
    None where that was not kept; only the `sharpness` signal reads it.
    """

    steps: Sequence[int]
    load: Callable[[int], Variables]
    _: dataclasses.KW_ONLY
    stamp: Callable[[int], str] | None = None
    optimiser_state: Callable[[int], Any] | None = None


def open_checkpoints(
    folder: str | Path, *, like: Variables | None = None, subtree: str = ""
) -> Trajectory:
    """Open step-numbered orbax checkpoints, or safetensors or npz files, read-only.

    With `like`, the model's variables or their shapes, those are found wherever they lie in a
    checkpoint, and any difference is refused. `subtree`, such as `state/ema_params`, says where to
    look.
    """
    require(
        like is None or (isinstance(like, Mapping) and "params" in like),
        "`like` must be a dict with the key 'params'. Pass {'params': your_parameters}.",
    )
    return open_expecting(Path(folder).expanduser().resolve(), (), like, subtree)


def open_expecting(
    folder: Path, expected: Iterable[int], like: Variables | None, subtree: str = ""
) -> Trajectory:
    """Steps in `expected` that are absent count as damaged."""
    paths = {step: folder / str(step) for step in expected} | files.list_steps(folder)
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

    return Trajectory(
        sorted(paths),
        load,
        stamp=lambda step: files.stamp(paths[step]) + subtree,
        optimiser_state=lambda step: files.read_tree(paths[step]),
    )


def last_sound_variables(trajectory: Trajectory) -> Variables:
    require(len(trajectory.steps), "The trajectory has no steps.")
    for step in trajectory.steps[:0:-1]:
        with contextlib.suppress(files.DamagedCheckpoint):  # replay names it
            return trajectory.load(step)
    return trajectory.load(trajectory.steps[0])


def open_for(model: Model, folder: str | Path, subtree: str = "") -> Trajectory:
    like = model.init and jax.eval_shape(model.init, jax.random.key(0))
    return open_checkpoints(folder, like=like, subtree=subtree)
