"""Reading checkpoint files, without ever writing beside them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from trace_jax import trees
from trace_jax.checkpoints import store
from trace_jax.checkpoints.library import leaving_logging_alone, ocp
from trace_jax.checkpoints.torch_files import NeedsTorch, read_torch
from trace_jax.errors import TraceError, first_line
from trace_jax.trees import Tree

FILE_TYPES = (".safetensors", ".npz", ".msgpack")
TORCH_TYPES = (".bin", ".pt", ".pth", ".ckpt")
STEP_NAMES = ("step", "global_step")
# Orbax's record of a step, its one item, and our entry in the record.
RECORD, ITEM, DIGEST = "_CHECKPOINT_METADATA", "default", "trace_jax_digest"
# The files in which transformers saves a model. An index lists the shards of its weights.
CONFIG, TRAINER_STATE = "config.json", "trainer_state.json"
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_BESIDE_WEIGHTS = r"(optim|sched|rng_state|random_states|training_args|scaler|sampler).*"
_SHARD = r".*-\d+-of-(\d+)\.(safetensors|bin)"
_FLAX_NAME = r"\w*(checkpoint|ckpt)_?\d+"  # its own files have no extension


class DamagedCheckpoint(TraceError):
    """One step cannot be read. The others may still be."""


def _orbax_items(folder: Path) -> list[Path]:
    return [file.parent for file in (*folder.glob("_METADATA"), *folder.glob("*/_METADATA"))]


def is_torch_file(path: Path) -> bool:
    return path.suffix.lower() in TORCH_TYPES and not path.is_dir()


def _is_weight_file(path: Path) -> bool:
    if is_torch_file(path):
        return not re.fullmatch(_BESIDE_WEIGHTS, path.name)
    return path.suffix.lower() in FILE_TYPES


def _weight_files(folder: Path) -> list[Path]:
    """PyTorch's files count only where there are no others, which need no PyTorch to read."""
    found = sorted(filter(_is_weight_file, folder.glob("*")))
    return [path for path in found if not is_torch_file(path)] or found


def holds_weights(path: Path) -> bool:
    if path.is_dir():
        return bool(_orbax_items(path) or _weight_files(path))
    return _is_weight_file(path) or bool(re.fullmatch(_FLAX_NAME, path.name))


def is_model_folder(path: Path) -> bool:
    """Whether transformers saved one model here."""
    return (path / CONFIG).exists() and any((path / name).exists() for name in MODEL_FILES)


def is_part_of_model(path: Path) -> bool:
    return path.name in MODEL_FILES or bool(re.fullmatch(_SHARD, path.name))


def holds_named_tensors(path: Path) -> bool:
    """Whether it is a safetensors file, or a folder with one or with transformers' weights."""
    return any(f.suffix == ".safetensors" or is_part_of_model(f) for f in (path, *path.glob("*")))


def is_run_folder(path: Path) -> bool:
    """Its `data.npz` would pass for weights."""
    try:
        return b'"format_version"' in (path / "run.json").read_bytes()
    except OSError:
        return False


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedCheckpoint(f"{path} cannot be read: {first_line(error)}") from error


def stamp(path: Path) -> str:
    """Changes whenever a file under `path` does, and costs no read."""
    try:
        found = {file: file.stat() for file in (path, *path.rglob("*")) if file.is_file()}
    except FileNotFoundError:  # it is being deleted, and reading it will say so
        found = {}
    facts = [(str(f.relative_to(path)), s.st_size, s.st_mtime_ns) for f, s in sorted(found.items())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _nested(flat: dict[str, Any]) -> Tree:
    return trees.nested({tuple(re.split(r"[./]", name)): leaf for name, leaf in flat.items()})


def _read_item(path: Path) -> Tree:
    """As host arrays, which needs no knowledge of the devices that saved it."""

    def restore_as(leaf: Any) -> ocp.RestoreArgs:
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    handler, folder = ocp.PyTreeCheckpointHandler(), epath.Path(path)
    how = jax.tree.map(restore_as, handler.metadata(folder).tree)
    return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=how))


def recorded_digest(path: Path) -> str | None:
    """Of a checkpoint that we saved. Reading it checks that its arrays still have it."""
    record = path / RECORD
    custom = json.loads(record.read_text()).get("custom_metadata") if record.exists() else None
    return (custom or {}).get(DIGEST)


