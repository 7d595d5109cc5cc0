import ast
import re

import matplotlib
import pytest

from helpers import ROOT, dense_model, dense_task, weights
from trace_analysis import Plot, Signal, analyse, open_run
from trace_analysis.signals import catalogue
from trace_analysis.signals.registry import BUILT_IN, default_settings
from trace_jax import TraceError, Trajectory


def size(model, variables, batch, context, key):
    return {"sum": variables["params"]["head"].sum()}


def test_no_signal_or_metric_is_named_in_the_reports_code():
    texts = {
        node.value
        for path in (ROOT / "analysis" / "trace_analysis" / "report").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant)
    }
    assert "Findings" in texts
    assert texts & set(BUILT_IN) == set()
    metrics = {x["name"] for own in catalogue.stored()["metrics"].values() for x in own}
    assert {"induction", "two_nn"} <= metrics
    assert texts & metrics == {"loss", "attention"}  # a figure's file, and a kind of block


def test_a_users_plot_does_not_take_the_file_of_a_built_in_one(tmp_path, undrawn):
    plots = [Plot("Loss and perplexity", ["sum"], y_label="Mine")]
    signals = [Signal("size", size, plots=plots), "performance"]
    analyse(dense_model(), dense_task(), Trajectory([0, 5], weights), tmp_path, signals=signals)
    figures = map(open_run(tmp_path).figure, ("loss-and-perplexity", "loss-and-perplexity-2"))
    assert [figure.axes[0].get_ylabel() for figure in figures] == ["Loss", "Mine"]


def test_every_setting_is_listed_and_the_signals_that_were_not_asked_for(tmp_path, undrawn):
    how = {"signals": ["tokens", "weights"], "settings": {"tokens.examples": 9}}
    page = analyse(dense_model(), dense_task(), Trajectory([0], weights), tmp_path, **how)
    listed = dict(re.findall(r"<td>(\w+\.\w+)</td><td>([^<]*)</td>", page.read_text()))
    assert listed == {
        f"{name}.{setting}": str(value)
        for name in how["signals"]
        for setting, value in vars(default_settings(name)).items()
    } | {"tokens.examples": "9"}
    others = re.search(r"not asked for: ([^.]*)", page.read_text())[1]
    assert set(re.split(", | and ", others)) == set(BUILT_IN) - {"tokens", "weights"}


def test_a_damaged_copy_of_the_data_costs_no_finding_on_tokens(tmp_path, undrawn):
    saved = Trajectory(range(8), weights)
    analyse(dense_model(), dense_task(), saved, tmp_path, signals=["tokens"])
    (tmp_path / "data.npz").write_text("damaged")
    run = open_run(tmp_path)
    assert run.findings.token_groups.steps == tuple(range(8))
    assert "The task cannot be described" in run._repr_html_()


def test_a_figure_is_drawn_on_request_and_removed_when_the_report_drops_it(tmp_path, unrendered):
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
