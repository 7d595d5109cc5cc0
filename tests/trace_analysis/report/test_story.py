import base64
import gzip
import json
import re

import matplotlib
import numpy as np
import pytest
import scipy.special

from helpers import findings, task_of
from trace_analysis import Plot, Reading, Signal, Watch, analyse, compare, open_run
from trace_analysis.findings.phases import Span, gathered
from trace_analysis.findings.records import Change, Watched
from trace_analysis.report.sentences import without_news
from trace_analysis.store.results import Key
from trace_jax import Trajectory, from_function

STEPS = np.arange(0, 800, 10)
pytestmark = pytest.mark.usefixtures("undrawn")


def rise(at):
    return scipy.special.expit((STEPS - at) / 6)


def analysed(folder, seed=0):
    """Two series rise near 200, and at 600 a third only regains what it slowly lost."""
    noise = 0.004 * np.random.default_rng(seed).standard_normal((3, len(STEPS)))
    dip = 0.8 - 0.3 * np.minimum(STEPS, 560) / 560 + 0.28 * rise(600)
    curves = dict(zip("abc", np.array([rise(200), 2 * rise(205), dip]) + noise, strict=True))

    def measure(model, variables, batch, context, key):
        at = int(variables["params"][0]) // 10
        return [Reading("guess", 0.25), *(Reading(m, x[at], 0.002) for m, x in curves.items())]

    plots = [Plot("All", list(curves), references={"guess": "a"})]
    watch = [Watch(f"<{metric}>", metric) for metric in curves]
    saved = Trajectory(STEPS.tolist(), lambda step: {"params": np.float32([step, seed])})
    signals = [Signal("mine", measure, jit=False, plots=plots, watch=watch)]
    task = task_of(np.eye(2), np.arange(2))
    analyse(from_function(lambda w, x: x * w / 800), task, saved, folder, signals=signals)
    return open_run(folder)


def payload(page):
    packed = re.search('id="data"[^>]*>([^<]*)', page)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def test_landmarks_that_fall_together_are_one_phase_with_their_baselines(tmp_path):
    run = analysed(tmp_path)
    early, late = run.findings.phases
    assert early.before < 200 < early.after < late.before < 600 < late.after
    by_title = {found.title: found for found in early.evidence}
    assert {title: [b.value for b in e.baselines] for title, e in by_title.items()} == {
        "<a>": [0.25],
        "<b>": [],
    }
    assert [e.only_returns for e in (*early.evidence, *late.evidence)] == [False, False, True]
    assert [phase["before"] for phase in findings(tmp_path)["phases"]] == [
        early.before,
        late.before,
    ]
    start = f"{late.evidence[0].first.value:.3g}"
    for text in (run.report.read_text(), run._repr_html_()):
        assert "a move back towards the first checkpoint (step 0), and not clearly past" in text
        assert f"To compare: the first checkpoint (step 0), {start}." in text
        assert ("&lt;c&gt; rose" in text, "<c>" in text, "untrained" in text) == (
            True,
            False,
            False,
        )
        assert ("Not searched" in text, "has a confirmed landmark here" in text) == (True, False)
    assert "<script" not in run._repr_html_()


def test_a_comparison_tells_the_phases_that_its_seeds_share(tmp_path):
    runs = [analysed(tmp_path / str(seed), seed) for seed in range(2)]
    with pytest.warns(UserWarning, match="pooled as declared"):
        page = compare({"both": runs}, tmp_path / "out").read_text()
    early = page.split('class="card"')[1]
    assert [f"&lt;{name}&gt; rises at" in early for name in "abc"] == [True, True, False]
    assert re.search(r"&lt;c&gt; rises at step (59|60)\d \(2 of 2 seeds; 95% interval", page)
    assert ("move back" in early, "In 2 of them that is a move back" in page) == (False, True)
    (panel,) = re.findall(r'&lt;c&gt; rises at[^<]*<a [^>]*data-panel="(\d+)"', page)
    assert payload(page)["figures"]["figure-every-signal"]["panels"][int(panel)]["yLabel"] == "<c>"
    lines = payload(page)["figures"]["figure-every-signal"]["panels"][0]["lines"]
    assert [line["name"] for line in lines] == ["0", "1", "both"]
    assert len({line["colour"] for line in lines}) == 3
    assert re.findall(r'href="(\S+report.html)"', page) == ["../0/report.html", "../1/report.html"]


def test_a_chain_of_overlaps_joins_no_phases_and_a_long_drift_is_in_none():
    first, second = Span(0, 100, must_lead=True), Span(120, 220, must_lead=True)
    bridges, drift = [Span(40, 130), Span(90, 190)], Span(0, 1000)
    assert gathered([second, first, *bridges, drift]) == [[1, 2], [0, 3]]
    assert gathered([Span(0, 10, stands_alone=False), Span(2, 8, may_lead=False)]) == []
    assert len(gathered([Span(at, at + 1) for at in range(0, 40, 2)])) == 5


def test_an_onset_joins_the_phase_that_its_move_runs_through():
    stage = Span(48, 58, must_lead=True)
    assert gathered([stage, Span(40, 50, lasts_until=60)]) == [[0, 1]]
    assert gathered([stage, Span(40, 50)]) == [[1], [0]]
    assert gathered([stage, Span(0, 10, lasts_until=60)]) == [[1], [0]]


def test_a_page_that_is_thinned_says_so_and_keeps_its_findings_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("trace_analysis.report.page.MOST_VALUES", 100)
    page = analysed(tmp_path).report.read_text()
    (panel,) = payload(page)["figures"]["figure-all"]["panels"]
    lengths = {line["name"]: len(line["y"]) for line in panel["lines"]}
    assert lengths["a"] == len(STEPS) > 24 >= lengths["guess"]
    assert f"it holds {lengths['guess']} of this figure&#39;s 80 points" in page


def test_a_figure_takes_the_users_colours_size_and_font(tmp_path):
    run = analysed(tmp_path)
    mine = {"axes.prop_cycle": matplotlib.cycler(color=["red", "lime", "navy"]), "font.size": 20}
    with matplotlib.rc_context(mine | {"figure.figsize": (3.25, 2), "text.color": "teal"}):
        figure, strips = run.figure("all"), run.figure("phases")
    assert [line.get_color() for line in figure.axes[0].lines[:3]] == ["red", "lime", "navy"]
    assert (figure.get_figwidth(), figure.axes[0].xaxis.label.get_fontsize()) == (3.25, 20)
    assert strips.axes[0].lines[0].get_color() == "teal"
    assert min(text.get_fontsize() for text in strips.axes[0].texts) > 14


def test_a_short_series_with_a_landmark_is_not_said_to_be_too_short_for_one():
    jump = Change("transition", 1, 2, size=1.0, score=9.0, p_value=1e-6, course=(), flagged=False)
    short = [Watched("Risen", Key("", "a"), 4, (jump,)), Watched("Flat", Key("", "b"), 5)]
    (claim,) = without_news(short)
    assert ("Flat" in claim.text, "Risen" in claim.text) == (True, False)
    assert "6 points in time, or 4 with errors" in claim.text
