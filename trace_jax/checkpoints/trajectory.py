"""A trajectory: step numbers, and a way to load each one."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from trace_jax.checkpoints import files
from trace_jax.checkpoints.matching import find_second_moment, find_variables
from trace_jax.errors import TraceError, require
from trace_jax.model import Variables
from trace_jax.trees import Tree


class AdamState(NamedTuple):
    second_moment: Tree
    learning_rate: float = float("nan")  # of the last update, where it is known


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """`load(step)` gives the variables, as `{"params": ...}` and any other collections.

    `stamp(step)` is cheap text that changes when the checkpoint does, and spares loading one that
    was measured before. `adam(step, params)` gives the optimiser's state, where that was kept.
    """

    steps: Sequence[int]
    load: Callable[[int], Variables]
    stamp: Callable[[int], str] | None = None
    adam: Callable[[int, Tree], AdamState | None] | None = None


def open_checkpoints(
    folder: str | Path,
    *,
    like: Variables | None = None,
    subtree: str = "",
    expected: Iterable[int] = (),
) -> Trajectory:
    """Open step-numbered orbax checkpoints, or safetensors or npz files, read-only.

    With `like`, the model's variables or their shapes, those are found wherever they lie in a
    checkpoint, and any difference is refused. `subtree`, such as `state/ema_params`, says where to
    look. Steps in `expected` that are absent count as damaged.
    """
    folder = Path(folder).expanduser().resolve()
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

    def adam(step: int, params: Tree) -> AdamState | None:
        moment = find_second_moment(files.read_tree(paths[step]), params)
        return None if moment is None else AdamState(moment)

    return Trajectory(sorted(paths), load, lambda step: files.stamp(paths[step]) + subtree, adam)
