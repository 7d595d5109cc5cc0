"""Resumable states on disk. A fork stores only the leaves that can differ from its parent's."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trace_analysis.store.folder import RunFolder
from trace_jax import trees
from trace_jax.checkpoints import files
from trace_jax.models.model import layer_of
from trace_jax.training.optimiser import TrainState
from trace_launch.console import warn

_BY_PARAMETER = ("variables/params/", "first_moment/", "second_moment/")


@dataclasses.dataclass(frozen=True)
class StateStore:
    """`base` is the state that training began from, which supplies the `frozen` layers."""

    folder: RunFolder
    base: TrainState
    frozen: Sequence[str] = ()

    @property
    def path(self) -> Path:
        return self.folder.path / "states"

    def _is_frozen(self, name: str) -> bool:
        return any(
            name.startswith(p) and layer_of(name.removeprefix(p)) in self.frozen
            for p in _BY_PARAMETER
        )

    def to_tree(self, state: TrainState) -> Any:
        leaves = trees.named_leaves(state)
        return trees.nested(
            {tuple(n.split("/")): x for n, x in leaves.items() if not self._is_frozen(n)}
        )

    def newest(self, at_most: int) -> TrainState:
        """The latest sound state up to a step. Any earlier one leads to the same run."""
        for step, path in reversed(files.list_steps(self.path).items()):
            if step <= at_most:
                try:
                    saved = trees.named_leaves(files.read_tree(path))
                except files.DamagedCheckpoint as error:
                    warn(f"{error}. Going on from an earlier state.")
                    continue
                return trees.with_leaves(self.base, trees.named_leaves(self.base) | saved)
        return self.base
