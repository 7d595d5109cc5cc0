"""A hash of what a user's function computes, so that changing it recomputes its results."""

import dataclasses
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

import jax
import numpy as np

from trace_jax import trees

_MUTATORS = ("append", "extend", "setdefault")
_OUR_PACKAGES = ("trace_jax", "trace_data", "trace_analysis")


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _written_names(codes: list[CodeType]) -> set[str]:
    """What a function changes, such as a log or a cache, is no input to it."""
    steps = [step for code in codes for step in dis.get_instructions(code)]

    def start(step: dis.Instruction) -> Any:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    # In `log.append(x)` and `cache[key] = x`, the write starts in the column of the name.
    writes = {
        start(step)
        for step in steps
        if step.opname in ("STORE_SUBSCR", "STORE_ATTR")
        or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _MUTATORS)
    }
    return {
        step.argval
        for step in steps
        if step.opname in ("STORE_DEREF", "STORE_GLOBAL")
        or (step.opname in ("LOAD_DEREF", "LOAD_GLOBAL") and start(step) in writes)
    }


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the enclosing function never assigned it
        return None


def _function_parts(function: FunctionType) -> list[Any]:
    """Its text and the values that it reads. A library's text and globals are taken as fixed."""
    file, codes = Path(function.__code__.co_filename), list(_nested_code(function.__code__))
    written = _written_names(codes)
    captured = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = [_cell_value(cell) for name, cell in captured if name not in written]
    parts = [function.__qualname__, function.__defaults__, function.__kwdefaults__, cells]
    package = (function.__module__ or "").partition(".")[0]
    if {"site-packages", "dist-packages"} & set(file.parts) or package in _OUR_PACKAGES:
        return parts
    # A notebook's function has no file.
    bytecode = [
        (c.co_code, c.co_names, [k for k in c.co_consts if not isinstance(k, CodeType)])
        for c in codes
    ]
    names = sorted({name for code in codes for name in code.co_names} & function.__globals__.keys())
    text = file.read_bytes() if file.is_file() else bytecode
    return [*parts, text, [function.__globals__[name] for name in names if name not in written]]


def _parts(value: Any) -> list[Any] | None:
    """What `value` is made of, or None if its `repr` must stand for it."""
    if inspect.isclass(value) or inspect.ismodule(value):
        return [value.__name__]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return [jax.random.key_data(value)]
    if isinstance(value, np.ndarray | jax.Array):
        return [value.tolist() if value.dtype == object else trees.digest(value)]
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, f.name, None) for f in dataclasses.fields(value))]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return list(value)
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return [type(value), type(value).__call__ if callable(value) else None, vars(value)]
    return None


def fingerprint(value: Any) -> str:
    hasher = hashlib.sha256()
    visited: dict[int, Any] = {}  # holding each object keeps its id from being reused

    def add(item: Any) -> None:
        if id(item) in visited:
            hasher.update(f"@{list(visited).index(id(item))}".encode())
        elif (parts := _parts(item)) is None:
            hasher.update(f"{item!r};".encode())
        else:
            # Only these can lead back to themselves, and equal tuples may or may not be one object.
            if not isinstance(item, tuple):
                visited[id(item)] = item
            hasher.update(f"{len(parts)}:".encode())
            for part in parts:
                add(part)

    add(value)
    return hasher.hexdigest()[:16]
