"""Which tensors a training in PyTorch moved, and how the model is made of those and the rest.

Where it moved every tensor, the parameters are the model's own. Otherwise they are a flat dict
under PyTorch's names: an adapter's tensors, or those of the model that were not frozen.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints import lora, read
from trace_jax.checkpoints.lora_merging import layer_of, merged
from trace_jax.checkpoints.lora_options import module_of, read_options, table_of
from trace_jax.checkpoints.lora_run import AT_START, LoraRun
from trace_jax.checkpoints.matching import widened
from trace_jax.checkpoints.optimisers import agreement, is_misplaced
from trace_jax.checkpoints.trajectory import SavedTrajectory, last_sound, load_sound
from trace_jax.errors import CannotResume, DamagedCheckpoint, require
from trace_jax.models.model import PyTorchModel, StateDict, Variables
from trace_jax.models.parts import Part
from trace_jax.models.placing import Placing, placing_of
from trace_jax.trees import Tree, free_part, is_free, with_free_part

Tensors = Mapping[str, np.ndarray]
Assemble = Callable[[Tree, Tree], Variables]
_STARTS_AT_ZERO = r".*\.lora_(B\.weight|B\.bias|embedding_A)"


@dataclasses.dataclass(frozen=True)
class Trainable:
    spec: StateDict  # of the trained tensors, in the optimiser's order
    load: Callable[[int], tuple[Tree, Tree]]  # a step's parameters, and what is fixed
    functions: tuple[Assemble, Assemble]  # `assemble` and `running`, as `Trained` has them
    changes: Callable[[str], Part]  # the slices of the model's parameters that a tensor changes
    is_whole: bool = False  # the parameters are the model's own
    unsaved: tuple[str, ...] = ()  # random at step 0, where `load` gives the first checkpoint's


def freed(variables: Variables) -> tuple[Tree, Variables]:
    """The free parameters, and all else. An empty array keeps the type of each that is taken."""
    params = variables["params"]
    rest = jax.tree.map(lambda x: np.empty(0, x.dtype) if is_free(x) else x, params)
    return free_part(params), {**variables, "params": rest}


def with_free(params: Tree, fixed: Variables) -> Variables:
    return {**fixed, "params": with_free_part(fixed["params"], params)}


def trainable_of(model: PyTorchModel, saved: SavedTrajectory) -> Trainable:
    files = (path / read.TRAINER_OPTIMISER for path in saved.paths.values())
    optimisers = map(read.read_trainers, files)
    states = next((len(x["state"]) for x in optimisers if x.get("state")), 0)
    if saved.lora:
        return _of_adapters(model, saved, saved.lora, states)
    return _of_whole_models(model, saved, states)


def _moved(first: Tensors, last: Tensors, names: Iterable[str]) -> list[str]:
    return [name for name in names if not np.array_equal(first[name], last[name])]


def _flat(shapes: Mapping[str, tuple[int, ...]]) -> StateDict:
    def assemble(tensors: Tensors) -> Variables:
        return {"params": {name: np.array(widened(tensors[name])) for name in shapes}}

    return StateDict(shapes, {}, assemble, lambda x: x["params"], has_mixed_layers=_has_mixed_pairs)


def _has_mixed_pairs(variables: Variables, gradient: Variables) -> bool:
    """Whether some of LoRA's factors fit the gradient of another pair far better than their own.

    The loss reads only the product B A, so B.T @ (B's gradient) equals (A's gradient) @ A.T. An
    average of recent gradients nearly keeps that balance, and another pair's does not.
    """
    weights, slopes, alike = variables["params"], gradient["params"], collections.defaultdict(list)
    for a in weights:
        if (b := a.replace(".lora_A.", ".lora_B.")) != a and b in weights:
            alike[weights[a].shape, weights[b].shape].append((a, b))

    def scores(pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """[pair of the weights, pair of the gradient]."""
        a, b, slope_a, slope_b = (
            np.stack([tensors[pair[side]] for pair in pairs])
            for tensors in (weights, slopes)
            for side in (0, 1)
        )
        by_b = np.einsum("wor,gos->wgrs", b, slope_b, optimize=True)
        by_a = np.einsum("gri,wsi->wgrs", slope_a, a, optimize=True)
        return agreement(*(x.reshape(len(a), len(a), -1).astype(float) for x in (by_a, by_b)))

    return is_misplaced(map(scores, alike.values()))


# Whole models


def _unfrozen(spec: StateDict, saved: SavedTrajectory, states: int) -> Sequence[str]:
    """Those that moved. In half precision, a norm can have moments and be too coarse to move."""
    names, steps = list(spec.parameters), list(saved.paths)[:-1] or saved.steps[:-1]
    if states == len(names) or not steps:
        return names
    first, last = map(spec.take_apart, (load_sound(saved, steps[0]), last_sound(saved)))
    moved = _moved(first, last, names)
    layers = set(map(layer_of, moved))
    # Beside those, try no vectors, those of the same layers, those outside the layers too, and all.
    scopes = ((), layers - {""}, layers | {""}, set(map(layer_of, names)))
    vectors = {name for name in names if len(spec.parameters[name]) < 2}
    guesses = (
        [x for x in names if x in moved or (x in vectors and layer_of(x) in some)]
        for some in scopes
    )
    return next((guess for guess in guesses if len(guess) == states), moved) or names


def _of_whole_models(model: PyTorchModel, saved: SavedTrajectory, states: int) -> Trainable:
    spec = model.state_dict
    names, placing = _unfrozen(spec, saved, states), placing_of(model, spec)
    if len(names) == len(spec.parameters):
        functions = with_free, with_free
        return Trainable(
            spec, lambda x: freed(load_sound(saved, x)), functions, placing.slices, True
        )

    def load(step: int) -> tuple[Tree, Tree]:
        variables = load_sound(saved, step)
        leaves = trees.named_leaves(variables["params"])
        return {name: placing.taken(leaves, name) for name in names}, variables

    def assemble(params: Tree, fixed: Variables) -> Variables:
        return placing.changed(fixed, lora.Adapter({}, {}, {}, params, {}))

    shapes = {name: spec.parameters[name] for name in names}
    return Trainable(_flat(shapes), load, (assemble, assemble), placing.slices)


# Adapters


def _of_adapters(
    model: PyTorchModel, saved: SavedTrajectory, run: LoraRun, states: int
) -> Trainable:
    base, folder, first = run.base(), run.last(), min(run.checkpoints)
    options, last = read_options(folder), lora.saved_tensors(folder)
    adapter, owners = lora.read_adapter(folder, base.spec), lora.owners(last, base.spec)
    placing = placing_of(model, base.spec)

    def tensors_at(step: int) -> Tensors:
        if step not in run.checkpoints and not step:
            return _at_start(run, saved, {name: owners[name] for name in trained}, placing)
        require(step in run.checkpoints, f"Checkpoint {step} is no adapter, as the others are.")
        tensors = lora.saved_tensors(run.folder(step))
        require(
            jax.tree.map(np.shape, tensors) == jax.tree.map(np.shape, last)
            and read_options(run.folder(step)).scaling() == options.scaling(),
            f"The adapters {run.folder(step)} and {folder} differ in their modules, rank or alpha, "
            "so they are not of one training. Give each training a folder of its own.",
        )
        return tensors

    twins = _twins(last, owners)
    usual = [
        name for name in owners if name not in twins and lora.is_usually_trained(name, options)
    ]
    moved = _moved(tensors_at(first), last, (name for name in owners if name not in twins))
    trained = moved if moved and len(usual) != states else usual
    _check_untied(base.tied, adapter, options.ensure_weight_tying)
    # Of a pair of factors, one may have been frozen.
    held = {name: last[name] for name in owners if lora.is_factor(name) and name not in trained}
    unchanged = dataclasses.replace(adapter, updates={}, offsets={}, rows={})
    fixed = {"base": merged(base, unchanged), "factors": held}
    spec = _flat({name: last[name].shape for name in trained})

    def load(step: int) -> tuple[Tree, Tree]:
        params = spec.assemble(tensors_at(step))["params"]
        if not all(np.isfinite(x).all() for x in params.values()):
            raise DamagedCheckpoint(f"Checkpoint {step} holds NaN or infinity.")
        return params, fixed

    def assemble(params: Tree, fixed: Tree, merge: bool = True) -> Variables:
        shared = {name: params[own] for name, own in twins.items() if own in params}
        now = lora.placed(params | shared | fixed["factors"], options, base.spec)
        return placing.changed(fixed["base"], now, merge)

    def changes(name: str) -> Part:
        sharing = [name, *(twin for twin in twins if twins[twin] == name)]
        return [piece for one in sharing for piece in placing.slices(owners[one])]

    functions = assemble, functools.partial(assemble, merge=False)
    drawn = (x for x in trained if lora.is_factor(x) and not re.fullmatch(_STARTS_AT_ZERO, x))
    is_known = first <= 1 or AT_START in read.adapters_in(folder)  # A has no gradient while B is 0
    return Trainable(spec, load, functions, changes, unsaved=() if is_known else tuple(drawn))


def _twins(tensors: Tensors, owners: Mapping[str, str]) -> dict[str, str]:
    """A head's tensors that are one parameter with the embedding's, and were saved twice."""

    def of(table: str) -> Iterator[str]:
        found = (name for name, own in owners.items() if table_of(module_of(own)) == table)
        return (name for name in found if not lora.is_factor(name))

    pairs = ((head, own) for head in of("head") for own in of("embedding"))
    return {head: own for head, own in pairs if np.array_equal(tensors[head], tensors[own])}


def _check_untied(tied: Collection[str], adapter: lora.Adapter, is_ensured: bool) -> None:
    """Else a training would part what peft kept together."""
    tables = [name for name in adapter.updates if table_of(module_of(name))]
    if (is_ensured and tables) or (tied and adapter.rows):
        raise CannotResume(
            "The adapter shares its factors or its trained tokens between the embedding and the "
            "head, and that cannot be trained here. Train with modules_to_save for those two."
        )


def _at_start(
    run: LoraRun, saved: SavedTrajectory, owners: Mapping[str, str], placing: Placing
) -> Tensors:
    """The trained tensors before the first step, when they left the base as it was."""
    if kept := read.adapters_in(run.last()).get(AT_START):
        return lora.saved_tensors(kept)
    first = min(run.checkpoints)
    tensors, adapter = lora.saved_tensors(run.folder(first)), run.adapter(first)
    zeros = [name for name in tensors if re.fullmatch(_STARTS_AT_ZERO, name)]
    if any(tensors[name].any() for name in zeros if name not in owners):
        raise CannotResume("LoRA's factor B was frozen, so step 0 is not known. Start later.")
    base = functools.cache(lambda: trees.named_leaves(saved.load(0)["params"]))

    def at_start(name: str, own: str) -> np.ndarray:
        if name.endswith("magnitude_vector"):
            inputs = 0 if adapter.updates[own].transposed else 1
            return np.linalg.norm(placing.taken(base(), own), axis=inputs)
        if lora.is_factor(name):
            return np.zeros_like(tensors[name]) if name in zeros else tensors[name]
        weight = placing.taken(base(), own)
        return weight[list(adapter.rows[own][0])] if name.endswith("_delta") else weight

    return {name: at_start(name, own) for name, own in owners.items()}
