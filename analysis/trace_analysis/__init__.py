"""Signals, their replay over a trajectory, findings and reports."""

import typing

from trace_jax import lazy

if typing.TYPE_CHECKING:
    from trace_analysis.analysing import analyse
    from trace_analysis.findings.landmarks.search import change_points, landmarks
    from trace_analysis.monitor import Monitor
    from trace_analysis.run import Run, compare, open_run
    from trace_analysis.signals.display import Plot, Watch
    from trace_analysis.signals.signal import Reading, Signal, Unavailable
    from trace_analysis.signals.study import Study
    from trace_analysis.store.export import load_metrics
    from trace_analysis.store.tensorboard import write_tensorboard
else:
    __getattr__, __dir__ = lazy.exported(
        __name__,
        {
            "analysing": ["analyse"],
            "findings.landmarks.search": ["change_points", "landmarks"],
            "monitor": ["Monitor"],
            "run": ["Run", "compare", "open_run"],
            "signals.display": ["Plot", "Watch"],
            "signals.signal": ["Reading", "Signal", "Unavailable"],
            "signals.study": ["Study"],
            "store.export": ["load_metrics"],
            "store.tensorboard": ["write_tensorboard"],
        },
    )

__all__ = [
    "Monitor",
    "Plot",
    "Reading",
    "Run",
    "Signal",
    "Study",
    "Unavailable",
    "Watch",
    "analyse",
    "change_points",
    "compare",
    "landmarks",
    "load_metrics",
    "open_run",
    "write_tensorboard",
]
