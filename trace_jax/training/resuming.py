"""A Hugging Face Trainer's training, rebuilt from its checkpoints so that forks can go on with it.

The order of its batches and its dropout masks are not rebuilt. So a fork is compared with its twin,
and the twin with the checkpoints.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax import trees
from trace_jax.batches.layout import Batch, Examples, make_layout
from trace_jax.batches.sampling import fixed_batches
from trace_jax.checkpoints import read
from trace_jax.checkpoints.trainable import Trainable
from trace_jax.checkpoints.trained import Trained, trainable_in, trained_at
from trace_jax.checkpoints.trainer_settings import TrainerSettings, settings_of
from trace_jax.checkpoints.trajectory import Trajectory, load_sound, paths_of
from trace_jax.errors import CannotResume, require
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.huggingface import PretrainedClassifier, PretrainedModel
from trace_jax.models.model import (
    Model,
    PackedModel,
    PyTorchModel,
    Variables,
    cross_entropy,
    is_packed,
)
from trace_jax.models.parts import Groups, overlap, parts_of
from trace_jax.training.interventions import ScaleRate
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import TrainState, Updater
from trace_jax.training.origin import Origin
from trace_jax.trees import Tree

FIXED = "fixed"  # the collection that holds what was frozen
_ESTIMATING_STEPS = 8
_CHUNK_TOKENS = 2048
_COMPARED_STEPS, _COMPARED_ROWS, _LOGGED_AROUND = 3, 64, 5
_UNSAVED_START = (
    "LoRA's random factor A was not saved at step 0, so each replicate from there draws its own. "
    "B is 0, so the model there is the base."
)


def origin_of_trainer(model: Model, trajectory: Trajectory, examples: Examples) -> Origin:
    """Raises `CannotResume`, with the reason, where a fork would not be of this training."""
    if (settings := settings_of(trajectory)) is None:
        raise CannotResume(
            "A fork needs a run that trace-jax trained, or the checkpoints of a Hugging Face "
            "Trainer, with their trainer_state.json."
        )
    if settings.refusal:
        raise CannotResume(settings.refusal)
    if not isinstance(model, PretrainedModel | PretrainedClassifier):
        raise CannotResume("This model is run through PyTorch, which can only be measured here.")
    trainable = trainable_in(model, trajectory)
    assert trainable is not None
    starts = [step for step in trajectory.steps if step <= settings.last]
    files = {step: path / read.TRAINER_OPTIMISER for step, path in paths_of(trajectory).items()}
    lacking = [step for step in starts if step and not files[step].exists()]
    typical = next((step for step in starts if step and step not in lacking), settings.last)
    trained = trained_at(model, trajectory, typical)
    fixed, assemble = jax.device_put(trained.fixed), jax.jit(full_precision(trained.assemble))
    batch_size, about_batches = _batch_size(settings, examples)
    own = _trainable_model(model, trained, trainable, settings.label_smoothing)
    assumed = [*settings.assumed, *about_batches, *trained.assumed]
    assumed += [_UNSAVED_START] if trainable.unsaved and 0 in starts else []
    assumed += _about_moments(settings, bool(lacking) or trained.momentum is None)

    def state_at(step: int) -> TrainState:
        require(step in starts, f"There is no checkpoint at step {step:,}. Choose from {starts}.")
        there = trained_at(model, trajectory, step)
        if unsaid := [sentence for sentence in there.assumed if sentence not in assumed]:
            raise CannotResume(f"Checkpoint {step:,} is unlike the others. {unsaid[0]}")
        return _resumed(origin, there, step, settings.optimiser.betas[1])

    origin = Origin(
        model=own,
        fixed={FIXED: fixed},
        examples=examples,
        updater=Updater(_optimiser(settings, _decay_mask(trained, trainable)), trained.params),
        batch_size=batch_size,
        seed=settings.seed,
        last=settings.last,
        starts=starts,
        state_at=state_at,
        # On the host, or the device would hold the merged weights twice while they are measured.
        measured=lambda variables: jax.device_get(assemble(variables["params"], fixed)),
        redrawn=functools.partial(_redrawn, trainable.unsaved),
        assumed=assumed,
        epoch=batch_size * steps if (steps := settings.steps_per_epoch) else None,
        unfreezable=_unfreezable(model.groups, own.groups),
    )
    return origin


def _redrawn(names: Sequence[str], state: TrainState, seed: int) -> TrainState:
    """A later checkpoint's A has learned from the data. Shuffled, it keeps only its scale."""
    if state.step or not names:
        return state
    rng, params = np.random.default_rng(seed), state.variables["params"]
    drawn = {name: rng.permuted(np.asarray(params[name])) for name in names}
    return state._replace(variables={**state.variables, "params": params | drawn})


