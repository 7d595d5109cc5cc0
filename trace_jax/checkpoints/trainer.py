"""What a Hugging Face Trainer's checkpoints say of their training: its log and its base model."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.buckets import is_bucket, readable_path
from trace_jax.checkpoints import huggingface, read
from trace_jax.checkpoints.discover import TRAINER_STATE, is_trainers, step_called
from trace_jax.checkpoints.huggingface import Revision
from trace_jax.checkpoints.lora_merging import at_start
from trace_jax.checkpoints.lora_run import LoraRun, read_base
from trace_jax.checkpoints.trajectory import (
    SavedTrajectory,
    Trajectory,
    Wanted,
    last_sound,
    load_sound,
    open_hub,
    open_paths,
    over_base,
    paths_of,
    wanted_by,
)
from trace_jax.errors import DamagedCheckpoint, TraceError, require
from trace_jax.models.model import Model, StateDict, Variables, profile_of

BASE_STAMP = "base "  # opens the stamp of a step 0 that is a base model
_LEAST_CORRELATION = 0.5  # a fine-tune's is near 1, and that of weights drawn afresh near 0

Entry = tuple[int, str]  # a step at which the training loss was logged, and a digest of that entry


class History(NamedTuple):
    """A resumed Trainer carries the log on, so it outlasts the checkpoints that are deleted."""

    log: dict[int, str]  # each entry's digest, by its step
    step: int  # the checkpoint's own
    arguments: str  # the digest of `training_args.bin`, which is the same throughout one launch

    @property
    def last(self) -> Entry | None:
        return max(self.log.items(), default=None)

    def confirms(self, entry: Entry) -> bool:
        return self.log.get(entry[0]) == entry[1]

    def contradicts(self, entry: Entry) -> bool:
        """A log lacks none of its ancestors' entries, unless a callback has cut its start off."""
        step, digest = entry
        if step in self.log:
            return self.log[step].partition(" ")[0] != digest.partition(" ")[0]
        return min(self.log, default=step) < step <= self.step


def history_of(checkpoint: Path) -> History | None:
    """None if no Trainer saved it, or if one is still writing it or has begun to delete it."""
    try:
        state = read.read_json(checkpoint / TRAINER_STATE)
        arguments = b"".join(map(Path.read_bytes, checkpoint.glob(read.TRAINER_ARGUMENTS)))
    except (FileNotFoundError, NotADirectoryError, DamagedCheckpoint):
        return None
    entries = state.get("log_history") or ()
    log = {x["step"]: _entry_digest(x) for x in entries if "loss" in x and "step" in x}
    return History(log, state.get("global_step") or 0, _digest(arguments) if arguments else "")


def history_at(trajectory: Trajectory, step: int) -> History | None:
    """The same adapters over another base are another training, though their log is the same."""
    paths = paths_of(trajectory)
    history = history_of(paths[step]) if step in paths else None
    lora = trajectory.lora if isinstance(trajectory, SavedTrajectory) else None
    if history is None or lora is None or step not in lora.checkpoints:
        return history
    try:
        mark = _digest(lora.meaning(step).encode())
    except DamagedCheckpoint:  # replay names it
        return None
    log = {at: mark + entry for at, entry in history.log.items()}
    return History(log, history.step, mark + history.arguments)


