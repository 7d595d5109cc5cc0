"""The test of an explanation: forks before a transition, with its candidates or others frozen."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trace_analysis.findings.explanations import suspects, suspicion
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import Explanation, Moment
from trace_analysis.findings.stages import Stage, parse_stages, stages_of
from trace_analysis.store.stored_run import StoredRun
from trace_data.progress import say_beside_progress
from trace_experiments.experiment import Experiment
from trace_experiments.forks import run_forks
from trace_experiments.spec import Explaining, Freezing
from trace_jax.errors import require
from trace_jax.models.parts import Part, overlap, parts_of
from trace_jax.settings import JOINED

_MOST_CANDIDATES = 4
_REPLICATES = 5


def _sides(
    found: Explanation, count: int, parts: Mapping[str, Part]
) -> tuple[list[str], list[str]]:
    """The candidates, and up to as many controls, which have no part in the finding."""
    order = [head.part for head in sorted(found.heads, key=suspicion, reverse=True)]
    require(
        set(order) <= parts.keys(),
        f"The model's groups do not say which parameters each head has, such as {order[0]}. "
        "Declare them, as in groups={'head': {'L0H0': ['attention/qkv@:,0:16'], ...}}.",
    )
    count = count or max(1, min(len(suspects(found.heads)), _MOST_CANDIDATES))
    involved = found.involved.union(order[:count])
    taken = [piece for head in involved for piece in parts.get(head, ())]
    others = [head for head in order if head not in involved and not overlap(taken, parts[head])]
    return order[:count], others[-count:]


def _stage_of(run: StoredRun, moment: Moment) -> Stage:
    """Its own, or else the threshold halfway through it."""
    if moment.stage:
        return next(stage for stage in stages_of(run) if stage.name == moment.stage)
    key = (Glossary(run).loss or moment.key) if moment.key.label else moment.key
    steps, values, *_ = run.metrics[key]
    start, end = np.interp([moment.before, moment.after], steps, values)
    digits = 2 - int(np.floor(np.log10(abs(end - start) or 1)))
    threshold = round(float(start + end) / 2, digits)
    return parse_stages(f"{key.path}{'<=' if end < start else '>='}{threshold}")[0]


def _fork_time(run: StoredRun, moment: Moment, stage: Stage, at: int) -> int:
    unit = run.steps_per_unit
    time = max(0, 2 * moment.before - moment.after) // unit if at < 0 else at
    done = stage.completion(run.metrics, unit)
    require(
        done is not None and done > moment.before,
        f"This transition cannot be timed: {stage.name} does not first hold, for 3 measurements, "
        "within it. Use `freeze` with --stages of your own.",
    )
    require(
        time * unit < (done or 0),
        f"The transition is halfway by {run.unit} {(done or 0) // unit}. Fork before that (--at).",
    )
    return time


def _with_joint(parts: Sequence[str]) -> list[str]:
    """Heads that stand in for each other are missed only when all are frozen."""
    return [*parts, JOINED.join(sorted(parts))] if len(parts) > 1 else list(parts)


def freeze_heads(
    experiment: Experiment, question: Explaining, run: StoredRun, found: Explanation
) -> Path | None:
    """Returns the report, once no worker has a fork left."""
    moment = found.moment
    heads = parts_of(experiment.study.model.groups, "head", experiment.shapes["params"])
    candidates, controls = _sides(found, question.candidates, heads)
    stage = _stage_of(run, moment)
    time = _fork_time(run, moment, stage, question.at)
    others = f"the controls {', '.join(controls)}" if controls else "no head is left as a control"
    say_beside_progress(
        f"Testing {stage.name} from {run.unit} {time}: the candidates are {', '.join(candidates)}, "
        f"and {others}."
    )
    name = hashlib.sha256(repr((stage, moment.before)).encode()).hexdigest()[:6]
    folder = experiment.folder.fork_test(f"{moment.after}-{name}")
    earlier = folder.design()
    roles = {
        "span": [moment.before, moment.after],
        "candidates": list(dict.fromkeys([*candidates, *(earlier.candidates if earlier else ())])),
        "controls": list(dict.fromkeys([*controls, *(earlier.controls if earlier else ())])),
    }
    spec = Freezing(
        at=[time],
        frozen=[*_with_joint(candidates), *_with_joint(controls)],
        replicates=question.replicates or _REPLICATES,
        max_delay=question.max_delay,
        together=question.together,
        shard=question.shard,
    )
    testing = dataclasses.replace(experiment, folder=folder)
    return run_forks(testing, spec, stages=[stage], roles=roles)
