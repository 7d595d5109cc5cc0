"""The run folder: where each thing lies, and its locks."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trace_analysis.store import format1
from trace_analysis.store.files import atomic_write, lock, read_json, signed_lock, write_json
from trace_analysis.store.schemas import FORMAT_VERSION, Design, Manifest, Progress, parse
from trace_data import Skill, Task
from trace_data.storage import (
    has_new_extras,
    load_skills,
    load_task,
    save_skills,
    save_task,
    skills_digest,
    task_differences,
    task_digest,
)
from trace_jax.errors import TraceError, local_path, require

_MANIFEST = "run.json"
_FORK_TEST = "explain-"


class Changed(TraceError):
    """The folder holds a run of other settings, data or code."""


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path
    study: str = "forks"  # the folder in it that holds the forks that are meant

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder":
        return cls(local_path(path))

    @property
    def exists(self) -> bool:
        return (self.path / _MANIFEST).exists()

    @property
    def results(self) -> Path:
        return self.path / "results"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def states(self) -> Path:
        return self.path / "states"

    @property
    def metrics_csv(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def logs(self) -> Path:
        """Of a folder that holds logs alone."""
        return self.path / "logs.npz"

    def trainer_log(self, step: int, weights: str) -> Path:
        """The one that was read from the checkpoint with that digest."""
        return self.results / f"log-{step}-{weights[:16]}.npz"

    def runs_inside(self) -> list["RunFolder"]:
        return [RunFolder(path.parent) for path in sorted(self.path.glob(f"*/{_MANIFEST}"))]

    def check_free(self) -> None:
        """A new run never mixes its files with someone else's."""
        require(not self.path.is_file(), f"{self.path} is a file. Give a folder.")
        others = [p.name for p in self.path.glob("*") if not p.name.startswith(".")]
        require(
            self.exists or not others,
            f"{self.path} is not a run folder and is not empty. Give a new or empty folder.",
        )
        require(
            not (self.exists and self.manifest().only_logs),
            f"{self.path} holds logs alone, with no model or checkpoints to measure or fork. "
            "Nothing was changed. For those, use `trace-jax run` with a new --out folder.",
        )

    def manifest(self) -> Manifest:
        require(
            self.exists, f"{self.path} is not a run folder: it has no run.json. Check the path."
        )
        content = read_json(self.path / _MANIFEST, "Restore it from a copy.")
        version = content.get("format_version")
        require(isinstance(version, int), f"{self.path}/run.json was not written by trace-jax.")
        require(
            version <= FORMAT_VERSION,  # type: ignore[operator]
            f"{self.path} has format version {version}, and this trace-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade trace-jax.",
        )
        return Manifest.read(content, self.path / _MANIFEST)

    def create(self, manifest: Manifest) -> None:
        """Does nothing if the run is there, so that workers may race to it."""
        with lock(self.path, "manifest", wait=True):
            if not self.exists:
                write_json(self.path / _MANIFEST, dataclasses.asdict(manifest))

    def amend(self, **changes: Any) -> None:
        """Change fields of the manifest, and mark the folder as of today's format.

        A release that knows only an older format then refuses it, and does not show a part of it.
        """
        changes["format_version"] = FORMAT_VERSION
        if dataclasses.replace(self.manifest(), **changes) != self.manifest():
            with lock(self.path, "manifest", wait=True):
                amended = dataclasses.replace(self.manifest(), **changes)
                write_json(self.path / _MANIFEST, dataclasses.asdict(amended))

    def progress(self) -> Progress | None:
        """None before training has saved anything."""
        path = self.path / "progress.json"
        return parse(Progress, content, path) if (content := read_json(path)) else None

    def write_progress(self, progress: Progress) -> None:
        write_json(self.path / "progress.json", dataclasses.asdict(progress))

    @property
    def _data(self) -> Path:
        return self.path / "data.npz"

    @property
    def has_task(self) -> bool:
        return self._data.exists()

    def task(self) -> Task:
        task = load_task(self._data)
        require(
            task_digest(task) == self.manifest().data_hash,
            f"{self._data} is not this run's data. Delete it and repeat the command that made "
            "the run.",
        )
        return task

    def skills(self, digest: str = "") -> list[Skill]:
        """Those with that digest, or else those that the run was last given."""
        digest = digest or read_json(self.path / "skills" / "latest.json").get("digest", "")
        return load_skills(self._skills_file(digest)) if digest else []

    def _skills_file(self, digest: str) -> Path:
        """A fork has its run's."""
        return self.path / (self.manifest().parent or "") / "skills" / f"{digest}.npz"

    def _keep_skills(self, skills: Sequence[Skill]) -> None:
        """Earlier ones stay, since results that are still shown may be of them."""
        digest = skills_digest(skills)
        with atomic_write(self._skills_file(digest), "wb") as file:  # their notes may be new
            save_skills(skills, file)  # type: ignore[arg-type]
        write_json(self.path / "skills" / "latest.json", {"digest": digest})

    def check_task(self, task: Task) -> None:
        old, new = self.manifest().data_hash, task_digest(task)
        if old != new:
            details = task_differences(self.task(), task) if self.has_task else []
            raise Changed(
                f"{self.path} was made from other data: "
                f"{'; '.join([*details, f'the hash was {old[:8]} and is {new[:8]}'])}. "
                "Nothing was changed. Give the same data, or a new --out folder."
            )

    def keep_task(self, task: Task) -> None:
        self.check_task(task)
        if not self.has_task or has_new_extras(task, self._data):
            with atomic_write(self._data, "wb") as file:
                save_task(task, file)  # type: ignore[arg-type]
        if task.skills:
            self._keep_skills(task.skills)

    @property
    def forks_path(self) -> Path:
        return self.path / self.study

    def fork(self, name: str, step: int, replicate: int = 0) -> "RunFolder":
        suffix = f"-r{replicate}" if replicate else ""
        return RunFolder(self.forks_path / f"{name.replace('/', '.')}@{step}{suffix}")

    def twin(self, name: str) -> "RunFolder":
        """A fork that changes nothing, which the others are compared with."""
        return RunFolder(self.forks_path / "twins" / name)

    def twins(self) -> list["RunFolder"]:
        return RunFolder(self.forks_path / "twins").runs_inside()

    def forks(self) -> list["RunFolder"]:
        return RunFolder(self.forks_path).runs_inside()

    def unfinished_forks(self) -> list[str]:
        """Of those that the latest design asks for."""
        if (design := self.design()) is None:
            return []

        def has_ended(fork: RunFolder) -> bool:
            if (at := fork.progress()) is None:
                return False
            horizon = max(design.horizons.get(fork.manifest().twin, 0), design.not_before)
            return at.status == "diverged" or at.reaches(horizon, design.not_before)

        return [name for name in design.forks if not has_ended(RunFolder(self.forks_path / name))]

    def fork_test(self, name: str) -> "RunFolder":
        """This run, with the forks that test one transition in place of the freezing study's."""
        return RunFolder(self.path, _FORK_TEST + name)

    def fork_tests(self) -> list["RunFolder"]:
        return [
            RunFolder(self.path, path.name) for path in sorted(self.path.glob(f"{_FORK_TEST}*"))
        ]

    def design(self) -> Design | None:
        path = self.forks_path / "design.json"
        if not (content := read_json(path)):
            return None
        return parse(Design, format1.design(content, self.forks_path), path)

    def write_design(self, design: Design) -> None:
        write_json(self.forks_path / "design.json", dataclasses.asdict(design))

    def sweep_request(self) -> dict[str, Any]:
        """What a sweep asked of this run, once that is done."""
        return read_json(self.path / "sweep.json")

    def write_sweep_request(self, request: dict[str, Any]) -> None:
        write_json(self.path / "sweep.json", request)

    @contextlib.contextmanager
    def training(self, *, wait: bool = False) -> Iterator[None]:
        """Held while the weights move on. No other training or forking may share the folder."""
        with lock(self.path, "training", wait=wait):
            for path in self.path.glob(".forking-*.lock"):
                with lock(self.path, path.stem.removeprefix("."), wait=False):
                    pass
            yield

    @contextlib.contextmanager
    def forking(self, worker: int, workers: int) -> Iterator[None]:
        """Held by one of the workers that train forks. Take it under the `designing` lock."""
        with contextlib.ExitStack() as held:
            with lock(self.path, "training", wait=False):
                held.enter_context(lock(self.path, f"forking-{worker}-of-{workers}", wait=False))
            yield

    def designing(self) -> contextlib.AbstractContextManager[None]:
        """Held while a worker measures the run and decides on its forks."""
        return lock(self.path, "design", wait=True)

    def claiming(self) -> contextlib.AbstractContextManager[None]:
        """Held while a replay checks that its checkpoints are of the folder's training."""
        return lock(self.path, "claim", wait=True)

    def exporting(self) -> contextlib.AbstractContextManager[None]:
        """Held from reading the results to writing what shows them, so the newest view wins."""
        return lock(self.path, "export", wait=True)


