"""When a stage is complete: at the first of 3 consecutive measurements past its threshold."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trace_analysis.store.results import Key, Metrics, Series
from trace_jax import TraceError

if TYPE_CHECKING:  # the flags read stages without loading JAX
    from trace_analysis.store.stored_run import StoredRun

THRESHOLD, PATIENCE = 0.95, 3
_STAGE = re.compile(r"(\w+)/(.+?)(?:@(.+?))?(>=|<=)(-?\d*\.?\d+(?:[eE][-+]?\d+)?)")
_SPLITS = {"val": "validation", "train": "training"}


class Stage(NamedTuple):
    name: str
    signal: str
    metric: str  # or `metric/split`
    layer: str | None = None  # by default the last
    threshold: float = THRESHOLD
    falling: bool = False
    label: str = ""  # such as a skill's name

    def reads(self, key: Key) -> bool:
        """Whether it could be timed on this series."""
        named = self.metric in (key.metric, f"{key.metric}/{key.split}")
        return (
            key.signal == self.signal
            and named
            and key.label == self.label
            and self.layer in (None, key.layer)
        )

    def key(self, known: Iterable[Key]) -> Key | None:
        """Where it names no split, the validation rows if the metric has them."""
        keys = [key for key in known if self.reads(key)]
        keys = [key for key in keys if key.split == "val"] or keys
        return keys[-1] if keys else None

    def _passed(self, series: Series, every: int) -> tuple[np.ndarray, np.ndarray]:
        steps, values, *_ = series.where(series.steps % every == 0)
        return steps, values <= self.threshold if self.falling else values >= self.threshold

    def earliest(self, series: Series, every: int, end: int) -> int:
        """The least that its completion can be, in a series that stops short of it at `end`."""
        steps, passed = self._passed(series, every)
        streak = steps[np.logical_and.accumulate(passed[::-1])[::-1]]
        return int(streak[0]) if len(streak) else end

    def completion(self, metrics: Metrics, every: int = 1) -> int | None:
        """None if it is not complete. Only measurements at multiples of `every` steps count."""
        if (key := self.key(metrics)) is None:
            return None
        steps, passed = self._passed(metrics[key], every)
        if len(passed) < PATIENCE:
            return None
        held = np.lib.stride_tricks.sliding_window_view(passed, PATIENCE).all(1)
        return int(steps[held.argmax()]) if held.any() else None

    def is_lost(self, metrics: Metrics, every: int) -> bool:
        if (key := self.key(metrics)) is None or self.completion(metrics, every) is None:
            return False
        return not self._passed(metrics[key], every)[1][-PATIENCE:].any()


def _parse_stage(text: str) -> Stage:
    if (parts := _STAGE.fullmatch(text.replace(" ", ""))) is None:
        raise TraceError(
            f"The stage {text!r} must read signal/metric>=value or <=value, as in "
            "'performance/token_accuracy>=0.9'. After the metric may come /split and @layer. "
            "Quote it for the shell."
        )
    signal, metric, layer, sign, threshold = parts.groups()
    return Stage(text, signal, metric, layer, float(threshold), sign == "<=")


def stage_in_words(name: str) -> str:
    """As “validation loss ≤ 2.6” for `performance/loss/val<=2.6`. An event keeps its name."""
    if (parts := _STAGE.fullmatch(name.replace(" ", ""))) is None:
        return name
    _, metric, layer, sign, threshold = parts.groups()
    measure, _, split = metric.rpartition("/")
    words = f"{_SPLITS[split]} {measure}" if measure and split in _SPLITS else metric
    where = f" in {layer}" if layer else ""
    return f"“{words.replace('_', ' ')}{where} {'≤' if sign == '<=' else '≥'} {threshold}”"


def parse_stages(text: str) -> list[Stage]:
    return [_parse_stage(part.strip()) for part in text.split(",") if part.strip()]


def stages_of(run: "StoredRun") -> list[Stage]:
    """Those that the signals declare, and those that a user wrote as thresholds."""
    declared = [
        Stage(metric, signal, metric)
        for signal, declaration in run.index.signals.items()
        for metric in declaration.stages
    ]
    written = parse_stages(",".join([run.manifest.config.get("stages", ""), *run.index.stages]))
    return list(dict.fromkeys([*declared, *written]))
