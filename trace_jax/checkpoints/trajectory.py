"""A trajectory: step numbers, and a way to load each one.

From a folder to a model's variables: `discover` finds the steps, `read` gives all that one step
holds, and `matching` picks the variables out of that. `huggingface` fetches a step from the hub,
and `lora_run` merges one that is an adapter into its base.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trace_jax import trees
from trace_jax.buckets import readable_path
from trace_jax.checkpoints import huggingface, read
from trace_jax.checkpoints.discover import find_steps
from trace_jax.checkpoints.lora_run import LoraRun
from trace_jax.checkpoints.matching import find_state_dict, find_variables, widened
from trace_jax.checkpoints.optimisers import NotAdam, Witness, adam_in_torch, evaluated
from trace_jax.checkpoints.torch import as_plain
from trace_jax.errors import DamagedCheckpoint, TraceError, require, whole
from trace_jax.models.model import Model, PyTorchModel, StateDict, Variables


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """The checkpoints of one training, in any storage.

    Attributes:
        steps: the step numbers, rising.
        load: a step to its variables, as `{"params": ...}` and any other collections.
        stamp: a step to cheap text that changes when its checkpoint does. It spares loading one
            that was measured before.
        optimiser_state: a step to a tree that holds optax's Adam state, or to None where that was
            not kept. Only the `sharpness` signal reads it.

    Examples:
        >>> import numpy as np, trace_jax
        >>> kept = {step: {"params": np.full(3, step / 10)} for step in (0, 10, 20)}
        >>> trace_jax.Trajectory(sorted(kept), kept.get).load(10)
        {'params': array([1., 1., 1.])}
    """

    steps: Sequence[int]
    load: Callable[[int], Variables]
    _: dataclasses.KW_ONLY
    stamp: Callable[[int], str] | None = None
    optimiser_state: Callable[[int], Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedTrajectory(Trajectory):
    """One that knows where it was read from."""

    stamp: Callable[[int], str]
    folder: Path | str  # text for a hub model
    subtree: str
    # Of what `load` has just given, where it is known without going through the arrays again.
    digest: Callable[[int], str | None] = lambda step: None
    paths: Mapping[int, Path] = dataclasses.field(default_factory=dict)  # of those on the disk
    lora: LoraRun | None = None  # where the checkpoints are adapters
    # What has been worked out from its checkpoints. A changed copy of it starts with nothing.
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)


def paths_of(trajectory: Trajectory) -> Mapping[int, Path]:
    """Of the steps that are known to lie on the disk."""
    return trajectory.paths if isinstance(trajectory, SavedTrajectory) else {}


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What to take from each checkpoint."""

    like: Variables | None
    subtree: str = ""
    state_dict: StateDict | None = None

    def check_config(self, config: Path, where: object) -> None:
        """The same weights would pass for those of a model that differs only in an option."""
        if self.state_dict and self.state_dict.check_config and config.is_file():
            self.state_dict.check_config(read.read_json(config), str(where))

    def variables(self, path: Path, where: object) -> Variables:
        spec, subtree = self.state_dict, self.subtree
        exported = spec is not None and read.is_model_folder(path)
        tree = read.read_model(path) if exported and not subtree else read.read_tree(path)
        try:
            if spec and (variables := find_state_dict(tree, spec, subtree, exported)):
                return variables
            variables = find_variables(tree, self.like, subtree)
            if subtree or not (self.like or _has_params(tree)):
                return variables
            # Beside a schedule-free optimiser's state, the parameters are its training iterate.
            return {**variables, "params": evaluated(variables["params"], tree)}
        except TraceError as error:
            raise TraceError(f"Checkpoint {where}: {error}") from None


def wanted_by(model: Model, subtree: str) -> Wanted:
    state_dict = model.state_dict if isinstance(model, PyTorchModel) else None
    return Wanted(shapes_of(model), subtree, state_dict)


def shapes_of(model: Model) -> Variables | None:
    if isinstance(model, PyTorchModel):
        return model.state_dict.like
    return model.init and jax.eval_shape(model.init, jax.random.key(0))


def _has_params(tree: Any) -> bool:
    return isinstance(tree, Mapping) and "params" in tree


