"""When a stage is complete: at the first of 3 consecutive measurements past its threshold."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trace_analysis.store.index import Index
from trace_analysis.store.metrics import Key, Metrics
from trace_jax import TraceError

THRESHOLD, PATIENCE = 0.95, 3
_STAGE = re.compile(r"(\w+)/(.+?)(?:@(.+?))?(>=|<=)(-?\d*\.?\d+(?:e-?\d+)?)")


class Stage(NamedTuple):
    name: str
    signal: str
    metric: str
    layer: str | None = None  # by default the last
    threshold: float = THRESHOLD
    falling: bool = False

    def key(self, known: Iterable[Key]) -> Key | None:
        """On validation rows, where the metric has them."""
        keys = [
            key
            for key in known
            if key[:2] == (self.signal, self.metric)
            and not key.label
            and self.layer in (None, key.layer)
        ]
        keys = [key for key in keys if key.split == "val"] or keys
        return keys[-1] if keys else None

    def completion(self, metrics: Metrics, every: int = 1) -> int | None:
        """None if it is not complete. Only measurements at multiples of `every` steps count."""
        if (key := self.key(metrics)) is None:
            return None
        series = metrics[key]
        steps, values = (part[series.steps % every == 0] for part in series[:2])
        passed = values <= self.threshold if self.falling else values >= self.threshold
        if len(passed) < PATIENCE:
            return None
        held = np.lib.stride_tricks.sliding_window_view(passed, PATIENCE).all(1)
        return int(steps[held.argmax()]) if held.any() else None


def _parse_stage(text: str) -> Stage:
    if (parts := _STAGE.fullmatch(text.replace(" ", ""))) is None:
        raise TraceError(
            f"The stage {text!r} must read signal/metric>=value or signal/metric@layer<=value, as "
            "in 'performance/token_accuracy>=0.9'. Quote it for the shell."
        )
    signal, metric, layer, sign, threshold = parts.groups()
    return Stage(text, signal, metric, layer, float(threshold), sign == "<=")


def parse_stages(text: str) -> list[Stage]:
    return [_parse_stage(part.strip()) for part in text.split(",") if part.strip()]


def stages_of(index: Index, extra: str) -> list[Stage]:
    """Those that the signals declare, and those that a user wrote as thresholds."""
    declared = [
        Stage(m, signal, m) for signal, entry in index.signals.items() for m in entry["stages"]
    ]
    return declared + parse_stages(extra)
