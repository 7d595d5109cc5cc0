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


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, getrusage starts from the parent's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10


def main(contender: str, arguments: str) -> None:
    module, function = contender.split(":")
    replies, sys.stdout = sys.stdout, sys.stderr
    if module == "ours" or "tuned" in function:
        from trace_launch.process import configure_process

        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        configure_process()
    start = time.perf_counter()
    work = getattr(importlib.import_module(f"benchmarks.{module}"), function)(
        **json.loads(arguments)
    )
    reply: dict[str, object] = {"seconds": time.perf_counter() - start}
    while True:
        print(json.dumps(reply | {"megabytes": peak_megabytes()}), file=replies, flush=True)
        if not sys.stdin.readline():
            return
        start = time.perf_counter()
        answer = work()
        reply = {"seconds": time.perf_counter() - start, "answer": answer}


if __name__ == "__main__":
    main(*sys.argv[1:])
