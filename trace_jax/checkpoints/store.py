"""The arrays of one of our orbax checkpoints, straight through tensorstore, orbax's own storage.

Orbax spends over a millisecond on each array, however small. That is most of the time that a
checkpoint takes to save or load, and longer than a GPU takes to train from one to the next.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from trace_jax import trees
from trace_jax.trees import Tree

Paths = list[tuple[str, ...]]
_DICT_KEY = 2  # in orbax's metadata
_CACHE_BYTES = 2**26  # so that the index of the arrays is read once


def plain_paths(item: Path) -> Paths | None:
    """Of the arrays that orbax saved in `item`, if it holds only those, in nested dicts."""
    metadata = json.loads((item / "_METADATA").read_bytes())
    leaves = metadata["tree_metadata"].values()
    keys = [leaf["key_metadata"] for leaf in leaves]
    is_plain = (
        (metadata.get("use_ocdbt"), metadata.get("use_zarr3")) == (True, False)
        and all(leaf["value_metadata"]["value_type"] == "np.ndarray" for leaf in leaves)
        and all(key["key_type"] == _DICT_KEY for path in keys for key in path)
        and not any(path[-1]["key"].endswith("/") for path in keys)  # orbax then adds no other
    )
    return [tuple(key["key"] for key in path) for path in keys] if is_plain else None


def _database(item: Path) -> Any:
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{item}/"}}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})
    return tensorstore.KvStore.open(spec, context=context).result()


def read_arrays(item: Path, paths: Paths) -> Tree:
    database = _database(item)
    spec = {"driver": "zarr", "recheck_cached_data": False, "recheck_cached_metadata": False}
    opened = [tensorstore.open(spec, kvstore=database / f"{'.'.join(path)}/") for path in paths]
    reads = [array.result().read() for array in opened]
    return trees.nested({path: read.result() for path, read in zip(paths, reads, strict=True)})


def write_arrays(item: Path, arrays: Mapping[tuple[str, ...], np.ndarray]) -> None:
    """Uncompressed, since weights shrink by only a few percent."""
    database, transaction = _database(item), tensorstore.Transaction(atomic=True)
    opened = [
        tensorstore.open(
            {
                "driver": "zarr",
                "metadata": {"chunks": array.shape, "compressor": None},
                "store_data_equal_to_fill_value": True,
            },
            kvstore=database / f"{'.'.join(path)}/",
            shape=array.shape,
            dtype=array.dtype,
            create=True,
            transaction=transaction,
        )
        for path, array in arrays.items()
    ]
    for target, array in zip(opened, arrays.values(), strict=True):
        target.result().write(array, can_reference_source_data_indefinitely=True).result()
    transaction.commit_sync()
