"""The stored losses of single tokens, as groups and gains with their labels and examples."""

import functools
from collections.abc import Sequence

import numpy as np

from trace_analysis.findings.about import readable_task
from trace_analysis.findings.landmarks.search import MIN_POINTS
from trace_analysis.findings.mechanisms import grouping
from trace_analysis.findings.mechanisms.records import (
    Example,
    Gain,
    LabelShare,
    Passage,
    Token,
    TokenGroup,
    TokenGroups,
)
from trace_analysis.signals.signal import evenly_spread
from trace_analysis.store.stored_run import StoredRun
from trace_data import Task
from trace_data.targets import in_context, passage, target_labels

TOKENS = "tokens"
_MOST_STEPS = 128
_CLEAR_GAIN = 3  # standard errors; shares of a smaller sum would be noise
_EXAMPLES, _LABELS, _LEAST_LABEL_SHARE = 3, 3, 0.1


class TokenLosses:
    """Of the N tokens that `tokens` follows, in a run that has measured it."""

    def __init__(self, run: StoredRun) -> None:
        self._run, self.steps = run, np.array([record.step for record in run.records(TOKENS)])
        last = run.array(TOKENS, "loss", int(self.steps[-1]))
        assert last is not None
        self._places = np.nonzero(np.isfinite(last.value))
        self._rows, self._columns = last.coords["example"], last.coords["column"]

    def at(self, step: int) -> np.ndarray:
        found = self._run.array(TOKENS, "loss", step)
        assert found is not None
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

    def passages(self, before: int, after: int) -> list[Passage]:
        """The examples with the tokens that gained most, and as many drawn at random."""
        if self._task is None:
            return []
        start, end = self.at(before), self.at(after)
        gains, rows = np.nan_to_num(start - end), self._places[0]
        best = self._one_an_example(np.argsort(-gains)[: np.count_nonzero(gains > 0)])[:_EXAMPLES]
        drawn = np.random.default_rng(0).permutation(np.unique(rows, return_index=True)[1])
        drawn = drawn[~np.isin(rows[drawn], rows[best])][:_EXAMPLES]
        found = []
        for token in (*best, *drawn):
            row, column = self._place(token)
            losses: dict[int | None, tuple[float, float]] = {
                self._place(int(other))[1]: (float(start[other]), float(end[other]))
                for other in np.flatnonzero(rows == rows[token])
            }
            words = passage(self._task, self._task.splits["val"], row, column)
            tokens = tuple(Token(word.text, losses.get(word.column)) for word in words)
            found.append(Passage(row, bool(token in best), tokens))
        return found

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
        influences = np.array([np.bincount(owners, row) for row in own - mean[:, None]]) / len(
            tokens
        )
        errors = np.linalg.norm(influences, axis=1) * (count / max(1, count - 1)) ** 0.5
        before = after = None
        if falls is not None:
            before, after = (int(steps[end]) for end in grouping.span_of(falls[:, tokens]))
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
        falls = grouping.falls_of(losses)
        is_learned = grouping.are_learned(losses, falls)
        learned, rest = np.flatnonzero(is_learned), np.flatnonzero(~is_learned)
        found = grouping.groups_of(steps, falls[:, learned], self._places[0][learned])
        return TokenGroups(
            tuple(steps.tolist()),
            tuple(self._group(steps, losses, learned[tokens], falls) for tokens in found),
            self._group(steps, losses, rest, None) if len(rest) else None,
        )
