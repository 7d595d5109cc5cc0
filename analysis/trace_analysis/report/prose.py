"""The findings of a run in plain sentences."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.change_points import MIN_FLANK
from trace_analysis.report.style import number
from trace_analysis.store.metrics import Key
from trace_analysis.store.stored_run import Run

_MAX_TRANSITIONS = 6
_LOSS = Key("performance", "loss", "val")


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _when(run: Run, step: float) -> str:
    return number(step / run.unit[1])


def _loss(run: Run) -> Iterator[str]:
    if (loss := run.metrics.get(_LOSS)) is None or not np.isfinite(loss.values).any():
        return
    unit, best = run.unit[0], int(np.nanargmin(loss.values))
    text = (
        f"Validation loss went from {number(loss.values[0])} to {number(loss.values[-1])} "
        f"between {unit}s {_when(run, loss.steps[0])} and {_when(run, loss.steps[-1])}."
    )
    if loss.values[-1] > 1.05 * loss.values[best] + 2 * loss.errors[-1]:
        text += (
            f" It was lowest, at {number(loss.values[best])}, at {unit} "
            f"{_when(run, loss.steps[best])}."
        )
    yield text


def _stages(run: Run, stages: dict[str, int | None]) -> Iterator[str]:
    reached = sorted((step, name) for name, step in stages.items() if step is not None)
    if reached:
        yield (
            "Stages complete: "
            + _listed([f"{n} at {run.unit[0]} {_when(run, s)}" for s, n in reached])
            + "."
        )
    if missed := [name for name, step in stages.items() if step is None]:
        yield f"Not complete by the last measurement: {_listed(missed)}."


def _transitions(run: Run, transitions: Sequence[dict[str, Any]]) -> Iterator[str]:
    largest = [
        (s["title"], max(s["changes"], key=lambda c: abs(c["size"])))
        for s in transitions
        if s["changes"]
    ]
    for title, change in sorted(largest[:_MAX_TRANSITIONS], key=lambda item: item[1]["before"]):
        yield (
            f"{title} {'rose' if change['size'] > 0 else 'fell'} from {number(change['from'])} to "
            f"{number(change['to'])} in a transition between {run.unit[0]}s "
            f"{_when(run, change['before'])} and {_when(run, change['after'])}"
            + (", where its values are flagged." if change["flagged"] else ".")
        )
    if others := [title for title, _ in largest[_MAX_TRANSITIONS:]]:
        yield f"The timeline also shows transitions in: {_listed(others)}."
    if steady := [
        s["title"] for s in transitions if not s["changes"] and s["points"] >= 2 * MIN_FLANK
    ]:
        yield (
            f"No transition with {MIN_FLANK} checkpoints on each side stands out from drift and "
            f"noise in: {_listed(steady)}."
        )
    if few := [s["title"] for s in transitions if s["points"] < 2 * MIN_FLANK]:
        yield f"Too few values (under {2 * MIN_FLANK}) to look for transitions in: {_listed(few)}."


def _windows(run: Run, plasticity: dict[str, Any]) -> Iterator[str]:
    for stage, layers in plasticity["windows"].items():
        late = [
            f"{layer} (as late as {run.unit[0]} {_when(run, ends['last_delayed'])})"
            for layer, ends in layers.items()
            if ends["last_delayed"] is not None
        ]
        if late:
            yield f"{stage} was delayed by freezing {_listed(late)}."
        elif stage != plasticity["anchor"] or len(plasticity["windows"]) == 1:
            yield f"No freeze delayed {stage} by more than the tolerance."


def sentences(run: Run, findings: dict[str, Any]) -> list[str]:
    if not run.metrics:
        return ["Nothing has been measured yet. Run `trace-jax replay` on this folder."]
    return [
        *_loss(run),
        *_stages(run, findings["stages"]),
        *_transitions(run, findings["transitions"]),
        *(_windows(run, findings["plasticity"]) if findings["plasticity"] else ()),
    ]


def cautions(run: Run) -> list[str]:
    """What a reader must know before trusting the rest."""
    found, progress = [*run.index.damaged.values(), *run.index.warnings()], run.folder.progress()
    if progress.get("status") == "training":
        found.append(f"Training has not finished: it had reached step {progress['step']:,}.")
    if progress.get("status") == "diverged":
        found.append(
            f"Training stopped when the loss was no longer finite, after step {progress['step']:,}."
        )
    if run.manifest["config"].get("mask") == "inverted":
        found.append(
            "This is the inverted-mask control: the model sees the tokens that it is "
            "asked to predict."
        )
    loss, floor = run.metrics.get(_LOSS), run.metrics.get(_LOSS._replace(metric="floor_loss"))
    if loss and floor and np.any(loss.values + 3 * loss.errors < floor.values):
        found.append(
            "Validation loss is below the generator's floor, so the model is seeing its targets."
        )
    return found
