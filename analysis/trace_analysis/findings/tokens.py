"""The losses of single tokens: which gained across a span, and which are learned at the same time.

Any clustering divides a smooth spread of times into as many groups as it is asked for. So k-means
only proposes where to divide, and a division stands if few tokens are learned in between.

Shapes: K steps, N tokens.
"""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.cluster.vq
import scipy.optimize

from trace_analysis.findings import token_types
from trace_analysis.findings.description import readable_task
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import MIN_POINTS
from trace_analysis.findings.landmarks.trend import axis_of
from trace_analysis.findings.records import (
    Example,
    Gain,
    LabelShare,
    Passage,
    TokenGroup,
    TokenGroups,
    TokenTypes,
)
from trace_analysis.signals.display import evenly_spread
from trace_analysis.store.results import Array, Key
from trace_data import Task
from trace_data.descriptions import in_context
from trace_data.task import predicts_next_token, target_labels
from trace_jax import TraceError
from trace_jax.errors import require

_MOST_STEPS, _STRETCHES = 128, 32
_CLEAR_GAIN = 3  # standard errors; shares of a smaller sum would be noise
_EXAMPLES, _LABELS, _LEAST_LABEL_SHARE = 3, 3, 0.1
_LEAST_SCORE, _MOST_IN_VALLEY = 3.5, 0.6  # in standard errors, and as a share of the lower peak
_LEAST_SHARE, _LEAST_TOKENS = 0.02, 10
_LEAST_GAIN, _GAIN_OVER_NOISE = 0.1, 4  # of the gain of tokens that gain much; times its own jitter
_MOST_CENTRES, _MOST_CLUSTERED = 4, 4096
# Tokens that share an early gain may part later, so times are also counted from where the mean
# loss had made these shares of its fall.
_STARTS = (0.0, 0.5, 0.8)


def token_losses(glossary: Glossary) -> "TokenLosses | None":
    """Of the first signal that has measured any."""
    keys = glossary.arrays("token_losses")
    return TokenLosses(glossary, keys[0]) if keys else None


