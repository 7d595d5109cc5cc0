"""The figures as the table of docs/performance.md."""

from collections.abc import Mapping

from benchmarks import machine
from benchmarks.cases import CASES, Case
from benchmarks.measure import Figures
from calibration.page import Table

HEADER = ("Work", "Contender", "Time", "× ours", "Start-up", "Peak MB", "Answer")


def disagreeing(case: Case, found: Mapping[str, Figures]) -> list[str]:
    gaps = {name: own.gap for name, own in found.items() if name not in case.inexact}
    return [name for name, gap in gaps.items() if gap is not None and not gap <= case.tolerance]


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def _answer(name: str, own: Figures) -> str:
    if name == "ours" or own.gap is None:
        return own.note
    return "within 0.01%" if own.gap < 1e-4 else f"{100 * own.gap:.2g}% from ours"


def rows(case: Case, found: Mapping[str, Figures]) -> list[list[str]]:
    return [
        [
            case.title if name == "ours" else "",
            name,
            _duration(own.seconds),
            "" if name == "ours" else f"{own.ratio:.{1 if own.ratio >= 1 else 2}f}",
            f"{own.start_up:.0f} s" if own.start_up >= 1 else "",
            f"{own.megabytes:,.0f}",
            _answer(name, own),
        ]
        for name, own in found.items()
    ]


def whole(figures: Mapping[str, Mapping[str, Figures]]) -> Table:
    body = [row for name, found in figures.items() for row in rows(CASES[name], found)]
    return Table("benchmarks", (f"Work, on {machine.described()}", *HEADER[1:]), body)
