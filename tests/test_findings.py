import numpy as np
import pytest
import scipy.stats

from trace_analysis import change_points
from trace_analysis.findings.plasticity import averaged, window
from trace_analysis.findings.seeds import across_seeds
from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.findings.summary import changes, crossing
from trace_analysis.store.metrics import Key, Series
from trace_jax import TraceError

GRIDS = {
    "squares": np.arange(30) ** 2,
    "even": np.arange(60) * 10,
    "log then even": np.array([0, 1, 3, 9, 27, 81, *range(150, 3001, 150)]),
    "random": np.cumsum(np.random.default_rng(0).integers(1, 100, 40)),
}
on_every_grid = pytest.mark.parametrize("steps", GRIDS.values(), ids=GRIDS)


def series(values, steps=None):
    values = np.array(values, float)
    return Series(
        np.arange(len(values)) if steps is None else np.array(steps), values, 0 * values, {}
    )


def spans(steps, values):
    return [(change.before, change.after) for change in change_points(steps, values)]


def test_a_step_on_an_uneven_grid_in_any_units_and_with_gaps():
    steps, values = GRIDS["squares"], np.array([0.0] * 13 + [1] * 17)
    for changed in (
        values,
        1e9 - 1e3 * values,
        1e-9 * values,
        np.where(steps == 400, np.nan, values),
    ):
        assert spans(steps, changed) == [(144, 169)]
    with pytest.raises(TraceError, match="rising steps"):
        change_points(steps[::-1], values)


@on_every_grid
def test_smooth_drifts_and_lone_spikes_have_no_transition(steps):
    t, index = steps / steps[-1], np.arange(len(steps))
    for values in (
        0 * t,
        t,
        index,
        np.exp(-5 * t),
        np.log1p(steps),
        t**0.5,
        (t - 0.5) ** 2,
        index == 14,
    ):
        assert spans(steps, values) == []


@on_every_grid
def test_a_gradual_transition_is_one_and_a_staircase_is_two(steps):
    ((before, after),) = spans(steps, np.tanh(12 * (steps / steps[-1] - 0.5)))
    assert before < steps[-1] / 2 <= after
    first, second = len(steps) // 3, 2 * len(steps) // 3
    stairs = 1.0 * (steps >= steps[first]) + (steps >= steps[second])
    assert spans(steps, stairs) == [(steps[i - 1], steps[i]) for i in (first, second)]


@on_every_grid
def test_false_alarm_and_hit_rates(steps):
    noise, middle = (
        np.random.default_rng(1).standard_normal((400, len(steps))),
        steps[len(steps) // 2],
    )
    t = steps / steps[-1]

    def alarms(draws):
        return np.mean([bool(change_points(steps, draw)) for draw in draws])

    assert 0.02 <= alarms(noise) <= 0.09
    assert alarms(np.exp(-5 * t) + 0.05 * noise[:100]) <= 0.09
    assert alarms((0.1 + t) * noise[:200]) <= 0.16
    hits = [
        any(a < middle <= b for a, b in spans(steps, (steps >= middle) + 0.1 * draw))
        for draw in noise[:100]
    ]
    assert np.mean(hits) >= 0.95


def test_a_turn_within_the_standard_error_is_not_reported():
    step = series([0] * 8 + [1] * 8)
    (change,) = changes(step._replace(errors=np.full(16, 0.4), notes={8: "unconverged"}))
    assert (change["after"], change["to"], change["flagged"]) == (8, 1, True)
    assert changes(step._replace(errors=np.full(16, 0.6))) == []


def test_a_stage_needs_three_in_a_row_on_its_grid():
    def completion(values, stage=None, **options):
        stage = stage or Stage("A", "events", "A")
        return stage.completion({Key("events", "A", "val"): series(values)}, **options)

    assert completion([0, 0.96, 0.96, 0.9, 0.95, 1, 1]) == 4
    assert completion([1, np.nan, 1, 1]) is None
    assert completion([0, 1, 1, 1, 1, 1, 1], every=2) == 2
    assert completion([3, 2, 1, 0, 0], *parse_stages("events/A<=2")) == 1


def test_the_crossing_does_not_depend_on_the_axes():
    falling, rising = np.array([4.0, 3, 2, 1, 0]), np.array([0.0, 1, 3, 4, 4])
    for scale in (1, 1000):
        assert crossing(series(scale * falling + 7), series(rising))["step"] == pytest.approx(5 / 3)
    assert crossing(series(rising), series(falling))["step"] is None
    assert crossing(series(0 * rising), series(rising))["step"] is None


def test_lags_are_paired_within_seeds():
    def findings(first, second):
        turns = [
            {"title": t, "changes": [{"before": s - 5, "after": s + 5, "size": 1}]}
            for t, s in (("x", first), ("y", second))
        ]
        return {"transitions": turns, "stages": {"A": None}}

    found = across_seeds([findings(100, 150), findings(400, 445), findings(900, 955)])
    (lag,) = found["lags"]
    expected = scipy.stats.ttest_rel([150, 445, 955], [100, 400, 900]).confidence_interval()
    assert (lag["first"], lag["clear"]) == ("x rises", True)
    assert (lag["low"], lag["high"]) == pytest.approx(expected)
    assert found["times"]["x rises"]["high"] > found["times"]["y rises"]["mean"]
    assert not across_seeds([findings(100, 102)] * 3)["lags"][0]["clear"]


def test_windows_count_censored_forks_and_average_from_each_anchor():
    def study(anchor, delays):
        forks = [
            {
                "layer": "x",
                "step": s,
                "stages": {n: {"delay": d or 0, "censored": d is None} for n in "AB"},
            }
            for s, d in delays.items()
        ]
        return {"anchor": "A", "control": {"A": anchor, "B": 99}, "tolerance": 10, "forks": forks}

    assert window(study(0, {0: 50, 10: 2, 20: None, 30: 10})["forks"], "B", 10) == {
        "last_delayed": 20,
        "safe_from": 30,
    }
    mean = averaged([study(0, {0: 40, 20: 0}), study(5, {5: 20, 15: 10, 35: None})])["forks"]
    assert [(f["step"], *f["stages"]["B"].values()) for f in mean] == [
        (0, 30, False),
        (10, 15, False),
        (20, 2.5, True),
    ]
