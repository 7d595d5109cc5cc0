"""What `explain` says of a skill that it leaves."""

from types import SimpleNamespace

from trace_analysis.findings.records import Point
from trace_experiments.explaining import _why_unchanged


def test_a_margin_that_moved_under_one_answer_is_told():
    margin = SimpleNamespace(first=Point(0, -2.22), last=Point(136, -1.31))
    overall = SimpleNamespace(verdict="constant_answer")
    why = _why_unchanged(SimpleNamespace(overall=overall, margin=margin))
    assert "margin went from -2.22 to -1.31" in why and "changed only" not in why
