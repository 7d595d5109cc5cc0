"""Files of `torch.save`, read as NumPy arrays without running any code that they name.

`torch.load(weights_only=True)` refuses a whole file for one object that it does not know, such as
a record of hyperparameters. So the file is surveyed first, and each class that it names is given
a stand-in that does nothing. A Trainer's own records are simple enough to read without PyTorch.
"""

import contextlib
import importlib
import io
import pickle
import re
import struct
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from trace_jax.errors import TraceError
from trace_jax.trees import Tree

_LOADING = threading.Lock()  # PyTorch has one list of the classes that it may load
_LEGACY_RECORDS = 4  # before PyTorch 1.6, the contents followed three headers

CLASS = "__class__"  # the key under which an object's fields name its class
_STORAGES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
}


class NeedsTorch(TraceError):
    """PyTorch is not installed. Nothing is wrong with the file."""


def import_torch(purpose: str, *also: str) -> Any:
    try:
        torch, *_ = map(importlib.import_module, ("torch", *also))
    except ImportError as error:
        raise NeedsTorch(
            f"{purpose} needs {error.name}. Run: pip install 'trace-jax[torch]'"
        ) from error
    return torch


def read_torch(path: Path) -> Tree:
    torch = import_torch(f"Reading {path}")
    try:
        with _allowing_only(torch.serialization, _stand_ins(path)):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(
            "it is cut short, or holds objects that only its own code could load. Save a "
            "state_dict, with torch.save's default pickle_protocol"
        ) from error
    if (tree := as_plain(saved)) is None:
        raise ValueError(
            "it holds a whole object, which only its code could load. Save a state_dict"
        )
    return tree


def read_record(path: Path) -> Tree:
    """A Trainer's arguments or optimiser. A tensor stays on the disk until it is looked at."""
    with zipfile.ZipFile(path) as archive:
        return as_plain(_Record(archive, np.memmap(path, mode="r")).load())


def as_plain(node: Any) -> Tree:
    """Arrays, numbers and text, in dicts whose keys are text and lists."""
    if isinstance(node, Mapping):
        return {str(name): as_plain(child) for name, child in node.items()}
    if isinstance(node, list | tuple):
        return [as_plain(child) for child in node]
    if hasattr(node, "detach"):
        return as_numpy(node)
    if isinstance(node, _Inert) and node.name.endswith("core.multiarray.scalar"):
        return _number(node)
    if isinstance(node, _Kept):  # an object, or else a member of an enum
        fields = node.state if isinstance(node.state, Mapping) else None
        return as_plain({**fields, CLASS: node.name} if fields else (None, *node.arguments)[-1])
    if isinstance(node, np.number):
        return node.item()
    return node if isinstance(node, int | float | str | np.ndarray) else None


def as_numpy(tensor: Any) -> np.ndarray:
    torch, tensor = import_torch("A tensor"), tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


class _Inert:
    """Stands for a class or a function that a file names, such as that of its hyperparameters."""

    name = ""
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, _: Any) -> None:
        pass


class _Container(_Inert):
    """One that notes whether the file puts items into it."""

    kind: type | None = None

    def __setitem__(self, *_: Any) -> None:
        type(self).kind = OrderedDict  # which unlike a dict may have attributes too

    def append(self, _: Any) -> None:
        type(self).kind = list


class _Kept(_Container):
    """One that keeps the fields that the file gives it."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Record(pickle.Unpickler):
    """It calls nothing that the file names. A tensor of a rare type becomes None."""

    def __init__(self, archive: zipfile.ZipFile, content: np.ndarray) -> None:
        self._entries = {x.filename.partition("/")[2]: x for x in archive.infolist()}
        self._content = content
        super().__init__(io.BytesIO(archive.read(self._entries["data.pkl"])))

    def find_class(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": _tensor}
        known["encode"] = lambda text, *_: text.encode("latin1")  # as bytes are pickled
        return known.get(name) or type("Inert", (_Kept,), {"name": f"{module}.{name}"})

    def persistent_load(self, storage: Any) -> np.ndarray | None:
        _, kind, key, _, count = storage
        # Entries are not compressed. Each follows 30 bytes, its name and some padding.
        header = self._entries[f"data/{key}"].header_offset
        start = header + 30 + sum(struct.unpack_from("<HH", self._content.data, header + 26))
        dtype = _STORAGES.get(kind.name.removeprefix("torch."))
        return np.frombuffer(self._content, dtype, count, start) if dtype else None


def _tensor(storage: np.ndarray | None, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
    if storage is None:
        return None
    size = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * size, [x * size for x in strides]
    )


class _Survey(pickle.Unpickler):
    """Goes through a file with an inert class for every name in it, PyTorch's too."""

    def __init__(self, file: IO[bytes], classes: dict[str, type[_Container]]) -> None:
        super().__init__(file, encoding="latin1")
        self._classes = classes

    def find_class(self, module: str, name: str) -> type:
        # The file has Python 2's names, and PyTorch looks up today's.
        renamed = import_torch("A file of torch.save")._utils
        today = renamed.IMPORT_MAPPING.get(module, module), name
        module, name = renamed.NAME_MAPPING.get((module, name), today)
        return self._classes.setdefault(f"{module}.{name}", type("Inert", (_Container,), {}))

    def persistent_load(self, _: Any) -> None:
        pass


def _stand_ins(path: Path) -> list[tuple[type, str]]:
    """For each name in a file. PyTorch uses its own where it has them."""
    classes: dict[str, type[_Container]] = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            record = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            _Survey(io.BytesIO(archive.read(record)), classes).load()
    else:
        with path.open("rb") as file:
            for _ in range(_LEGACY_RECORDS):
                _Survey(file, classes).load()
    return [(_stand_in(name, found.kind), name) for name, found in classes.items()]


def _stand_in(name: str, kind: type | None) -> type:
    """PyTorch puts items only into Python's own lists and dicts, so a `deque` must become one."""
    if kind:
        return type("Plain", (), {"__new__": lambda *_: kind()})
    return type("Inert", (_Inert,), {"name": name})


@contextlib.contextmanager
def _allowing_only(serialization: Any, stand_ins: list[tuple[type, str]]) -> Iterator[None]:
    """A class that the user's program has allowed, such as NumPy's, would fail on inert ones."""
    with _LOADING:
        allowed = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        try:
            with serialization.safe_globals(stand_ins):
                yield
        finally:
            serialization.add_safe_globals(allowed)


def _number(scalar: _Inert) -> int | float | None:
    """NumPy saves one as its type and its bytes."""
    dtype, data = scalar.arguments
    code = dtype.arguments[0]
    return np.frombuffer(data, code).item() if re.fullmatch(r"[iuf][1248]", code) else None
