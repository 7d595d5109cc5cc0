"""Folders in `gs://` and `s3://`, read through a mirror on this machine. A bucket is never written.

The mirror has the bucket's own layout, so readers of folders need to know nothing of it. Small
files and texts are copied. A large file, such as a checkpoint's weights, is only a pointer there,
and is `fetched` when it is read. So a folder may be far larger than the disk.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

from trace_jax.errors import TraceError, first_line, local_path, require

_SCHEMES = ("gs://", "s3://")
_SMALL_BYTES, _MOST_KEPT_BYTES = 2**22, 2**35
_TEXTS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".log"}
_POINTER = b"trace-jax pointer "
Facts = Mapping[str, Any]  # of one file, as fsspec gives them


class Unreachable(TraceError):
    """A bucket cannot be read now, which says nothing against the checkpoint in it."""


def is_bucket(path: object) -> bool:
    return isinstance(path, str) and path.startswith(_SCHEMES)


def readable_path(path: str | Path) -> Path:
    """A local path as it is. For a bucket's, its mirror is brought up to date."""
    return _mirrored(str(path).rstrip("/")) if is_bucket(path) else local_path(path)


def _home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.resolve() / "trace-jax-buckets"


def is_mirrored(path: Path) -> bool:
    return path.is_relative_to(_home())


@contextlib.contextmanager
def _opened(url: str) -> Iterator[tuple[Any, Path]]:
    """Its file system, and a scratch folder. One process at a time changes the mirror."""
    import fsspec

    _home().mkdir(0o700, parents=True, exist_ok=True)  # a bucket's files may be private
    with filelock.FileLock(_home() / ".lock"), tempfile.TemporaryDirectory(dir=_home()) as scratch:
        try:
            system = fsspec.filesystem(url.partition(":")[0])
            system.invalidate_cache()
            yield system, Path(scratch)
        except ImportError as error:
            raise Unreachable(
                f"{url} needs the extra for buckets: pip install '.[buckets]' in a clone."
            ) from error
        except (TraceError, FileNotFoundError):
            raise
        except Exception as error:  # each cloud's client has its own
            raise Unreachable(
                f"{url} cannot be read ({first_line(error)}). Check the name, your credentials, "
                f"the network and the room in {_home()}, and repeat the command."
            ) from error


def _version(facts: Facts) -> bytes:
    """Its size, and what S3 or Google's storage changes whenever it is written."""
    return f"{facts['size']} {facts.get('ETag') or facts['generation']}".encode()


def _is_copied(name: str, facts: Facts) -> bool:
    is_text = not _TEXTS.isdisjoint(PurePosixPath(name.lower()).suffixes) or "tfevents" in name
    return is_text or facts["size"] <= _SMALL_BYTES


def _place_of(url: str) -> Path:
    scheme, _, key = url.partition("://")
    require(
        not {"", ".", ".."}.intersection(key.split("/")) and "@" not in key.partition("/")[0],
        f"A name in {scheme}:// has an empty part, a dot for a part, or a login. Give the plain "
        "name of a folder that holds no such file. Credentials come from the environment.",
    )
    return _home() / scheme / key


def _update(path: Path, facts: Facts, copy_to: Callable[[str], None], draft: Path) -> None:
    """A file's time in the mirror stands for its version, so only what has changed is copied."""
    time = zlib.crc32(_version(facts)) // 2
    if path.exists() and path.stat().st_mtime == time:
        return
    if _is_copied(path.name, facts):
        copy_to(str(draft))
    else:
        draft.write_bytes(_POINTER + _version(facts))
    os.utime(draft, (time, time))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)


def _mirrored(url: str) -> Path:
    root, scheme = _place_of(url), url.partition(":")[0]
    with _opened(url) as (system, scratch):
        listed = {}
        with contextlib.suppress(FileNotFoundError):  # which the next check tells
            listed = system.find(url, detail=True)
        found = {
            _place_of(f"{scheme}://{name.lstrip('/')}"): (name, facts)
            for name, facts in listed.items()
            if facts["type"] == "file" and not name.endswith("/")
        }
        folders = {folder for path in found for folder in path.parents}
        found = {path: x for path, x in found.items() if path not in folders}  # marks of folders
        require(found, f"There is nothing at {url}. Check its name.")
        for path in sorted([root, *root.rglob("*")], reverse=True):
            if path.is_file() and path not in found:
                path.unlink()
            elif path.is_dir() and path not in folders:
                path.rmdir()
        for path, (name, facts) in found.items():
            with contextlib.suppress(FileNotFoundError):  # a trainer has just deleted it
                _update(path, facts, functools.partial(system.get_file, name), scratch / "draft")
    return root


def _make_room(kept: Path, size: int) -> None:
    """The files that were read longest ago go first."""
    files = sorted(kept.glob("*"), key=lambda file: file.stat().st_mtime)
    held = sum(file.stat().st_size for file in files)
    most = min(_MOST_KEPT_BYTES, (held + shutil.disk_usage(kept).free) // 2)
    while files and held + size > most:
        held -= files[0].stat().st_size
        files.pop(0).unlink()


def _link(path: Path, link: Path) -> None:
    """To what a file of the mirror stands for. The link outlasts that file's turn in the cache."""
    with path.open("rb") as file:
        opening = file.read(1024)
    link.parent.mkdir(parents=True, exist_ok=True)
    if not opening.startswith(_POINTER):
        link.hardlink_to(path)
        return
    scheme, *parts = path.relative_to(_home()).parts
    url, version = f"{scheme}://{'/'.join(parts)}", opening.removeprefix(_POINTER)
    kept = _home() / "kept" / hashlib.sha256(url.encode() + version).hexdigest()
    with _opened(url) as (system, scratch):
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            _make_room(kept.parent, int(version.split()[0]))
            system.get_file(url, str(scratch / "draft"))
            system.invalidate_cache()
            if _version(system.info(url)) != version:
                raise Unreachable(f"{url} was replaced while it was in use. Repeat the command.")
            (scratch / "draft").replace(kept)
        kept.touch()
        link.hardlink_to(kept)


@contextlib.contextmanager
def fetched(path: Path) -> Iterator[Path]:
    """A file or folder of the same name, with no pointers in it. A local one is itself."""
    if not is_mirrored(path):
        yield path
        return
    with tempfile.TemporaryDirectory(dir=_home()) as scratch:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            _link(file, scratch / file.relative_to(path.parent))
        yield Path(scratch, path.name)
