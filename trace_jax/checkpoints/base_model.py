"""The model that a fine-tune began from, as step 0 of its trajectory."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trace_jax import trees
from trace_jax.checkpoints import files, hub, sources
from trace_jax.checkpoints.trajectory import (
    SavedTrajectory,
    Trajectory,
    Wanted,
    last_sound,
    load_sound,
    open_hub,
    open_paths,
    wanted_by,
)
from trace_jax.errors import TraceError, require
from trace_jax.models.model import Model, Variables
from trace_jax.paths import local_path

STAMP = "base "  # opens the stamp of a step 0 that is a base model
_LEAST_CORRELATION = 0.5  # a fine-tune's is near 1, and that of weights drawn afresh near 0


def _name_in(checkpoint: Path) -> str:
    """Transformers 4 names it in the config, and a Trainer's model card in its header."""
    config, card = checkpoint / files.CONFIG, checkpoint.parent / "README.md"
    if config.is_file() and (name := files.read_json(config).get("_name_or_path")):
        return str(name)
    line = card.is_file() and re.search(rb"^base_model: ([\w./-]+)\r?$", card.read_bytes(), re.M)
    return line[1].decode() if line else ""


def _only_cached_revision(repository: str) -> Path | None:
    """A name does not say which revision was trained, so several in the cache are no answer."""
    from huggingface_hub import constants, file_download

    name = file_download.repo_folder_name(repo_id=repository, repo_type="model")
    snapshots = Path(constants.HF_HUB_CACHE, name).glob("snapshots/*")
    found = list(filter(files.is_model_folder, snapshots))
    return found[0] if len(found) == 1 else None


def _named_by(checkpoint: Path) -> Path | None:
    """The base model that a Trainer's checkpoint names, if it is on this machine."""
    if not (checkpoint / files.TRAINER_STATE).exists() or not (name := _name_in(checkpoint)):
        return None
    source = sources.located(name)
    if isinstance(source, str):
        return _only_cached_revision(name)
    # A resumed training names its own checkpoint, and a finished one may have saved over its base.
    is_own = source == checkpoint.parent or (source / files.TRAINER_STATE).exists()
    return source if files.is_model_folder(source) and not is_own else None


def _likeness(base: Variables, trained: Variables) -> float:
    """The median correlation of their arrays."""

    def correlation(first: np.ndarray, second: np.ndarray) -> float:
        stride = max(1, first.size // 10_000)
        return np.corrcoef(first.ravel()[::stride], second.ravel()[::stride])[0, 1]

    later = trees.named_leaves(trained["params"])
    found = [
        correlation(leaf, later[name])
        for name, leaf in trees.named_leaves(base["params"]).items()
        if np.ptp(leaf) and np.ptp(later[name])
    ]
    return float(np.median(found or [0]))


def _given(base: str | Path, wanted: Wanted) -> Trajectory:
    if hub.is_hub(base):
        return open_hub(str(base), wanted, ())
    require(
        files.holds_weights(path := local_path(base)),
        f"The base model {base} holds no weights. Say where it is with --base, or give --base= to "
        "go on without it.",
    )
    return open_paths(path, {0: path}, wanted)


def _named(
    saved: SavedTrajectory, wanted: Wanted, warn: Callable[[str], None]
) -> Trajectory | None:
    first = min(saved.paths, default=0)
    try:
        if not first or not (path := _named_by(saved.paths[first])):
            return None
        start = _given(path, wanted)
        weights = load_sound(start, 0)
        to_first = _likeness(weights, load_sound(saved, first))
        # A model that was trained afresh from another's config names that one too.
        require(to_first > _LEAST_CORRELATION, f"The weights of {path} are unlike theirs.")
        require(
            _likeness(weights, last_sound(saved)) <= to_first < 1 - 1e-12,
            f"{path} seems to have been saved over with their result.",
        )
    except TraceError as error:
        warn(f"No base model is taken as step 0 of {saved.folder}. {error}")
        return None
    return start


def with_base(
    saved: Trajectory, model: Model, base: str | Path, warn: Callable[[str], None]
) -> Trajectory:
    """`saved` after a step 0: `base` if it is given, and else the one that a Trainer names."""
    if not isinstance(saved, SavedTrajectory):
        require(not base, "`base` is for a folder of checkpoints. Give your Trajectory a step 0.")
        return saved
    require(
        not base or saved.steps[0],
        f"{saved.folder} has a step 0 of its own, or is one model with no step. Leave the base "
        "out, or put that model's step in its name, as in checkpoint-500.",
    )
    wanted = wanted_by(model, "")
    if not (start := _given(base, wanted) if base else _named(saved, wanted, warn)):
        return saved

    stamp: Any = start.stamp

    def joined(at_0: Any, later: Any) -> Callable[[int], Any]:
        return lambda step: later(step) if step else at_0(step)

    return dataclasses.replace(
        saved,
        steps=[0, *saved.steps],
        load=joined(start.load, saved.load),
        stamp=joined(lambda _: STAMP + stamp(0), saved.stamp),
        optimiser_state=saved.optimiser_state and joined(lambda _: None, saved.optimiser_state),
    )
