"""All that a fork needs of the training that it branches from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from trace_jax.batches.layout import Examples
from trace_jax.models.model import Model, Variables
from trace_jax.training.optimiser import TrainState, Updater
from trace_jax.trees import Tree


@dataclasses.dataclass(frozen=True)
class Origin:
    """A training of ours, or one that is rebuilt from another trainer's checkpoints."""

    model: Model  # what is trained. Under LoRA its parameters are the factors
    fixed: Mapping[str, Tree]  # collections that every step reads and no state holds
    examples: Examples
    updater: Updater
    batch_size: int
    seed: int
    last: int  # the step at which the training ended
    starts: Sequence[int]  # the steps at which a fork can start, rising
    state_at: Callable[[int], TrainState]
    measured: Callable[[Variables], Variables]  # a state's variables to those of the run's model
    # Such a state for a replicate's seed: what was random in it and not saved is drawn again.
    redrawn: Callable[[TrainState, int], TrainState] = lambda state, seed: state
    assumed: Sequence[str] = ()  # in sentences
    epoch: float | None = None  # the examples in one, to within a batch, if the log shows that
    # Why a part of the run's model is not one of `model`, and so cannot be frozen.
    unfreezable: Mapping[str, str] = dataclasses.field(default_factory=dict)
