"""`landmarks` on the curves of real runs: the ends of plateaus, and stretches that have settled."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from calibration.page import Table, percent
from trace_analysis import landmarks
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.summary import summarise
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Key, Series
from trace_analysis.store.stored_run import StoredRun

_LAST_STAGE = Key("events", "B|A", "val")
_SEEDS = (5, 6, 7, 8, 9)
_SETTLED = {
    "next_token": "Next token, steps 10,000 to 20,000",
    "frame": "Frame, steps 10,000 to 20,000",
}
_CHEAP_CURVATURE = "curvature.trace_samples=4,curvature.examples=32"
_MIN_DISTINCT = 10  # fewer values make a count or a constant, not a curve


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "trace_launch", *words], check=True, stdout=sys.stderr)


def _plateau_end(run: StoredRun) -> list[str]:
    series, epoch = run.metrics[_LAST_STAGE], run.steps_per_unit
    halfway = series.steps[np.argmax(series.values > 2 / 3)]
    row = [run.folder.path.name, f"{halfway / epoch:.0f}"]
    found = {watched.key: watched.landmarks for watched in summarise(run).transitions}
    for key in filter(None, (_LAST_STAGE, Glossary(run).loss)):
        late = [mark for mark in found[key] if mark.after > halfway / 2]
        spans = [f"{x.kind}, {x.before / epoch:.0f} to {x.after / epoch:.0f}" for x in late]
        row.append("; ".join(spans) or "none")
    return row


def _quiet(name: str, stretches: Sequence[Series]) -> list[str]:
    curves = [
        s for s in stretches if len(np.unique(s.values[np.isfinite(s.values)])) >= _MIN_DISTINCT
    ]
    kinds = [{found.kind for found in landmarks(s.steps, s.values)} for s in curves]
    shares = [np.mean([bool(found & wanted) for found in kinds]) for wanted in _COLUMNS.values()]
    points = int(np.median([len(series.steps) for series in curves]))
    return [name, str(len(curves)), str(points), *(percent(float(share)) for share in shares)]


_COLUMNS = {
    "Any landmark": {"transition", "onset", "peak", "trough", "spike"},
    "Transition or onset": {"transition", "onset"},
    "Peak or trough": {"peak", "trough"},
    "Spike": {"spike"},
}


def tables(work: Path) -> Iterator[Table]:
    seeds = ",".join(map(str, _SEEDS))
    flags = ["--preset=alchemy-quick", "--checkpoint_every=2", f"--seeds={seeds}"]
    command("sweep", *flags, "--signals=performance,events,dimension", f"--out={work}/new_seeds")
    runs = [StoredRun(RunFolder(work / "new_seeds" / f"seed{seed}")) for seed in _SEEDS]
    header = ["Run", "B\\|A passes ⅔ at epoch", "Landmark in B\\|A", "In the validation loss"]
    yield Table("plateaus", header, [_plateau_end(run) for run in runs])

    rows = []
    for objective, name in _SETTLED.items():
        out = work / "settled" / objective
        flags = ["--preset=quick", f"--objective={objective}", "--steps=20000", f"--out={out}"]
        measured = "--signals=performance,dimension,curvature", f"--set={_CHEAP_CURVATURE}"
        command("run", *flags, *measured, "--checkpoint_every=200", "--state_every=0")
        metrics = StoredRun(RunFolder(out)).metrics
        rows.append(_quiet(name, [s.where(s.steps >= 10_000) for s in metrics.values()]))
    plateaus = []
    for run in runs:
        stage = run.metrics[_LAST_STAGE]
        start, stop = 10 * run.steps_per_unit, 0.6 * stage.steps[np.argmax(stage.values > 2 / 3)]
        plateaus += [s.where((start <= s.steps) & (s.steps <= stop)) for s in run.metrics.values()]
    rows.append(_quiet("Alchemy's plateaus, from epoch 10", plateaus))
    yield Table("settled", ["Stretch", "Series", "Median points", *_COLUMNS], rows)
