"""The library's functions."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trace_analysis import Run, open_run
from trace_analysis.report import write_report
from trace_analysis.selection import as_stages
from trace_analysis.shards import as_shard
from trace_analysis.signals.registry import SignalSpec
from trace_analysis.store.folder import RunFolder
from trace_data import Task
from trace_experiments import pipeline, preparing, sweeping
from trace_experiments.explaining import run_test
from trace_experiments.fork_plan import Freezes
from trace_experiments.freezing import run_forks
from trace_experiments.host import Host
from trace_experiments.preparing import Arguments, as_list
from trace_experiments.question import Question
from trace_experiments.replicates import REPLICATES
from trace_experiments.schedule import Schedule
from trace_jax import Batch, Model, TraceError, trees
from trace_jax.batches import sampling
from trace_jax.batches.packing import make_layout
from trace_jax.errors import require, unknown, whole


def train(
    model: Model,
    task: Task,
    out: str | Path,
    steps: int,
    *,
    optimiser: Any = None,
    batch_size: int = 128,
    checkpoint_every: int | None = None,
    seed: int = 0,
    signals: Sequence[SignalSpec] | None = None,
    stages: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    measure_every: int = 0,
    early_checkpoints: int = 0,
    state_every: int = 10,
    stop_early: bool = False,
    repeatable: bool = False,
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
        batch_size: the examples in a step.
        checkpoint_every: the steps between checkpoints. By default a twentieth of the first
            call's `steps`.
        seed: of the weights, the order of the batches, and dropout.
        signals: to measure on the checkpoints, as for `trace_analysis.analyse`.
        stages: thresholds to time, such as `"performance/token_accuracy/train>=0.99"`. Their
            signals are measured during training.
        settings: of the signals, such as `{"curvature.k": 5}`. The run remembers them.
        measure_every: the steps between measurements of the stages, to time them more finely than
            the checkpoints do. 0 measures at the checkpoints only.
        early_checkpoints: how many more to save before the first regular one, log-spaced.
        state_every: keep the optimiser's state at every n-th checkpoint. Forks start sooner from
            more of them, at the cost of disk.
        stop_early: end the run once every stage is complete.
        repeatable: on a GPU, train with slower kernels that give the same bits each time. A CPU
            always does.

    Returns:
        The run, as `trace_analysis.open_run` gives it.

    Example:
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
    given = Arguments(
        model=model,
        task=task,
        steps=steps,
        optimiser=optimiser,
        batch_size=batch_size,
        checkpoint_every=checkpoint_every,
        seed=seed,
        signals=signals,
        stages=stages,
        settings=settings,
        measure_every=measure_every,
        early_checkpoints=early_checkpoints,
        state_every=state_every,
        stop_early=stop_early,
        repeatable=repeatable,
    )
    experiment = preparing.for_training(RunFolder.at(out), given)
    if pipeline.train_and_measure(experiment):
        write_report(experiment.folder)
    return open_run(out)


def freeze(
    model: Model,
    task: Task,
    out: str | Path,
    *,
    optimiser: Any = None,
    at: Sequence[int] | None = None,
    frozen: Sequence[str] | None = None,
    replicates: int = REPLICATES,
    stages: Sequence[str] = (),
    tolerance: float = 0.0,
    max_delay: int = 0,
    signals: Sequence[SignalSpec] = (),
    settings: Mapping[str, Any] | None = None,
    together: int | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Run:
    """Fork a finished run with one part frozen at a time, and report how late each stage comes.

    Each fork is compared with an unfrozen twin, which starts from the same state and takes the
    same batches. A frozen part's parameters keep every bit, whatever the momentum or decay, and
    so do its running statistics, such as BatchNorm's. The cost is printed before training starts.
    Call it again to go on, or to add forks or replicates.

    Args:
        model: the one that was trained. Another is refused.
        task: likewise.
        out: the folder that `train` wrote.
        optimiser: likewise, if `train` was given one.
        at: the times to freeze from, in the run's unit. By default five across the stages.
        frozen: layers, components, blocks or heads of the model's `groups`, one to a fork.
            `"L0H0+L0H1"` freezes both, and `"none"` nothing. By default every layer but `head`.
        replicates: pairs of forks for each part and time, each on a new order of batches. 3 show
            only a large delay. With 1, the pair keeps the run's order, and gives no verdict.
        stages: thresholds to time in place of the run's own. Times are counted from the first.
        tolerance: a delay that does not count. 0 is the interval between measurements, or 10 in a
            run that counts epochs.
        max_delay: give a fork up this long after its twin's last stage. 0 is the run's length.
        signals: those of your own that the stages name.
        settings: of the stages' signals. By default the run's.
        together: forks to train side by side. By default 1 on a CPU, and 64 elsewhere.
        shard: `(i, n)` trains the i-th of n shares of the forks, for n processes on one folder.
            The last to finish writes the report.

    Returns:
        The run. `findings.plasticity.effects` has each delay in steps, its interval and a verdict.

    Example:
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
        >>> run = trace_experiments.freeze(model, task, run, optimiser=sgd, at=[4], frozen=["w"])
        >>> run.findings.plasticity.effects[0].verdict
        'delayed'
    """
    freezes = Freezes(
        at=[whole("a time in `at`", time) for time in as_list("at", at)],
        frozen=as_list("frozen", frozen),
        stages=as_stages(stages),
        tolerance=float(tolerance),
        max_delay=whole("max_delay", max_delay),
        replicates=whole("replicates", replicates),
    )
    given = Arguments(model, task, 0, optimiser=optimiser, signals=signals, settings=settings)
    experiment = preparing.for_freezing(RunFolder.at(out), given)
    run_forks(experiment, freezes, pipeline.lanes(together), as_shard(shard))
    return open_run(out)


def explain(
    model: Model,
    task: Task,
    out: str | Path,
    *,
    optimiser: Any = None,
    near: int | None = None,
    at: int | None = None,
    candidates: int = 0,
    replicates: int = 5,
    max_delay: int = 0,
    settings: Mapping[str, Any] | None = None,
    together: int | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Run:
    """Test by freezing which heads a transition in performance needed.

    It measures `heads`, ranks the heads by the change in their attention and ablation cost, and
    forks before the transition. The first are frozen one at a time and all together, and so are up
    to as many controls, which have no part in the finding. The model must mark its sites and
    declare its heads among its `groups`.

    Args:
        model: the one that was trained. Another is refused.
        task: likewise.
        out: the folder that `train` wrote.
        optimiser: likewise, if `train` was given one.
        near: a time in the transition or stage to test, in the run's unit. By default the one with
            the strongest candidate.
        at: the time to fork at. By default as long before the transition as that lasts.
        candidates: how many heads to test. 0 is those that stand out, from 1 to 4.
        replicates: forks of each head, on new orders of batches.
        max_delay: give a fork up this long after its twin's transition. 0 is the run's length.
        settings: of the signals. By default the run's.
        together: forks to train side by side. By default 1 on a CPU, and 64 elsewhere.
        shard: `(i, n)` trains the i-th of n shares of the forks, for n processes on one folder.
            The last to finish writes the report.

    Returns:
        The run. Each of `findings.fork_tests` has `candidates`, `controls` and `effects`.

    Example:
        >>> import jax, numpy as np, optax, trace_data, trace_experiments, trace_jax
        >>> def two_heads(p, x):  # the first reads the input, and the second nothing
        ...     outputs = jax.numpy.stack([x @ p["w"][0], 0 * x @ p["w"][1]], axis=1)[:, None]
        ...     return trace_jax.site(outputs, "heads").sum((1, 2))
        >>> heads = {"head": {"L0H0": ["w@0"], "L0H1": ["w@1"]}}
        >>> init = lambda key: {"w": np.zeros((2, 2, 2))}
        >>> model = trace_jax.from_function(two_heads, init, groups=heads)
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task, sgd = trace_data.Task({"train": split, "val": split}), optax.sgd(1.0)
        >>> how = {"optimiser": sgd, "signals": [], "stages": ["performance/loss<=0.1"]}
        >>> run = trace_experiments.train(model, task, "two", steps=40, **how)
        >>> run = trace_experiments.explain(model, task, run, optimiser=sgd, replicates=2)
        >>> [(e.layer, e.verdict) for e in run.findings.fork_tests[0].effects]
        [('L0H0', 'delayed'), ('L0H1', 'no_effect')]
    """
    asked = {"near": near, "at": at, "candidates": candidates, "replicates": replicates}
    asked["max_delay"] = max_delay
    question = Question(**{name: whole(name, x) for name, x in asked.items() if x is not None})
    given = Arguments(model, task, 0, optimiser=optimiser, signals=(), settings=settings)
    experiment = preparing.for_freezing(RunFolder.at(out), given)
    run_test(experiment, question, pipeline.lanes(together), as_shard(shard))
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


def sweep(
    model: Model | None,
    task: Task | None,
    out: str | Path,
    *,
    seeds: Sequence[int] = (0,),
    grid: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (0, 1),
    together: int | None = None,
    **options: Any,
) -> Path | None:
    """Train every combination of a grid with each seed, and write one report that compares them.

    Finished runs are checked and skipped. A run that fails does not stop the others; the error is
    raised at the end.

    Args:
        model: as for `train`; None if the grid has it.
        task: likewise.
        out: the folder that holds a run folder for each point, and the comparison.
        seeds: each combination is trained with each, and they are averaged.
        grid: for `model`, `task` or any argument of `train`, the values to try: a list of whole
            numbers, or a dict from a name to each value.
        shard: `(i, n)` does the i-th of n shares, for n processes on one folder.
        together: seeds to train side by side. By default 1 on a CPU, and 64 elsewhere.
        **options: the other arguments of `train`, such as `steps`.

    Returns:
        The path of the comparison's `report.html`, or None while other shards are at work.

    Example:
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
    axes = {axis: _labelled(axis, values) for axis, values in (grid or {}).items()}
    known = [field.name for field in dataclasses.fields(Arguments) if field.name != "seed"]
    for name in (*axes, *options):
        require(name != "seed", "Give the sweep `seeds`, not `seed`.")
        if name not in known:
            raise unknown("argument of train", name, known)
    require("steps" in axes.keys() | options.keys(), "Give the sweep `steps`.")
    seeds = [whole("a seed", seed) for seed in as_list("seeds", seeds)]
    require(seeds, "Give the sweep at least one seed.")

    def point(folder: RunFolder, choice: sweeping.Choice, seed: int) -> sweeping.Point:
        chosen = {axis: axes[axis][label] for axis, label in choice.items()}
        given = Arguments(**{"model": model, "task": task, **options, **chosen}, seed=seed)
        request = {
            "steps": whole("steps", given.steps),
            "signals": given.signals and [s for s in given.signals if isinstance(s, str)],
            "settings": {name: repr(value) for name, value in (given.settings or {}).items()},
        }
        return sweeping.Point(
            folder, request, lambda: preparing.for_training(folder, given, choice)
        )

    path, labels = RunFolder.at(out).path, {axis: list(values) for axis, values in axes.items()}
    groups = sweeping.grid_points(path, labels, seeds, point)
    share, lanes = as_shard(shard), pipeline.lanes(together)
    report, failures = sweeping.run_sweep(path, groups, share, lanes, Host())
    for name, error in failures.items():
        others = f" So did {', '.join(list(failures)[1:])}." * (len(failures) > 1)
        raise TraceError(f"The run {name} failed: {error}{others}") from error
    return report


