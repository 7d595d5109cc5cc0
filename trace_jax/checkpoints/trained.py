"""A checkpoint as its optimiser saw it: what was trained, what stayed fixed, and the moments."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trace_jax.checkpoints import read
from trace_jax.checkpoints.discover import is_trainers
from trace_jax.checkpoints.optimisers import SPARED, AdamState, NotAdam, adam_in, states_by_name
from trace_jax.checkpoints.trainable import Trainable, freed, trainable_of, with_free
from trace_jax.checkpoints.trajectory import (
    SavedTrajectory,
    Trajectory,
    load_sound,
    paths_of,
    witnesses,
)
from trace_jax.models.model import Model, PyTorchModel, Variables
from trace_jax.trees import Tree


@dataclasses.dataclass(frozen=True)
class Trained:
    """Its structure and its functions are the same at every step, so one program serves all."""

    params: Tree  # real floats: LoRA's factors, or the tensors that were not frozen
    fixed: Tree  # arrays, to pass to a compiled program as an argument
    assemble: Callable[[Tree, Tree], Variables]  # `params` and `fixed` to variables, in pure JAX
    # The same for the model's `apply` and `loss` alone. It does not multiply LoRA's factors out,
    # so the base is neither copied nor differentiated.
    running: Callable[[Tree, Tree], Variables]
    adam: AdamState | None = None  # with a second moment like `params`
    momentum: Tree = None  # Adam's first moment or SGD's, of a Trainer's checkpoint
    decayed: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # by PyTorch's names
    assumed: tuple[str, ...] = ()  # in sentences


def trained_at(model: Model, trajectory: Trajectory, step: int) -> Trained:
    """Raises `CannotResume` for the rare adapter whose factors cannot be trained."""
    if (trainable := trainable_in(model, trajectory)) is None:
        return _all_free(trajectory, step)
    params, fixed = trainable.load(step)
    decayed = {name: not re.search(SPARED, name.lower()) for name in trainable.spec.parameters}
    found = Trained(params, fixed, *trainable.functions, decayed=decayed)
    if step not in (paths := paths_of(trajectory)):
        return found
    witness = witnesses(
        list(paths if len(paths) > 1 else trajectory.steps),
        lambda other: {"params": params if other == step else trainable.load(other)[0]},
    )
    try:
        optimiser = _readable(read.read_trainers(paths[step] / read.TRAINER_OPTIMISER))
        states = optimiser and states_by_name(optimiser, trainable.spec, lambda: witness(step))
    except NotAdam as error:
        cause = str(error).partition(". Make")[0]
        return dataclasses.replace(found, assumed=(f"optimizer.pt is not used, since {cause}.",))
    return _with_states(found, states, trainable) if states else found


def trainable_in(model: Model, trajectory: Trajectory) -> Trainable | None:
    """None unless the checkpoints are a Trainer's, or adapters."""
    if not (isinstance(model, PyTorchModel) and isinstance(trajectory, SavedTrajectory)):
        return None
    if not (trajectory.lora or any(map(is_trainers, trajectory.paths.values()))):
        return None
    if (key := (trainable_in, model)) not in trajectory.cache:
        trajectory.cache[key] = trainable_of(model, trajectory)
    return trajectory.cache[key]


def _all_free(trajectory: Trajectory, step: int) -> Trained:
    variables, adam = load_sound(trajectory, step), None
    if trajectory.optimiser_state:
        with contextlib.suppress(NotAdam):  # another optimiser's state has no moments to give
            adam = adam_in(trajectory.optimiser_state(step), variables["params"])
    return Trained(*freed(variables), with_free, with_free, adam)


def _readable(optimiser: Mapping[str, Any]) -> dict[str, Any]:
    """Its parameters that have a state, each with its group. Empty if there are none.

    SGD's state is written as that of an Adam whose second moment is 1, to be matched as that is.
    """
    states, groups = {}, []
    for group in optimiser.get("param_groups", ()):
        places = [i for i, x in enumerate(group["params"]) if optimiser["state"].get(str(x))]
        lists = {x: [group[x][i] for i in places] for x in ("params", "param_names") if x in group}
        groups.append(group | lists)
        for number in map(str, lists["params"]):
            state = optimiser["state"][number]
            if (momentum := state.get("momentum_buffer")) is not None:
                state = {"exp_avg": momentum, "exp_avg_sq": np.broadcast_to(1.0, momentum.shape)}
            elif state.keys() != {"step", "exp_avg", "exp_avg_sq"}:
                raise NotAdam(f"it holds {', '.join(sorted(state))}, which are not Adam's moments")
            states[number] = state | {"group": group}
    return {"state": states, "param_groups": groups} if states else {}


def _with_states(found: Trained, states: Mapping[str, Any], trainable: Trainable) -> Trained:
    def arranged(field: str) -> Tree:
        return trainable.spec.assemble({name: x[field] for name, x in states.items()})["params"]

    adam, group = None, next(iter(states.values()))["group"]
    if counts := [int(state["step"]) for state in states.values() if "step" in state]:
        constants = *group["betas"], group["eps"]
        adam = AdamState(arranged("exp_avg_sq"), float(group["lr"]), max(counts), *constants)
    decayed = {name: bool(state["group"].get("weight_decay")) for name, state in states.items()}
    return dataclasses.replace(found, adam=adam, momentum=arranged("exp_avg"), decayed=decayed)
