"""How a Hugging Face Trainer trained: its optimiser, schedule, batches and loss."""

import dataclasses
from typing import Literal

import numpy as np

from trace_jax.checkpoints import read
from trace_jax.checkpoints.discover import is_trainers
from trace_jax.checkpoints.trajectory import Trajectory, paths_of


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainerSettings:
    """None stands for what the checkpoints do not say."""

    rates: np.ndarray  # of the update that takes each step to the next
    last: int  # the last checkpoint's step
    batch_size: int  # over all devices and accumulated batches
    clip_norm: float = 0.0  # 0 is none
    max_length: int | None = None
    scored: Literal["all", "answers"] | None = None  # the tokens that had a loss
    refusal: str = ""  # why no fork can go on with this training
    assumed: tuple[str, ...] = ()  # in sentences

    def rate(self, step: int) -> float:
        """Of the update that takes `step` to `step + 1`."""
        return float(self.rates[min(step, len(self.rates) - 1)])


def settings_of(trajectory: Trajectory) -> TrainerSettings | None:
    """None if no Trainer saved these checkpoints."""
    saved = {step: path for step, path in paths_of(trajectory).items() if is_trainers(path)}
    if not saved:
        return None
    last = max(saved)
    state = read.read_json(saved[last] / read.TRAINER_STATE)
    log = {x["step"] - 1: x["learning_rate"] for x in state["log_history"] if "learning_rate" in x}
    rates = np.interp(np.arange(last + 1), list(log), list(log.values()))
    return TrainerSettings(rates=rates, last=last, batch_size=state["train_batch_size"])
