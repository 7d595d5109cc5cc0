"""The run folder: its manifest, its data and its locks."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import filelock

from trace_analysis.store.files import atomic_write, read_json, write_json
from trace_data import Task
from trace_data.storage import load_task, save_task, task_digest
from trace_jax.errors import TraceError, require

FORMAT_VERSION = 1
_LIBRARIES = ("trace-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder":
        return cls(Path(path).expanduser().resolve())

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def manifest(self) -> dict[str, Any]:
        require(
            self.exists, f"{self.path} is not a run folder: it has no run.json. Check the path."
        )
        manifest = read_json(self.path / "run.json", "Restore it from a copy.")
        version = manifest.get("format_version")
        require(isinstance(version, int), f"{self.path}/run.json was not written by trace-jax.")
        require(
            version <= FORMAT_VERSION,  # type: ignore[operator]
            f"{self.path} has format version {version}, and this trace-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade trace-jax.",
        )
        return manifest

    def progress(self) -> dict[str, Any]:
        """How far training has got: `step`, `status`, and the `checkpoints` saved by then."""
        return read_json(self.path / "progress.json")

    def task(self) -> Task:
        task = load_task(self.path / "data.npz")
        self.check_task(task)
        return task

    def check_task(self, task: Task) -> None:
        old, new = self.manifest()["data_hash"], task_digest(task)
        require(
            old == new,
            f"{self.path} was made from other data (hash {old[:8]}, now {new[:8]}). Nothing was "
            "changed. Give the same data, or a new --out folder.",
        )

    def check_free(self) -> None:
        """A new run never mixes its files with someone else's."""
        require(not self.path.is_file(), f"{self.path} is a file. Give a folder.")
        others = [p.name for p in self.path.glob("*") if not p.name.startswith(".")]
        require(
            self.exists or not others,
            f"{self.path} is not a run folder and is not empty. Give a new or empty folder.",
        )

    def create(self, task: Task, config: Mapping[str, Any], **facts: Any) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "name": task.name,
            "notes": list(task.notes),
            "config": dict(config),
            "data_hash": task_digest(task),
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "epoch_steps": None,
            "parent": None,
            "fork_step": None,
        }
        write_json(self.path / "run.json", manifest | facts)

    def keep_task(self, task: Task) -> None:
        self.check_task(task)
        if not (self.path / "data.npz").exists():
            with atomic_write(self.path / "data.npz", "wb") as file:
                save_task(task, file)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def writing(self, work: Literal["training", "replay"], *, wait: bool = False) -> Iterator[None]:
        """Refuses a second writer of the same kind. A lock dies with its holder."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / f".{work}.lock")
        try:
            lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise TraceError(
                f"Another process is writing to {self.path} ({work}). Wait for it or stop it; "
                "`trace-jax report` works meanwhile."
            ) from None
        try:
            yield
        finally:
            lock.release()
