"""The checkpoints and states in a run folder. Of the store, only this imports JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trace_analysis.store import format1
from trace_analysis.store.folder import RunFolder
from trace_jax import Trajectory, trees
from trace_jax.checkpoints import read
from trace_jax.checkpoints.discover import numbered_folders
from trace_jax.checkpoints.trajectory import Wanted, open_paths
from trace_jax.models.model import Variables


def own_checkpoints(folder: RunFolder, like: Variables, as_saved: bool = False) -> Trajectory:
    """Any beyond the step that training has reached are of an attempt that was cut short.

    `as_saved` says that `like` has the very names and types that were saved.
    """
    paths = numbered_folders(folder.checkpoints)
    if progress := folder.progress():
        paths = {step: folder.checkpoints / str(step) for step in progress.checkpoints} | {
            step: path for step, path in paths.items() if step <= progress.step
        }
    own = open_paths(folder.checkpoints, paths, Wanted(like))
    if not as_saved:
        return own
    return dataclasses.replace(own, digest=lambda step: read.recorded_digest(paths[step]))


def has_checkpoints(folder: RunFolder) -> bool:
    return bool(numbered_folders(folder.checkpoints))


def state_steps(folder: RunFolder) -> list[int]:
    return list(numbered_folders(folder.states))


def state_tree(leaves: Mapping[str, Any]) -> Any:
    """What is saved of a state: its leaves, nested by their names."""
    return trees.nested({tuple(name.split("/")): leaf for name, leaf in leaves.items()})


def read_state(folder: RunFolder, step: int) -> dict[str, Any]:
    """Leaves by name: `step`, and those under `variables` and `optimiser_state`."""
    return format1.state(trees.named_leaves(read.read_tree(folder.states / str(step))))
