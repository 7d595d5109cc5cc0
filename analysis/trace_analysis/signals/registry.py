"""The built-in signals. The module `x` here has a function `x(task)` that returns its `Signal`."""

import dataclasses
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.imports import import_function
from trace_analysis.replay.fingerprint import fingerprint
from trace_analysis.signals import built_in
from trace_analysis.signals.signal import Signal, Unavailable
from trace_data import Event, Split, Task
from trace_data.task import EXACT
from trace_jax.errors import require, unknown
from trace_jax.settings import parse_like

SignalSpec = str | Signal | Callable[..., Any]

BUILT_IN = tuple(
    module.name for module in pkgutil.iter_modules(built_in.__path__) if module.name[0] != "_"
)
DEFAULT = ("performance", "curvature", "dimension", "probes")
_MEASURE_ARGUMENTS = 5


def find(spec: str) -> Callable[..., Any]:
    if ":" in spec:
        return import_function(spec)
    if spec not in BUILT_IN:
        raise unknown("signal", spec, BUILT_IN)
    return getattr(importlib.import_module(f"{built_in.__name__}.{spec}"), spec)


def default_settings(name: str) -> Any:
    """Of a built-in signal, as it is made for a task that has all that any of them needs."""
    split = Split(np.zeros((1, 1), int), np.zeros(1, int), annotations={"label": np.zeros(1)})
    task = Task(
        {"train": split, "val": split}, labels={"label": [""]}, events=[Event(EXACT, EXACT)]
    )
    return find(name)(task).settings


def _build(spec: SignalSpec, task: Task) -> Signal:
    source = find(spec) if isinstance(spec, str) else spec
    if isinstance(source, Signal):
        signal = source
    elif len(inspect.signature(source).parameters) == _MEASURE_ARGUMENTS:
        signal = Signal(source.__name__, source)
    else:
        signal = source(task)
    require(isinstance(signal, Signal), f"{spec} must return a trace_analysis.Signal.")
    if spec in BUILT_IN:
        return signal
    require(
        signal.name not in BUILT_IN, f"A built-in signal is named {signal.name!r}. Rename yours."
    )
    code = fingerprint((signal.measure, signal.prepare))
    return dataclasses.replace(signal, version=f"{signal.version} {code}")


def _configured(signal: Signal, changes: Mapping[str, Any]) -> Signal:
    if not changes:
        return signal
    require(
        dataclasses.is_dataclass(signal.settings), f"The signal {signal.name!r} has no settings."
    )
    defaults = dataclasses.asdict(signal.settings)
    for name in changes.keys() - defaults.keys():
        raise unknown(f"{signal.name} setting", name, defaults)
    parsed = {k: parse_like(defaults[k], f"{signal.name}.{k}", v) for k, v in changes.items()}
    return dataclasses.replace(signal, settings=dataclasses.replace(signal.settings, **parsed))


def resolve(
    specs: Sequence[SignalSpec], task: Task, settings: Mapping[str, Any]
) -> tuple[list[Signal], dict[str, str]]:
    """The signals with `settings` (`signal.field` to value) applied, and why any are skipped."""
    signals, skipped = {}, {}
    for spec in specs:
        try:
            signal = _build(spec, task)
        except Unavailable as reason:
            skipped[spec if isinstance(spec, str) else getattr(spec, "__name__", "")] = str(reason)
            continue
        prefix = f"{signal.name}."
        own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
        signals[signal.name] = _configured(signal, own)
    return list(signals.values()), skipped


def check_setting_names(settings: Mapping[str, Any], signals: Sequence[Signal]) -> None:
    known = [*BUILT_IN, *(signal.name for signal in signals)]
    for key in settings:
        require("." in key, f"The setting {key!r} must read signal.field, as in curvature.k.")
        if key.partition(".")[0] not in known:
            raise unknown("signal", key.partition(".")[0], known)
