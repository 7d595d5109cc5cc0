"""What `--help` says of the built-in signals. It is kept in a file, as their modules import JAX.

After a change to a signal's summary or settings: python -m trace_launch.signal_help
"""

import dataclasses
import inspect
import json

from trace_analysis.signals.catalogue import FILE, stored
from trace_launch.flags import flags_of

__all__ = ["from_source", "stored"]
Help = dict[str, dict[str, str]]


def from_source() -> Help:
    from trace_analysis.signals import registry

    described: Help = {"summaries": {}, "settings": {}}
    for name in registry.BUILT_IN:
        described["summaries"][name] = (inspect.getdoc(registry.find(name)) or "").split("\n")[0]
        for flag in flags_of(dataclasses.fields(registry.default_settings(name))):
            described["settings"][f"{name}.{flag.name}={flag.like}"] = flag.description
    return described


if __name__ == "__main__":
    FILE.write_text(json.dumps(from_source(), indent=1) + "\n")
