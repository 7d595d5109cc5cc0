"""The findings of one run, as `findings.json` holds them."""

from typing import Any

import numpy as np

from trace_analysis.findings.change_points import change_points
from trace_analysis.findings.plasticity import plasticity
from trace_analysis.findings.stages import stages_of
from trace_analysis.store.metrics import Key, Series
from trace_analysis.store.stored_run import Run

CURVATURE = Key("curvature", "score", "train")
DIMENSION = Key("dimension", "two_nn", "val", "mean")
NORMALISATION = "each series scaled to run from 0 at its minimum to 1 at its maximum"
_MIN_ERRORS = 2


def crossing(curvature: Series, dimension: Series) -> dict[str, Any]:
    """Where falling curvature passes below dimension for the last time, if it then stays there."""
    steps, *places = np.intersect1d(curvature.steps, dimension.steps, return_indices=True)
    pair = np.stack(
        [series.values[at] for series, at in zip((curvature, dimension), places, strict=True)]
    )
    steps, pair = steps[np.isfinite(pair).all(0)], pair[:, np.isfinite(pair).all(0)]
    result: dict[str, Any] = {"step": None, "crossings": 0, "normalisation": NORMALISATION}
    if len(steps) < 2 or not np.ptp(pair, axis=1).all():
        return result
    scaled = (pair - pair.min(1, keepdims=True)) / np.ptp(pair, axis=1, keepdims=True)
    lead = scaled[0] - scaled[1]
    flips = np.flatnonzero(np.diff(lead > 0))
    result["crossings"] = len(flips)
    if len(flips) and lead[-1] <= 0:
        at = flips[-1]
        result["step"] = float(np.interp(0, -lead[at : at + 2], steps[at : at + 2]))
    return result


def changes(series: Series) -> list[dict[str, Any]]:
    """Checkpoints share their rows, so a series can turn within its own error. That is left out."""
    found = []
    for change in change_points(series.steps, series.values):
        ends = np.searchsorted(series.steps, change[:2])
        if abs(change.size) > _MIN_ERRORS * np.nan_to_num(series.errors[ends]).max():
            values = dict(zip(("from", "to"), series.values[ends].tolist(), strict=True))
            flagged = change.before in series.notes or change.after in series.notes
            found.append(change._asdict() | values | {"flagged": flagged})
    return found


def transitions(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "title": title,
            **key._asdict(),
            "points": int(np.isfinite(run.metrics[key].values).sum()),
            "changes": changes(run.metrics[key]),
        }
        for title, key in run.watched().items()
    ]


def summarise(run: Run) -> dict[str, Any]:
    stages = stages_of(run.index, run.manifest["config"].get("stages", ""))
    both = CURVATURE in run.metrics and DIMENSION in run.metrics
    return {
        "stages": {stage.name: stage.completion(run.metrics, run.unit[1]) for stage in stages},
        "transitions": transitions(run),
        "crossing": crossing(run.metrics[CURVATURE], run.metrics[DIMENSION]) if both else None,
        "plasticity": plasticity(run),
        "damaged": run.index.damaged,
        "skipped": run.index.skipped,
        "warnings": run.index.warnings(),
    }
