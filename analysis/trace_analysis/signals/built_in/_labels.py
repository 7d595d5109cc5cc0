"""What the probes share: the labelled tokens that they are fitted and scored on."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.points import Points, hidden_names, in_sample_order, token_points
from trace_analysis.signals.signal import Unavailable
from trace_analysis.signals.study import Sample, Study, at_cells, sample_of
from trace_data import Task
from trace_jax.estimators.sampling import Z_95, Sampled, proportion
from trace_jax.models.model import is_packed
from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class TokenSettings(Settings):
    fit_tokens: int = setting(2048, "Labelled training tokens to fit on.", least=2)
    test_tokens: int = setting(2048, "Labelled validation tokens to score on.", least=2)


class Tokens(NamedTuple):
    sample: Sample
    places: np.ndarray  # [N], flat indices of hidden states
    points: Points

    @property
    def cells(self) -> np.ndarray:
        return self.sample.cells.flat[self.places]

    @property
    def examples(self) -> np.ndarray:
        return self.sample.examples.flat[self.places]

    def labels(self, annotation: str) -> np.ndarray:
        return at_cells(self.sample.split.annotations[annotation], self.cells)


def annotations(task: Task) -> list[str]:
    train, val = (task.splits[split].annotations for split in ("train", "val"))
    names = [name for name in train if name in val and min(train[name].max(), val[name].max()) >= 0]
    if not names:
        raise Unavailable("the data has no word labels to probe for")
    return names


def labelled_tokens(study: Study, split: str, count: int) -> Tokens:
    """From whole sentences of one split, so that none is both fitted and scored on."""
    hidden_names(study)
    data = study.task.splits[split]
    labelled = np.max([data.annotations[name] for name in annotations(study.task)], axis=0)
    per_example = np.count_nonzero(labelled >= 0) / len(data)
    if not is_packed(study.model):
        per_example /= max(1, data.branches.max())
    sample = sample_of(study, split, int(1.2 * count / per_example) + 8)
    places = in_sample_order(sample, at_cells(labelled, sample.cells) >= 0)[:count]
    return Tokens(sample, places, token_points(sample, places))


class Sentences(NamedTuple):
    """Which sentence each token is in. Errors count sentences, since their tokens are alike."""

    owners: np.ndarray  # [N]
    total: int

    def share(self, hits: jax.Array, among: jax.Array) -> Sampled:
        """The sum of `hits` [N, ...] over that of `among`; NaN where that is 0."""
        tallies = (x.astype(jnp.float32) for x in jnp.broadcast_arrays(hits, among))
        return proportion(*(jax.ops.segment_sum(x, self.owners, self.total) for x in tallies))


def sentences_of(tokens: Tokens) -> Sentences:
    return Sentences(tokens.examples, int(tokens.examples.max()) + 1)


def f1_scores(said: jax.Array, true: jax.Array, sentences: Sentences) -> Sampled:
    """For each label, from [N, C] booleans.

    F1 counts each hit twice. It is 2J / (1 + J), where J is the proportion of hits among the tokens
    that have the label or are said to.
    """
    overlap, error, parts = sentences.share(said & true, said | true)
    # The slope of a chord to the end of the interval. A tangent at 0 would reach past 1.
    far = (overlap + Z_95 * error * jnp.sign(0.5 - overlap)).clip(0, 1)
    slope = 2 / ((1 + overlap) * (1 + far))
    return Sampled(2 * overlap / (1 + overlap), slope * error, slope[:, None] * parts)
