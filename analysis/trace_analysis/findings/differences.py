"""What is known of how each of several runs was made, and which of that differs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.logs.log import Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.store.schemas import FROM_PYTHON
from trace_analysis.store.stored_run import StoredRun

Facts = dict[str, str]
_UNKNOWN = "not known"
_HIGHEST = {"rate": "highest learning rate", "epoch": "epochs"}  # by the kind of a logged series


def settings_of_each(runs: Sequence[StoredRun]) -> list[Facts]:
    """But for the seed. Those of training are known only of a run that was trained here."""
    defaults: dict[str, Any] = {k: v for run in runs for k, v in run.manifest.defaults.items()}
    shared = [name for name in runs[0].keys if all(name in run.keys for run in runs)]
    described = []
    for run in runs:
        config = defaults | run.manifest.config if run.manifest.trained_here else {}
        signals = {f"{n}.{k}": v for n in shared for k, v in run.index.signals[n].settings.items()}
        facts = config | signals | {"data": run.manifest.data_hash[:8]}
        described.append(
            {k: str(v).removeprefix(FROM_PYTHON) for k, v in facts.items() if k != "seed"}
        )
    return described


def logged_facts(log: Log) -> Facts:
    """To two digits, since a log may just miss the top of a schedule."""
    return {
        _HIGHEST[kind]: f"{np.nanmax(series.values):.2g}"
        for name, series in log.series.items()
        if (kind := meaning_of(name).kind) in _HIGHEST and np.isfinite(series.values).any()
    }


def facts_of(runs: Sequence[StoredRun]) -> list[Facts]:
    """Those settings, each model's size, and what a trainer's log shows."""
    return [
        settings
        | {"parameters": f"{run.manifest.parameters:,}"}
        | (logged_facts(run.logs[0]) if run.logs else {})
        for run, settings in zip(runs, settings_of_each(runs), strict=True)
    ]


def differences(facts: Sequence[Mapping[str, str]]) -> list[Facts]:
    """Of each, those facts that some two are known to differ in."""
    names = dict.fromkeys(name for own in facts for name in own)
    differing = [name for name in names if len({own[name] for own in facts if name in own}) > 1]
    return [{name: own.get(name, _UNKNOWN) for name in differing} for own in facts]
