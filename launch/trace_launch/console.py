"""Messages go to standard error, so that standard output holds only results."""

from trace_analysis.progress import say_beside_progress as say
from trace_experiments.host import Host
from trace_launch import interruption


def warn(text: str) -> None:
    say(f"warning: {text}")


TERMINAL = Host(say=say, warn=warn, skipped=say, stop_requests=interruption.deferred)
