"""The records that a run folder holds as JSON, and the keys that results are stored under.

Both are part of the format: a field that is added needs a default, and no key may ever change.
"""

import dataclasses
import hashlib
import importlib.metadata
import platform
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any, Literal, TypeVar

from trace_data import Task
from trace_data.storage import task_digest
from trace_jax.computation_record import Computation, changed_parts
from trace_jax.errors import TraceError
from trace_jax.settings import identifying

FORMAT_VERSION = 3
# In a config, where a flag would name code, this and a label say that an object came from Python.
FROM_PYTHON = "python:"
# Settings that say where something lay. Hashes say whether it is the same, so it may move.
OF_CHECKPOINTS = ("checkpoints", "base", "step_pattern", "revisions", "ignore_options")
LOCATIONS = ("corpus", "episodes", "frames", "tokenizer", "skill", "skill_columns", *OF_CHECKPOINTS)
_LIBRARIES = ("trace-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
LIVE = "live"  # the stamp of weights that were seen during training, and not read from a checkpoint
T = TypeVar("T")


def parse(schema: type[T], content: dict[str, Any], source: Path) -> T:
    names = {known.name for known in dataclasses.fields(schema)}  # type: ignore[arg-type]
    try:
        return schema(**{name: value for name, value in content.items() if name in names})
    except TypeError as error:
        raise TraceError(f"{source} is damaged ({error}). Restore it from a copy.") from error


def names_code(setting: str, value: Any) -> bool:
    """Such a setting, like a location, is a label: what the code computes is compared instead."""
    return setting in ("task", "model", "optimiser") and ":" in value


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`run.json`."""

    format_version: int
    name: str
    notes: list[str]
    config: dict[str, Any]  # every setting; empty for `analyse` and `Monitor`
    data_hash: str
    versions: dict[str, str]
    parameters: int
    epoch_steps: int | None = None  # where the run counts time in epochs
    # Of the settings, for comparing with older runs.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The `Computation`s of the "model" and the "optimiser" that trained it, where a user gave them.
    trained_by: dict[str, dict[str, Any]] = field(default_factory=dict)
    signals: list[str] = field(default_factory=list)  # the built-in ones that a replay measures
    signal_settings: dict[str, Any] = field(default_factory=dict)
    only_logs: bool = False  # `trace-jax logs` made it, so it has no task, model or checkpoints
    # Only a fork has these.
    parent: str | None = None
    fork_step: int | None = None
    # What it changes: its `kind`, its `name`, `words` for a reader, and the names of the parameters
    # that it `covers`, or None.
    intervention: dict[str, Any] = field(default_factory=dict)
    stages: list[list[Any]] = field(default_factory=list)
    replicate: int = 0  # 0 keeps the run's order of batches, and each other has one of its own
    twin: str = ""  # the unchanged fork that it is compared with; if none, the run itself
    horizon: int | None = None  # the step at which it was to be given up

    @classmethod
    def read(cls, content: dict[str, Any], source: Path) -> "Manifest":
        """Earlier releases could only freeze, and noted the `frozen` part and its leaves."""
        if content.get("fork_step") is not None and "intervention" not in content:
            freezing = _freezing(content.get("frozen", ""), content.get("frozen_leaves"))
            content = content | {"intervention": freezing}
        return parse(cls, content, source)

    @classmethod
    def new(cls, task: Task, parameters: int, config: dict[str, Any], **rest: Any) -> "Manifest":
        from trace_jax import devices  # which imports JAX, as reading a folder does not

        versions = {"python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions["devices"] = devices.described()
        data = task.name, list(task.notes), config, task_digest(task)
        return cls(FORMAT_VERSION, *data, versions, parameters, **rest)

    @classmethod
    def of_logs(cls) -> "Manifest":
        versions = {"trace-jax": importlib.metadata.version("trace-jax")}
        return cls(FORMAT_VERSION, "logs", [], {}, "", versions, 0, only_logs=True)

    @property
    def trained_here(self) -> bool:
        return bool(self.config) and not self.config.get("checkpoints")

    def computation(self, of: str) -> Computation | None:
        return Computation(**self.trained_by[of]) if of in self.trained_by else None


def _freezing(part: str, leaves: list[str] | None) -> dict[str, Any]:
    if part in ("", "none"):
        return {"kind": "none", "name": part, "words": "nothing changed", "covers": leaves}
    return {"kind": "freeze", "name": part, "words": f"{part} frozen", "covers": leaves}


@dataclasses.dataclass(frozen=True)
class Progress:
    """`progress.json`: how far training has got, and the checkpoints saved by then."""

    step: int
    status: Literal["training", "finished", "diverged"]
    stopped_early: bool = False
    checkpoints: list[int] = field(default_factory=list)

    def reaches(self, last: int, not_before: int = 0) -> bool:
        """Whether a training that is to end at `last` has nothing left to do."""
        may_stop = self.stopped_early and self.step >= not_before
        return self.status == "finished" and (may_stop or self.step >= last)


@dataclasses.dataclass(frozen=True)
class Design:
    """`forks/design.json`: what the forks time."""

    stages: list[list[Any]]  # the fields of each `Stage`
    tolerance: float  # in steps
    keys: dict[str, str] = field(default_factory=dict)  # of each of the stages' signals
    forks: list[str] = field(default_factory=list)  # the folders of those last asked for
    # By twin, the step that its forks must reach unless they complete their stages.
    horizons: dict[str, int] = field(default_factory=dict)
    # Only the test of a transition has these: its two steps, and the parts that are frozen.
    span: list[int] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    # The key of the signal whose scores are compared at the step `until`, by its name.
    scores: dict[str, str] = field(default_factory=dict)
    until: int = 0
    not_before: int = 0  # the step that those last asked for must reach, whatever their stages
    # For a run that was trained elsewhere: the digest of its examples, and what had to be assumed.
    data: str = ""
    assumed: list[str] = field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    """A model that was measured in the folder. Keys hold its `id`, which survives upgrades."""

    id: str
    computation: Computation
    # The names of its hidden states, a hash of its groups, and the like. They change what is
    # reported of it, and not what it computes.
    exposes: list[str] = field(default_factory=list)
    # Its loss is not the one that was stored with no record of a model. The name is as on disk.
    contradicts_format_1: bool = False

    def computes_as(self, other: "ModelRecord") -> bool:
        return self.id == other.id or not changed_parts(self.computation, other.computation)


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What the results under one `key` are measurements of, and how to show them."""

    name: str
    key: str
    built_in: bool
    settings: dict[str, Any]
    version: str | None  # with a hash of the signal's own data, if any; None if it is not on record
    model: str | None  # a `ModelRecord.id`; None if it is not on record
    code: str = ""  # the fingerprint of a user's signal
    python: str = ""  # the version whose bytecode that fingerprint read
    libraries: str = ""  # and a hash of the versions of those whose objects it may have read
    # The digests of the user's files that were loaded, by path, and of the other checkpoints that
    # the signal read, by step.
    sources: dict[str, str] = field(default_factory=dict)
    anchors: dict[str, str] = field(default_factory=dict)
    caution: str = ""  # if results under this key were kept, though they could not be checked
    changed_midway: bool = False  # a variable that the signal reads did, under a `Monitor`
    stages: list[str] = field(default_factory=list)
    plots: list[dict[str, Any]] = field(default_factory=list)
    watch: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    # As `Signal.needs_earlier`. The default is that of the one signal which predates the field.
    needs_earlier: dict[str, str] = field(default_factory=lambda: {"distance": "start"})


def earlier_read_by(metric: str, needs_earlier: Mapping[str, str]) -> str | None:
    """Which earlier checkpoint a metric reads, by the longest of the names that it begins with."""
    names = [name for name in needs_earlier if metric.startswith(name)]
    return needs_earlier[max(names, key=len)] if names else None


_OPERATOR = ("examples", "operator", "chunk_tokens")
_LANCZOS = (*_OPERATOR, "k", "tolerance", "max_iterations", "basis_size")
_POINTS = ("examples", "max_points", "points")
_TOKENS = ("fit_tokens", "test_tokens")
# A key always covers these settings, in this order. It covers any other only where that is not at
# its default, so never add to a list, and never change the default of a setting that is not in one.
ALWAYS_KEYED = {
    "curvature": (*_LANCZOS, "trace_samples"),
    "curvature_detail": (*_LANCZOS, "block_k", "trace_samples"),
    "density": (*_OPERATOR, "samples", "iterations"),
    "dimension": _POINTS,
    "events": ("examples",),
    "information": (*_POINTS, "restarts", "steps"),
    "learning_coefficient": (
        "examples",
        "batch_tokens",
        "n_beta",
        "localisation",
        "chains",
        "steps",
        "step_size",
    ),
    "paper_probes": (*_TOKENS, "epochs", "width", "dropout", "learning_rate"),
    "performance": ("examples",),
    "probes": (*_TOKENS, "ridge"),
    "scales": (*_POINTS, "max_rank"),
    "sharpness": (*_LANCZOS, "learning_rate", "beta_1", "beta_2", "epsilon"),
    "similarity": (*_POINTS, "references"),
}


def keyed_settings(name: str, settings: Any, *, built_in: bool) -> dict[str, Any]:
    """As JSON holds them. All of a user's count, since the user may change a default."""
    if not dataclasses.is_dataclass(settings):
        return {} if settings is None else {"settings": repr(settings)}
    if built_in:
        return identifying(settings, ALWAYS_KEYED.get(name, ()))
    fields = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {k: v if isinstance(v, int | float | str) else repr(v) for k, v in fields.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def result_key(
    *,
    signal: str,
    version: str,
    code: str,
    settings: Mapping[str, Any],
    data_hash: str,
    model: str,
    anchors: Mapping[str, str],
) -> str:
    """Stands for all that a result depends on, but for its own checkpoint."""
    method = f"{version} {code}" if code else version
    others = tuple(f"{step}:{weights}" for step, weights in anchors.items())
    return _digest(repr((signal, method, dict(settings), _digest(data_hash + model), others)))


def variant_key(key: str) -> str:
    """For results that differ from those under `key` through something that no key holds."""
    return _digest(repr((key, "variant")))
