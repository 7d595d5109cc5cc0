"""`--help`, drawn from the descriptions of commands, settings, presets and signals."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from trace_analysis.signals import registry as signals
from trace_launch.flags import COMMANDS, Flag, flags_of, usage
from trace_launch.presets import PRESETS


def _summary(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _listing(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries), default=0) + 4
    lines = (
        textwrap.fill(
            text, 100, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width
        )
        for name, text in entries.items()
    )
    return f"\n{title}:\n" + "\n".join(lines) + "\n" if entries else ""


def _signal_settings() -> dict[str, str]:
    described = {}
    for name in signals.BUILT_IN:
        for flag in flags_of(dataclasses.fields(signals.default_settings(name))):
            described[f"{name}.{flag.name}={flag.like}"] = flag.description
    return described


def _spelled(flag: Flag) -> str:
    if isinstance(flag.like, bool):
        return f"--[no]{flag.name}"
    return f"--{flag.name}" + (f"={flag.like}" if flag.like else "")


def help_text(name: str | None) -> str:
    presets = _listing("Presets", {key: preset.description for key, preset in PRESETS.items()})
    costs = _listing(
        "Signals, and the cost of each at one checkpoint",
        {s: _summary(signals.find(s)) for s in signals.BUILT_IN},
    )
    if name is None:
        summaries = {f"{k} {c.arguments}": _summary(c.function) for k, c in COMMANDS.items()}
        return (
            f"Usage: trace-jax COMMAND [--flag=value ...]\n{_listing('Commands', summaries)}"
            f"{presets}{costs}\n`trace-jax COMMAND --help` lists its flags, "
            "and `trace-jax --version` "
            "the version."
        )
    command = COMMANDS[name]
    described = {_spelled(flag): flag.description for flag in command.flags}
    has_presets = "--preset" in described
    parts = [
        f"Usage: {usage(name)}\n{_summary(command.function)}\n",
        _listing("Flags" + ", with the defaults that a preset may change" * has_presets, described),
        presets if has_presets else "",
        costs if "--signals" in described else "",
        _listing("Settings for --set", _signal_settings()) if "--set" in described else "",
    ]
    return "".join(parts)
