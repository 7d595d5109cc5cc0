"""One contender in its own process, so that its threads and its peak memory are its own.

It does the work once for each line on standard input, and answers with a line of JSON.
"""

import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path

from benchmarks.inputs import Done


def peak_megabytes() -> float:
    """Of this process, or of the largest that it has run."""
    own, children = (
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    if sys.platform == "darwin":
        return max(own, children) / 2**20
    # On Linux, getrusage starts from the parent's peak.
    own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return max(own, children) / 2**10


def main(contender: str, arguments: str) -> None:
    first, (module, function) = time.perf_counter(), contender.split(":")
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library or a command prints is no reply
    if module in ("ours", "host", "influence") or "tuned" in function:
        from trace_launch.process import configure_process

        configure_process()
    prepare = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    given = json.loads(arguments)
    work = prepare(**given | ({"folder": Path(given["folder"])} if "folder" in given else {}))
    while sys.stdin.readline():
        start = time.perf_counter()
        done = work() if work else []  # a maker of inputs has finished already
        done, end = done if isinstance(done, Done) else Done(done), time.perf_counter()
        reply = done._asdict() | {
            "seconds": done.seconds or end - start,
            "since_start": end - first,
            "megabytes": peak_megabytes(),
        }
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