@leaving_logging_alone()
def _read_orbax(path: Path) -> Tree:
    items = _orbax_items(path)
    if not items:
        raise FileNotFoundError("it holds no saved arrays")
    expected = recorded_digest(path)
    if items == [path] or [item.name for item in items] == [ITEM]:
        paths = expected and store.plain_paths(items[0])
        tree = store.read_arrays(items[0], paths) if paths else _read_item(items[0])
    else:
        tree = {item.name: _read_item(item) for item in items}
    if expected and expected != trees.digest(tree):
        raise ValueError("its arrays are not the ones that were saved")
    return tree


def _read_shards(shards: list[Path], count: int) -> Tree:
    if (present := sum(map(Path.exists, shards))) != count:
        raise FileNotFoundError(f"it has {present} shards of {count}")
    read = read_torch if is_torch_file(shards[0]) else safetensors.numpy.load_file
    return _nested({name: leaf for shard in shards for name, leaf in read(shard).items()})


def shard_names(index: Path) -> list[str]:
    return sorted(set(read_json(index)["weight_map"].values()))


def _read_file(path: Path) -> Tree:
    if is_torch_file(path):
        return read_torch(path)
    if path.suffix.lower() == ".safetensors":
        return _nested(safetensors.numpy.load_file(path))
    if path.suffix.lower() != ".npz":
        return flax.serialization.msgpack_restore(path.read_bytes())
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        # NumPy has no bfloat16 of its own, and saves it as two bytes of no type.
        return _nested({k: x.view(jnp.bfloat16) if x.dtype == "V2" else x for k, x in file.items()})


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not path.exists():
            raise FileNotFoundError("it is missing")
        yield
    except (MemoryError, NeedsTorch):
        raise
    except Exception as error:  # orbax and safetensors raise plain Exception for a bad file
        raise DamagedCheckpoint(f"Checkpoint {path} cannot be read: {first_line(error)}") from error


def read_tree(path: Path) -> Tree:
    """Everything in one step's folder or file."""
    with _reading(path):
        if not path.is_dir():
            return _read_file(path)
        if _orbax_items(path) or not (inside := _weight_files(path)):
            return _read_orbax(path)
        shards = [file for file in inside if re.fullmatch(_SHARD, file.name)]
        if shards == inside or (shards and is_model_folder(path)):
            return _read_shards(shards, int(re.findall(_SHARD, shards[0].name)[0][0]))
        trees_by_file = {file.stem: _read_file(file) for file in inside}
        return trees_by_file if len(inside) > 1 else trees_by_file[inside[0].stem]


def read_model(folder: Path) -> Tree:
    """The weights that transformers would load, whatever other copies lie beside them."""
    with _reading(folder):
        entry = next(folder / name for name in MODEL_FILES if (folder / name).exists())
        if entry.suffix != ".json":
            return _read_file(entry)
        shards = [folder / name for name in shard_names(entry)]
        return _read_shards(shards, len(shards))


def read_optimiser(path: Path) -> Tree:
    """PyTorch's trainers save it in a file of its own, or in one file with the weights."""
    apart = [file for file in sorted(path.glob("optim*")) if is_torch_file(file)]
    if apart or is_model_folder(path):
        return [read_tree(file) for file in apart]
    return read_tree(path)


def _trainers_step(state: dict[str, Any]) -> int | None:
    """After training, a Trainer may have loaded its best weights in place of the last."""
    step, best = state.get("global_step"), state.get("best_model_checkpoint")
    has_ended = any(
        "train_runtime" in entry and entry.get("step") == step
        for entry in state.get("log_history") or ()
    )
    return None if has_ended and best and not str(best).endswith(f"-{step}") else step


def recorded_step(path: Path) -> int | None:
    """The step that a checkpoint holds beside its weights, or in a safetensors header."""
    try:
        if (state := path / TRAINER_STATE).exists():
            return _trainers_step(read_json(state))
        tree = {} if is_model_folder(path) else read_tree(path)
    except DamagedCheckpoint:  # with no step either, it is named among those left out
        return None
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
        tree |= {name: int(header[name]) for name in STEP_NAMES if header.get(name, "").isdecimal()}
    steps = {
        int(np.ravel(leaf)[0])
        for parts, leaf in trees.by_parts(tree).items()
        if len(parts) in (1, 2) and parts[-1] in (*STEP_NAMES, "iter_num")
        if np.size(leaf) == 1 and np.asarray(leaf).dtype.kind in "iu"
    }
    return steps.pop() if len(steps) == 1 else None