class TokenLosses:
    """Of the N tokens that one array follows."""

    def __init__(self, glossary: Glossary, key: Key) -> None:
        self._run, self._glossary, self._key = glossary.run, glossary, key
        self.steps = np.array([record.step for record in self._run.records(key.signal)])
        last = self._array(int(self.steps[-1]))
        self._places = np.nonzero(np.isfinite(last.value))
        self._rows, self._columns = last.coords["example"], last.coords["column"]
        if self._task is not None:
            weights = self._task.splits["val"].weights
            for dim, size in (("example", len(weights)), ("column", weights[0].size)):
                ticks = last.coords[dim]
                require(
                    ticks.dtype.kind in "iu" and np.all((ticks >= 0) & (ticks < size)),
                    f"{key.path} has the role 'token_losses', so its coords of {dim!r} must be "
                    f"whole numbers from 0 to {size - 1:,}, which are places in the validation "
                    "split. Mend the Reading or the Metric, and replay.",
                )

    def _array(self, step: int) -> Array:
        found = self._glossary.array(self._key, step)
        if found is None or found.split not in ("", "val"):
            raise TraceError(
                f"{self._key.path} has the role 'token_losses', so it must be given at every step, "
                "for the split 'val'. Mend the Reading or the Metric, and replay."
            )
        return found

    def at(self, step: int) -> np.ndarray:
        found = self._array(step)
        require(
            all(map(np.array_equal, found.coords.values(), (self._rows, self._columns))),
            f"{self._key.path} has the role 'token_losses', so it must follow the same tokens at "
            "every step, with the same coords. Mend the Reading or the Metric, and replay.",
        )
        return found.value[self._places].astype(float)

    @functools.cached_property
    def _task(self) -> Task | None:
        """The losses stand without the folder's copy of the data. `about` reports its damage."""
        return readable_task(self._run)[0]

    @functools.cached_property
    def _labels(self) -> dict[str, tuple[np.ndarray, Sequence[str]]]:
        if self._task is None:
            return {}
        found = target_labels(self._task, self._task.splits["val"], self._rows)
        return {name: (x.ids[:, self._columns][self._places], x.names) for name, x in found.items()}

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        if self._task is None:
            return np.ones(len(self._places[0]))
        weights = self._task.splits["val"].weights[self._rows].reshape(len(self._rows), -1)
        return weights[:, self._columns][self._places]

    def _shares(self, amounts: np.ndarray, sizes: np.ndarray) -> tuple[LabelShare, ...]:
        """Each annotation's labels that hold most of the `amounts` [N], beside their `sizes`."""
        found = []
        for annotation, (ids, names) in self._labels.items():
            shares, overall = (
                np.bincount(ids + 1, x, len(names) + 1)[1:] / x.sum() for x in (amounts, sizes)
            )
            found += [
                LabelShare(annotation, str(names[i]), float(shares[i]), float(overall[i]))
                for i in np.argsort(-shares)[:_LABELS]
                if shares[i] >= _LEAST_LABEL_SHARE
            ]
        return tuple(found)

    def _one_an_example(self, order: np.ndarray) -> np.ndarray:
        """Of each example, its first token in `order`."""
        return order[np.sort(np.unique(self._places[0][order], return_index=True)[1])]

    def _place(self, token: int) -> tuple[int, int]:
        """Its row and column in the validation split."""
        return int(self._rows[self._places[0][token]]), int(self._columns[self._places[1][token]])

    def _examples(
        self, order: np.ndarray, start: np.ndarray, end: np.ndarray
    ) -> tuple[Example, ...]:
        """The first tokens of `order` that are in different examples."""
        if self._task is None:
            return ()
        found = []
        for token in self._one_an_example(order)[:_EXAMPLES]:
            row, column = self._place(token)
            text = in_context(self._task, self._task.splits["val"], row, column)
            found.append(Example(*text, float(start[token]), float(end[token]), row, column))
        return tuple(found)

    def _followed(self, task: Task) -> token_types.Followed:
        rows, columns = self._rows[self._places[0]], self._columns[self._places[1]]
        return token_types.Followed(task.splits["val"], rows, columns, rows)

    def passages(self, before: int, after: int) -> list[Passage]:
        """The examples with the tokens that gained most, and as many drawn at random."""
        if self._task is None:
            return []
        start, end = self.at(before), self.at(after)
        gains = np.nan_to_num(start - end)
        best = self._one_an_example(np.argsort(-gains)[: np.count_nonzero(gains > 0)])[:_EXAMPLES]
        chosen = dict.fromkeys(best.tolist(), "chosen for its gain")
        return token_types.passages(self._task, self._followed(self._task), start, end, chosen)

    def types(self) -> TokenTypes | None:
        """Neighbouring examples may be of one document, so errors are over stretches of them."""
        if (task := self._task) is None:
            return None
        names = task.class_names
        if not len(names) and predicts_next_token(task.splits["val"]):
            names = task.token_names
        steps = evenly_spread(self.steps.tolist(), token_types.MOST_STEPS)
        stretches = np.argsort(np.argsort(self._rows)) * _STRETCHES // len(self._rows)
        losses = {step: self.at(step) for step in steps}
        return token_types.token_types(
            self._followed(task), losses, names, stretches[self._places[0]]
        )

    def gain(self, before: int, after: int) -> Gain | None:
        """Shares are of the net fall in the weighted loss. None unless that is clear."""
        start, end = self.at(before), self.at(after)
        gains = np.nan_to_num(start - end)
        by_example = np.bincount(self._places[0], gains * self._weights)
        if by_example.sum() <= _CLEAR_GAIN * by_example.std() * len(by_example) ** 0.5:
            return None
        order = np.argsort(-gains)[: np.count_nonzero(gains > 0)]
        shares = self._shares(gains * self._weights, self._weights)
        return Gain(before, after, shares, self._examples(order, start, end))

    def _group(
        self, steps: np.ndarray, losses: np.ndarray, tokens: np.ndarray, falls: np.ndarray | None
    ) -> TokenGroup:
        """Its examples are the tokens whose curves are nearest to its mean."""
        own, owners = losses[:, tokens], np.unique(self._places[0][tokens], return_inverse=True)[1]
        mean, count = own.mean(1), owners.max() + 1
        by_example = np.array([np.bincount(owners, row) for row in own - mean[:, None]])
        influences = by_example / len(tokens)
        errors = np.linalg.norm(influences, axis=1) * (count / max(1, count - 1)) ** 0.5
        before = after = None
        if falls is not None:
            before, after = (int(steps[end]) for end in span_of(falls[:, tokens]))
        typical = tokens[np.argsort(np.linalg.norm(own - mean[:, None], axis=0))]
        return TokenGroup(
            len(tokens),
            before,
            after,
            tuple(mean.tolist()),
            tuple(errors.tolist()),
            self._shares(np.bincount(tokens, minlength=losses.shape[1]), np.ones(losses.shape[1])),
            self._examples(typical, losses[0], losses[-1]),
        )

    def groups(self) -> TokenGroups | None:
        """None with too few checkpoints. One at which any loss is not finite is left out."""
        curves = {step: self.at(step) for step in evenly_spread(self.steps.tolist(), _MOST_STEPS)}
        steps = np.array([step for step, losses in curves.items() if np.isfinite(losses).all()])
        if len(steps) < MIN_POINTS or not len(self._places[0]):
            return None
        losses = np.stack([curves[step] for step in steps])
        falls = falls_of(losses)
        is_learned = are_learned(losses, falls)
        learned, rest = np.flatnonzero(is_learned), np.flatnonzero(~is_learned)
        found = groups_of(steps, falls[:, learned], self._places[0][learned])
        return TokenGroups(
            tuple(steps.tolist()),
            tuple(self._group(steps, losses, learned[tokens], falls) for tokens in found),
            self._group(steps, losses, rest, None) if len(rest) else None,
        )


