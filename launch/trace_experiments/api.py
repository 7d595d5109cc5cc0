"""The library's functions."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis import Run, open_run
from trace_analysis.report import write_report
from trace_analysis.signals.registry import SignalSpec
from trace_analysis.store.folder import RunFolder
from trace_data import Task
from trace_experiments import explaining, forks, sweeps, trained_on, training
from trace_experiments.experiment import (
    NOT_IN_PYTHON,
    PYTHON_DEFAULTS,
    Experiment,
    Host,
    for_forking,
    for_saved,
    for_training,
)
from trace_experiments.spec import (
    Explaining,
    Forking,
    Freezing,
    Schedule,
    Sweeping,
    as_list,
    picked,
    takes,
)
from trace_jax import Batch, Model, TraceError, Trajectory, trees
from trace_jax.batches import sampling
from trace_jax.batches.layout import Capacity, arrays_of, make_layout, plan_of
from trace_jax.errors import require, unknown, whole


@takes(Schedule, NOT_IN_PYTHON, **PYTHON_DEFAULTS)
def train(
    model: Model,
    task: Task,
    out: str | Path,
    steps: int,
    *,
    optimiser: Any = None,
    signals: Sequence[SignalSpec] | None = None,
    stages: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Train a model into a run folder, replay its checkpoints, and write the report.

    It starts from `model.init(jax.random.key(seed))`, and each step descends the weighted mean loss
    of the next of `batches`. Call it again to go on after an interruption, or with more `steps`:
    the weights are those of one unbroken run, and the earlier last step stays as one more
    checkpoint. A call with any other model, data, optimiser or schedule is refused, with the
    difference.

    Args:
        model: from `trace_jax.from_linen`, `from_nnx` or `from_function`.
        task: its `train` split is trained on.
        out: the run folder.
        steps: the updates to make in all.
        optimiser: any optax transformation of the tree under `params`. By default Adam at 0.001.
            Of a schedule-free one, the averaged weights are saved and measured.
        signals: to measure on the checkpoints, as for `trace_analysis.analyse`.
        stages: thresholds to time, such as `"performance/token_accuracy/train>=0.99"`. Their
            signals are measured during training.
        settings: of the signals, such as `{"curvature.k": 5}`. The run remembers them.

    Returns:
        The run, as `trace_analysis.open_run` gives it.

    Examples:
        >>> import numpy as np, optax, trace_data, trace_experiments, trace_jax
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> model = trace_jax.from_function(lambda w, x: x @ w, lambda key: np.zeros((2, 2)))
        >>> run = trace_experiments.train(
        ...     model, task, "sgd", steps=40, optimiser=optax.sgd(1.0), checkpoint_every=5,
        ...     signals=[], stages=["performance/loss<=0.1"],
        ... )
        >>> run.findings.stages
        {'performance/loss<=0.1': 10}
    """
    experiment = for_training(
        RunFolder.at(out), {}, model, task, steps, optimiser, signals, stages, settings, **options
    )
    if training.train_and_measure(experiment):
        write_report(experiment.folder)
    return open_run(out)


def _reopened(
    out: str | Path,
    model: Model,
    task: Task,
    optimiser: Any,
    signals: Sequence[SignalSpec],
    settings: Mapping[str, Any] | None,
    checkpoints: Trajectory | str | Path | None,
    base: str | Path,
) -> Experiment:
    folder = RunFolder.at(out)
    if folder.manifest().trained_here:
        require(
            checkpoints is None and not base,
            f"{folder.path} holds its own checkpoints. Leave out `checkpoints` and `base`.",
        )
        return for_forking(folder, model, task, optimiser, signals, settings)
    require(
        optimiser is None,
        f"{folder.path} was trained elsewhere, and its optimiser is read from a Trainer's "
        "checkpoints. Leave out `optimiser`.",
    )
    return for_saved(folder, model, task, signals, settings, checkpoints, base)


