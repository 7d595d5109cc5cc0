"""A user's model and task, checked together before anything is measured."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study, batch_of_scored
from trace_data import Split, Task
from trace_data.task import predicts_next_token
from trace_jax import Batch, Model, Trajectory, devices, trees
from trace_jax.checkpoints.trajectory import last_sound
from trace_jax.errors import NotFinite, TraceError, require
from trace_jax.estimators.hessian import AGREES, ProductCheck, rounding_warning
from trace_jax.models.huggingface import PretrainedModel, token_ids
from trace_jax.models.model import PyTorchModel, Variables
from trace_jax.models.preflight import preflight
from trace_jax.models.profile import MASKED

T = TypeVar("T")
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


def _longest_sequence(split: Split) -> int:
    """Each branch goes on from the trunk, and does not see the others."""
    trunk, *branches = ((split.branches == x).sum(1) for x in range(split.branches.max() + 1))
    return int(np.max(trunk + np.max(branches, axis=0) if branches else trunk))


def _token_caveats(model: PretrainedModel, task: Task) -> list[str]:
    """Our own decoder needs no other preflight."""
    caveats = []
    for split in (*task.splits.values(), *(skill.split for skill in task.skills)):
        ids, real = token_ids(split.inputs), split.branches >= 0
        require(
            split.weights.ndim == 2 and np.shape(ids) == split.targets.shape == real.shape,
            "A pretrained model needs token ids [examples, positions], with a target for each.",
        )
        is_masked = model.profile is not None and model.profile.objective == MASKED
        require(
            not (is_masked and (split.branches.max() > 0 or predicts_next_token(split))),
            "The model fills in masked tokens, and these examples are for one that predicts the "
            "next token. Make them with read_skills(..., objective='masked').",
        )
        read = np.concatenate([ids[real], split.targets[split.weights > 0]])
        caveats += model.check_tokens(read, _longest_sequence(split))
    return caveats[:1]


def _at_a_finite_checkpoint(
    trajectory: Trajectory, check: Callable[[Variables], T]
) -> tuple[T, list[str]]:
    """At the last checkpoint or, since training may have diverged by then, at an early one."""
    try:
        return check(last_sound(trajectory)), []
    except NotFinite:
        early = trajectory.steps[len(trajectory.steps) // 10]
        return check(last_sound(trajectory, early)), [_DIVERGED]


@dataclasses.dataclass(frozen=True)
class PutOffCheck:
    """A `Study.rounding` whose products are yet to be checked.

    That takes long for a large model, so a replay does it only before a signal that needs them.
    """

    rounding: Callable[[Variables], float | None]
    caveats_at: Callable[[Variables], list[str]]

    def __call__(self, variables: Variables) -> float | None:
        return self.rounding(variables)

    def caveats(self, trajectory: Trajectory) -> list[str]:
        """Raises `TraceError` if the second derivative is wrong."""
        return _at_a_finite_checkpoint(trajectory, self.caveats_at)[0]


def _with_products_checked(
    study: Study, variables: Variables, batch: Batch, signals: Sequence[Signal], later: bool
) -> tuple[Study, list[str]]:
    def loss(variables: Variables) -> jax.Array:
        total, weight = study.model.loss(variables, batch)
        return total / weight

    def unconfirmed(variables: Variables) -> list[str]:
        if isinstance(study.model, PretrainedModel):
            return []
        value = float(jax.jit(loss)(jax.device_put(variables, devices.home_of(variables))))
        if not np.isfinite(value):
            raise NotFinite(f"The loss is {value} at these parameters. Check the criterion.")
        return [] if check.confirm(variables) else [_UNCONFIRMED]

    def caveats_at(variables: Variables) -> list[str]:
        caveats = unconfirmed(variables)
        if (gap := check.rounding(variables)) is None:
            return [*caveats, _NOT_COMPARED]
        return [*caveats, rounding_warning(gap)] if gap > AGREES else caveats

    check = ProductCheck(loss, variables)
    if not any(signal.needs_hessian for signal in signals):
        try:  # a user's signal need not say that it takes products
            return study, [] if all(map(is_ours, signals)) else unconfirmed(variables)
        except TraceError as error:
            return study, [f"If a signal of yours takes second derivatives, heed this. {error}"]
    if later:
        return dataclasses.replace(study, rounding=PutOffCheck(check.rounding, caveats_at)), []
    return dataclasses.replace(study, rounding=check.rounding), caveats_at(variables)


def checked_study(
    model: Model, task: Task, variables: Variables, signals: Sequence[Signal], later: bool = False
) -> tuple[Study, list[str]]:
    """The study, with its model in the form that signals read, and any caveats.

    `later` leaves the Hessian-vector products to the replay, as a `PutOffCheck`.
    """
    study = Study(model, task, trees.shapes(variables))
    if isinstance(model, PretrainedModel):
        caveats = _token_caveats(model, task)
        batch = batch_of_scored(study, _PREFLIGHT_EXAMPLES // 2)
    else:
        batch = batch_of_scored(study, _PREFLIGHT_EXAMPLES)
        model, caveats = preflight(model, variables, batch, _classes_scored(task), _padded_to(task))
        study = dataclasses.replace(study, model=model)
        _check_missing_targets(study, variables, batch)
    study, about_products = _with_products_checked(study, variables, batch, signals, later)
    return study, [*caveats, *about_products, *_padding_caveats(task)]


def checked_on_checkpoints(
    model: Model, task: Task, trajectory: Trajectory, signals: Sequence[Signal]
) -> tuple[Study, list[str]]:
    later = isinstance(model, PyTorchModel)
    check = functools.partial(checked_study, model, task, signals=signals, later=later)
    (study, caveats), diverged = _at_a_finite_checkpoint(trajectory, check)
    return study, [*diverged, *caveats]
