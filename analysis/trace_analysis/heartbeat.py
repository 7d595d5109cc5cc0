"""Signs of life on standard error, so that long work is never silent. It does not import JAX."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from trace_data.progress import say_beside_progress

_FIRST_SECONDS, _SECONDS = 2, 4
_signs: list[Callable[[], object]] = []  # of the work in hand, the innermost last
_has_thread = threading.Lock()


@contextlib.contextmanager
def beating(shown: bool = True) -> Iterator[None]:
    """Every few seconds, give the sign of the work in hand. Inside another, it adds nothing."""
    if not (shown and _has_thread.acquire(blocking=False)):
        yield
        return
    ended = threading.Event()

    def beat() -> None:
        pause = _FIRST_SECONDS
        while not ended.wait(pause):
            for sign in _signs[-1:]:
                sign()
            pause = _SECONDS

    thread = threading.Thread(target=beat, daemon=True)
    try:
        thread.start()
        yield
    finally:
        ended.set()
        _has_thread.release()


@contextlib.contextmanager
def showing(sign: Callable[[], object]) -> Iterator[None]:
    """Make `sign` what a beat calls, such as the redrawing of a progress bar."""
    _signs.append(sign)
    try:
        yield
    finally:
        _signs.remove(sign)


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """For work that has no progress bar. Nothing is said if it is over before the next beat."""
    start = time.monotonic()
    with showing(lambda: say_beside_progress(f"{what} ({time.monotonic() - start:.0f} s)")):
        yield
