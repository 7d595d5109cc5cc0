"""The LoRA adapters of one training, over a base model that is found and read once."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trace_jax import trees
from trace_jax.checkpoints import huggingface, read
from trace_jax.checkpoints.huggingface import Revision
from trace_jax.checkpoints.lora import Adapter, is_spelled_as, read_adapter
from trace_jax.checkpoints.lora_merging import Base, at_start, base_in, merged
from trace_jax.checkpoints.lora_options import adapted_config, read_options
from trace_jax.checkpoints.matching import widened
from trace_jax.errors import DamagedCheckpoint, TraceError, require
from trace_jax.models.model import StateDict, Variables

_READING = threading.Lock()  # checkpoints are loaded ahead in threads, and all need the one base
AT_START = "ref"  # TRL's DPO, GRPO, KTO and RLOO keep the adapter that they were given so


@dataclasses.dataclass(frozen=True)
class LoraRun:
    checkpoints: Mapping[int, Path]  # those that are adapters, by rising step
    spec: StateDict
    warn: Callable[[str], None]
    name: str = ""  # of the adapter, in checkpoints that hold several
    given: str | Path = ""  # the base, in place of the one that the adapters name

    def folder(self, step: int) -> Path:
        return read.chosen_adapter(self.checkpoints[step], self.name)

    def adapter(self, step: int) -> Adapter:
        """Its factors, under the names that `base().tensors` has."""
        return read_adapter(self.folder(step), self.base().spec)

    def base(self) -> Base:
        with _READING:
            return self._base

    def load(self, step: int) -> Variables:
        folder = self.folder(step)
        self._check_base_of(folder)
        adapter = self.adapter(step)
        try:
            return merged(self.base(), adapter)
        except TraceError as error:
            raise TraceError(f"The adapter in {folder}, over {self.source}: {error}") from None

    def load_start(self) -> Variables:
        """The base, with the adapter that the training went on from if that was kept."""
        base, last = self.base(), self.last()
        if start := read.adapters_in(last).get(AT_START):
            return merged(base, read_adapter(start, base.spec))
        return at_start(base, read_adapter(last, base.spec).replaced)

    def stamp(self, step: int) -> str:
        return f"{read.stamp(self.checkpoints[step])}{self.name} over {self.base_stamp}"

    def meaning(self, step: int) -> str:
        """All that its weights depend on, other than what the training made of its tensors."""
        return f"{self._base_digest} {self.name} {read_options(self.folder(step)).scaling()}"

    @functools.cached_property
    def source(self) -> Path | Revision:
        return huggingface.base_of(self.last(), self.given, self.warn)

    @functools.cached_property
    def base_stamp(self) -> str:
        """It is taken once, as the base is read once: a later one would be of other weights."""
        source = self.source
        return source.commit() if isinstance(source, Revision) else f"{source} {read.stamp(source)}"

    def last(self) -> Path:
        """A trainer may be writing the newest, and deleting the oldest."""
        steps = sorted(self.checkpoints, reverse=True)
        whole = filter(read.is_whole_adapter, map(self.folder, steps))
        return next(whole, None) or self.folder(steps[0])

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return huggingface.config_of_base(self.source)

    @functools.cached_property
    def _named(self) -> tuple[str, str]:
        options = read_options(self.last())
        return options.base_model_name_or_path, options.revision

    def _check_base_of(self, folder: Path) -> None:
        options = read_options(folder)
        named = options.base_model_name_or_path, options.revision
        require(
            self.given or named == self._named,
            f"The adapter in {folder} names the base {' '.join(named).strip()}, and the last one "
            f"{' '.join(self._named).strip()}. If they are one model, give it with --base.",
        )
        if self._config and self.spec.check_config:
            self.spec.check_config(
                adapted_config(self._config, folder), f"{self.source} with {folder}"
            )

    @functools.cached_property
    def _base(self) -> Base:
        source, last, _ = self.source, self.last(), self.base_stamp
        try:
            return read_base(source, self.spec, functools.partial(is_spelled_as, last))
        except DamagedCheckpoint as error:  # without it no step can be measured, so none is skipped
            raise TraceError(
                f"{error}. It is the adapters' base: restore it, or give --base."
            ) from error

    @functools.cached_property
    def _base_digest(self) -> str:
        """It stays the same when the base is moved, or saved again in float32."""
        digests = {name: trees.digest(widened(x)) for name, x in self.base().tensors.items()}
        return " ".join(digests[name] for name in sorted(digests))


def read_base(
    source: Path | Revision,
    spec: StateDict,
    is_usable: Callable[[StateDict], bool] = lambda _: True,
) -> Base:
    may_be_tied = huggingface.config_of_base(source).get("tie_word_embeddings", True)
    tree = _read(source)
    try:
        return base_in(tree, spec, may_be_tied, is_usable)
    except TraceError as error:
        raise TraceError(f"The base model {source}: {error}") from None


def _read(source: Path | Revision) -> trees.Tree:
    if isinstance(source, Path):
        return read.read_model(source) if read.is_model_folder(source) else read.read_tree(source)
    with source.weights() as folder:
        return read.read_model(folder)
