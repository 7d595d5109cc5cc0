"""Ctrl-C and SIGTERM: at once where nothing can be lost, and after a save during training."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def raising() -> contextlib.AbstractContextManager[None]:
    def handler(number: int, _: Any) -> None:
        raise Interrupted(number)

    return _handled_by(handler)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the list of signals received. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handler(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise Interrupted(number)
        received.append(number)

    with _handled_by(handler):
        yield received
    if received:
        raise Interrupted(received[0])