def open_checkpoints(
    folder: str | Path,
    *,
    like: Variables | None = None,
    subtree: str = "",
    step_pattern: str = "",
    model: Model | None = None,
    revisions: Sequence[str] = (),
    base: str | Path = "",
) -> Trajectory:
    r"""Open a folder of orbax, safetensors, npz, msgpack or PyTorch checkpoints, read-only.

    A step is what a name calls the step or the checkpoint's number, or else the `step` that the
    checkpoint holds. A name with two readings is refused, and a checkpoint with none is left out
    with a warning.

    Args:
        folder: holds entries such as `100/`, `step_1k/` or `model_100.safetensors`. Or it
            is one Hugging Face model, in a folder or as `hf://ORG/NAME`. A folder may be in
            `gs://` or `s3://`.
        like: the model's variables, or their shapes. They are then found wherever they lie in a
            checkpoint, and any difference is refused.
        subtree: where to look, such as `state/ema_params`, if a checkpoint holds several copies.
            Of several LoRA adapters, it is the name of one.
        step_pattern: a regular expression whose one group is the step, such as `-(\d+)_`. Entries
            that it does not fit are left out.
        model: in place of `like`, the model that is to read the variables. One from
            `from_pretrained` or `from_torch` needs this, to turn PyTorch's names into its own.
        revisions: of a hub model, one for each checkpoint. A name says its step, as `step1000`
            does, or is followed by it, as in `main=143000`. Each is fetched when it is loaded.
        base: the model that LoRA adapters are merged into, as a folder or `hf://ORG/NAME`. By
            default the one that they name. It is not among the steps until `analyse` adds it.

    Examples:
        >>> import os, numpy as np, trace_jax
        >>> os.mkdir("saved")
        >>> for step in (0, 50):
        ...     np.savez(f"saved/step_{step}.npz", w=np.ones(2))
        >>> trace_jax.open_checkpoints("saved").steps
        [0, 50]
    """
    require(
        like is None or _has_params(like),
        "`like` must be a dict with the key 'params'. Pass {'params': your_parameters}.",
    )
    require(model is None or like is None, "Give `like` or `model`, not both.")
    wanted = Wanted(like, subtree) if model is None else wanted_by(model, subtree)
    return over_base(_open(folder, wanted, step_pattern, revisions, warnings.warn), base)


def open_for(
    model: Model,
    checkpoints: Trajectory | str | Path,
    warn: Callable[[str], None],
    subtree: str = "",
    step_pattern: str = "",
    revisions: Sequence[str] = (),
) -> Trajectory:
    """A user's checkpoints by rising step, as the model reads them."""
    if not isinstance(checkpoints, Trajectory):
        return _open(checkpoints, wanted_by(model, subtree), step_pattern, revisions, warn)
    like, own_state = shapes_of(model), checkpoints.optimiser_state
    steps = sorted(whole("A step", step) for step in checkpoints.steps)
    require(len(set(steps)) == len(steps), "The trajectory has a step twice. Give each once.")

    def load(step: int) -> Variables:
        return as_measured(read_live(checkpoints.load(step), model), like)

    witness = witnesses(steps, load)
    state = own_state and (lambda step: read_live(own_state(step), model, lambda: witness(step)))
    return dataclasses.replace(checkpoints, steps=steps, load=load, optimiser_state=state)


def _open(
    folder: str | Path,
    wanted: Wanted,
    pattern: str,
    revisions: Sequence[str],
    warn: Callable[[str], None],
) -> SavedTrajectory:
    if huggingface.is_hub(folder):
        saved = open_hub(str(folder), wanted, revisions)
        adapters = huggingface.hub_adapters(str(folder), revisions) if wanted.state_dict else {}
    else:
        require(not revisions, f"Only a hub model has revisions, and {folder} is a folder.")
        folder = readable_path(folder)
        saved = open_paths(folder, find_steps(folder, pattern, warn), wanted)
        adapters = {step: path for step, path in saved.paths.items() if read.adapters_in(path)}
    if not adapters or wanted.state_dict is None:
        return saved
    return _merging(saved, LoraRun(adapters, wanted.state_dict, warn, wanted.subtree))


def over_base(saved: SavedTrajectory, base: str | Path) -> SavedTrajectory:
    """With its adapters merged into `base`, if it has any and that is given."""
    if saved.lora is None or not base or base == saved.lora.given:
        return saved
    return _merging(saved, dataclasses.replace(saved.lora, given=base))


def _merging(saved: SavedTrajectory, lora: LoraRun) -> SavedTrajectory:
    def either(of_adapter: Callable[[int], Any], other: Callable[[int], Any]) -> Any:
        return lambda step: of_adapter(step) if step in lora.checkpoints else other(step)

    def optimiser_state(step: int) -> Any:
        raise NotAdam(
            "these checkpoints are LoRA adapters, so Adam's state is of the low-rank factors, and "
            "not of the merged weights that are measured"
        )

    return dataclasses.replace(
        saved,
        load=either(lora.load, saved.load),
        stamp=either(lora.stamp, saved.stamp),
        optimiser_state=optimiser_state,
        lora=lora,
    )