def _about_moments(settings: TrainerSettings, is_lacking: bool) -> list[str]:
    lacks = "Where a checkpoint lacks the optimiser's state, a fork starts with no momentum"
    if settings.optimiser.kind == "sgd":
        return [f"{lacks}."] if is_lacking and settings.optimiser.momentum else []
    estimate = f"and with Adam's second moment estimated from {_ESTIMATING_STEPS} batches"
    return [f"{lacks}, {estimate}."] if is_lacking else []


def _batch_size(settings: TrainerSettings, examples: Examples) -> tuple[int, list[str]]:
    """In examples, and what was assumed for it."""
    count, size, steps = len(examples.weights), settings.batch_size, settings.steps_per_epoch
    if not settings.is_batch_known:
        if steps:
            size = max(1, round(count / steps))
        elif settings.packing and settings.max_length:
            size = max(
                1, round(size * settings.max_length * count / np.sum(examples.branches >= 0))
            )
        cause = "packed several examples to a row" if settings.packing else "left no batch size"
        return size, [
            f"The training {cause}. A fork takes {size:,} examples a step, as it may have."
        ]
    if steps and abs(count - size * steps) > size:
        return size, [
            f"The data has {count:,} examples, and an epoch of the training had about "
            f"{size * steps:,.0f}. So it is not all that was trained on, or not only that, and a "
            "fork sees each example more or less often than the training did."
        ]
    return size, []


# The model


def _trainable_model(
    model: PyTorchModel, trained: Trained, trainable: Trainable, smoothing: float
) -> Model:
    """Its parameters are what was trained."""
    running = trained.running

    def on_trained(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda variables, *rest: function(
            running(variables["params"], variables[FIXED]), *rest
        )

    fields: dict[str, Any] = {
        "criterion": functools.partial(_smoothed, smoothing) if smoothing else model.criterion,
        "causal": model.causal,
        "groups": model.groups if trainable.is_whole else _groups(model, trainable),
    }
    if isinstance(model, PackedModel):
        return PackedModel(on_trained(model.apply), scorer=on_trained(model.scorer), **fields)
    return Model(on_trained(model.apply), **fields)


def _smoothed(smoothing: float, logits: jax.Array, targets: jax.Array) -> jax.Array:
    uniform = -jax.nn.log_softmax(logits).mean(-1)
    return (1 - smoothing) * cross_entropy(logits, targets) + smoothing * uniform


def _groups(model: PyTorchModel, trainable: Trainable) -> Groups:
    """The parts in which something was trained. Heads share their tensors, so they are none."""
    groups: dict[str, dict[str, list[str]]] = {"layer": {}, "component": {}, "block": {}}
    for kind, members in groups.items():
        parts = parts_of(model.groups, kind, model.state_dict.like["params"])
        for name in trainable.spec.parameters:
            slices = trainable.changes(name)
            owners = (owner for owner, part in parts.items() if overlap(part, slices))
            if owner := next(owners, ""):
                members.setdefault(owner, []).append(name)
    return groups


def _unfreezable(every: Groups, trained: Groups) -> dict[str, str]:
    shared = "shares its trained tensors with the layer's other heads. Freeze their attention block"
    untrained = "was not trained, so freezing it would change nothing. Choose a part that was"
    known = {name for members in trained.values() for name in members}
    return {
        name: f"{name} {untrained if kind in trained else shared}."
        for kind, members in every.items()
        for name in members.keys() - known
    }


# The optimiser


def _decay_mask(trained: Trained, trainable: Trainable) -> Tree:
    if not trainable.is_whole:
        return dict(trained.decayed)
    leaves = {x.leaf: own for name, own in trained.decayed.items() for x in trainable.changes(name)}
    return trees.with_leaves(trained.params, leaves)


def _optimiser(settings: TrainerSettings, decayed: Tree) -> optax.GradientTransformation:
    """As PyTorch computes it."""
    own, rates = settings.optimiser, settings.rates.astype(np.float32)
    decay = optax.add_decayed_weights(own.weight_decay, decayed)
    if own.kind == "sgd":
        steps = [decay, optax.trace(own.momentum, own.nesterov)] if own.momentum else [decay]
    else:
        adam = optax.scale_by_adam(*own.betas, own.epsilon)
        steps = [adam, decay] if own.kind == "adamw" else [decay, adam]
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        *steps,
        optax.scale_by_learning_rate(lambda step: jnp.take(rates, step, mode="clip")),
    )


