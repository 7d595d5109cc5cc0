"""The built-in signals as data, which can be read without their code and without JAX.

After a change to a summary, a setting or a metric: python -m trace_launch.signal_help
"""

import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")


def stored() -> dict[str, Any]:
    """`summaries` and `metrics` by signal, and what `settings` do by `signal.setting=default`.

    `measuring` lists those of a run's own settings that say what is measured, and on which data.
    """
    return json.loads(FILE.read_bytes())


def defaults(signal: str) -> dict[str, str]:
    prefix = f"{signal}."
    own = (entry.removeprefix(prefix) for entry in stored()["settings"] if entry.startswith(prefix))
    return dict(entry.split("=", 1) for entry in own)