def open_paths(folder: Path, paths: Mapping[int, Path], wanted: Wanted) -> SavedTrajectory:
    """A path that is absent counts as a damaged checkpoint."""
    require(
        paths,
        f"{folder} holds no checkpoints. Give the folder whose entries are named by step, such as "
        "100/, step_100/ or model_100.safetensors.",
    )

    def load(step: int) -> Variables:
        wanted.check_config(paths[step] / read.CONFIG, paths[step])
        return wanted.variables(paths[step], paths[step])

    witness = witnesses(sorted(paths), load)

    def optimiser_state(step: int) -> Any:
        if wanted.state_dict is None:
            return read.read_tree(paths[step])
        tree = read.read_optimiser(paths[step])
        return adam_in_torch(tree, wanted.state_dict, lambda: witness(step)) or tree

    return SavedTrajectory(
        sorted(paths),
        load,
        stamp=lambda step: read.stamp(paths[step]) + wanted.subtree,
        optimiser_state=optimiser_state,
        paths=paths,
        folder=folder,
        subtree=wanted.subtree,
    )


def open_hub(source: str, wanted: Wanted, names: Sequence[str]) -> SavedTrajectory:
    revisions = huggingface.revisions_by_step(source, names)

    def load(step: int) -> Variables:
        wanted.check_config(revisions[step].config(), revisions[step])
        with revisions[step].weights() as folder:
            return wanted.variables(folder, revisions[step])

    return SavedTrajectory(
        list(revisions),
        load,
        stamp=lambda step: revisions[step].commit() + wanted.subtree,
        folder=source,
        subtree=wanted.subtree,
    )


def witnesses(steps: list[int], load: Callable[[int], Variables]) -> Callable[[int], Witness]:
    """For each step, its weights with those of the checkpoint before, or else the one after."""
    load = functools.lru_cache(maxsize=1)(load)  # a step's own weights then serve the next step

    def witness(step: int) -> Witness:
        place = steps.index(step)
        for other in (*steps[:place][-1:], *steps[place + 1 :][:1]):
            try:
                beside = load(other)
            except DamagedCheckpoint:  # replay names it
                continue
            now = load(step)
            return Witness(now, (beside, now) if other < step else (now, beside))
        return Witness(load(step))

    return witness


def load_sound(trajectory: Trajectory, step: int) -> Variables:
    """Raises `DamagedCheckpoint` if it is gone, or if the training had diverged by then."""
    try:
        variables = jax.device_get(trajectory.load(step))
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"Checkpoint {step} cannot be read: {error}") from error
    params = variables.get("params") if isinstance(variables, Mapping) else None
    for name, leaf in trees.named_leaves(params).items():
        # Minus infinity is at home in a mask.
        if np.any(np.isnan(leaf) | (leaf == np.inf)):
            raise DamagedCheckpoint(
                f"Checkpoint {step} is not measured: params/{name} holds NaN or infinity, as after "
                "a training has diverged"
            )
    return variables


def last_sound(trajectory: Trajectory, until: float = math.inf) -> Variables:
    """The last checkpoint that can be measured, of those up to a step."""
    require(len(trajectory.steps), "The trajectory has no steps.")
    for step in (step for step in trajectory.steps[:0:-1] if step <= until):
        with contextlib.suppress(DamagedCheckpoint):  # replay names it
            return load_sound(trajectory, step)
    return load_sound(trajectory, trajectory.steps[0])


def read_live(state: Any, model: Model, witness: Callable[[], Witness] | None = None) -> Any:
    """A module's or an optimiser's `state_dict()` as the model reads it. All else is unchanged."""
    if not (isinstance(model, PyTorchModel) and isinstance(state, Mapping)) or "params" in state:
        return state
    if "param_groups" in state:
        return adam_in_torch(as_plain(state), model.state_dict, witness)
    found = find_state_dict(as_plain(state), model.state_dict)
    require(
        found,
        "These are neither the model's variables nor its module's state_dict(). Give one of those.",
    )
    return found


def as_measured(variables: Variables, like: Variables | None) -> Variables:
    """On the host, in at least float32, and in the structure of `like` if they hold its leaves."""
    variables = jax.tree.map(widened, variables)
    if like is None or not _has_params(variables):
        return variables
    if jax.tree.structure(variables) == jax.tree.structure(like):  # type: ignore[operator]
        return variables
    try:
        return find_variables(variables, like, "")
    except TraceError:  # the model may read them all the same, and the preflight will tell
        return variables
