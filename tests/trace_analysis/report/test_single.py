import ast

import matplotlib
import pytest

from helpers import ROOT, dense_model, dense_task, weights
from trace_analysis import Plot, Signal, analyse, open_run
from trace_analysis.signals.registry import BUILT_IN
from trace_jax import TraceError, Trajectory


def test_no_signal_is_named_in_the_reports_code():
    texts = {
        node.value
        for path in (ROOT / "analysis" / "trace_analysis" / "report").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant)
    }
    assert "Findings" in texts
    assert texts & set(BUILT_IN) == set()


def test_a_figure_is_drawn_on_request_and_removed_when_the_report_drops_it(tmp_path, unrendered):
    def size(model, variables, batch, context, key):
        return {"sum": variables["params"]["head"].sum()}

    for title in ("Old", "New"):
        signals = [Signal("size", size, plots=[Plot(title, ["sum"])])]
        analyse(dense_model(), dense_task(), Trajectory([0, 5], weights), tmp_path, signals=signals)
        (tmp_path / "figures" / "mine.png").touch()
    assert sorted(path.stem for path in tmp_path.glob("figures/*.png")) == [
        "mine",
        "new",
        "timeline",
    ]
    with matplotlib.rc_context({"lines.linewidth": 7}):
        (line,) = open_run(tmp_path).figure("new").axes[0].lines
    assert line.get_linewidth() == 7
    assert line.get_ydata() == pytest.approx(
        [weights(s)["params"]["head"].sum() for s in (0, 5)], rel=1e-5
    )
    with pytest.raises(TraceError, match="Choose from: timeline, new"):
        open_run(tmp_path).figure("old")
