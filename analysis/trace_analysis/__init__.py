"""Signals, their replay over a trajectory, findings and reports."""

from trace_analysis.api import Monitor, analyse
from trace_analysis.export import load_metrics, write_tensorboard
from trace_analysis.findings.change_points import change_points
from trace_analysis.signal import Plot, Reading, Signal, Unavailable, Watch
from trace_analysis.study import Study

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
