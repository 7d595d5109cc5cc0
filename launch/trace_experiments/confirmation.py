"""Testing the examples that are blamed for a change, by training again without them.

Forks start where the change began. Replicates are added until `findings.confirmation` has a
verdict, or the time is spent. Each fork is stored as it ends, so a later call goes on from there.
"""

import dataclasses
import functools
import math
import shlex
import time
from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.attribution.question import Question
from trace_analysis.attribution.score import Score, score_of
from trace_analysis.findings.confirmation import FEWEST, is_current, judged
from trace_analysis.replay.clock import in_words
from trace_analysis.replay.compile import DoesNotFit, refusing_when_out
from trace_analysis.store.stored_run import StoredRun
from trace_analysis.store.trials import ARMS, Trial, TrialFolder
from trace_data import DataError
from trace_data.progress import progress_bar, say_beside_progress
from trace_data.split import real_positions
from trace_data.training_data import TrainingData
from trace_experiments.experiment import Experiment
from trace_experiments.forkable import Forkable
from trace_experiments.spec import Explaining
from trace_jax import TraceError, devices, trees
from trace_jax.errors import require
from trace_jax.training.interventions import Reweight
from trace_jax.training.loop import Lane, Reached
from trace_jax.training.optimiser import TrainState

_IN_THE_SPAN, _AFTER_IT = 4, 3  # steps at which a fork is scored
_SAMPLE = 64, 512  # the fewest and the most examples of the skill that are scored
_MOST_REPLICATES = 20  # by default. Five would leave many a clear effect unresolved
_TIMED_STEPS = 2
_HOPELESS = 10  # a rough cost this many times the budget is not even timed
_MARGIN = 1.5  # on an estimate, in the minutes that are suggested
_MISCOUNT = 0.25  # of an epoch. A file may well hold a few examples that were kept for validation


class _Unconfirmed(TraceError):
    """Why no fork is trained, and the options with which one would be."""

    def __init__(self, reason: str, **options: float) -> None:
        super().__init__(reason)
        self.options = options


def _remedy(command: str, **options: float) -> str:
    """The command, with these options in place of its own."""
    if not options:
        return ""
    given = [f"{name}={value}" for name, value in options.items()]
    if not command:
        return f"explain(..., {', '.join(given)})"
    replaced = {f"--{name}" for name in (*options, "shard")}
    words, kept = iter(shlex.split(command)), []
    for word in words:
        if word.partition("=")[0] not in replaced:
            kept.append(word)
        elif "=" not in word:
            next(words, None)  # its value
    return shlex.join([*kept, *(f"--{option}" for option in given)])


def _refusal(error: Exception, command: str) -> Trial:
    if isinstance(error, _Unconfirmed):
        return Trial(str(error), _remedy(command, **error.options))
    if isinstance(error, DoesNotFit):
        return Trial("A fork does not fit in memory, so it needs a larger machine.", command)
    return Trial(f"This training cannot be forked. {error}")


def _minutes_for(seconds: float) -> int:
    return math.ceil(_MARGIN * seconds / 60)


