"""Orbax, imported and called without configuring the user's logging."""

import contextlib
import logging
from collections.abc import Iterator

__all__ = ["leaving_logging_alone", "ocp"]


@contextlib.contextmanager
def leaving_logging_alone() -> Iterator[None]:
    """Orbax logs through absl, which calls `logging.basicConfig` if the root has no handler."""
    stand_in = logging.NullHandler()
    # Another thread's stand-in may be gone before this call ends.
    if all(type(handler) is logging.NullHandler for handler in logging.root.handlers):
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


with leaving_logging_alone():
    import orbax.checkpoint as ocp
