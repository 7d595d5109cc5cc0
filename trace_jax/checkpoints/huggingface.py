"""A Hugging Face model in a folder or on the hub: the files beside its weights, its revisions."""

import contextlib
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trace_jax.buckets import is_mirrored, readable_path
from trace_jax.checkpoints import read
from trace_jax.checkpoints.discover import entries, step_called, without_counts
from trace_jax.checkpoints.lora_options import adapted_config, read_options
from trace_jax.checkpoints.read import (
    ADAPTER_CONFIG,
    CONFIG,
    MODEL_FILES,
    is_part_of_model,
    read_json,
    shard_names,
)
from trace_jax.errors import DamagedCheckpoint, TraceError, require

SCHEME = "hf://"
Source = Path | str  # text only for the hub, as hf://ORG/NAME
_HUB_NAME = r"\w[\w.-]*(/[\w.-]+)?"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_GIVE_BASE = "Say where it is, as --base=FOLDER or --base=hf://ORG/NAME (base= in Python)."


def is_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


def is_hub_name(source: str | Path) -> bool:
    """A name such as `ORG/NAME` is the hub's unless there is such a folder."""
    is_name = isinstance(source, str) and re.fullmatch(_HUB_NAME, source)
    return bool(is_name) and not Path(source).exists()


def located(source: str | Path) -> Source:
    if is_hub(source):
        return source
    return f"{SCHEME}{source}" if is_hub_name(source) else readable_path(source)


def beside_weights(
    source: Source, name: str, revision: str = "", base: str | Path = ""
) -> Path | None:
    """A file of the tokenizer. Checkpoints that saved none have their base's, never a mixture."""
    if found := next(_copies(source, name, revision), None):
        return found
    adapter = last_adapter(source, revision)
    if not (adapter or base) or any(any(_copies(source, x, revision)) for x in _TOKENIZER):
        return None
    return _file_of(base_of(adapter, base) if adapter else _given_base(base), name)


def config_of(
    source: Source, revision: str = "", base: str | Path = ""
) -> tuple[dict[str, Any], str] | None:
    """And where it was found. A `config.json` with no `model_type` is not of transformers.

    That of adapters is their base's, with the vocabulary and the head that they were trained with.
    """
    if adapter := last_adapter(source, revision):
        where = base_of(adapter, base)
        require(
            "model_type" in (config := config_of_base(where)),
            f"The base model {where} has no config.json that names a model_type. Give one that "
            "transformers saved (--base), or your own --model.",
        )
        return adapted_config(config, adapter), str(where)
    for path in _copies(source, CONFIG, revision):
        if b'"model_type"' in path.read_bytes():
            where = _revision(source, revision) if isinstance(source, str) else path.parent
            return read_json(path), str(where)
    return None


def required_config(
    source: Source, revision: str = "", base: str | Path = ""
) -> tuple[dict[str, Any], str]:
    require(
        not revision or is_hub(source),
        f"Only a hub model has revisions, and {source} is a folder. Leave them out.",
    )
    if (found := config_of(source, revision, base)) is None:
        raise TraceError(
            f"{source} has no config.json that names a model_type. Give a folder that transformers "
            "saved, or a hub model as hf://ORG/NAME."
        )
    return found


