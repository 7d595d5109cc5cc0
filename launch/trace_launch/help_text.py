"""`--help`, drawn from the descriptions of commands, settings, presets and signals."""

import textwrap

from trace_launch import signal_help
from trace_launch.flags import COMMANDS, Flag, usage
from trace_launch.presets import PRESETS


def _listing(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries), default=0) + 4
    lines = (
        textwrap.fill(
            text, 100, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width
        )
        for name, text in entries.items()
    )
    return f"\n{title}:\n" + "\n".join(lines) + "\n" if entries else ""


def _spelled(flag: Flag) -> str:
    if isinstance(flag.like, bool):
        return f"--[no]{flag.name}"
    return f"--{flag.name}" + (f"={flag.like}" if flag.like else "")


def help_text(name: str | None) -> str:
    signals = signal_help.stored()
    presets = _listing("Presets", {key: preset.description for key, preset in PRESETS.items()})
    costs = _listing(
        "Signals, and the cost of each at one checkpoint",
        signals["summaries"],
    )
    if name is None:
        summaries = {f"{k} {c.arguments}": c.summary for k, c in COMMANDS.items()}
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
        f"Usage: {usage(name)}\n{command.summary}\n",
        _listing("Flags" + ", with the defaults that a preset may change" * has_presets, described),
        presets if has_presets else "",
        costs if "--signals" in described else "",
        _listing("Settings for --set", signals["settings"]) if "--set" in described else "",
    ]
    return "".join(parts)
