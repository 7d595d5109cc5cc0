"""Messages go to standard error, so that standard output holds only results."""

import sys

import tqdm

from trace_experiments.host import Host
from trace_launch import interruption


def say(text: str) -> None:
    tqdm.tqdm.write(text, file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")


TERMINAL = Host(say=say, warn=warn, skipped=say, stop_requests=interruption.deferred)
