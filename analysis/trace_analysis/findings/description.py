"""What a run is of, in words: its task, its model, and what its splits are called.

Of a model that was trained elsewhere, only the user knows what it saw: a file's name or a `split`
field is about the corpus. Unless the user says, `val` and `train` are two samples of that corpus.
"""

import dataclasses
import re
from collections.abc import Iterator

from trace_analysis.signals import catalogue
from trace_analysis.store.schemas import LIVE
from trace_analysis.store.stored_run import StoredRun
from trace_data import DataError, Task
from trace_data.corpus import SPLIT_NAMES
from trace_data.descriptions import described, event_meanings
from trace_data.skill_tasks import NO_CORPUS
from trace_data.token_ids import NOT_ITS_SPLITS
from trace_jax import TraceError

_SAMPLES = {"val": "sample A", "train": "sample B"}
_MEASURE = re.compile(r"\b(validation|training) (loss|accuracy|curvature score|performance)", re.I)
# "Training" is also the process, as in "training diverged".
_DATA = re.compile(
    r"\b(validation(?= [a-z])|training(?= (examples|tokens|text|lines|against|and [\d,]+ )))", re.I
)
_WHAT_SAMPLES_ARE = (
    "Samples A and B are parts of one corpus, stored as the splits val and train. The model "
    "was trained elsewhere, and may have seen both or neither."
)


_WHAT_ANSWERS_ARE = (
    "Samples A and B are halves of them, stored as the splits val and train. The model may have "
    "been trained on both or neither."
)


def _sample(found: re.Match[str]) -> str:
    return _SAMPLES[SPLIT_NAMES.get(found[1].lower(), "train")]


def _cased(text: str, found: re.Match[str]) -> str:
    return text[0].upper() + text[1:] if found[0][0].isupper() else text


@dataclasses.dataclass(frozen=True, order=True)
class Wording:
    of_samples: bool = False
    of_answers: bool = False  # the samples are of skills' right answers, and not of a corpus

    @property
    def data(self) -> str:
        """What `val` is, for a sentence."""
        return "sample A" if self.of_samples else "the validation data"

    def split(self, name: str) -> str:
        """For a legend or a table."""
        return _SAMPLES.get(name, name) if self.of_samples else name

    def of(self, text: str) -> str:
        """Our own text, never a user's: "Training loss" becomes "Corpus loss (sample B)".

        Folders store titles, captions and notes as finished text, so the text itself is changed.
        """
        if not self.of_samples:
            return text
        source = "answer" if self.of_answers else "corpus"
        text = _MEASURE.sub(lambda x: _cased(f"{source} {x[2]} ({_sample(x)})", x), text)
        return _DATA.sub(lambda x: _cased(_sample(x), x), text)


def _names_training_data(corpus: str) -> bool:
    """Of `--corpus`, as in `train=a.txt,val=b.txt`."""
    return any(item.strip().startswith("train=") for item in corpus.split(","))


def wording_of(run: StoredRun) -> Wording:
    manifest = run.manifest
    if not manifest.trained_here and any(note.startswith(NO_CORPUS) for note in manifest.notes):
        return Wording(of_samples=True, of_answers=True)
    if manifest.trained_here or LIVE in run.index.stamps.values():
        return Wording()
    if corpus := manifest.config.get("corpus"):
        return Wording(not _names_training_data(corpus))
    return Wording(NOT_ITS_SPLITS in manifest.notes)


@dataclasses.dataclass(frozen=True)
class About:
    task: str
    notes: str  # on what was done to the data
    model: str
    events: dict[str, str]  # by name, what is so when each holds
    starts_untrained: bool  # step 0 is known to hold random weights
    caution: str


def _is_ours(run: StoredRun) -> bool:
    return run.manifest.trained_here and not run.manifest.config.get("model")


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _model(run: StoredRun) -> Iterator[str]:
    config, parameters = run.manifest.config, f"{run.manifest.parameters:,} parameters"
    if _is_ours(run):
        layers, ablation = config["layers"], config.get("ablation", "none")
        heads = 1 if ablation == "single_head" else config["heads"]
        without = ", without feed-forward networks" if ablation == "no_ffn" else ""
        yield (
            f"A transformer of {_count(layers, 'layer')}, width {config['width']} and "
            f"{_count(heads, 'head')} a layer{without}: {parameters}."
        )
    else:
        yield f"It has {parameters}."
    steps = {int(step) for series in run.measured.values() for step in series.steps}
    if run.manifest.trained_here and run.progress:
        yield f"It was trained for {run.progress.step:,} steps."
    if len(steps) == 1:
        yield "It was measured at one checkpoint, so nothing can be said of when it learned."
    elif steps:
        yield f"It was measured at {len(steps):,} points, steps {min(steps):,} to {max(steps):,}."


def settings_of(run: StoredRun) -> dict[str, object]:
    """Those of training would be false of a model that was trained elsewhere."""
    if run.manifest.trained_here:
        return run.manifest.config
    measuring = catalogue.stored()["measuring"]
    return {name: value for name, value in run.manifest.config.items() if name in measuring}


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
    of_task = [x if x.startswith(NO_CORPUS) else wording.of(x) for x in notes if x not in of_model]
    task, caution = readable_task(run)
    said = [f"“{run.manifest.name}”.", *map(wording.of, described(task) if task else ())]
    if wording.of_answers:
        said, of_task = [], [*of_task, _WHAT_ANSWERS_ARE]
    elif wording.of_samples:
        of_task = [_WHAT_SAMPLES_ARE, *of_task]
    return About(
        " ".join(said),
        " ".join(of_task),
        " ".join([*of_model, *_model(run)]),
        event_meanings(task) if task else {},
        _is_ours(run),
        caution,
    )
