"""Every training example's score for a skill: TracIn, in the space that the optimiser moved.

At each of a few checkpoints of the span, an example's gain is what a step on its summed loss adds
to the skill's score, to first order. The skill's gradient is cut to unit length there: it shrinks
as the skill is learned, and the first checkpoint would else count as if it never did. A score is
the sum of the gains, each times the learning rate summed over the steps that its checkpoint stands
for. The unit is the same sum for a step on the skill's score itself.

Each block of examples at each checkpoint is a file, so a kill loses little and shards share none.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from trace_analysis.attribution.direction import Directions
from trace_analysis.attribution.question import Question
from trace_analysis.attribution.ranking import BLOCK, TABLE, Scores, by_record, finding_of
from trace_analysis.attribution.slopes import Slopes
from trace_analysis.findings.examples import data_finding, keep_finding
from trace_analysis.replay.clock import in_words
from trace_analysis.shards import ALONE, Shard
from trace_analysis.store.files import atomic_write, lock
from trace_data import TrainingData
from trace_data.progress import progress_bar
from trace_data.split import real_positions
from trace_jax import devices, trees
from trace_jax.errors import TraceError, require

CHECKPOINTS = 3
_VERSION = 5  # raise it when scores or verdicts change
_RATES_READ = 512  # of a long span's steps
_OPERATIONS = 6  # of a `jvp`, for each weight and token


def summed_rates(
    steps: Sequence[int], rates: Callable[[int], float] | None, most: int = CHECKPOINTS
) -> dict[int, float]:
    """By checkpoint, its share of the span's summed rate. An update is split between two."""
    places = np.linspace(0, len(steps) - 1, min(len(steps), most)).round().astype(int)
    if most == 1:
        places = np.array([len(steps) // 2])
    chosen, count = [steps[place] for place in places], min(steps[-1] - steps[0], _RATES_READ)
    middles = steps[0] + (np.arange(count) + 0.5) * (steps[-1] - steps[0]) / count
    read = np.array([rates(int(middle)) if rates else 1 for middle in middles], float)
    require(
        read.sum() > 0,
        f"The learning rate is 0 from step {steps[0]} to {steps[-1]}, so no example taught "
        "anything there. Check that the log is of these checkpoints.",
    )
    shares = (np.interp(middles, chosen, own) @ read / read.sum() for own in np.eye(len(chosen)))
    return {step: float(share) for step, share in zip(chosen, shares, strict=True) if share > 0}


def _file(folder: Path, step: int, number: int) -> Path:
    return folder / f"{step}-{number}.npz"


def _cost(question: Question, data: TrainingData, steps: Sequence[int], share: float) -> str:
    """The tokens are estimated from the first records."""
    _, first = next(data.blocks(64), (0, None))
    if first is None:
        raise TraceError(f"No record of {data.name} has a token to train on. Give other data.")
    length = real_positions(first.split).sum() / len(first.places)
    tokens = share * len(steps) * len(data) * length
    seconds = devices.rough_seconds(_OPERATIONS * trees.count(question.study.like) * tokens)
    return (
        f"Scoring the {len(data):,} examples of {data.name} at steps {', '.join(map(str, steps))}. "
        f"That leaves about {float(f'{tokens:.2g}'):,.0f} tokens to read here, in very roughly "
        f"{in_words(max(10, seconds))}."
    )


def _score_blocks(
    folder: Path,
    data: TrainingData,
    step: int,
    numbers: set[int],
    directions: Directions,
    slopes: Slopes,
    done: Callable[[], object],
) -> None:
    direction = directions.at(step)

    def keep(number: int, **arrays: Sequence[float] | np.ndarray) -> None:
        with atomic_write(_file(folder, step, number), "wb") as file:
            np.savez(file, yardstick=direction.yardstick, moments=direction.has_moments, **arrays)  # type: ignore[arg-type]
        done()

    empty = set(numbers)
    for number, block in data.blocks(BLOCK, numbers.__contains__):
        gains = -by_record(block, slopes(direction.trained, direction.along, block.split))
        keep(number, places=block.places, gains=gains, tokens=by_record(block, block.split.weights))
        empty.remove(number)
    for number in empty:
        keep(number, places=[], gains=[], tokens=[])


def _gathered(folder: Path, rates: dict[int, float], blocks: int) -> Scores:
    def read(step: int, number: int) -> dict[str, np.ndarray]:
        with np.load(_file(folder, step, number)) as arrays:
            return dict(arrays)

    def joined(step: int, name: str) -> np.ndarray:
        return np.concatenate([read(step, number)[name] for number in range(blocks)])

    heads = {step: read(step, 0) for step in rates}
    lengths = {
        step: float(x["yardstick"]) ** 0.5 for step, x in heads.items() if x["yardstick"] > 0
    }
    require(lengths, "The skill's score has no gradient in the weights that were trained.")
    weights = np.array([rates[step] * length for step, length in lengths.items()])
    factors = {step: rates[step] / length / weights.sum() for step, length in lengths.items()}
    first = min(lengths)
    return Scores(
        joined(first, "places").astype(int),
        np.stack([factor * joined(step, "gains") for step, factor in factors.items()]),
        weights / weights.sum(),
        joined(first, "tokens"),
        factors,
        all(head["moments"] for head in heads.values()),
    )


def score_examples(
    question: Question,
    data: TrainingData,
    *,
    rates: Callable[[int], float] | None = None,
    shard: Shard = ALONE,
    checkpoints: int = CHECKPOINTS,
) -> bool:
    """Score this shard's part. Returns whether all are in, and `data_finding` has the answer.

    `rates` gives that of the update from a step to the next. Without it, all steps count alike.
    The time goes with `checkpoints`, the most of the span's that are read.
    """
    explained, shares = question.folder, summed_rates(question.subject.steps, rates, checkpoints)
    settings = _VERSION, BLOCK, data.digest, {step: round(x, 6) for step, x in shares.items()}
    folder = explained.path / f"examples-{hashlib.sha256(repr(settings).encode()).hexdigest()[:12]}"

    def is_answered() -> bool:
        if not (found := data_finding(explained)):
            return False
        # The same records under another name keep their scores, but what is said of them changes.
        is_same = (found.data, found.notes) == (data.name, tuple(data.notes))
        return is_same and folder.name in found.table and (folder / TABLE).exists()

    with lock(explained.path, "examples", wait=True):
        if is_answered():
            return True
        keep_finding(explained, None)  # it is of other data

    blocks = -(-len(data) // BLOCK)
    jobs = [(step, number) for step in shares for number in range(blocks)]
    left = [job for job in shard.stretch(jobs) if not _file(folder, *job).exists()]
    if left:
        question.say(_cost(question, data, list(shares), len(left) / len(jobs)))
    directions, slopes = Directions(question, data, len(shares)), Slopes(question.study.model)
    with progress_bar("Scoring examples", len(left), "block") as bar:
        for step in sorted({step for step, _ in left}):
            numbers = {number for own, number in left if own == step}
            _score_blocks(folder, data, step, numbers, directions, slopes, bar.update)
    if not all(_file(folder, *job).exists() for job in jobs):
        return False
    with lock(explained.path, "examples", wait=True):
        if not is_answered():  # another shard may have ended at the same time
            scores = _gathered(folder, shares, blocks)
            keep_finding(explained, finding_of(question, data, scores, directions, slopes, folder))
    return True
