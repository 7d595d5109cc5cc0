"""A model on the Hugging Face hub, and its revisions."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from trace_jax.checkpoints.files import CONFIG, MODEL_FILES
from trace_jax.checkpoints.steps import step_called
from trace_jax.errors import TraceError, first_line, require

SCHEME = "hf://"


@dataclasses.dataclass(frozen=True)
class Revision:
    repository: str
    name: str = ""  # empty for the model's one checkpoint, which the user's cache may keep

    def __str__(self) -> str:
        return f"{SCHEME}{self.repository} at revision {self.name or 'main'}"

    def file(self, name: str, cache: str | None = None) -> Path | None:
        """None if the hub has no such file. By default it is kept in the user's cache."""
        import huggingface_hub
        from huggingface_hub import errors

        try:
            found = huggingface_hub.hf_hub_download(
                self.repository, name, revision=self.name or None, cache_dir=cache
            )
        except Exception as error:  # the hub's own, its HTTP client's and the disk's
            # A mirror answers with a bare 404, which the client takes for a failed connection.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            unreached = isinstance(error, errors.LocalEntryNotFoundError) and status != 404
            if isinstance(error, errors.EntryNotFoundError) and not unreached:
                return None
            raise TraceError(
                f"{name} of {self} cannot be fetched ({first_line(error)}). Check the names, your "
                "access and the network, and repeat the command: it keeps what was measured."
            ) from error
        return Path(found)

    def _cached(self, name: str) -> Path | None:
        import huggingface_hub

        found = huggingface_hub.try_to_load_from_cache(
            self.repository, name, revision=self.name or None
        )
        return Path(found) if isinstance(found, str) else None

    def config(self) -> Path:
        found = self.file(CONFIG)
        require(found, f"{self} has no {CONFIG}. Give a model that transformers saved.")
        return found or Path()

    def commit(self) -> str:
        """The cache keeps a file in a folder that is named for its commit."""
        return self.config().parent.name

    def _fetch(self, names: Sequence[str], cache: str | None) -> Path:
        entry = next(filter(None, (self.file(name, cache) for name in names)), None)
        require(entry, f"{self} has none of {', '.join(names)}. Choose another revision.")
        assert entry is not None
        if entry.suffix == ".json":
            for shard in sorted(set(json.loads(entry.read_bytes())["weight_map"].values())):
                self.file(shard, cache)
        return entry.parent

    @contextlib.contextmanager
    def weights(self) -> Iterator[Path]:
        """A folder with them. Those of a named revision that were not cached are deleted after."""
        cached = [name for name in MODEL_FILES if self._cached(name)]
        if cached or not self.name:
            yield self._fetch([*cached, *MODEL_FILES], None)
            return
        with tempfile.TemporaryDirectory(prefix="trace-jax-") as cache:
            yield self._fetch(MODEL_FILES, cache)


def is_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


def revisions_by_step(source: str, names: Sequence[str]) -> dict[int, Revision]:
    """A name says its step, as `step1000` does, or is followed by it, as in `main=143000`."""
    require(not isinstance(names, str), f"Give revisions as a list, such as [{names!r}].")
    found: dict[int, Revision] = {}
    for item in names or [""]:
        name, _, given = item.partition("=")
        step = int(given) if given.isdecimal() else step_called(name)
        require(
            (given.isdecimal() or not given) and (step is not None or len(names) < 2),
            f"Nothing tells the step of the revision {item!r}. Give it, as in {name}=143000.",
        )
        revision = Revision(source.removeprefix(SCHEME).strip("/"), name)
        first = found.setdefault(step or 0, revision)
        require(first == revision, f"{first.name} and {name} are both step {step}. Keep one.")
    return dict(sorted(found.items()))
