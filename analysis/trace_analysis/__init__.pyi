from .analysing import Monitor, analyse
from .findings.landmarks.search import change_points, landmarks
from .findings.timing import timing
from .logs.reading import read_logs
from .run import Run, compare, open_run
from .signals.display import Metric, Plot, Watch
from .signals.signal import Cost, Reading, Signal
from .signals.study import Study, Unavailable
from .store.export import load_metrics, write_tensorboard

__all__ = [
    "Cost",
    "Metric",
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
    "read_logs",
    "timing",
    "write_tensorboard",
]