@dataclasses.dataclass(frozen=True, eq=False)
class _Forks:
    """All share one compiled step and one compiled score."""

    source: Forkable
    question: Question
    culprits: Sequence[int]
    run: StoredRun

    @functools.cached_property
    def start(self) -> int:
        before = self.question.subject.before
        if not (starts := [step for step in self.source.origin.starts if step <= before]):
            raise _Unconfirmed(f"No fork can start by step {before:,}, where the change began.")
        return starts[-1]

    @functools.cached_property
    def _base(self) -> TrainState:
        return self.source.origin.state_at(self.start)

    @functools.cached_property
    def _score(self) -> Score:
        """Of so few examples that scoring takes a small part of a fork's time."""
        trained = self.source.origin.batch_size * (self.question.subject.after - self.start)
        count = int(np.clip(trained // (2 * _IN_THE_SPAN), *_SAMPLE))
        return score_of(self.question.study, self.question.skill.sample(count), folds=1)

    def _values(self, state: TrainState | Reached) -> np.ndarray:
        variables = state.variables if isinstance(state, Reached) else state.evaluated()
        return self._score.values(self.source.origin.measured(variables))

    @functools.cached_property
    def _at_start(self) -> np.ndarray:
        return self._values(self._base)

    def _train(self, rows: Sequence[int], replicate: int, stops: list[int]) -> Iterator[Reached]:
        seed = self.source.seed_of(replicate)
        lane = Lane(self.source.origin.redrawn(self._base, seed), seed, Reweight("without", rows))
        return (reached for (reached,) in self.source.trainer.train([lane], stops))

    @functools.cached_property
    def _culprits_rows(self) -> list[int]:
        require(rows := self.source.rows_of(self.culprits), "It had none of these examples.")
        return rows

    def scores(self, arm: str, replicate: int, steps: list[int]) -> Iterator[np.ndarray]:
        """Of each sampled example, at each of the steps."""
        rows = self._culprits_rows if arm == "without" else []
        if arm == "control":
            others = np.setdiff1d(self.source.records.places, self.culprits)
            drawn = np.random.default_rng(replicate).permutation(others)[: len(self.culprits)]
            rows = self.source.rows_of(drawn)
        yield self._at_start
        for reached in self._train(rows, replicate, steps[1:]):
            yield self._values(reached) if reached.diverged_at is None else np.nan * self._at_start

    def _checkpoints(self, until: int) -> list[int]:
        known = self.run.index.weights.keys() & set(self.question.trajectory.steps)
        return sorted(step for step in known if self.start <= step <= until)

    def ends(self, asked: int) -> list[int]:
        """The checkpoints at which forks could end, best first: the change must still show."""
        subject, last = self.question.subject, self.source.origin.last
        series = self.run.metrics[subject.key]
        steps, values, *_ = series.where(np.isfinite(series.values))
        later = [step for step in self._checkpoints(asked or last) if step > subject.before]
        start, after, *reached = np.interp([self.start, subject.after, *later], steps, values)
        require(after != start, f"The score of {subject.name} did not change.")
        shown = [
            x for x, y in zip(later, reached, strict=True) if (y - start) / (after - start) > 0.5
        ]
        if not shown or (asked and later[-1] not in shown):
            raise _Unconfirmed(
                f"At step {asked:,} the run shows no more than half of this change.",
                until=subject.after // self.source.experiment.unit,
            )
        within = [] if asked else [end for end in shown if end <= subject.after]
        return sorted({*within, *set(shown).intersection(later[-1:])}, reverse=True)

    def steps(self, until: int) -> list[int]:
        """Evenly spaced across the change, and a few of the run's checkpoints after it."""
        after = min(self.question.subject.after, until)
        across = np.linspace(self.start, after, _IN_THE_SPAN + 1).round().astype(int).tolist()
        later = [step for step in self._checkpoints(until) if step >= after]
        picked = np.linspace(0, len(later) - 1, _AFTER_IT + 1).round().astype(int)
        return sorted({*across, *(later[place] for place in picked)})

    def trial(self, until: int) -> Trial:
        origin, steps = self.source.origin, self.steps(until)
        checkpoints = sorted(set(self._checkpoints(until)).intersection(steps))
        load = self.question.trajectory.load
        original = [float(self._score.values(load(step)).mean()) for step in checkpoints]
        return Trial(
            steps=steps,
            last=origin.last,
            checkpoints=checkpoints,
            weights=[self.run.index.weights[step] for step in checkpoints],
            original=[score if math.isfinite(score) else None for score in original],
            metric=self._score.metric,
            examples=len(self.question.skill),
            assumed=list(origin.assumed),
        )

    def rough_seconds(self, until: int) -> float:
        """Of one fork, with nothing loaded or compiled."""
        origin, split = self.source.origin, self.source.records.split
        tokens = origin.batch_size * np.count_nonzero(real_positions(split)) / len(split)
        operations = 6 * trees.count(self.question.study.like["params"]) * tokens
        return devices.rough_seconds((until - self.start) * operations)

    @functools.cached_property
    def _speed(self) -> tuple[float, float]:
        """The seconds of a step and of a score, once they are compiled."""
        stops = self._train(self._culprits_rows, 1, [self.start + 1, self.start + 1 + _TIMED_STEPS])
        self._values(next(stops))
        began = time.monotonic()
        reached = next(stops)
        trained = time.monotonic()
        self._values(reached)
        return (trained - began) / _TIMED_STEPS, time.monotonic() - trained

    def seconds(self, until: int) -> float:
        """Of one fork."""
        step, score = self._speed
        return (until - self.start) * step + (len(self.steps(until)) - 1) * score


def _too_dear(seconds: float, spec: Explaining) -> _Unconfirmed:
    return _Unconfirmed(
        f"The {FEWEST * len(ARMS)} forks that could confirm it would take roughly "
        f"{in_words(seconds)}, and {spec.minutes:g} min were allowed.",
        minutes=_minutes_for(seconds + 60),
    )


def _check_size(source: Forkable) -> None:
    """In a part of the data, a few examples may be the only teachers although the run had more."""
    count, epoch = len(source.data), source.origin.epoch
    if epoch and abs(count - epoch) > source.origin.batch_size + _MISCOUNT * epoch:
        raise _Unconfirmed(
            f"The data has {count:,} examples, and an epoch of the training had about "
            f"{epoch:,.0f}, so forks on it would not show what the run needed. Give the examples "
            "as they were trained on, all of them and no others."
        )


def _affordable(forks: _Forks, spec: Explaining, deadline: float) -> Trial:
    """The one that goes on longest, of those whose fewest replicates fit in the time."""
    _check_size(forks.source)
    ends, count = forks.ends(spec.until * forks.source.experiment.unit), FEWEST * len(ARMS)
    if (rough := count * forks.rough_seconds(ends[-1])) >= _HOPELESS * 60 * spec.minutes:
        raise _too_dear(rough, spec)
    for until in ends:
        if (seconds := count * forks.seconds(until)) <= deadline - time.monotonic():
            return forks.trial(until)
    raise _too_dear(seconds, spec)


def _is_settled(forks: _Forks, folder: TrialFolder, trial: Trial) -> bool:
    scores = folder.scores(trial)
    found = judged(forks.question.subject, len(forks.culprits), trial, scores)
    return bool(len(scores)) and found.verdict != "unresolved"


def _add_replicates(
    forks: _Forks, folder: TrialFolder, trial: Trial, spec: Explaining, deadline: float
) -> Trial:
    """Returns the trial, with why it stopped. The fewest are begun while any time is left."""
    first, until, command = trial.steps[0], trial.steps[-1], forks.question.command
    each, done = forks.seconds(until), len(folder.scores(trial))
    most = spec.replicates or _MOST_REPLICATES
    named = "example" if len(forks.culprits) == 1 else f"{len(forks.culprits):,} examples"
    say_beside_progress(
        f"Forks from step {first:,} to {until:,} will test the {named}. "
        f"A replicate is {len(ARMS)} forks, and takes roughly {in_words(len(ARMS) * each)}. A "
        f"verdict needs at least {FEWEST}; the limits are {most} and {spec.minutes:g} min."
    )
    reason = f"The limit of {most} replicates was reached."
    for replicate in range(done + 1, most + 1):
        arms, began = folder.lacking(trial, replicate), time.monotonic()
        if deadline - began < (len(arms) * each if replicate > FEWEST else 0):
            reason = f"The {spec.minutes:g} min were spent."
            break
        with progress_bar(f"replicate {replicate}", len(arms) * len(trial.steps), "score") as bar:
            for arm in arms:
                scores = []
                for values in forks.scores(arm, replicate, trial.steps):
                    scores.append(values)
                    bar.update()
                folder.write_scores(trial, replicate, arm, np.array(scores))
        each, done = (time.monotonic() - began) / len(arms), replicate
        if _is_settled(forks, folder, trial):
            whole = _minutes_for(FEWEST * len(ARMS) * forks.seconds(trial.last) + 60)
            end = trial.last // forks.source.experiment.unit
            return dataclasses.replace(trial, remedy=_remedy(command, until=end, minutes=whole))
    more = max(FEWEST, done)
    minutes = _minutes_for(more * len(ARMS) * each + 60)
    remedy = _remedy(command, replicates=max(most, done + more), minutes=minutes)
    return dataclasses.replace(trial, reason=reason, remedy=remedy)


def confirm(
    experiment: Experiment,
    question: Question,
    data: TrainingData,
    culprits: Sequence[int],
    spec: Explaining,
) -> None:
    """`findings.confirmation.confirmation_of` reads the result.

    Forks that an earlier call began are added to, unless `spec.until` asks for another end.
    """
    folder = TrialFolder(question.folder, data.digest, culprits)
    forks = _Forks(Forkable(experiment, data), question, culprits, StoredRun(experiment.folder))
    with folder.training():
        deadline, earlier = time.monotonic() + 60 * spec.minutes, folder.trial()
        if earlier and not (earlier.steps and is_current(earlier, forks.run)):
            earlier = None
        try:
            with refusing_when_out("a fork"):
                trial = earlier
                if not trial or spec.until * experiment.unit not in (0, trial.steps[-1]):
                    trial = _affordable(forks, spec, deadline)
                if spec.minutes and not _is_settled(forks, folder, trial):
                    remedy = _remedy(question.command, minutes=math.ceil(spec.minutes))
                    reason = "The forks have not finished."
                    folder.write_trial(dataclasses.replace(trial, reason=reason, remedy=remedy))
                    trial = _add_replicates(forks, folder, trial, spec, deadline)
                folder.write_trial(trial)
        except (TraceError, DataError) as error:
            refused = _refusal(error, question.command)
            if earlier is None:
                folder.write_trial(refused)
            else:
                experiment.host.warn(f"{refused.reason} The earlier forks stand. {refused.remedy}")