@contextlib.contextmanager
def replaying(
    folder: Path, signal: str, shard: tuple[int, int], say: Callable[[str], None]
) -> Iterator[None]:
    """Held while a replay measures a signal. A second one waits, and then finds the work done.

    Only the shards of one division have no checkpoint in common, so only they go side by side.
    """

    def waiting_for(holder: str) -> None:
        say(f"{holder} is measuring {signal} in {folder}. Waiting for it to finish.")

    stem, (worker, workers) = f"replay-{hashlib.sha256(signal.encode()).hexdigest()[:8]}", shard
    for other in list(folder.glob(f".{stem}-*.holder")):
        if not other.stem.endswith(f"-of-{workers}"):
            with signed_lock(folder, other.stem.removeprefix("."), waiting_for):
                pass
    with signed_lock(folder, f"{stem}-{worker}-of-{workers}", waiting_for):
        yield


def distinct_names(folders: Sequence[RunFolder]) -> dict[RunFolder, str]:
    """Each run's own name, or its path from their common parent if two names are the same."""
    if len({folder.path.name for folder in folders}) == len(set(folders)):
        return {folder: folder.path.name for folder in folders}
    parent = os.path.commonpath([folder.path.parent for folder in folders])
    return {folder: folder.path.relative_to(parent).as_posix() for folder in folders}
