"""The progress bar of training and replay."""

import sys
from typing import Any

import tqdm


def progress_bar(description: str, total: int, unit: str, initial: int = 0) -> Any:
    """Where the output is a log file, it is redrawn only now and then."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm.tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        mininterval=interval,
        maxinterval=interval,
        miniters=1,
        dynamic_ncols=True,
        smoothing=0.05,
        disable=initial >= total,
    )


def say_beside_progress(text: str) -> None:
    """On standard error, so that standard output holds only results."""
    tqdm.tqdm.write(text, file=sys.stderr)
