"""Resumable states on disk. A fork stores only the leaves that have moved since it began."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from trace_analysis.store import saved
from trace_analysis.store.folder import Changed, RunFolder
from trace_experiments.experiment import Experiment
from trace_jax import trees
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.training.updates import TrainState


@dataclasses.dataclass(frozen=True)
class StateStore:
    """`base` is the state that training began from. `frozen` is None for a run that is no fork."""

    folder: RunFolder
    base: TrainState
    warn: Callable[[str], None]
    frozen: Sequence[str] | None = None

    def to_tree(self, state: TrainState) -> Any:
        base = trees.named_leaves(self.base)

        def is_needed(name: str, leaf: np.ndarray) -> bool:
            unmoved = self.frozen is not None and leaf.tobytes() == base[name].tobytes()
            return name == "step" or bool(leaf.size and not unmoved)  # orbax refuses empty arrays

        leaves = {name: np.asarray(leaf) for name, leaf in trees.named_leaves(state).items()}
        return saved.state_tree({name: x for name, x in leaves.items() if is_needed(name, x)})

    def filled(self, step: int, found: dict[str, Any]) -> TrainState:
        base = trees.named_leaves(self.base)
        unfit = [name for name, x in found.items() if np.shape(x) != np.shape(base.get(name, [0]))]
        if self.frozen is None:
            unfit += [name for name, leaf in base.items() if leaf.size and name not in found]
        if unfit := list(dict.fromkeys([*unfit, *(found.keys() - base.keys())])):
            raise Changed(
                f"The state at step {step:,} of {self.folder.path} does not fit this model and "
                f"optimiser, in {', '.join(unfit[:4])}. Nothing was changed. Use the code and the "
                "version of optax that trained it (see run.json), or a new folder."
            )
        return trees.with_leaves(self.base, base | found)

    def newest(self, at_most: int) -> TrainState:
        """The latest sound state up to a step. Any earlier one leads to the same run."""
        for step in reversed(saved.state_steps(self.folder)):
            if step <= at_most:
                try:
                    return self.filled(step, saved.read_state(self.folder, step))
                except DamagedCheckpoint as error:
                    self.warn(f"{error}. Going on from an earlier state.")
        return self.base


def optimiser_state_at(experiment: Experiment, step: int) -> Any:
    """In the optimiser's own types if that is a user's and at hand, and else as nested dicts."""
    leaves = saved.read_state(experiment.folder, step)
    if experiment.optimiser is None or experiment.recipe.is_named:
        return saved.state_tree(leaves).get("optimiser_state")
    like = jax.eval_shape(experiment.updater.init, experiment.shapes["params"])
    zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
    own = {name: x for name, x in leaves.items() if name.startswith("optimiser_state")}
    store = StateStore(experiment.folder, TrainState(None, {}, zeros), experiment.host.warn)
    return store.filled(step, own).optimiser_state
