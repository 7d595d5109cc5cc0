"""Finding and reading checkpoint files, without ever writing beside them."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from trace_jax import trees
from trace_jax.checkpoints.library import leaving_logging_alone, ocp
from trace_jax.errors import TraceError, require
from trace_jax.trees import Tree

_NUMBERED = re.compile(r"(?:.*\D)?(\d+)\D*")
_FILE_TYPES = (".safetensors", ".npz")


class DamagedCheckpoint(TraceError):
    """One step cannot be read. The others may still be."""


def list_steps(folder: Path) -> dict[int, Path]:
    """Folders and weight files whose names hold a step number. Unfinished saves are left out."""
    found: dict[int, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        number = _NUMBERED.fullmatch(path.name)
        unfinished = ".orbax-checkpoint-tmp" in path.name or path.name.startswith(".")
        if number and not unfinished and (path.is_dir() or path.suffix.lower() in _FILE_TYPES):
            step = int(number[1])
            require(
                step not in found,
                f"{found.get(step)} and {path} are both step {step}. Keep one run to a folder.",
            )
            found[step] = path
    return dict(sorted(found.items()))


def stamp(path: Path) -> str:
    """Changes whenever a file under `path` does, and costs no read."""
    files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
    facts = [(str(f.relative_to(path)), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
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
    items = [file.parent for file in (*path.glob("_METADATA"), *path.glob("*/_METADATA"))]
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


def read_tree(path: Path) -> Tree:
    """Everything in one step's folder or file."""
    try:
        if not path.exists():
            raise FileNotFoundError("it is missing")
        if path.is_dir():
            return _read_orbax(path)
        if path.suffix.lower() == ".safetensors":
            return _nested(safetensors.numpy.load_file(path))
        with np.load(path, allow_pickle=False) as file:
            return _nested(dict(file))
    except MemoryError:
        raise
    except Exception as error:  # orbax and safetensors raise plain Exception for a bad file
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        raise DamagedCheckpoint(f"Checkpoint {path} cannot be read: {cause}") from error
