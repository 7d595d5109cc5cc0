"""Saving our own checkpoints and training states. A step appears whole or not at all."""

import errno
import os
import re
import shutil
import threading
from pathlib import Path

import jax

from trace_jax import trees
from trace_jax.checkpoints.discover import numbered_folders
from trace_jax.checkpoints.read import DIGEST, leaving_logging_alone, ocp, read_tree
from trace_jax.errors import DamagedCheckpoint
from trace_jax.trees import Tree

# Orbax has one "current operation" for the whole process, and each run of a sweep has a thread.
_SAVING = threading.Lock()


class StepWriter:
    """Writes `folder/<step>/` with orbax, with a digest that reading checks.

    The caller holds the folder's lock. Other processes may read meanwhile, because orbax writes a
    step under a temporary name and then renames it.
    """

    @leaving_logging_alone()
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        for unfinished in self.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished)
        alone = ocp.options.MultiprocessingOptions()
        if jax.process_count() > 1:  # this host writes it all, so orbax must wait for no other
            host = jax.process_index()
            alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        blocking = ocp.AsyncOptions(create_directories_asynchronously=False)
        options = ocp.CompositeOptions(multiprocessing_options=alone, async_options=blocking)
        # Orbax's manager writes the same, but would read every step again when one is removed.
        handler = ocp.CompositeCheckpointHandler(composite_options=options)
        self._checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)

    def steps(self) -> list[int]:
        return list(numbered_folders(self.folder))

    @leaving_logging_alone()
    def save(self, step: int, tree: Tree) -> None:
        """A step that a resumed run reaches again is written only if its copy is not sound."""
        tree = jax.device_get(tree)
        path, digest = self.folder / str(step), trees.digest(tree)
        if path.exists():
            if _holds(path, digest):
                return
            self.remove(step)
        items = ocp.args.Composite(default=ocp.args.StandardSave(tree))
        try:
            with _SAVING:
                self._checkpointer.save(path, args=items, custom_metadata={DIGEST: digest})
        except ValueError as error:  # how tensorstore, orbax's storage, reports a failed write
            if (code := re.search(r"os_error_code='(\d+)'", str(error))) is None:
                raise OSError(errno.EIO, str(error)[:200], str(path)) from error
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error

    def remove(self, step: int) -> None:
        """Renamed first, so that a kill halfway leaves no step that looks damaged."""
        doomed = self.folder / ".removing"
        if doomed.exists():
            shutil.rmtree(doomed)
        (self.folder / str(step)).rename(doomed)
        shutil.rmtree(doomed)


def _holds(path: Path, digest: str) -> bool:
    try:
        return trees.digest(read_tree(path)) == digest
    except DamagedCheckpoint:
        return False
