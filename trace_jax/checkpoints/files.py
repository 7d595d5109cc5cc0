"""Reading checkpoint files, without ever writing beside them."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from trace_jax import trees
from trace_jax.checkpoints.library import leaving_logging_alone, ocp
from trace_jax.errors import TraceError
from trace_jax.trees import Tree

FILE_TYPES = (".safetensors", ".npz", ".msgpack")
STEP_NAMES = ("step", "global_step")
_FLAX_NAME = r"\w*(checkpoint|ckpt)_?\d+"  # its own files have no extension


class DamagedCheckpoint(TraceError):
    """One step cannot be read. The others may still be."""


def _orbax_items(folder: Path) -> list[Path]:
    return [file.parent for file in (*folder.glob("_METADATA"), *folder.glob("*/_METADATA"))]


def _weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in FILE_TYPES)


def holds_weights(path: Path) -> bool:
    if path.is_dir():
        return bool(_orbax_items(path) or _weight_files(path))
    return path.suffix.lower() in FILE_TYPES or bool(re.fullmatch(_FLAX_NAME, path.name))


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


@leaving_logging_alone()
def _read_orbax(path: Path) -> Tree:
    items = _orbax_items(path)
    if not items:
        raise FileNotFoundError("it holds no saved arrays")
    if items == [path] or [item.name for item in items] == ["default"]:
        tree = _read_item(items[0])
    else:
        tree = {item.name: _read_item(item) for item in items}
    record = path / "_CHECKPOINT_METADATA"
    custom = json.loads(record.read_text()).get("custom_metadata") if record.exists() else None
    if (expected := (custom or {}).get("trace_jax_digest")) and expected != trees.digest(tree):
        raise ValueError("its arrays are not the ones that were saved")
    return tree


def _read_file(path: Path) -> Tree:
    if path.suffix.lower() == ".safetensors":
        return _nested(safetensors.numpy.load_file(path))
    if path.suffix.lower() != ".npz":
        return flax.serialization.msgpack_restore(path.read_bytes())
    with np.load(path, allow_pickle=False) as file:
        # NumPy has no bfloat16 of its own, and saves it as two bytes of no type.
        return _nested({k: x.view(jnp.bfloat16) if x.dtype == "V2" else x for k, x in file.items()})


def read_tree(path: Path) -> Tree:
    """Everything in one step's folder or file."""
    try:
        if not path.exists():
            raise FileNotFoundError("it is missing")
        if not path.is_dir():
            return _read_file(path)
        if _orbax_items(path) or not (inside := _weight_files(path)):
            return _read_orbax(path)
        if all(re.search(r"-\d+-of-\d+\.safetensors$", file.name) for file in inside):
            shards = (safetensors.numpy.load_file(file) for file in inside)
            return _nested({name: leaf for shard in shards for name, leaf in shard.items()})
        trees_by_file = {file.stem: _read_file(file) for file in inside}
        return trees_by_file if len(inside) > 1 else trees_by_file[inside[0].stem]
    except MemoryError:
        raise
    except Exception as error:  # orbax and safetensors raise plain Exception for a bad file
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        raise DamagedCheckpoint(f"Checkpoint {path} cannot be read: {cause}") from error


def recorded_step(path: Path) -> int | None:
    """The step that a checkpoint holds beside its weights, or in a safetensors header."""
    try:
        tree = read_tree(path)
    except DamagedCheckpoint:  # with no step either, it is named among those left out
        return None
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
        tree |= {name: int(header[name]) for name in STEP_NAMES if header.get(name, "").isdecimal()}
    steps = {
        int(np.ravel(leaf)[0])
        for parts, leaf in trees.by_parts(tree).items()
        if len(parts) in (1, 2) and parts[-1] in STEP_NAMES
        if np.size(leaf) == 1 and np.asarray(leaf).dtype.kind in "iu"
    }
    return steps.pop() if len(steps) == 1 else None