def _entry_digest(entry: dict[str, Any]) -> str:
    """In two words: of what was true at that step, and of the loss.

    The loss is a mean since the last entry or resume, so it alone tells no two trainings apart
    where there is a gradient's norm. Times and speeds are left out.
    """
    instant = entry.get("grad_norm") or entry["loss"], entry.get("learning_rate")
    return " ".join(_digest(json.dumps(x).encode()) for x in (instant, entry["loss"]))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def with_base(
    saved: Trajectory,
    model: Model,
    base: str | Path,
    warn: Callable[[str], None],
    measured: Mapping[int, str] | None = None,
) -> Trajectory:
    """`saved` after a step 0: `base` if it is given, and else the one that a Trainer names.

    `measured` has the stamps of the steps that a run folder already holds as one training.
    """
    if not isinstance(saved, SavedTrajectory):
        require(not base, "`base` is for a folder of checkpoints. Give your Trajectory a step 0.")
        return saved
    if (saved := over_base(saved, base)).lora:
        return _adapters_after_base(saved, saved.lora, warn)
    wanted, first = wanted_by(model, ""), saved.steps[0]
    if base:
        require(
            first or _has_no_step(saved),
            f"{saved.folder} has a step 0 of its own. Leave the base out.",
        )
        return _after_base(_numbered(saved, warn), base, wanted)
    if first == 0 or first not in saved.paths or not is_trainers(saved.paths[first]):
        return saved
    try:
        if not (named := _named_by(saved.paths[first])):
            # It is said once, since many a training has no base. A classifier's lacks its head.
            if not measured and not ((profile := profile_of(model)) and profile.classes):
                warn(_ask_for_base(saved.paths[first], first))
            return saved
        joined = _after_base(saved, named, wanted)
        # The check loads three checkpoints, so it is not repeated for the same files.
        if not measured or any(measured.get(step) != joined.stamp(step) for step in (0, first)):
            _check_trained_from(load_sound(joined, 0), saved, named)
    except TraceError as error:
        warn(f"No base model is taken as step 0 of {saved.folder}. {error}")
        return saved
    return joined


def _after_base(saved: SavedTrajectory, base: str | Path, wanted: Wanted) -> SavedTrajectory:
    source: Path | Revision | None
    if huggingface.is_hub(base):
        start = open_hub(str(base), wanted, ())
        (source,) = huggingface.revisions_by_step(str(base), ()).values()
    else:
        require(
            read.holds_weights(path := readable_path(base)),
            f"The base model {base} holds no weights. Say where it is with --base, or give "
            "--base= to go on without it.",
        )
        huggingface.require_whole(path)
        start = open_paths(path, {0: path}, wanted)
        source = path if read.is_model_folder(path) else None

    if source is None or (spec := wanted.state_dict) is None:
        return _after(saved, lambda: start.load(0), lambda: start.stamp(0))
    half = _half_precision(saved)
    return _after(saved, lambda: _as_trained(source, spec, half), lambda: start.stamp(0) + half)


def _half_precision(saved: SavedTrajectory) -> str:
    """The name of the one in which transformers saved the checkpoints, or nothing."""
    found = huggingface.config_of(Path(saved.folder)) if saved.paths else None
    name = found and (found[0].get("dtype") or found[0].get("torch_dtype"))
    return name if name in ("bfloat16", "float16") else ""


def _as_trained(source: Path | Revision, spec: StateDict, half: str) -> Variables:
    """A base as its training began, perhaps with added tokens, an untied head and fewer bits.

    If only the checkpoints were rounded, that would pass for the work of their first steps.
    """
    base, config = read_base(source, spec), huggingface.config_of_base(source)
    require(
        not (lacking := base.lacking()),
        f"The base model {source} lacks {', '.join(lacking[:3])}, or has other shapes there. If "
        "training drew those afresh, as it does a classifier's head, there is no step 0: give "
        "--base= to go on without it.",
    )
    if config and spec.check_config:
        spec.check_config(base.described(config), str(source))
    return at_start(base.rounded(half) if half else base, {})


def _adapters_after_base(
    saved: SavedTrajectory, lora: LoraRun, warn: Callable[[str], None]
) -> SavedTrajectory:
    if saved.steps[0] == 0 and not _has_no_step(saved):
        return saved
    if lacking := lora.base().lacking():
        last_sound(saved)  # which refuses the base of another model
        warn(
            f"No base model is taken as step 0 of {saved.folder}. {lora.source} lacks "
            f"{lacking[0]}, and the values that it was given before training were not saved."
        )
        return saved
    # The rows of added tokens come from an adapter.
    later = _numbered(saved, warn)
    joined = _after(later, lora.load_start, lambda: lora.stamp(max(lora.checkpoints)))
    return dataclasses.replace(joined, optimiser_state=saved.optimiser_state)


