"""A run folder that holds logs alone."""

import fnmatch
from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.logs.log import Log
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.logs import KeptLogs, load, save
from trace_analysis.store.results import Series
from trace_analysis.store.schemas import Manifest
from trace_jax.errors import require, unknown


def check_out(folder: RunFolder) -> None:
    if folder.exists:
        require(
            folder.manifest().only_logs,
            f"{folder.path} holds a run with a model. Nothing was changed. Give the logs a new "
            "--out folder.",
        )
    else:
        folder.check_free()


def keep(folder: RunFolder, logs: Sequence[Log], metrics: Sequence[str] = ()) -> None:
    """`metrics` are names, or patterns with commas between them, of those to report."""
    names = list(dict.fromkeys(name for log in logs for name in log.series))
    kept = KeptLogs(list(logs), list(dict.fromkeys(_chosen(names, metrics))))
    check_out(folder)
    folder.create(Manifest.of_logs())
    with folder.exporting():
        for old in load(folder.logs).logs:
            require(
                any(_succeeds(new, old) for new in logs),
                f"{folder.path} holds the log of {old.run}, from {old.source}, which is not among "
                "these. Nothing was changed. Give that log too, or a new --out folder.",
            )
        save(folder.logs, kept)


def _chosen(names: Sequence[str], metrics: Sequence[str]) -> Iterator[str]:
    for given in metrics:
        # A name may itself hold a comma or a bracket.
        for pattern in [given] if given in names else map(str.strip, given.split(",")):
            if not (found := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
                raise unknown("metric", pattern, names)
            yield from found


def _succeeds(new: Log, old: Log) -> bool:
    """Whether it is the same log read again, or holds all that the old one does."""
    if (new.source, new.run) == (old.source, old.run):
        return True
    return all(name in new.series and _holds(new.series[name], x) for name, x in old.series.items())


def _holds(whole: Series, part: Series) -> bool:
    shared = whole.values[np.isin(whole.steps, part.steps)]
    return np.array_equal(shared, part.values, equal_nan=True)
