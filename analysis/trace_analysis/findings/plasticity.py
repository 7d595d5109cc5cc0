"""Plasticity windows: how long each layer had to stay trainable for each stage to come on time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.stages import Stage
from trace_analysis.store.files import read_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.metrics import Metrics, Series
from trace_analysis.store.stored_run import Run


def joined(parent: Metrics, fork: Metrics, fork_step: int) -> Metrics:
    """A fork's whole history: its parent's up to the fork, and its own after."""
    whole = {}
    for key, series in parent.items():
        parts = [[part[series.steps <= fork_step] for part in series[:3]]]
        if key in fork:
            parts.append([part[fork[key].steps > fork_step] for part in fork[key][:3]])
        steps, values, errors = map(np.concatenate, zip(*parts, strict=True))
        whole[key] = Series(steps, values, errors, {})
    return whole


def _delays(run: Run, fork: Run, stages: Sequence[Stage]) -> dict[str, Any]:
    step, every = fork.manifest["fork_step"], run.unit[1]
    history, reached = joined(run.metrics, fork.metrics, step), fork.folder.progress()["step"]
    delays = {}
    for stage in stages:
        control, frozen = (stage.completion(metrics, every) for metrics in (run.metrics, history))
        if control is not None:
            # A stage that never came is censored: its delay is at least what the fork ran for.
            delay = (reached if frozen is None else frozen) - control
            delays[stage.name] = {"delay": delay, "censored": frozen is None}
    return {"layer": fork.manifest["frozen"], "step": step, "stages": delays}


def window(forks: Sequence[dict[str, Any]], stage: str, tolerance: float) -> dict[str, Any]:
    """The last freeze that delayed `stage` and the first from which none did, or None."""
    late = [
        f["step"]
        for f in forks
        if f["stages"][stage]["censored"] or f["stages"][stage]["delay"] > tolerance
    ]
    safe = [fork["step"] for fork in forks if fork["step"] > max(late, default=-1)]
    return {"last_delayed": max(late, default=None), "safe_from": min(safe, default=None)}


def plasticity(run: Run) -> dict[str, Any] | None:
    """From the finished forks of a run, in steps; None if it has none."""
    design = read_json(run.folder.path / "forks" / "design.json")
    folders = [RunFolder(path.parent) for path in sorted(run.folder.path.glob("forks/*/run.json"))]
    finished = [
        Run.read(f) for f in folders if f.progress().get("status") in ("finished", "diverged")
    ]
    if not design or not finished:
        return None
    stages = [Stage(*fields) for fields in design["stages"]]
    control = {stage.name: stage.completion(run.metrics, run.unit[1]) for stage in stages}
    forks = sorted(
        (_delays(run, fork, stages) for fork in finished), key=lambda f: (f["layer"], f["step"])
    )
    layers = dict.fromkeys(fork["layer"] for fork in forks)
    return {
        "anchor": stages[0].name,
        "control": control,
        "tolerance": design["tolerance"],
        "forks": forks,
        "windows": {
            name: {
                layer: window([f for f in forks if f["layer"] == layer], name, design["tolerance"])
                for layer in layers
            }
            for name, step in control.items()
            if step is not None
        },
    }


def averaged(studies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The mean over seeds, with each seed's time counted from its own anchor stage.

    Seeds froze at different relative times, so each is interpolated, within the span that all
    cover. A mean is censored if any delay that went into it is.
    """
    anchor, forks = studies[0]["anchor"], []
    stages = [
        name
        for name in studies[0]["control"]
        if all(s["control"].get(name) is not None for s in studies)
    ]
    for layer in dict.fromkeys(fork["layer"] for fork in studies[0]["forks"]):
        own = [[fork for fork in study["forks"] if fork["layer"] == layer] for study in studies]
        times = [
            np.array([fork["step"] - (study["control"][anchor] or 0) for fork in group])
            for group, study in zip(own, studies, strict=True)
        ]
        for time in np.unique(np.concatenate(times)):
            if all(len(t) and t[0] <= time <= t[-1] for t in times):
                means = {
                    (stage, fact): np.mean(
                        [
                            np.interp(time, t, [f["stages"][stage][fact] for f in group])
                            for t, group in zip(times, own, strict=True)
                        ]
                    )
                    for stage in stages
                    for fact in ("delay", "censored")
                }
                delays = {
                    s: {"delay": float(means[s, "delay"]), "censored": bool(means[s, "censored"])}
                    for s in stages
                }
                forks.append({"layer": layer, "step": int(time), "stages": delays})
    return studies[0] | {"control": studies[0]["control"] | {anchor: 0}, "forks": forks}
