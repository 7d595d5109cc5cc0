"""Reading one checkpoint into a tree of host arrays, without ever writing beside it.

A checkpoint is a file, or a folder of files, that orbax, safetensors, NumPy, Flax or PyTorch saved.
"""

import contextlib
import hashlib
import json
import logging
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
from trace_jax.buckets import Unreachable, fetched
from trace_jax.checkpoints.torch import NeedsTorch, read_record, read_torch
from trace_jax.errors import DamagedCheckpoint, first_line, require
from trace_jax.trees import Tree


@contextlib.contextmanager
def leaving_logging_alone() -> Iterator[None]:
    """Orbax logs through absl, which calls `logging.basicConfig` if the root has no handler."""
    stand_in = logging.NullHandler()
    # Another thread's stand-in may be gone before this call ends.
    if all(type(handler) is logging.NullHandler for handler in logging.root.handlers):
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


with leaving_logging_alone():
    import orbax.checkpoint as ocp

FILE_TYPES = (".safetensors", ".npz", ".msgpack")
_TORCH_TYPES = (".bin", ".pt", ".pth", ".ckpt")
DIGEST = "trace_jax_digest"  # our entry in orbax's record of a step
# The files in which transformers saves a model. An index lists the shards of its weights.
CONFIG = "config.json"
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# And those in which peft saves an adapter.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TRAINER_STATE = "trainer_state.json"  # in each checkpoint of a Hugging Face Trainer
TRAINER_ARGUMENTS, TRAINER_OPTIMISER = "training_args.bin", "optimizer.pt"
_BESIDE_WEIGHTS = r"(optim|sched|rng_state|random_states|training_args|scaler|sampler).*"
_SHARD = r".*-\d+-of-(\d+)\.(safetensors|bin)"
_FLAX_NAME = r"\w*(checkpoint|ckpt)_?\d+"  # its own files have no extension


def read_tree(path: Path) -> Tree:
    """Everything in one step's folder or file."""
    with _reading(path):
        if not path.is_dir():
            return _read_file(path)
        if _orbax_items(path) or not (inside := _weight_files(path)):
            with fetched(path) as folder:
                return _read_orbax(folder)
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


def read_trainers(path: Path) -> dict[str, Any]:
    """A Trainer's `training_args.bin` or `optimizer.pt`. Empty if there is no such file."""
    if not path.exists():
        return {}
    with _reading(path), fetched(path) as file:
        return dict(read_record(file))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedCheckpoint(f"{path} cannot be read: {first_line(error)}") from error


def shard_names(index: Path) -> list[str]:
    return sorted(set(read_json(index)["weight_map"].values()))


def recorded_digest(path: Path) -> str | None:
    """Of a checkpoint that we saved. Reading it checks that its arrays still have it."""
    record = path / "_CHECKPOINT_METADATA"
    custom = json.loads(record.read_text()).get("custom_metadata") if record.exists() else None
    return (custom or {}).get(DIGEST)


def stamp(path: Path) -> str:
    """Changes whenever a file under `path` does, and costs no read."""
    try:
        found = {file: file.stat() for file in (path, *path.rglob("*")) if file.is_file()}
    except FileNotFoundError:  # it is being deleted, and reading it will say so
        found = {}
    facts = [(str(f.relative_to(path)), s.st_size, s.st_mtime_ns) for f, s in sorted(found.items())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def holds_weights(path: Path) -> bool:
    if path.is_dir():
        return bool(_orbax_items(path) or _weight_files(path) or adapters_in(path))
    return _is_weight_file(path) or bool(re.fullmatch(_FLAX_NAME, path.name))


def is_torch_file(path: Path) -> bool:
    return path.suffix.lower() in _TORCH_TYPES and not path.is_dir()


def is_model_folder(path: Path) -> bool:
    """Whether transformers or peft saved one model here."""
    return ((path / CONFIG).exists() and has_whole_model(path)) or bool(adapters_in(path))


def has_whole_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in MODEL_FILES)


def is_part_of_model(path: Path) -> bool:
    return path.name in (*MODEL_FILES, *ADAPTER_FILES) or bool(re.fullmatch(_SHARD, path.name))


