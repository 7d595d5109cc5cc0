import numpy as np
import pytest

from trace_analysis import change_points
from trace_jax import TraceError

GRIDS = {
    "squares": np.arange(30) ** 2,
    "even": np.arange(60) * 10,
    "log then even": np.array([0, 1, 3, 9, 27, 81, *range(150, 3001, 150)]),
    "random": np.cumsum(np.random.default_rng(0).integers(1, 100, 40)),
}


on_every_grid = pytest.mark.parametrize("steps", GRIDS.values(), ids=GRIDS)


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
