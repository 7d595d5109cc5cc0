"""The key of a signal's results. The formula is part of the format, and is that of format 1."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from trace_jax.settings import identifying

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


def variant(key: str, sources: Mapping[str, str]) -> str:
    """For results that differ from those under `key` only through edits to these files."""
    return _digest(repr((key, sorted(sources.values()))))
