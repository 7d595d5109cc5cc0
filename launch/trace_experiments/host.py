"""What an experiment needs of the program around it. The defaults suit a library."""

import contextlib
import dataclasses
from collections.abc import Callable

from trace_analysis.analysing import warn_in_python


@dataclasses.dataclass(frozen=True)
class Host:
    say: Callable[[str], None] = lambda text: None  # what only a command would print
    warn: Callable[[str], None] = warn_in_python
    skipped: Callable[[str], None] = warn_in_python  # that a signal was
    # Entered around training. Once the list that it yields holds the number of a signal, training
    # saves and returns. A command fills it from its signal handlers.
    stop_requests: Callable[[], contextlib.AbstractContextManager[list[int]]] = lambda: (
        contextlib.nullcontext([])
    )
