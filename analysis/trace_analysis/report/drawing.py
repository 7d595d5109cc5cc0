"""Drawing a report's figures on several cores.

matplotlib is slow and keeps to one core, so a helper is a process of its own. It is sent pickled
charts, and answers with their files. Unlike a worker of `multiprocessing`, it does not run the
user's script again, and it ends when its parent does, however that ended.
"""

import concurrent.futures
import contextlib
import os
import pickle
import queue
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence

import matplotlib as mpl

from trace_analysis.report import paper
from trace_analysis.report.document import Picture
from trace_analysis.store.export import Outputs
from trace_jax.errors import TraceError
from trace_jax.host import cores

PANELS_FOR_A_HELPER = 30  # which take a few times as long as its start
_MOST_HELPERS = 7
_COMMAND = [sys.executable, "-P", "-c", f"import {__name__} as own; own.serve()"]
_GONE = (EOFError, pickle.UnpicklingError, ConnectionError)  # the other process has ended


def serve() -> None:
    """Its standard input is a socket, and takes the answers too: any import may print."""
    with open(0, "wb", closefd=False) as replies:
        try:
            while True:
                style, chart = pickle.load(sys.stdin.buffer)
                with mpl.rc_context(style):
                    pickle.dump(paper.files_of(chart), replies)
                replies.flush()
        except _GONE:
            os._exit(0)


def _taken(waiting: queue.SimpleQueue[Picture]) -> Iterator[Picture]:
    with contextlib.suppress(queue.Empty):
        while True:
            yield waiting.get_nowait()


def _help(waiting: queue.SimpleQueue[Picture], outputs: Outputs) -> None:
    """In a session of its own, so that Ctrl-C reaches only the parent."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    style = _style(mpl.rcParamsOrig)  # after a change of folder, it would find another matplotlibrc
    ours, theirs = socket.socketpair()
    with theirs:
        helper = subprocess.Popen(
            _COMMAND,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
    with helper, ours, ours.makefile("rb") as replies:
        for picture in _taken(waiting):
            try:
                ours.sendall(pickle.dumps((style, picture.chart)))
                files = pickle.load(replies)
            except _GONE as error:
                raise TraceError(
                    f"The process that drew the figure {picture.name!r} ended with status "
                    f"{helper.wait()}, perhaps for lack of memory. The results are safe: write the "
                    "report again with `trace-jax report`."
                ) from error
            outputs.figure(picture.name, files)


def _style(settings: mpl.RcParams) -> dict[str, object]:
    """Read as a plain dict, since asking `RcParams` for its backend would choose one."""
    return {name: value for name, value in dict.items(settings) if name != "backend"}


def _helpers_for(pictures: Sequence[Picture]) -> int:
    """0 if this process has a style of its own, which a new one would lack."""
    if _style(mpl.rcParams) != _style(mpl.rcParamsOrig):
        return 0
    panels = sum(len(picture.chart.panels) for picture in pictures)
    return min(cores() - 1, _MOST_HELPERS, len(pictures) - 1, panels // PANELS_FOR_A_HELPER)


@contextlib.contextmanager
def drawn_meanwhile(pictures: Sequence[Picture], outputs: Outputs) -> Iterator[None]:
    """Helpers begin at once, and this process joins them after the block. The largest go first."""
    waiting, count = queue.SimpleQueue[Picture](), _helpers_for(pictures)
    for picture in sorted(pictures, key=lambda picture: -len(picture.chart.panels)):
        waiting.put(picture)
    with concurrent.futures.ThreadPoolExecutor(_MOST_HELPERS) as threads:
        helpers = [threads.submit(_help, waiting, outputs) for _ in range(count)]
        try:
            yield
            for picture in _taken(waiting):
                paper.save(picture, outputs)
        finally:
            list(_taken(waiting))  # after an error, the helpers stop
    for helper in helpers:
        helper.result()