def _resumed(origin: Origin, trained: Trained, step: int, beta_2: float) -> TrainState:
    fresh = origin.updater.initial_state({"params": trained.params})
    momentum, adam = trained.momentum, trained.adam

    def resumed(part: Any) -> Any:
        if isinstance(part, optax.ScaleByScheduleState):
            return part._replace(count=np.int32(step))
        if isinstance(part, optax.TraceState) and momentum is not None:
            return part._replace(trace=momentum)
        if isinstance(part, optax.ScaleByAdamState) and adam:
            return part._replace(
                count=np.int32(adam.updates or step), mu=momentum, nu=adam.second_moment
            )
        if isinstance(part, optax.ScaleByAdamState) and step:
            second = _estimated_second_moment(origin, fresh, beta_2, step)
            return part._replace(count=np.int32(step), nu=second)
        return part

    return TrainState(np.int32(step), fresh.variables, tuple(map(resumed, fresh.optimiser_state)))


def _estimated_second_moment(origin: Origin, fresh: TrainState, beta: float, step: int) -> Tree:
    """From steps that move nothing. Without it, the first would move every weight by the rate."""
    trainer = Trainer(
        origin.model, origin.examples, origin.updater, origin.batch_size, fixed=origin.fixed
    )
    (reached,) = next(trainer.train([Lane(fresh, origin.seed, ScaleRate(0))], [_ESTIMATING_STEPS]))
    second = optax.tree_utils.tree_get(reached.state.optimiser_state, "nu")
    filled = np.float32((1 - beta**step) / (1 - beta**_ESTIMATING_STEPS))
    return jax.tree.map(lambda x: filled * x, second)


# Which tokens had a loss


def likeliest_reading(
    model: Model, trajectory: Trajectory, readings: Mapping[str, Examples]
) -> str | None:
    """The reading of the training data whose loss at the checkpoints is most like the logged one.

    None if the log does not tell them apart, which takes the best to be twice as near as the next.
    """
    settings = settings_of(trajectory)
    if settings is None or not settings.losses:
        return None
    ends = sorted(settings.losses)
    logged = np.repeat([settings.losses[end] for end in ends], np.diff(ends, prepend=0))
    steps = [step for step in trajectory.steps if 0 < step <= len(logged)]
    steps = steps[:: -max(1, -(-len(steps) // _COMPARED_STEPS))]
    batches = {name: _sample(model, examples) for name, examples in readings.items()}

    @jax.jit
    def loss(variables: Variables, stack: Batch) -> jax.Array:
        totals, weights = jax.lax.map(functools.partial(model.loss, variables), stack)
        return totals.sum() / weights.sum()

    gaps = dict.fromkeys(readings, 0.0)
    for step in steps:
        variables = load_sound(trajectory, step)
        theirs = logged[max(0, step - _LOGGED_AROUND) : step + _LOGGED_AROUND].mean()
        for name, stack in batches.items():
            gaps[name] += abs(float(loss(variables, stack)) - theirs)
    best, *others = sorted(gaps, key=gaps.__getitem__)
    return best if all(2 * gaps[best] < gaps[other] for other in others) else None


def _sample(model: Model, examples: Examples) -> Batch:
    layout = make_layout(examples, packed=is_packed(model))
    chosen = np.random.default_rng(0).permutation(len(layout))[:_COMPARED_ROWS]
    return fixed_batches(layout, chosen, _CHUNK_TOKENS)[0]
