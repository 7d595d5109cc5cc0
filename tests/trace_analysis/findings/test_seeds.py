"""What a comparison says of several seeds."""

import numpy as np
import pytest
import scipy.stats

from helpers import findings
from made_up import STEPS, compared, made_up, rise, table, text_of
from trace_analysis.signals.display import Metric

pytestmark = pytest.mark.usefixtures("undrawn")
ATTENTION = [Metric("induction", role="attention")]


def pooled(folder, *seeds, **options):
    runs = [made_up(folder / str(i), i, curves, **options) for i, curves in enumerate(seeds)]
    page = compared(folder, runs)
    return findings(page.parent)["groups"]["seeds"], page


def counts(found):
    return {name: (at["seeds"], round(at["mean"], -1)) for name, at in found["times"].items()}


@pytest.fixture
def drawn(monkeypatch):
    """By figure, the panels that would be drawn."""
    panels = {}

    def save(picture, outputs):
        panels[picture.name] = picture.chart.panels

    monkeypatch.setattr("trace_analysis.report.paper.save", save)
    return panels


@pytest.mark.parametrize(
    ("at", "size"), [(100, 0.02), (270, 0.02), (100, 0.3)], ids=["both", "size", "time"]
)
def test_a_landmark_that_is_unlike_the_others_is_another_event(tmp_path, at, size):
    seeds = [{"x": rise(*one)} for one in ((at, size), (280, 0.37), (260, 0.37))]
    found, page = pooled(tmp_path, *seeds)
    assert counts(found) == {"X rises": (2, 270), "X rises (no. 2 by size)": (1, at)}
    assert "X rises at step 270 (confirmed in 2 of 3 seeds;" in text_of(page)


def test_two_falls_are_matched_by_time_whichever_is_the_larger(tmp_path):
    falls = [((200, 0.26), (600, 0.28)), ((210, 0.36), (620, 0.2)), ((610, 0.1),), ((190, 0.3),)]
    found, _ = pooled(tmp_path, *({"x": -sum(rise(*one) for one in own)} for own in falls))
    assert counts(found) == {"X falls": (3, 200), "X falls (no. 2 by size)": (3, 610)}


def test_heads_are_matched_by_role_and_never_averaged_by_number(tmp_path, drawn):
    heads = ["L1H0", "L1H2", "L2H1"]
    seeds = [
        {f"induction:{head}": rise(at, 0.5 * (head == own)) for head in heads}
        for own, at in zip(heads, (290, 300, 310), strict=True)
    ]
    found, page = pooled(tmp_path, *seeds, metrics=ATTENTION)
    assert counts(found) == {"Induction of a head rises": (3, 300)}
    assert "The heads are L1H0 in 0, L1H2 in 1 and L2H1 in 2." in text_of(page)
    ((mean,),) = (panel.values for panel in drawn["every-signal"])
    expected = np.mean([rise(at, 0.5) for at in (290, 300, 310)], 0)
    np.testing.assert_allclose(mean.series.values, expected, atol=1e-3)


def test_a_count_is_of_tests_and_the_other_seeds_curve_is_given(tmp_path):
    _, page = pooled(tmp_path, {"x": -rise(390)}, {"x": -rise(410)}, {"x": -STEPS / 100})
    text = text_of(page)
    assert "X falls at step 400 (confirmed in 2 of 3 seeds;" in text
    assert "Between steps 390 and 410, the other seed goes from -3.9 to -4.1." in text


def test_events_are_numbered_by_their_mean_size(tmp_path):
    seeds = [{"x": rise(200, 0.4) + rise(600, size)} for size in (1, 0, 0)]
    found, _ = pooled(tmp_path, *seeds)
    assert counts(found) == {"X rises": (1, 600), "X rises (no. 2 by size)": (3, 200)}


def test_the_other_seeds_curve_is_given_for_heads_too(tmp_path):
    curves = [(rise(390), 0 * STEPS), (rise(410), 0 * STEPS), (-STEPS / 50, STEPS / 100)]
    seeds = ({"induction:L1H0": x, "induction:L1H1": y} for x, y in curves)
    _, page = pooled(tmp_path, *seeds, metrics=ATTENTION)
    assert "moves furthest that way goes from 3.9 to 4.1 in 2 (L1H1)." in text_of(page)


def test_an_interval_lies_inside_the_run_and_is_the_same_everywhere(tmp_path):
    steps = STEPS + 1000
    found, page = pooled(tmp_path, {"x": rise(300)}, {"x": rise(500)}, steps=steps)
    (at,), (row,) = found["times"].values(), table(page.parent, "when")
    assert (at["low"], at["high"]) == (float(row["95% from"]), float(row["to"])) == (1000, 1800)
    assert "95% interval 1,000 to 1,800" in text_of(page)


def test_seeds_that_tie_have_no_interval_anywhere(tmp_path):
    found, page = pooled(tmp_path, *[{"x": rise(300), "y": rise(304)}] * 2)
    assert {(at["low"], at["high"]) for at in found["times"].values()} == {(None, None)}
    assert {row["95% from"] for row in table(page.parent, "when")} == {""}
    assert [lag["clear"] for lag in found["lags"]] == [False]


def test_lags_are_paired_within_seeds(tmp_path):
    firsts, seconds = [300, 400, 500], [350, 440, 560]
    seeds = [{"x": rise(x), "y": rise(y)} for x, y in zip(firsts, seconds, strict=True)]
    found, _ = pooled(tmp_path, *seeds)
    (lag,) = found["lags"]
    expected = scipy.stats.ttest_rel(seconds, firsts).confidence_interval()
    assert (lag["first"], lag["clear"]) == ("X rises", True)
    assert (lag["low"], lag["high"]) == pytest.approx(expected)
    assert found["times"]["X rises"]["high"] > found["times"]["Y rises"]["mean"]


def test_a_mean_has_the_steps_of_every_seed_and_marks_those_it_interpolates(tmp_path, drawn):
    grids = [np.array([0, 10, 20, 30]), np.array([0, 11, 21, 31])]
    runs = [
        made_up(tmp_path / str(i), i, {"x": (1 + 2 * i) * steps}, steps)
        for i, steps in enumerate(grids)
    ]
    compared(tmp_path, runs)
    ((mean,),) = (panel.values for panel in drawn["every-signal"])
    assert mean.series.steps.tolist() == [0, 10, 11, 20, 21, 30]
    np.testing.assert_allclose(mean.series.values, 2 * mean.series.steps, atol=1e-3)
    assert [step in mean.series.notes for step in mean.series.steps] == [False] + [True] * 5


def test_seeds_with_no_span_in_common_get_a_caution(tmp_path):
    runs = [made_up(tmp_path / str(i), i, {"x": np.zeros(2)}, [10 * i, 10 * i + 5]) for i in (0, 1)]
    assert "no span of steps has mine in every run" in text_of(compared(tmp_path, runs))