def configs_in(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Each checkpoint that has one, from the first to the last. Failing those, the folder."""
    if last_adapter(folder):
        return [(folder, {})]  # a Trainer never writes to the config of an adapter's base
    paths = list(_copies(folder, CONFIG, ""))[::-1]
    inside = [path for path in paths if path.parent != folder]
    return [(path.parent, read_json(path)) for path in inside or paths]


def _copies(source: Source, name: str, revision: str) -> Iterator[Path]:
    """In a folder of checkpoints, each one's from the last back, and then the folder's own."""
    if isinstance(source, str):
        yield from filter(None, [_revision(source, revision).file(name)])
        return
    paths = [folder / name for folder in _last_first(source) if (folder / name).is_file()]
    whole = filter(_is_whole, paths)  # lazily, since a tokenizer's file is large
    if first := next(whole, None):
        yield first
        yield from whole
    else:  # the reader of a damaged one says what is wrong with it
        yield from filter(Path.is_file, paths[:1])


def _last_first(source: Path) -> list[Path]:
    numbered = [path for path in entries(source) if re.search(r"\d", path.name)]
    return [*sorted(numbered, key=_place_in_training, reverse=True), source]


def _place_in_training(checkpoint: Path) -> tuple[int, list[int]]:
    step = step_called(checkpoint.name)
    return -1 if step is None else step, list(map(int, re.findall(r"\d+", checkpoint.name)))


def _is_whole(path: Path) -> bool:
    """A trainer may be in the middle of writing or deleting it."""
    try:
        return path.is_file() if path.suffix != ".json" else read_json(path) is not None
    except (DamagedCheckpoint, FileNotFoundError):
        return False


@dataclasses.dataclass(frozen=True)
class Revision:
    """One checkpoint on the hub."""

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
            unreached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not unreached:
                return None
            cause = (error.__cause__ or error) if unreached else error
            if unreached and self._is_absent(name, cause):
                return None
            what = self if name == ADAPTER_CONFIG else f"{name} of {self}"  # which most models lack
            raise TraceError(
                f"{what} cannot be fetched ({_reason(cause)}). Check the names, your "
                "access and the network, and repeat the command: it keeps what was measured."
            ) from error
        return Path(found)

    def _is_absent(self, name: str, failure: BaseException) -> bool:
        """Of a file that is not cached, when the hub's client could not ask for it."""
        from huggingface_hub import errors

        # A mirror answers with a bare 404, which the client takes for a failed connection.
        if getattr(getattr(failure, "response", None), "status_code", None) == 404:
            return True
        # Offline by the user's choice, transformers too does without any file that it can.
        is_needed = name in (CONFIG, "tokenizer.json") or is_part_of_model(Path(name))
        if isinstance(failure, errors.OfflineModeIsEnabled) and not is_needed:
            return True
        return self._cached(name) is not None

    def _cached(self, name: str) -> object:
        """Its path as text, or a mark that the hub has no such file, or None."""
        import huggingface_hub

        return huggingface_hub.try_to_load_from_cache(
            self.repository, name, revision=self.name or None
        )

    def config(self) -> Path:
        if (found := self.file(CONFIG)) is None:
            raise TraceError(f"{self} has no {CONFIG}. Give a model that transformers saved.")
        return found

    def adapter(self) -> Path | None:
        """A folder with it, if this is one. Adapters are small, so the user's cache keeps them."""
        is_cached = [isinstance(self._cached(name), str) for name in (CONFIG, ADAPTER_CONFIG)]
        if is_cached == [True, False] or self.file(ADAPTER_CONFIG) is None:
            return None
        return self._fetch(read.ADAPTER_FILES, None)

    def commit(self) -> str:
        """The cache keeps a file in a folder that is named for its commit."""
        return self.config().parent.name

    def _fetch(self, names: Sequence[str], cache: str | None) -> Path:
        entry = next(filter(None, (self.file(name, cache) for name in names)), None)
        if entry is None:
            raise TraceError(f"{self} has none of {', '.join(names)}. Choose another revision.")
        if entry.suffix == ".json":
            for shard in shard_names(entry):
                self.file(shard, cache)
        return entry.parent

    @contextlib.contextmanager
    def weights(self) -> Iterator[Path]:
        """A folder with them. Those of a named revision that were not cached are deleted after."""
        cached = [name for name in MODEL_FILES if isinstance(self._cached(name), str)]
        if cached or not self.name:
            yield self._fetch([*cached, *MODEL_FILES], None)
            return
        with tempfile.TemporaryDirectory(prefix="trace-jax-") as cache:
            yield self._fetch(MODEL_FILES, cache)


def _reason(error: BaseException) -> str:
    """The hub gives it after the first line. Addresses are left out, as they may hold a secret."""
    text = re.sub(r"( for url:?| at:)? '?https?://\S+| \(Request ID[^)]*\)", "", str(error))
    return " ".join(text.split())[:500] or type(error).__name__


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
    implied = [name for name in names if "=" not in name]
    for name in implied:
        require(
            without_counts(name) == without_counts(implied[0]),
            f"The revisions {implied[0]} and {name} seem to be of two stages of training, which "
            "may each count steps from 0. After each revision of a later stage, give its step in "
            "the whole training, as in NAME=143000.",
        )
    return dict(sorted(found.items()))


def _revision(source: str, name: str) -> Revision:
    (revision,) = revisions_by_step(source, [name] if name else []).values()
    return revision


# Adapters, and their base


def last_adapter(source: Source, revision: str = "") -> Path | None:
    """The folder of the last one that is whole. None if the checkpoints are whole models."""
    if isinstance(source, str):
        return _revision(source, revision).adapter()
    models = filter(read.is_model_folder, _last_first(source))
    adapters = itertools.takewhile(bool, map(read.adapters_in, models))
    found = [folder for by_name in adapters for folder in by_name.values()]
    return next(filter(read.is_whole_adapter, found), found[0] if found else None)


def hub_adapters(source: str, names: Sequence[str]) -> dict[int, Path]:
    """By rising step. If the last revision is a whole model, the others are not asked."""
    revisions = revisions_by_step(source, names)
    if revisions[max(revisions)].adapter() is None:
        return {}
    return {step: folder for step, x in revisions.items() if (folder := x.adapter())}


def base_of(
    adapter: Path, given: str | Path = "", warn: Callable[[str], None] = lambda _: None
) -> Path | Revision:
    """The model that an adapter loads over: the one that is given, or else the one it names."""
    options = read_options(adapter)
    name, on_hub = options.base_model_name_or_path, None
    if cached := re.search(r"models--([\w.-]+)/snapshots/([\da-f]{40})/?$", name):
        on_hub = Revision(cached[1].replace("--", "/"), cached[2])
    elif re.fullmatch(_HUB_NAME, name):
        on_hub = Revision(name, options.revision)
    if given:
        base = _given_base(given)
        return on_hub if on_hub and base == Revision(on_hub.repository) else base
    require(name, f"The adapter in {adapter} names no base model. {_GIVE_BASE}")
    # A relative path is from wherever the training was started, which is usually above its output.
    starts = [Path.cwd(), *adapter.parents]
    found = _models_at(Path(name).expanduser(), starts)
    if not found and on_hub:
        try:
            on_hub.config()
        except TraceError as error:
            raise TraceError(
                f"The base of {adapter} is no folder here, and {error} {_GIVE_BASE}"
            ) from error
        return on_hub
    if not found:
        found = _moved(name, adapter)
        if len(found) == 1:
            warn(
                f"The adapters were trained over {name}, which is not there. {found[0]} is taken "
                "for it. If that is another model, give --base."
            )
    require(
        len(found) == 1,
        f"The adapter in {adapter} was trained over {name}, which "
        f"{'could be ' + ' or '.join(map(str, found)) if found else 'is not there'}. {_GIVE_BASE}",
    )
    return found[0]


def _models_at(path: Path, starts: Sequence[Path]) -> list[Path]:
    """None is of a bucket's mirror, where the folders around the given one may be out of date."""
    found = {(start / path).resolve() for start in starts}
    return sorted(x for x in found if not is_mirrored(x) and _has_whole_model(x))


def _has_whole_model(folder: Path) -> bool:
    try:
        return read.has_whole_model(folder)
    except PermissionError:  # a path of another machine's, such as /root/model
        return False


def _moved(name: str, adapter: Path) -> list[Path]:
    """The models near an adapter whose paths end most like `name`, as when a project is copied."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
    for cut in range(len(parts)):
        found = _models_at(Path(*parts[cut:]), adapter.parents[:3])
        # A model in the training's own folder is its merged result.
        if found := [path for path in found if not adapter.is_relative_to(path)]:
            return found
    return []


def _given_base(base: str | Path) -> Path | Revision:
    if isinstance(source := located(base), str):
        return _revision(source, "")
    require(read.holds_weights(source), f"The base model {base} holds no weights. {_GIVE_BASE}")
    require_whole(source)
    return source


def require_whole(base: Path) -> None:
    require(
        read.has_whole_model(base) or not read.adapters_in(base),
        f"The base model {base} is an adapter. Give the whole model that it was trained over.",
    )


def _file_of(base: Path | Revision, name: str) -> Path | None:
    if isinstance(base, Revision):
        return base.file(name)
    return base / name if (base / name).is_file() else None


def config_of_base(base: Path | Revision) -> dict[str, Any]:
    """Empty if it has none, as a module of one's own has not."""
    config = read_json(path) if (path := _file_of(base, CONFIG)) else {}
    require(
        not config.get("quantization_config"),
        f"The base model {base} is quantised, and such weights are not read. Give the model that "
        "it was made from, as --base=FOLDER or --base=hf://ORG/NAME (base= in Python).",
    )
    return config
