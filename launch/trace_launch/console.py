"""Messages go to standard error, so that standard output holds only results."""

import sys

import tqdm


def say(text: str) -> None:
    tqdm.tqdm.write(text, file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")
