"""What a run is of: its task and its model, in words."""

import dataclasses
from collections.abc import Iterator

from trace_analysis.findings.wording import Wording, wording_of
from trace_analysis.store.schemas import LOCATIONS
from trace_analysis.store.stored_run import StoredRun
from trace_data import DataError, Task
from trace_data.describing import described, event_meanings
from trace_data.windows import NOT_ITS_SPLITS
from trace_jax import TraceError

# The settings that say what is measured, and on which data. The others say how trace-jax trains.
_OF_MEASURING = {
    *LOCATIONS,
    *("model", "subtree", "stages", "task", "data_seed", "corpus_format", "text_column", "tokens"),
    *("window", "max_examples", "objective", "sentences", "lexicon", "max_words", "max_vocabulary"),
    *("hops", "encoding", "support_order"),
}


@dataclasses.dataclass(frozen=True)
class About:
    task: str
    notes: str  # on what was done to the data
    model: str
    events: dict[str, str]  # by name, what is so when each holds
    starts_untrained: bool  # step 0 is known to hold random weights
    wording: Wording
    caution: str = ""


def _is_ours(run: StoredRun) -> bool:
    return run.manifest.trained_here and not run.manifest.config.get("model")


def _model(run: StoredRun) -> Iterator[str]:
    config, parameters = run.manifest.config, f"{run.manifest.parameters:,} parameters"
    if _is_ours(run):
        layers, ablation = config["layers"], config.get("ablation", "none")
        heads = 1 if ablation == "single_head" else config["heads"]
        yield (
            f"A transformer of {layers} layer{'s' * (layers != 1)}, width {config['width']} and "
            f"{heads} head{'s' * (heads != 1)} a layer"
            + ", without feed-forward networks" * (ablation == "no_ffn")
            + f": {parameters}."
        )
    else:
        yield f"It has {parameters}."
    steps = {int(step) for series in run.metrics.values() for step in series.steps}
    if run.manifest.trained_here and run.progress:
        yield f"It was trained for {run.progress.step:,} steps."
    if len(steps) == 1:
        yield "It was measured at one checkpoint, so nothing can be said of when it learned."
    elif steps:
        yield f"It was measured at {len(steps):,} points, steps {min(steps):,} to {max(steps):,}."


def settings_of(run: StoredRun) -> dict[str, object]:
    """Those of training would be false of a model that was trained elsewhere."""
    config, is_trained_here = run.manifest.config, run.manifest.trained_here
    return {name: x for name, x in config.items() if is_trained_here or name in _OF_MEASURING}


def readable_task(run: StoredRun) -> tuple[Task | None, str]:
    """The measurements stand without the folder's copy of the data, so its damage is a caution."""
    try:
        return run.task, ""
    except (DataError, TraceError) as error:
        return None, f"The task cannot be described: {error}"


def about(run: StoredRun) -> About:
    wording = wording_of(run)
    notes = [note for note in run.manifest.notes if note != NOT_ITS_SPLITS]
    of_model = [note for note in notes if note.startswith("The model is ")]
    of_task = [note for note in notes if note not in of_model]
    task, caution = readable_task(run)
    return About(
        " ".join([f"“{run.manifest.name}”.", *map(wording.of, described(task) if task else ())]),
        " ".join(filter(None, [wording.explanation, *map(wording.of, of_task)])),
        " ".join([*of_model, *_model(run)]),
        event_meanings(task) if task else {},
        _is_ours(run),
        wording,
        caution,
    )
