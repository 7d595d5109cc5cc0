"""The files that lie beside the weights of a Hugging Face model, in a folder or on the hub."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trace_jax.checkpoints import files, hub
from trace_jax.checkpoints.steps import entries, step_called
from trace_jax.errors import require
from trace_jax.paths import local_path

Source = Path | str  # text only for the hub, as hf://ORG/NAME


def located(source: str | Path) -> Source:
    """A name such as `ORG/NAME` is the hub's unless there is such a folder."""
    if hub.is_hub(source):
        return source
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    return f"{hub.SCHEME}{source}" if is_name and not Path(source).exists() else local_path(source)


def _revision(source: str, name: str) -> hub.Revision:
    (revision,) = hub.revisions_by_step(source, [name] * bool(name)).values()
    return revision


def _place_in_training(checkpoint: Path) -> tuple[int, list[int]]:
    step = step_called(checkpoint.name)
    return -1 if step is None else step, list(map(int, re.findall(r"\d+", checkpoint.name)))


def _is_whole(path: Path) -> bool:
    """A trainer may be in the middle of writing or deleting it."""
    try:
        return path.is_file() and (path.suffix != ".json" or files.read_json(path) is not None)
    except (files.DamagedCheckpoint, FileNotFoundError):
        return False


def _copies(source: Source, name: str, revision: str) -> Iterator[Path]:
    """In a folder of checkpoints, each one's from the last back, and then the folder's own."""
    if isinstance(source, str):
        yield from filter(None, [_revision(source, revision).file(name)])
        return
    numbered = [path for path in entries(source) if re.search(r"\d", path.name)]
    paths = [path / name for path in sorted(numbered, key=_place_in_training, reverse=True)]
    paths.append(source / name)
    # Where none is whole, the reader of a damaged one says what is wrong with it.
    whole = filter(_is_whole, paths)
    if first := next(whole, None) or next(filter(Path.is_file, paths), None):
        yield from itertools.chain([first], whole)


def configs_in(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Each checkpoint that has one, from the first to the last. Failing those, the folder."""
    paths = list(_copies(folder, files.CONFIG, ""))[::-1]
    inside = [path for path in paths if path.parent != folder]
    return [(path.parent, files.read_json(path)) for path in inside or paths]


def beside_weights(source: Source, name: str, revision: str = "") -> Path | None:
    return next(_copies(source, name, revision), None)


def config_of(source: Source, revision: str = "") -> tuple[dict[str, Any], str] | None:
    """And where it was found. A `config.json` with no `model_type` is not of transformers."""
    for path in _copies(source, files.CONFIG, revision):
        if b'"model_type"' in path.read_bytes():
            where = _revision(source, revision) if isinstance(source, str) else path.parent
            return files.read_json(path), str(where)
    return None


def required_config(source: Source, revision: str = "") -> tuple[dict[str, Any], str]:
    require(
        not revision or isinstance(source, str),
        f"Only a hub model has revisions, and {source} is a folder. Leave them out.",
    )
    found = config_of(source, revision)
    require(
        found,
        f"{source} has no config.json that names a model_type. Give a folder that transformers "
        "saved, or a hub model as hf://ORG/NAME.",
    )
    return found or ({}, "")