@takes(Forking)
def fork(
    model: Model,
    task: Task,
    out: str | Path,
    *,
    data: Any = None,
    checkpoints: Trajectory | str | Path | None = None,
    base: str | Path = "",
    optimiser: Any = None,
    signals: Sequence[SignalSpec] = (),
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Train a run on from an earlier step with a change, and report what that delays or costs.

    Each fork is compared with a twin, which starts from the same state, takes the same batches and
    changes nothing. Every value that names a change gets forks of its own. The cost is printed
    before training starts. Call it again to go on, or to add forks or replicates.

    Args:
        model: the one that was trained. Another is refused.
        task: likewise.
        out: the folder that `train` wrote, or that `analyse` wrote of a Trainer's checkpoints.
        data: the examples that a Trainer was given, as for `explain`.
        checkpoints: those that `analyse` was given. A run of `trace-jax run` remembers its own.
        base: likewise.
        optimiser: the one that `train` was given, if any.
        signals: those of your own that the stages name.
        settings: of the stages' signals. By default the run's.

    Returns:
        The run. `findings.plasticity.effects` has each delay in steps, its interval and a verdict,
        and `findings.fork_outcomes` the same for the final scores.

    Examples:
        >>> import numpy as np, optax, trace_data, trace_experiments, trace_jax
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> model = trace_jax.from_function(
        ...     lambda p, x: x @ p["w"], lambda key: {"w": np.zeros((2, 2))}
        ... )
        >>> sgd, stage = optax.sgd(1.0), "performance/loss<=0.1"
        >>> run = trace_experiments.train(
        ...     model, task, "forked", steps=40, optimiser=sgd, signals=[], stages=[stage]
        ... )
        >>> run = trace_experiments.fork(model, task, run, optimiser=sgd, at=[4], frozen=["w"])
        >>> run.findings.plasticity.effects[0].verdict
        'delayed'
    """
    spec = Forking.of_keywords(options)
    experiment = _reopened(out, model, task, optimiser, signals, settings, checkpoints, base)
    forks.run_forks(experiment, spec, trained_on.from_python(experiment, data))
    return open_run(out)


@takes(Freezing)
def freeze(
    model: Model,
    task: Task,
    out: str | Path,
    *,
    optimiser: Any = None,
    signals: Sequence[SignalSpec] = (),
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """`fork` with each layer frozen in turn, to find until when each had to keep learning.

    A frozen part's parameters keep every bit, whatever the momentum or decay, and so do its running
    statistics, such as BatchNorm's.

    Args:
        model: the one that was trained. Another is refused.
        task: likewise.
        out: the folder that `train` wrote.
        optimiser: likewise, if `train` was given one.
        signals: those of your own that the stages name.
        settings: of the stages' signals. By default the run's.

    Returns:
        The run. `findings.plasticity.effects` has each delay in steps, its interval and a verdict.

    Examples:
        >>> import numpy as np, optax, trace_data, trace_experiments, trace_jax
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> model = trace_jax.from_function(
        ...     lambda p, x: x @ p["w"], lambda key: {"w": np.zeros((2, 2))}
        ... )
        >>> sgd, stage = optax.sgd(1.0), "performance/loss<=0.1"
        >>> run = trace_experiments.train(
        ...     model, task, "frozen", steps=40, optimiser=sgd, signals=[], stages=[stage]
        ... )
        >>> run = trace_experiments.freeze(model, task, run, optimiser=sgd, at=[4])
        >>> run.findings.plasticity.effects[0].verdict
        'delayed'
    """
    spec = Freezing.of_keywords(options)
    experiment = for_forking(RunFolder.at(out), model, task, optimiser, signals, settings)
    forks.run_forks(experiment, forks.with_every_layer(experiment, spec))
    return open_run(out)


@takes(Explaining)
def explain(
    model: Model,
    task: Task,
    out: str | Path,
    *,
    data: Any = None,
    checkpoints: Trajectory | str | Path | None = None,
    base: str | Path = "",
    optimiser: Any = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Find which parts carry a skill and which examples taught it, and confirm that by forks.

    With no skills, it explains a transition in the validation loss. If `train` made the run and
    the model marks its sites and declares its heads, it then also tests those heads by freezing.

    Args:
        model: the one that the run is of. Another is refused.
        task: likewise.
        out: the folder that `train` or `analyse` wrote.
        data: the examples that it was trained on, to ask which taught it: `"train"` for the
            task's own, a `trace_data.Split`, a file, or what `read_training_data` returns.
        checkpoints: those that `analyse` was given. A run of `trace-jax run` remembers its own.
        base: likewise.
        optimiser: the one that `train` was given, if any.
        settings: of the signals. By default the run's.

    Returns:
        The run. `findings.parts` and `findings.examples` rank the two, `findings.explained` has
        the verdicts, and `findings.fork_tests` the frozen heads.

    Examples:
        Only the first of two weights is trained.

        >>> import numpy as np, trace_analysis, trace_data, trace_experiments, trace_jax
        >>> model = trace_jax.from_function(lambda p, x: x @ (p["first"] + p["second"]))
        >>> weights = lambda step: {"params": {"first": step * np.eye(2), "second": np.eye(2)}}
        >>> saved = trace_jax.Trajectory(range(4), weights)
        >>> split = trace_data.Split(np.tile(np.eye(2), (4, 1)), np.tile([0, 1], 4))
        >>> task = trace_data.skill_task([trace_data.Skill("copying", split)])
        >>> _ = trace_analysis.analyse(model, task, saved, "copied", signals=["skills"])
        >>> run = trace_experiments.explain(model, task, "copied", checkpoints=saved)
        >>> top = run.findings.parts[0]
        >>> top.skill, top.part, round(top.share, 2), round(top.necessity, 2)
        ('copying', 'first', 1.0, 1.0)
    """
    if isinstance(options.get("skill"), str):
        options["skill"] = [options["skill"]]
    spec = Explaining.of_keywords(options)
    experiment = _reopened(out, model, task, optimiser, (), settings, checkpoints, base)
    explaining.explain(experiment, spec, trained_on.from_python(experiment, data))
    return open_run(out)


def _labelled(axis: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        values = as_list(f"the grid's {axis}", values)
        require(
            all(isinstance(value, int | np.integer) for value in values),
            f"Name each {axis} of the grid, as in {{'{axis}': {{'first': ..., 'second': ...}}}}.",
        )
        values = {value: value for value in values}
    require(values, f"The grid's {axis} has no values. Give it some.")
    return {str(label): value for label, value in values.items()}


@takes(Sweeping, and_others=True)
def sweep(
    model: Model | None,
    task: Task | None,
    out: str | Path,
    *,
    grid: Mapping[str, Any] | None = None,
    **options: Any,
) -> Path | None:
    """Train every combination of a grid with each seed, and write one report that compares them.

    Finished runs are checked and skipped. A run that fails does not stop the others; the error is
    raised at the end.

    Args:
        model: as for `train`; None if the grid has it.
        task: likewise.
        out: the folder that holds a run folder for each point, and the comparison.
        grid: for `model`, `task` or any argument of `train`, the values to try: a list of whole
            numbers, or a dict from a name to each value.
        **options: the other arguments of `train`, such as `steps`.

    Returns:
        The path of the comparison's `report.html`, or None while other shards are at work.

    Examples:
        >>> import jax, numpy as np, optax, trace_data, trace_experiments, trace_jax
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> model = trace_jax.from_function(
        ...     lambda w, x: x @ w, lambda key: jax.random.normal(key, (2, 2))
        ... )
        >>> rates = {"slow": optax.sgd(0.1), "fast": optax.sgd(1.0)}
        >>> report = trace_experiments.sweep(
        ...     model, task, "rates", seeds=[0, 1], grid={"optimiser": rates},
        ...     steps=2, signals=["performance"],
        ... )
        >>> sorted(path.name for path in report.parent.glob("*seed0"))
        ['optimiser=fast-seed0', 'optimiser=slow-seed0']
    """
    spec, own = picked(Sweeping, options), vars(Sweeping())
    common = {name: value for name, value in options.items() if name not in own}
    axes = {axis: _labelled(axis, values) for axis, values in (grid or {}).items()}
    known = [name for name in inspect.signature(train).parameters if name not in ("out", "seed")]
    for name in (*axes, *common):
        require(name != "seed", "Give the sweep `seeds`, not `seed`.")
        if name not in known:
            raise unknown("argument of train", name, known)
    require("steps" in axes.keys() | common.keys(), "Give the sweep `steps`.")
    require(spec.seeds, "Give the sweep at least one seed.")

    def point(folder: RunFolder, choice: sweeps.Choice, seed: int) -> sweeps.Point:
        chosen = {axis: axes[axis][label] for axis, label in choice.items()}
        given = {"model": model, "task": task, **common, **chosen, "seed": seed}
        signals, settings = given.get("signals"), given.get("settings") or {}
        request = {
            "steps": whole("steps", given["steps"]),
            "signals": signals and [signal for signal in signals if isinstance(signal, str)],
            "settings": {name: repr(value) for name, value in settings.items()},
        }
        return sweeps.Point(folder, request, lambda: for_training(folder, choice, **given))

    path, labels = RunFolder.at(out).path, {axis: list(values) for axis, values in axes.items()}
    groups = sweeps.grid_points(path, labels, spec.seeds, point)
    report, failures = sweeps.run_sweep(path, groups, spec, Host())
    if failures:
        (name, error), *others = failures.items()
        more = f" So did {', '.join(name for name, _ in others)}." if others else ""
        raise TraceError(f"The run {name} failed: {error}{more}") from error
    return report


def batches(task: Task, *, batch_size: int = 128, seed: int = 0) -> Iterator[Batch]:
    """The batches that `train` takes, from step 0 on and without end.

    Each epoch shows every training example once, in a new order, so its last batch may be short.

    Args:
        task: as given to `train`.
        batch_size: likewise.
        seed: likewise.

    Examples:
        >>> import itertools, numpy as np, trace_data, trace_experiments
        >>> split = trace_data.Split(np.ones((10, 3)), np.zeros(10, int))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> stream = trace_experiments.batches(task, batch_size=4)
        >>> [len(batch.inputs) for batch in itertools.islice(stream, 4)]
        [4, 4, 2, 4]
    """
    schedule = Schedule(seed=seed, batch_size=batch_size)
    layout = make_layout(task.splits["train"], packed=False)
    size = min(schedule.batch_size, len(layout))
    whole_batch = Capacity(chunks=1, rows=size, slots=size * layout.row_length)
    arrays = arrays_of(layout)

    def batch_at(step: int) -> Batch:
        steps = range(step, step + 1)
        draws, _ = sampling.draw_steps(layout, size, schedule.seed, steps, whole_batch)
        plan = trees.take(plan_of(layout, whole_batch, arrays, trees.take(draws, 0)), 0)
        return trees.take(layout.gather(layout.table, plan), plan.cells[:, 0] >= 0)

    return map(batch_at, itertools.count())
