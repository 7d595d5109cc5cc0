"""What the forks that test some culprits have stored, in the folder of the change they explain.

A replicate is three trainings on the same batches: the twin, one without the culprits, and a
control without as many other examples. Only their scores are kept, and no weights.
"""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import field
from pathlib import Path

import numpy as np

from trace_analysis.store.explained import Explained
from trace_analysis.store.files import lock, read_json, write_json
from trace_analysis.store.schemas import parse

ARMS = ("twin", "without", "control")


@dataclasses.dataclass(frozen=True)
class Trial:
    """How the forks are made. If none could be, it has only a `reason`."""

    reason: str = ""  # why no more were trained, as a sentence
    remedy: str = ""  # the command or call that would train more
    steps: list[int] = field(default_factory=list)  # that are scored; the forks start at the first
    last: int = 0  # the run's last step
    checkpoints: list[int] = field(default_factory=list)  # the run's, among those steps
    weights: list[str] = field(default_factory=list)  # their digests
    original: list[float | None] = field(default_factory=list)  # and their scores
    metric: str = ""  # "margin", or "loss", of which a score is minus
    examples: int = 0  # of the skill. The scores may be of a sample
    assumed: list[str] = field(default_factory=list)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


class TrialFolder:
    """Of some culprits in the data with that digest."""

    def __init__(self, explained: Explained, data: str, culprits: Sequence[int]) -> None:
        self.path = explained.path / f"forks-{_digest(data, sorted(map(int, culprits)))}"

    def training(self) -> contextlib.AbstractContextManager[None]:
        return lock(self.path, "training", wait=True)

    def trial(self) -> Trial | None:
        """The latest."""
        path = self.path / "trial.json"
        return parse(Trial, content, path) if (content := read_json(path)) else None

    def write_trial(self, trial: Trial) -> None:
        write_json(self.path / "trial.json", dataclasses.asdict(trial))

    def _file(self, trial: Trial, replicate: int, arm: str) -> Path:
        made = _digest(trial.steps, trial.last, trial.weights, trial.assumed)
        return self.path / f"{trial.steps[-1]}-{made}" / f"{arm}-r{replicate}.json"

    def lacking(self, trial: Trial, replicate: int) -> list[str]:
        return [arm for arm in ARMS if not self._file(trial, replicate, arm).exists()]

    def write_scores(self, trial: Trial, replicate: int, arm: str, scores: np.ndarray) -> None:
        """[steps, sampled examples]"""
        defined = np.where(np.isfinite(scores), scores, None)  # type: ignore[call-overload]
        write_json(self._file(trial, replicate, arm), {"scores": defined.tolist()})

    def scores(self, trial: Trial) -> np.ndarray:
        """[replicates, arms, steps, sampled examples], up to the first unfinished replicate."""
        numbers = itertools.count(1) if trial.steps else ()
        finished = itertools.takewhile(lambda number: not self.lacking(trial, number), numbers)
        files = [[self._file(trial, number, arm) for arm in ARMS] for number in finished]
        return np.array([[read_json(path)["scores"] for path in own] for own in files], float)
