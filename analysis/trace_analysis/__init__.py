"""Signals, their replay over a trajectory, findings and reports."""

from trace_analysis.api import Monitor, analyse
from trace_analysis.findings.change_points import change_points
from trace_analysis.signals.signal import Plot, Reading, Signal, Unavailable, Watch
from trace_analysis.signals.study import Study
from trace_analysis.store.export import load_metrics, write_tensorboard

__all__ = [
    "Monitor",
    "Plot",
    "Reading",
    "Signal",
    "Study",
    "Unavailable",
    "Watch",
    "analyse",
    "change_points",
    "load_metrics",
    "write_tensorboard",
]
