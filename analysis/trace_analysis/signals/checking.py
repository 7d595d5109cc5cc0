"""A user's model and task, checked together before anything is measured."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study, batch_of_scored
from trace_data import Split, Task
from trace_jax import Batch, Model, Trajectory, devices, trees
from trace_jax.checkpoints.trajectory import last_sound
from trace_jax.errors import NotFinite, TraceError, require
from trace_jax.estimators.hessian import AGREES, ProductCheck, rounding_warning
from trace_jax.models.huggingface import PretrainedModel, token_ids
from trace_jax.models.model import Variables
from trace_jax.models.preflight import preflight

_PREFLIGHT_EXAMPLES = 4
_UNCONFIRMED = "Finite differences were too noisy to confirm this model's Hessian-vector products."
_DIVERGED = "The model's outputs are not finite at its last usable checkpoint: training diverged."
_NOT_COMPARED = "There is no memory to compare this model's Hessian-vector products with float64's."


def _classes_scored(task: Task) -> int:
    """A target without weight may be a marker beyond the classes, such as 255."""
    scored = (split.targets[split.weights > 0].max() for split in task.splits.values())
    return task.classes and 1 + int(max(scored))


def _check_missing_targets(study: Study, variables: Variables, batch: Batch) -> None:
    """Some criteria leave NaN out themselves, so the criterion is tried on one."""
    for name, split in study.task.splits.items():
        scored = split.targets[split.weights > 0]
        missing = ~np.isfinite(scored).reshape(len(scored), -1).all(1)
        if missing.any():
            tried = batch._replace(
                targets=jnp.broadcast_to(scored[missing][0], batch.targets.shape)
            )
            require(
                np.isfinite(study.model.loss(variables, tried)[0]),
                f"{missing.sum():,} targets of the split {name!r} are NaN or infinite, and have a "
                "weight. Give those weight 0.",
            )


def _unmarked_padding(split: Split) -> int | None:
    """A token that stands only in runs of several lengths at one end."""
    if split.mask is not None or split.branches.min() < 0:
        return None
    texts = [x for x in jax.tree.leaves(split.inputs) if x.ndim == 2 and x.dtype.kind in "iu"]
    for side in (*texts, *(tokens[:, ::-1] for tokens in texts)):
        values, counts = np.unique(side[:, 0], return_counts=True)
        is_it = side == values[counts.argmax()]
        runs = np.logical_and.accumulate(is_it, axis=1).sum(1)
        if runs.sum() == is_it.sum() and np.ptp(runs) > 1 and np.mean(runs > 0) > 0.25:
            return int(values[counts.argmax()])
    return None


def _padding_caveats(task: Task) -> list[str]:
    if (token := _unmarked_padding(task.splits["val"])) is None:
        return []
    return [
        f"The input {token} looks like padding, but none is marked, so those positions count "
        "as part of each example. If it is padding, give the splits a `mask` or `lengths`."
    ]


def _padded_to(task: Task) -> int:
    """The length of the training examples, if each has one target and some have padding."""
    mask = task.splits["train"].mask
    return 0 if mask is None or mask.all() else mask.shape[1]


def _token_caveats(model: PretrainedModel, task: Task) -> list[str]:
    """Our own decoder needs no other preflight."""
    caveats = []
    for split in task.splits.values():
        ids, real = token_ids(split.inputs), split.branches >= 0
        require(
            split.weights.ndim == 2 and np.shape(ids) == split.targets.shape == real.shape,
            "A pretrained model needs token ids [examples, positions], with a target for each.",
        )
        read = np.concatenate([ids[real], split.targets[split.weights > 0]])
        caveats += model.check_tokens(read, int(real.sum(1).max()))
    return caveats[:1]


def _with_products_checked(
    study: Study, variables: Variables, batch: Batch, signals: Sequence[Signal]
) -> tuple[Study, list[str]]:
    def loss(variables: Variables) -> jax.Array:
        total, weight = study.model.loss(variables, batch)
        return total / weight

    check, caveats = ProductCheck(loss, variables), []
    is_needed = any(signal.needs_hessian for signal in signals)
    may_be_needed = not all(map(is_ours, signals))  # a user's signal need not say
    if (is_needed or may_be_needed) and not isinstance(study.model, PretrainedModel):
        try:
            value = float(jax.jit(loss)(jax.device_put(variables, devices.home_of(variables))))
            if not np.isfinite(value):
                raise NotFinite(f"The loss is {value} at these parameters. Check the criterion.")
            if not check.confirm(variables):
                caveats.append(_UNCONFIRMED)
        except TraceError as error:
            if is_needed:
                raise
            caveats.append(f"If a signal of yours takes second derivatives, heed this. {error}")
    if not is_needed:
        return study, caveats
    if (gap := check.rounding(variables)) is None:
        return study, [*caveats, _NOT_COMPARED]
    if gap > AGREES:
        caveats.append(rounding_warning(gap))
    return dataclasses.replace(study, rounding=check.rounding), caveats


def checked_study(
    model: Model, task: Task, variables: Variables, signals: Sequence[Signal]
) -> tuple[Study, list[str]]:
    """The study, with its model in the form that signals read, and any caveats."""
    study = Study(model, task, trees.shapes(variables))
    if isinstance(model, PretrainedModel):
        caveats = _token_caveats(model, task)
        batch = batch_of_scored(study, _PREFLIGHT_EXAMPLES // 2)
    else:
        batch = batch_of_scored(study, _PREFLIGHT_EXAMPLES)
        model, caveats = preflight(model, variables, batch, _classes_scored(task), _padded_to(task))
        study = dataclasses.replace(study, model=model)
        _check_missing_targets(study, variables, batch)
    study, about_products = _with_products_checked(study, variables, batch, signals)
    return study, [*caveats, *about_products, *_padding_caveats(task)]


def checked_on_checkpoints(
    model: Model, task: Task, trajectory: Trajectory, signals: Sequence[Signal]
) -> tuple[Study, list[str]]:
    """At the last checkpoint or, since training may have diverged by then, at an early one."""
    try:
        return checked_study(model, task, last_sound(trajectory), signals)
    except NotFinite:
        early = trajectory.steps[len(trajectory.steps) // 10]
        study, caveats = checked_study(model, task, last_sound(trajectory, early), signals)
        return study, [_DIVERGED, *caveats]
