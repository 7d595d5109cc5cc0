"""The progress bar of work on a large text."""

import sys
from collections.abc import Iterable
from typing import Any

import tqdm

_WORTH_A_BAR = 2**21  # characters, which take a second or two to tokenise


def progress_bar(
    description: str,
    unit: str,
    characters: int,
    items: Iterable[Any] | None = None,
    total: int | None = None,
) -> Any:
    """Not shown for few `characters`. In a log file, it is redrawn only now and then."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm.tqdm(
        items,
        desc=description,
        total=total,
        unit=f" {unit}s",
        mininterval=interval,
        maxinterval=interval,
        dynamic_ncols=True,
        disable=characters < _WORTH_A_BAR,
    )
