"""Writes the catalogue of built-in signals, which `--help` and findings read in place of the code.

After a change to a summary, a setting or a metric: python -m trace_launch.signal_help
"""

import dataclasses
import inspect
import json
from typing import Any

from trace_analysis.signals import catalogue, registry
from trace_launch.config import DataConfig, RunConfig
from trace_launch.flags import flags_of


def from_source() -> dict[str, Any]:
    summaries, settings, metrics = {}, {}, {}
    for name in registry.BUILT_IN:
        signal = registry.default_signal(name)
        summaries[name] = (inspect.getdoc(registry.find(name)) or "").split("\n")[0]
        for flag in flags_of(dataclasses.fields(signal.settings)):
            settings[f"{name}.{flag.name}={flag.like}"] = flag.description
        metrics[name] = [
            {field: value for field, value in vars(metric).items() if value}
            for metric in signal.metrics
        ]
    of_run = (field.name for kind in (DataConfig, RunConfig) for field in dataclasses.fields(kind))
    measuring = [name for name in of_run if name not in ("epochs", "size", "ablation")]
    return {
        "summaries": summaries,
        "settings": settings,
        "metrics": metrics,
        "measuring": measuring,
    }


if __name__ == "__main__":
    catalogue.FILE.write_text(json.dumps(from_source(), indent=1) + "\n")
