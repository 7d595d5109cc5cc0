"""Saving trees by step with orbax. A step appears whole or not at all."""

import errno
import os
import re
import shutil
from pathlib import Path

import jax

from trace_jax import trees
from trace_jax.checkpoints import files
from trace_jax.checkpoints.library import leaving_logging_alone, ocp
from trace_jax.checkpoints.steps import numbered_folders
from trace_jax.trees import Tree


def _holds(path: Path, digest: str) -> bool:
    try:
        return trees.digest(files.read_tree(path)) == digest
    except files.DamagedCheckpoint:
        return False


class StepWriter:
    """Writes `folder/<step>/`, with a digest that reading checks. The caller holds the lock."""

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
            self._manager.save(
                step,
                args=ocp.args.StandardSave(tree),
                force=True,  # otherwise a step below the latest is skipped without a word
                custom_metadata={"trace_jax_digest": digest},
            )
        except ValueError as error:  # how tensorstore reports a failed write
            if (code := re.search(r"os_error_code='(\d+)'", str(error))) is None:
                raise OSError(errno.EIO, str(error)[:200], str(path)) from error
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error

    def steps(self) -> list[int]:
        return list(numbered_folders(self.folder))
