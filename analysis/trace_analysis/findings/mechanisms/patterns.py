"""Where each head attended on an example, at the checkpoints that the findings compare."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.mechanisms.candidates import HEADS
from trace_analysis.findings.mechanisms.explaining import is_measured
from trace_analysis.findings.mechanisms.records import Explanation
from trace_analysis.store.metrics import Key
from trace_analysis.store.stored_run import StoredRun

_EXAMPLES = {
    "attention": "An example of the data",
    "attention_on_repeats": "Random tokens, repeated",
}


class Pattern(NamedTuple):
    title: str
    tokens: list[str]
    shares: np.ndarray  # [steps, heads, queries, keys]


class Patterns(NamedTuple):
    steps: list[int]
    heads: list[str]
    examples: list[Pattern]


def patterns_of(run: StoredRun, explanations: Sequence[Explanation]) -> Patterns | None:
    """At the first and the last checkpoint, and around each moment that was explained."""
    if not is_measured(run, HEADS):
        return None
    first, *_, last = [record.step for record in run.records(HEADS)] * 2
    steps = sorted({first, last, *(step for one in explanations for step in one.measured or ())})
    heads, examples = [], []
    for metric, title in _EXAMPLES.items():
        arrays = [found for step in steps if (found := run.array(HEADS, metric, step))]
        if len(arrays) == len(steps):
            heads, tokens = (arrays[-1].coords[name].tolist() for name in ("head", "query"))
            examples.append(Pattern(title, tokens, np.stack([found.value for found in arrays])))
    return Patterns(steps, heads, examples) if examples else None


def highest_scores(run: StoredRun) -> Iterator[Key]:
    """For each attention score, the head that has most of it at the last checkpoint."""
    by_metric: dict[str, dict[Key, float]] = {}
    for key, series in run.metrics.items() if is_measured(run, HEADS) else ():
        is_sound = np.isfinite(series.values[-1]) and series.steps[-1] not in series.notes
        if key.signal == HEADS and roles.is_head_score(key.metric) and is_sound:
            by_metric.setdefault(key.metric, {})[key] = series.values[-1]
    yield from (max(scores, key=scores.__getitem__) for scores in by_metric.values())