def _has_no_step(saved: SavedTrajectory) -> bool:
    is_lone = list(saved.steps) == [0] and saved.paths.get(0, saved.folder) == saved.folder
    return is_lone and step_called(Path(saved.folder).name) is None


def _numbered(saved: SavedTrajectory, warn: Callable[[str], None]) -> SavedTrajectory:
    """A final model or adapter that lies alone becomes step 1."""
    if not _has_no_step(saved):
        return saved
    kind, state = "adapter" if saved.lora else "model", saved.optimiser_state
    warn(f"{saved.folder} is one {kind} with no step, so it is shown as step 1, after its base.")
    return dataclasses.replace(
        saved,
        steps=[1],
        load=lambda _: saved.load(0),
        stamp=lambda _: saved.stamp(0),
        optimiser_state=state and (lambda _: state(0)),
        paths={1: saved.paths[0]} if saved.paths else {},
        lora=None,  # whose steps are those of the files
    )


def _after(
    saved: SavedTrajectory, load: Callable[[], Variables], stamp: Callable[[], str]
) -> SavedTrajectory:
    def joined(at_0: Any, later: Any) -> Callable[[int], Any]:
        return lambda step: later(step) if step else at_0()

    return dataclasses.replace(
        saved,
        steps=[0, *saved.steps],
        load=joined(load, saved.load),
        stamp=joined(lambda: BASE_STAMP + stamp(), saved.stamp),
        optimiser_state=saved.optimiser_state and joined(lambda: None, saved.optimiser_state),
    )


def _named_by(checkpoint: Path) -> Path | None:
    """The base model that a Trainer's checkpoint names, if it is on this machine."""
    if not (name := _name_in(checkpoint)) or is_bucket(name):
        return None
    source = huggingface.located(name)
    if isinstance(source, str):
        return _only_cached_revision(name)
    # A resumed training names its own checkpoint, and a finished one may have saved over its base.
    is_own = source == checkpoint.parent or is_trainers(source)
    return source if read.is_model_folder(source) and not is_own else None


def _ask_for_base(checkpoint: Path, step: int) -> str:
    name = _name_in(checkpoint)
    base = (
        name if is_bucket(name) else f"hf://{name}" if huggingface.is_hub_name(name) else "FOLDER"
    )
    return (
        f"There is no step 0, so what was learned before step {step:,} is not seen. If this is a "
        f"fine-tune, give the model that it began from, as --base={base} (base= in Python)."
    )


def _name_in(checkpoint: Path) -> str:
    """Transformers 4 names it in the config, and a Trainer's model card in its header."""
    config, card = checkpoint / read.CONFIG, checkpoint.parent / "README.md"
    if config.is_file() and (name := read.read_json(config).get("_name_or_path")):
        return str(name)
    line = card.is_file() and re.search(rb"^base_model: ([\w./-]+)\r?$", card.read_bytes(), re.M)
    return line[1].decode() if line else ""


def _only_cached_revision(repository: str) -> Path | None:
    """A name does not say which revision was trained, so several in the cache are no answer."""
    from huggingface_hub import constants, file_download

    name = file_download.repo_folder_name(repo_id=repository, repo_type="model")
    snapshots = Path(constants.HF_HUB_CACHE, name).glob("snapshots/*")
    found = list(filter(read.is_model_folder, snapshots))
    return found[0] if len(found) == 1 else None


def _check_trained_from(base: Variables, saved: Trajectory, path: Path) -> None:
    """A model that was trained afresh from another's config names that one too."""
    to_first = _likeness(base, load_sound(saved, saved.steps[0]))
    require(to_first > _LEAST_CORRELATION, f"The weights of {path} are unlike theirs.")
    require(
        _likeness(base, last_sound(saved)) <= to_first < 1 - 1e-12,
        f"{path} seems to have been saved over with their result.",
    )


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
