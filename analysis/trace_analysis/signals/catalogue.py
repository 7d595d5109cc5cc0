"""The built-in signals and their settings, as data that can be read without their code.

After a change to a signal's summary or settings: python -m trace_launch.signal_help
"""

import json
from pathlib import Path

FILE = Path(__file__).with_suffix(".json")


def stored() -> dict[str, dict[str, str]]:
    """`summaries` by signal, and the descriptions of `settings` by `signal.setting=default`."""
    return json.loads(FILE.read_bytes())


def defaults(signal: str) -> dict[str, str]:
    prefix = f"{signal}."
    own = (entry.removeprefix(prefix) for entry in stored()["settings"] if entry.startswith(prefix))
    return dict(entry.split("=", 1) for entry in own)