class _Valley(NamedTuple):
    score: float
    time: float


def falls_of(losses: np.ndarray) -> np.ndarray:
    """[K - 1, N]: how far the nearest curve that never rises falls in each interval."""
    fits = [scipy.optimize.isotonic_regression(curve, increasing=False).x for curve in losses.T]
    return -np.diff(np.transpose(fits), axis=0)


def are_learned(losses: np.ndarray, falls: np.ndarray) -> np.ndarray:
    """[N]: whether the loss fell by more than it wanders, and stayed down."""
    gains, jitter = falls.sum(0), np.median(np.abs(np.diff(losses, 2, axis=0)), axis=0)
    least = np.maximum(_LEAST_GAIN * np.quantile(gains, 0.99), _GAIN_OVER_NOISE * jitter)
    return (gains > least) & (losses[0] - np.median(losses[-3:], axis=0) > gains / 2)


def _centres(times: np.ndarray) -> Iterator[tuple[float, float]]:
    """Neighbouring pairs, for each number of clusters."""
    sample = np.quantile(times, np.linspace(0, 1, min(len(times), _MOST_CLUSTERED)))
    for count in range(2, _MOST_CENTRES + 1):
        start = np.linspace(np.quantile(sample, 0.01), np.quantile(sample, 0.99), count)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster
            centres, _ = scipy.cluster.vq.kmeans2(sample, start, minit="matrix")
        yield from itertools.pairwise(np.sort(centres).tolist())


def _valley(times: np.ndarray, examples: np.ndarray, early: float, late: float) -> _Valley:
    """Tokens are counted in equal windows. Errors count examples, since their tokens are alike."""

    def near(time: float) -> np.ndarray:
        return np.bincount(examples, np.abs(times - time) < (late - early) / 6)

    middle = min(np.linspace(early, late, 7)[2:-2].tolist(), key=lambda time: near(time).sum())
    peak, valley = min(near(early), near(late), key=np.sum), near(middle)
    if valley.sum() > _MOST_IN_VALLEY * peak.sum():
        return _Valley(0.0, middle)
    error = max(np.std(peak - valley) * len(peak) ** 0.5, (peak.sum() + valley.sum() + 1) ** 0.5)
    return _Valley(float((peak.sum() - valley.sum()) / error), middle)


def _earlier_side(
    falls: np.ndarray, middles: np.ndarray, examples: np.ndarray, least: float
) -> np.ndarray | None:
    """[N]: which tokens lie before the clearest valley, if there is one."""
    made, rng = np.cumsum(falls.sum(1)), np.random.default_rng(0)
    # Without this, every gap between checkpoints would be a valley.
    blur = 2 * rng.random(len(examples)) - 1
    for start in sorted({int(np.searchsorted(made, share * made[-1])) for share in _STARTS}):
        later = falls[start:]
        # A token with little left to gain by then was learned before.
        is_left = later.sum(0) > _LEAST_GAIN * falls.sum(0)
        if is_left.sum() < 2 * least:
            break
        times = middles[start:] @ later[:, is_left] / later[:, is_left].sum(0) + blur[is_left]
        found = (_valley(times, examples[is_left], *pair) for pair in _centres(times))
        sound = [v for v in found if least <= np.sum(times < v.time) <= len(times) - least]
        if sound and max(sound).score > _LEAST_SCORE:
            earlier = ~is_left
            earlier[is_left] = times < max(sound).time
            return earlier
    return None


def span_of(falls: np.ndarray) -> tuple[int, int]:
    """The two steps, by index, between which these tokens make the middle half of their gain."""
    made = np.cumsum(falls.sum(1))
    first, last = np.searchsorted(made, [made[-1] / 4, 3 * made[-1] / 4])
    return int(first), int(last) + 1


def groups_of(steps: np.ndarray, falls: np.ndarray, examples: np.ndarray) -> list[np.ndarray]:
    """The tokens of each group, in order of time. `examples` [N] numbers each one's example."""
    axis, least = axis_of(steps), max(_LEAST_TOKENS, _LEAST_SHARE * falls.shape[1])
    middles = (axis[1:] + axis[:-1]) / 2

    def divided(tokens: np.ndarray) -> list[np.ndarray]:
        earlier = _earlier_side(falls[:, tokens], middles, examples[tokens], least)
        if earlier is None:
            return [tokens]
        early, late = tokens[earlier], tokens[~earlier]
        is_one_time = span_of(falls[:, early]) == span_of(falls[:, late])
        return [tokens] if is_one_time else divided(early) + divided(late)

    return divided(np.arange(falls.shape[1])) if falls.shape[1] else []
