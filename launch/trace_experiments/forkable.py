"""A training that forks can branch from: one of ours, or one that a Trainer saved."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from trace_data.training_data import Block, TrainingData, training_data_of
from trace_experiments import training
from trace_experiments.experiment import Experiment, initial_variables
from trace_experiments.manifest import check_training
from trace_experiments.recording import StateStore, in_float32
from trace_experiments.releases import check_methods
from trace_jax.errors import Diverged, require
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import TrainState
from trace_jax.training.origin import Origin
from trace_jax.training.resuming import origin_of_trainer


def check_finished(experiment: Experiment) -> None:
    require(experiment.checkpoints is None, "This needs a run that trace-jax trained.")
    require(
        experiment.optimiser is not None,
        f"{experiment.folder.path} was trained with an optimiser of your own. A folder holds no "
        "code, so give `optimiser` again.",
    )
    check_training(experiment)
    check_methods(experiment)
    progress = experiment.folder.progress()
    require(
        progress and progress.reaches(experiment.schedule.steps),
        f"{experiment.folder.path} has not finished training. Finish it first.",
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Forkable:
    """A run of ours has its examples. Any other needs the `given` data that it was trained on.

    An example is known by its place: in that data if there is any, else in the training split.
    """

    experiment: Experiment
    given: TrainingData | None = None

    @property
    def is_ours(self) -> bool:
        return self.experiment.checkpoints is None

    @property
    def digest(self) -> str:
        """Of the examples that forks train on, where the run folder does not hold them."""
        return "" if self.is_ours or self.given is None else self.given.digest

    @functools.cached_property
    def data(self) -> TrainingData:
        task = self.experiment.study.task
        return training_data_of(task.splits["train"], task) if self.given is None else self.given

    @functools.cached_property
    def records(self) -> Block:
        return self.data.whole()

    def rows_of(self, places: Sequence[int] | np.ndarray) -> list[int]:
        """The rows of the origin's examples that those records make."""
        if self.given is None:
            rows = np.asarray(places)
        elif self.is_ours:
            rows = self.given.rows_in(self.experiment.study.task.splits["train"], places)
        else:
            rows = np.flatnonzero(np.isin(self.records.places, places)[self.records.owners])
        return rows.tolist()

    @functools.cached_property
    def origin(self) -> Origin:
        """Raises a `TraceError` that says why, if the training cannot be forked."""
        experiment = self.experiment
        if experiment.checkpoints is None:
            return self._own_origin()
        require(
            self.given is not None,
            f"{experiment.folder.path} was trained elsewhere, so a fork needs the examples that it "
            "was trained on. Give them with --data=FILE (`data` in Python).",
        )
        return origin_of_trainer(experiment.study.model, experiment.checkpoints, self.records.split)

    def _own_origin(self) -> Origin:
        check_finished(experiment := self.experiment)
        study, schedule = experiment.study, experiment.schedule
        progress = experiment.folder.progress()
        assert progress is not None

        def state_at(step: int) -> TrainState:
            """From the nearest kept state, trained on as the run was."""
            first = experiment.updater.initial_state(initial_variables(study.model, schedule.seed))
            kept = StateStore(experiment.folder, first, experiment.host.warn).newest(step)
            (reached,) = next(self.trainer.train([Lane(kept, schedule.seed)], [step]))
            if reached.diverged_at is not None:
                raise Diverged(reached.diverged_at)
            return reached.state

        return Origin(
            model=study.model,
            fixed={},
            examples=study.task.splits["train"],
            updater=experiment.updater,
            batch_size=schedule.batch_size,
            seed=schedule.seed,
            last=progress.step,
            starts=range(progress.step + 1),
            state_at=state_at,
            measured=in_float32,
        )

    @functools.cached_property
    def repeatable(self) -> bool:
        possible = not self.is_ours or training.can_repeat(self.experiment)
        if not possible:
            self.experiment.host.warn(
                "A model with max pooling cannot be trained repeatably on a GPU, so a fork and its "
                "twin differ by rounding too. The intervals allow for that noise, and freezing "
                "'none' shows it."
            )
        return possible

    @functools.cached_property
    def trainer(self) -> Trainer:
        origin, experiment = self.origin, self.experiment
        return Trainer(
            origin.model,
            origin.examples,
            origin.updater,
            origin.batch_size,
            share_support=experiment.schedule.share_support,
            repeatable=self.repeatable,
            whole=self.is_ours and bool(experiment.statistics),
            fixed=dict(origin.fixed),
            lean=not self.is_ours,  # a fork of ours must round as the run did
        )

    def seed_of(self, replicate: int) -> int:
        """Of its batches and dropout. Replicate 0 has the origin's own."""
        if not replicate:
            return self.origin.seed
        return int(np.random.SeedSequence([self.origin.seed, replicate]).generate_state(1)[0] >> 1)
