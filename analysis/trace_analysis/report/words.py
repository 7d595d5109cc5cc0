"""Numbers and lists as a sentence gives them."""

import itertools
import math
from collections.abc import Sequence


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def some_of(items: Sequence[str], most: int) -> str:
    more = len(items) - most
    return listed([*items[:most], *[f"{more} more"] * (more > 0)])


def number(value: float) -> str:
    if not math.isfinite(value):
        return "undefined"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def in_full(value: float) -> str:
    """For times, of which every whole digit counts."""
    return f"{value:,.0f}" if 100 <= abs(value) < 2**63 else number(value)


def numbers(values: Sequence[float]) -> list[str]:
    """With enough digits to show how the finite `values` differ."""
    gaps = [abs(b - a) for a, b in itertools.pairwise(values) if a != b]
    largest = max(map(abs, values))
    if not gaps or min(gaps) >= largest / 100:
        return [number(value) for value in values]
    digits = 2 + math.ceil(math.log10(largest / min(gaps)))
    return [f"{value:,.{digits}g}" for value in values]
