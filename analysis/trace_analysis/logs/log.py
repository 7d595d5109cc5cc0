"""The log of one run, whatever wrote it."""

import dataclasses

from trace_analysis.store.results import Series

SIGNAL = "log"  # in the keys of logged series


@dataclasses.dataclass(frozen=True)
class Log:
    run: str
    source: str  # the file or folder that it was read from
    # By the log's own name for the metric. Steps rise strictly, and a value that was logged as NaN
    # or infinite stays so. An error is NaN where none is stated.
    series: dict[str, Series]
    # For each time that training was resumed, the first step that was logged afterwards.
    resumes: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()  # what was assumed or left out, in sentences for the reader
