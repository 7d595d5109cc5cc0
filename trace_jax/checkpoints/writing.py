"""Saving trees by step with orbax. A step appears whole or not at all."""

import errno
import functools
import json
import operator
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import jax

from trace_jax import trees
from trace_jax.checkpoints import files, store
from trace_jax.checkpoints.library import leaving_logging_alone, ocp
from trace_jax.checkpoints.steps import numbered_folders
from trace_jax.trees import Tree

_MOST_DIRECT_BYTES = 2**29  # orbax cuts larger arrays into chunks, and costs little beside them


def _holds(path: Path, digest: str) -> bool:
    try:
        return trees.digest(files.read_tree(path)) == digest
    except files.DamagedCheckpoint:
        return False


class _Pattern(NamedTuple):
    """What orbax wrote beside the arrays of one step. It serves for any tree of those shapes."""

    shapes: Tree
    paths: store.Paths
    beside: dict[Path, bytes]

    def write(self, path: Path, tree: Tree, digest: str) -> None:
        draft = path.with_name(f"{path.name}.orbax-checkpoint-tmp")
        (draft / files.ITEM).mkdir(parents=True)
        leaves = {at: functools.reduce(operator.getitem, at, tree) for at in self.paths}
        store.write_arrays(draft / files.ITEM, leaves)
        record = json.loads(self.beside[Path(files.RECORD)]) | {
            "init_timestamp_nsecs": time.time_ns(),
            "commit_timestamp_nsecs": time.time_ns(),
            "custom_metadata": {files.DIGEST: digest},
        }
        for name, content in (
            self.beside | {Path(files.RECORD): json.dumps(record).encode()}
        ).items():
            (draft / name).write_bytes(content)
        draft.rename(path)


def _pattern_of(path: Path, tree: Tree) -> _Pattern | None:
    paths = store.plain_paths(path / files.ITEM)
    names = [key for at, _ in jax.tree.leaves_with_path(tree) for key in at]
    has_text_keys = all(isinstance(getattr(name, "key", None), str) for name in names)
    if not (paths and has_text_keys) or trees.size_in_bytes(tree) > _MOST_DIRECT_BYTES:
        return None
    found = (*path.iterdir(), *(path / files.ITEM).iterdir())
    beside = {
        f.relative_to(path): f.read_bytes() for f in found if f.is_file() and f.suffix != ".ocdbt"
    }
    return _Pattern(trees.shapes(tree), paths, beside)


class StepWriter:
    """Writes `folder/<step>/`, with a digest that reading checks. The caller holds the lock.

    Orbax writes the first step, and the later ones are written after its pattern.
    """

    @leaving_logging_alone()
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        for unfinished in self.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished)
        # One host writes the whole state, so orbax must not wait for the others.
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        options = ocp.CheckpointManagerOptions(create=False, enable_async_checkpointing=False)
        if jax.process_count() > 1:
            options.multiprocessing_options = alone
        self._manager = ocp.CheckpointManager(self.folder, options=options)
        self._pattern: _Pattern | None = None

    @leaving_logging_alone()
    def remove(self, step: int) -> None:
        """Renamed first, so that a kill halfway leaves no step that looks damaged."""
        doomed = self.folder / ".removing"
        if doomed.exists():
            shutil.rmtree(doomed)
        (self.folder / str(step)).rename(doomed)
        shutil.rmtree(doomed)
        self._manager.reload()

    @leaving_logging_alone()
    def save(self, step: int, tree: Tree) -> None:
        """A step that a resumed run reaches again is written only if its copy is not sound."""
        path, digest = self.folder / str(step), trees.digest(tree)
        if path.exists():
            if _holds(path, digest):
                return
            self.remove(step)
        try:
            if self._pattern and self._pattern.shapes == trees.shapes(tree):
                self._pattern.write(path, tree, digest)
                return
            self._manager.save(
                step,
                args=ocp.args.StandardSave(tree),
                force=True,  # otherwise a step below the latest is skipped without a word
                custom_metadata={files.DIGEST: digest},
            )
            self._pattern = _pattern_of(path, tree)
        except ValueError as error:  # how tensorstore reports a failed write
            if (code := re.search(r"os_error_code='(\d+)'", str(error))) is None:
                raise OSError(errno.EIO, str(error)[:200], str(path)) from error
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error

    def steps(self) -> list[int]:
        return list(numbered_folders(self.folder))
