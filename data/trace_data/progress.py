"""The progress bar of all long work, from reading a corpus to replay, and messages beside it."""

import sys
from typing import Any

import tqdm

WORTH_A_BAR = 2**21  # characters, which take a second or two to tokenise


def progress_bar(
    description: str, total: int | None, unit: str, initial: int = 0, *, shown: bool = True
) -> Any:
    """Hidden if nothing is left to do. In a log file, it is redrawn only now and then."""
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
        disable=not shown or (total is not None and initial >= total),
    )


def say_beside_progress(text: str) -> None:
    """On standard error, so that standard output holds only results."""
    tqdm.tqdm.write(text, file=sys.stderr)