def batches(task: Task, *, batch_size: int = 128, seed: int = 0) -> Iterator[Batch]:
    """The batches that `train` takes, from step 0 on and without end.

    Each epoch shows every training example once, in a new order, so its last batch may be short.

    Args:
        task: as given to `train`.
        batch_size: likewise.
        seed: likewise.

    Example:
        >>> import itertools, numpy as np, trace_data, trace_experiments
        >>> split = trace_data.Split(np.ones((10, 3)), np.zeros(10, int))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> stream = trace_experiments.batches(task, batch_size=4)
        >>> [len(batch.inputs) for batch in itertools.islice(stream, 4)]
        [4, 4, 2, 4]
    """
    schedule = Schedule(seed=whole("seed", seed), batch_size=whole("batch_size", batch_size))
    layout = make_layout(task.splits["train"], packed=False)
    size = min(schedule.batch_size, len(layout))
    whole_batch = sampling.Capacity(chunks=1, rows=size, slots=size * layout.row_length)
    arrays = jax.device_put(sampling.arrays_of(layout))
    plan_of = jax.jit(functools.partial(sampling.plan_of, layout, whole_batch))

    def batch_at(step: int) -> Batch:
        steps = range(step, step + 1)
        draws, _ = sampling.draw_steps(layout, size, schedule.seed, steps, whole_batch)
        plan = trees.take(jax.device_get(plan_of(arrays, trees.take(draws, 0))), 0)
        return trees.take(layout.gather(layout.table, plan), plan.cells[:, 0] >= 0)

    return map(batch_at, itertools.count())