def adapters_in(checkpoint: Path) -> dict[str, Path]:
    """By name. peft saves `default` beside its model card, and any other in a folder with none."""

    def has(folder: Path, *names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    marks, found = ("README.md", TRAINER_STATE), {}
    if has(checkpoint, *marks) and not has_whole_model(checkpoint):
        inside = sorted(path.parent for path in checkpoint.glob(f"*/{ADAPTER_CONFIG}"))
        named = (path for path in inside if not re.search(r"(step|checkpoint)\D?\d", path.name))
        found = {path.name: path for path in named if not has(path, *marks)}
    return {"default": checkpoint, **found} if has(checkpoint, *ADAPTER_FILES) else found


def chosen_adapter(checkpoint: Path, name: str = "") -> Path:
    """By default the one called `default`, or the only one. A checkpoint with none is damaged."""
    found = adapters_in(checkpoint)
    name = name or (next(iter(found)) if len(found) == 1 else "default")
    require(
        name in found or not found,
        f"{checkpoint} holds the adapters {', '.join(found)}. Name one as the subtree (--subtree).",
    )
    return found.get(name, checkpoint)


def _adapter_file(folder: Path) -> Path:
    files = [folder / name for name in ADAPTER_FILES]
    return next(filter(Path.exists, files), files[0])


def read_adapter_file(folder: Path) -> dict[str, np.ndarray]:
    with _reading(file := _adapter_file(folder)):
        return dict(_read_tensors(file))


def adapter_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    if is_torch_file(path := _adapter_file(folder)):
        return {name: x.shape for name, x in read_adapter_file(folder).items()}
    with _reading(path), fetched(path) as own, safetensors.safe_open(own, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def is_whole_adapter(folder: Path) -> bool:
    try:
        read_json(folder / ADAPTER_CONFIG)
        adapter_shapes(folder)
    except (DamagedCheckpoint, FileNotFoundError):
        return False
    return True


def _is_weight_file(path: Path) -> bool:
    if is_torch_file(path):
        return not re.fullmatch(_BESIDE_WEIGHTS, path.name)
    return path.suffix.lower() in FILE_TYPES


def _weight_files(folder: Path) -> list[Path]:
    """PyTorch's files count only where there are no others, which need no PyTorch to read."""
    found = sorted(filter(_is_weight_file, folder.glob("*")))
    return [path for path in found if not is_torch_file(path)] or found


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not path.exists():
            raise FileNotFoundError("it is missing")
        yield
    except (MemoryError, NeedsTorch, Unreachable):
        raise
    except Exception as error:  # orbax and safetensors raise plain Exception for a bad file
        raise DamagedCheckpoint(f"Checkpoint {path} cannot be read: {first_line(error)}") from error


def _read_tensors(path: Path) -> Tree:
    with fetched(path) as file:
        return read_torch(file) if is_torch_file(file) else safetensors.numpy.load_file(file)


def _read_file(path: Path) -> Tree:
    if is_torch_file(path):
        return _read_tensors(path)
    if path.suffix.lower() == ".safetensors":
        return _nested(_read_tensors(path))
    with fetched(path) as own, own.open("rb") as stream:
        if path.suffix.lower() != ".npz":
            return flax.serialization.msgpack_restore(stream.read())
        with np.lib.npyio.NpzFile(stream) as file:
            # NumPy has no bfloat16 of its own, and saves it as two bytes of no type.
            arrays = {k: x.view(jnp.bfloat16) if x.dtype == "V2" else x for k, x in file.items()}
    return _nested(arrays)


def _read_shards(shards: list[Path], count: int) -> Tree:
    if (present := sum(map(Path.exists, shards))) != count:
        raise FileNotFoundError(f"it has {present} shards of {count}")
    return _nested({name: leaf for shard in shards for name, leaf in _read_tensors(shard).items()})


def _nested(flat: dict[str, Any]) -> Tree:
    return trees.nested({tuple(re.split(r"[./]", name)): leaf for name, leaf in flat.items()})


def _orbax_items(folder: Path) -> list[Path]:
    return [file.parent for file in (*folder.glob("_METADATA"), *folder.glob("*/_METADATA"))]


@leaving_logging_alone()
def _read_orbax(path: Path) -> Tree:
    items, expected = _orbax_items(path), recorded_digest(path)
    if not items:
        raise FileNotFoundError("it holds no saved arrays")
    found = {item.name: _read_item(item, is_ours=bool(expected)) for item in items}
    # Orbax's manager calls an item "default" if it is the only one and was given no name.
    tree = found[items[0].name] if items == [path] or list(found) == ["default"] else found
    if expected and expected != trees.digest(tree):
        raise ValueError("its arrays are not the ones that were saved")
    return tree


def _read_item(path: Path, is_ours: bool) -> Tree:
    """As host arrays, which needs no knowledge of the devices that saved it."""
    # The handler is asked directly, since a checkpointer would wait for the other hosts.
    handler, folder = ocp.PyTreeCheckpointHandler(), epath.Path(path)
    if is_ours:  # we save only host arrays, and to ask what each is would double the time
        return handler.restore(folder)

    def restore_as(leaf: Any) -> ocp.RestoreArgs:
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    how = jax.tree.map(restore_as, handler.metadata(folder).tree)
    return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=how))
