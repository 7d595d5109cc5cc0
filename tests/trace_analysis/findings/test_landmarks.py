import numpy as np
import pytest

from calibration import series
from calibration.landmarks import ar1, called_abrupt, false_alarms, power_and_coverage, seeded
from trace_analysis import change_points, landmarks
from trace_analysis.findings.landmarks.curve import curve_of
from trace_jax import TraceError

GRIDS = {
    "squares": np.arange(30) ** 2,
    "even": np.arange(60) * 10,
    "log then even": np.array([0, 1, 3, 9, 27, 81, *range(150, 3001, 150)]),
    "logarithmic": series.GRIDS["logarithmic"](60),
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
    for wrong in (steps[::-1], steps[::-1].astype(np.uint32), steps[1:]):
        with pytest.raises(TraceError, match="rising steps"):
            change_points(wrong, values)
    assert landmarks(steps[:5], values[10:15]) == []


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


def kinds(steps, values):
    return [found.kind for found in landmarks(steps, values)]


@on_every_grid
def test_ramps_power_laws_and_decays_have_no_landmark_of_any_kind(steps):
    t = steps / steps[-1]
    for values in (t, t**2, np.exp(3 * t), np.exp(-50 * t), (1 + 100 * t) ** -2, np.log1p(steps)):
        assert kinds(steps, values) == []


def test_a_ramp_across_a_hole_in_the_grid_is_no_jump():
    steps, noise = np.r_[0:30, 50:80], np.random.default_rng(0).standard_normal(60)
    assert kinds(steps, steps + 0.2 * noise) == []
    assert kinds(np.arange(60), steps + 0.2 * noise) == ["transition"]


def test_a_decay_after_a_rise_is_a_peak_and_no_transition():
    steps = np.arange(0, 3001, 50)
    values = np.where(steps < 150, 3.4 + 5.8 * steps / 150, 9.2 * np.exp(-(steps - 150) / 600))
    (found,) = landmarks(steps, values)
    assert (found.kind, found.legs[0]) == ("peak", (0, 150, pytest.approx(5.8)))
    assert 50 <= found.before < 150 < found.after <= 500


def test_a_loss_that_climbs_before_grokking_has_a_peak_and_then_a_fall():
    steps, rng = np.arange(100), np.random.default_rng(0)
    values = np.interp(steps, [0, 20, 70, 76, 99], [4, 9, 7, 0.2, 0.1]) + rng.normal(0, 0.05, 100)
    peak, fall = landmarks(steps, values)
    assert (peak.kind, fall.kind) == ("peak", "transition")
    assert peak.before < 20 < peak.after < fall.before < 73 < fall.after


def test_a_spike_is_found_on_a_steep_decay_and_leaves_a_transition_standing():
    steps, rng = np.arange(80), np.random.default_rng(0)
    values = 100 - steps + 12 * (steps == 20) - 30 * (steps > 55) + rng.normal(0, 0.3, 80)
    found = [(x.kind, x.before, x.after) for x in landmarks(steps, values)]
    assert found == [("spike", 19, 21), ("transition", 55, 56)]


def test_stark_events_do_not_hide_each_other_by_passing_for_heavy_tails():
    steps, walk = np.arange(120), series.walk(np.random.default_rng(0), 120)
    assert kinds(steps, walk + 40 * np.isin(steps, [20, 50, 90])) == ["spike"] * 3
    assert spans(steps, walk + 40 * (steps > 30) + 40 * (steps > 80)) == [(30, 31), (80, 81)]
    assert spans(steps, 5 * np.exp(-steps / 8) + 0.3 * (steps > 45)) == [(45, 46)]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, count: rng.binomial(200, 0.9995, count) / 200,
        lambda rng, count: np.round(np.exp(-np.arange(count) / rng.uniform(10, 25)), 2),
    ],
    ids=["a saturated accuracy", "a decay logged to two decimals"],
)
def test_the_unit_of_a_rounded_series_is_no_event(draw):
    assert false_alarms(draw, np.arange(100), 30, seeded()) < 0.15


@pytest.mark.parametrize("rho", [0.0, 1.0])
@pytest.mark.parametrize("still", [np.s_[:50], np.s_[50:], np.arange(100) % 33 < 23])
def test_a_constant_stretch_makes_no_event_of_the_noise_beside_it(rho, still):
    def draw(rng, count):
        innovations = rng.standard_normal(count)
        innovations[still] = 0
        return series.correlated(innovations, rho)

    assert false_alarms(draw, np.arange(100), 20, seeded()) <= 0.1


@pytest.mark.parametrize("way", [1, -1], ids=["to a constant", "from one"])
def test_a_jump_beside_a_constant_stretch_is_found(way):
    steps, noises = np.arange(100), np.random.default_rng(0).normal(0.4, 0.02, (10, 100))
    found = [spans(steps, np.where(steps < 50, noise, 1)[::way]) for noise in noises]
    assert found == [[(49, 50)]] * 10


def test_a_walk_may_take_longer_strides_where_checkpoints_are_sparse():
    steps = np.r_[0:1000:20, 1000:5000:200, 5000:6000:20]

    def walk(rng, count):
        return np.cumsum(rng.standard_normal(count) * np.diff(steps, prepend=-20) ** 0.5)

    assert false_alarms(walk, steps, 30, seeded()) < 0.15


def test_a_large_first_loss_hides_no_later_drop():
    steps, noise = np.arange(100), np.random.default_rng(0).normal(0, 0.001, 100)
    assert spans(steps, 0.1 + 10.7 * (steps == 0) - 0.05 * (steps > 50) + noise) == [(50, 51)]


def test_a_spikes_tail_is_no_peak():
    steps, noise = np.arange(100), np.random.default_rng(0).normal(0, 0.005, 100)
    spike = 3 * (steps >= 50) * np.exp(-abs(steps - 50) / 3)
    assert kinds(steps, np.exp(-steps / 20) + spike + noise) == ["spike"]


def test_steps_and_values_at_the_ends_of_their_types():
    steps = np.arange(-100, 100, 2, dtype=np.int8)
    assert spans(steps, np.where(steps > 0, 8e307, -8e307)) == [(0, 2)]


def test_a_small_shift_in_many_noisy_points_is_found_where_it_is():
    steps, noise = np.arange(1000), np.random.default_rng(0).standard_normal(1000)
    (found,) = landmarks(steps, noise + 2 * (steps >= 400))
    assert found.before < 400 <= found.after < found.before + 40
    assert found.size > 0


@pytest.mark.parametrize(
    ("innovations", "rho", "grid", "count"),
    [
        ("Normal", 0.5, "even", 69),
        ("Normal", 1.0, "logarithmic", 69),
        ("Normal", 1.0, "even", 20),
        ("Heavy tails (t₃)", 0.0, "even", 60),
        ("Heavy tails (t₃)", 1.0, "even", 120),
        ("Growing tenfold", 0.9, "even", 60),
        ("Dying tenfold", 1.0, "logarithmic", 60),
    ],
)
def test_false_alarms(innovations, rho, grid, count):
    assert false_alarms(ar1(innovations, rho), series.GRIDS[grid](count), 150, seeded()) < 0.1


def test_a_walk_seen_through_errors_is_still_a_walk():
    noise = series.OTHER_NOISE["A walk seen through errors 3 times its step"]
    assert false_alarms(noise, np.arange(200), 60, seeded()) <= 0.1


@pytest.mark.parametrize("rho", [0.0, 1.0])
@pytest.mark.parametrize("name", [name for name in series.PLANTED if "13" not in name])
def test_power_and_coverage(name, rho):
    planted = series.PLANTED[name]
    power, coverage = power_and_coverage(planted, ar1("Normal", rho), np.arange(80), 40, seeded())
    assert power >= (0.85 if planted.kind == "transition" else 0.65)
    assert coverage >= 0.85


def loss(count, seed=0, noise=0.02):
    steps = np.arange(count)
    return steps, 3 + 8 / (1 + steps) ** 0.7 + np.random.default_rng(seed).normal(0, noise, count)


def placed(*args, **options):
    return [(found.kind, found.before, found.after) for found in landmarks(*args, **options)]


def test_a_few_points_show_a_stark_rise():
    assert placed(range(6), [0, 0, 0.02, 0.97, 1, 1]) == [("transition", 2, 3)]
    values = [0, 0.02, 0.97, 1]
    assert placed(range(4), values) == []
    assert placed(range(4), values, [0, 0.01, 0.012, np.nan]) == [("transition", 1, 2)]


def test_errors_show_a_peak_that_a_walk_could_make_and_veto_a_step_within_them():
    values = [0.3, 0.36, 0.39, 0.45, 0.47, 0.45, 0.4, 0.38, 0.33, 0.31]
    assert placed(range(10), values) == []
    ((kind, before, after),) = placed(range(10), values, [0.015] * 10)
    assert kind == "peak" and before < 4 < after
    step = [0.5] * 5 + [0.505] * 5
    assert placed(range(10), step) and not placed(range(10), step, [0.03] * 10)


def test_small_errors_hide_no_jitter():
    noises = np.random.default_rng(0).normal(0.5, 0.03, (60, 12))
    assert sum(bool(landmarks(range(12), noise, [0.01] * 12)) for noise in noises) <= 5


@pytest.mark.parametrize("grid", series.SPARSE_GRIDS.values(), ids=series.SPARSE_GRIDS)
def test_a_sparse_accuracy_is_abrupt_only_if_it_rises_in_an_s(grid):
    assert called_abrupt("S-curve over one gap", grid(12), 20, True) >= 0.75
    for name in series.GRADUAL:
        assert called_abrupt(name, grid(12), 20, True) <= 0.1


def test_bad_errors_and_directions_are_refused():
    for errors in ([0.1] * 5, [-0.1] * 6):
        with pytest.raises(TraceError, match="one standard error for each"):
            landmarks(range(6), range(6), errors)
    with pytest.raises(TraceError, match="better is 'up'"):
        landmarks(range(6), range(6), better="up")


@pytest.mark.parametrize("way", [1, -1], ids=["a loss", "a score"])
def test_a_blow_up_with_a_rough_aftermath_is_one_setback(way):
    steps, values = loss(120)
    values += (steps > 60) * np.random.default_rng(1).normal(4, 0.15, 120)
    assert placed(steps, way * values) == [("setback", 60, 61)]
    assert spans(steps, way * values) == [(60, 61)]


def test_a_move_out_of_a_rest_is_a_setback_only_if_that_way_is_said_to_be_worse():
    steps = np.arange(40)
    values = (steps > 20) + np.random.default_rng(0).normal(0, 0.02, 40)
    found = [
        landmarks(steps, values, better=better)[0].kind for better in (None, "higher", "lower")
    ]
    assert found == ["transition", "transition", "setback"]


def test_a_rise_in_the_warm_up_makes_no_setbacks_of_later_drops():
    steps = np.arange(300)
    values = np.interp(steps, [0, 4, 7, 99, 100, 299], [2.5, 2.9, 1, 0.8, 0.5, 0.45])
    found = kinds(steps, values + np.random.default_rng(0).normal(0, 0.01, 300))
    assert found.count("transition") == 2 and "setback" not in found


def test_two_spikes_close_together_are_two_spikes():
    steps, values = loss(60)
    values[41:46] += [4, 3, 2.5, 1.8, 0.8]
    values[48:50] += [2, 2.4]
    assert placed(steps, values) == [("spike", 40, 46), ("spike", 47, 50)]


def test_the_first_spike_of_a_long_burst_is_judged_by_the_calm_before_it():
    steps, values = loss(150)
    values[35] += 3
    values[40:120] += np.random.default_rng(1).exponential(1, 80)
    assert ("spike", 34, 36) in placed(steps, values)


def test_a_step_in_the_last_gap_is_an_onset_and_makes_no_trough():
    steps, values = loss(30)
    assert placed(steps, values + (steps == 29)) == [("onset", 28, 29)]


def test_a_heavy_upper_tail_is_searched_on_its_logarithm_and_sized_in_its_own_units():
    steps, norms = np.arange(3000), np.random.default_rng(0).lognormal(0, 0.8, 3000)
    norms[[1000, 2000]] = 5000, 1e-5
    assert placed(steps, norms, logarithmic=False) == [("spike", 999, 1001)]
    found, dip = landmarks(steps, norms)
    assert [(one.kind, one.legs[0].stop) for one in (found, dip)] == [
        ("spike", 1000),
        ("spike", 2000),
    ]
    assert found.size == pytest.approx(5000, abs=10)


def test_a_long_log_has_its_stair_and_its_slowly_fading_spike_placed_by_the_step():
    steps, values = loss(20_000, noise=0.03)
    values += 2 * (steps >= 7000) * np.exp(-abs(steps - 7000) / 300) - 0.13 * (steps > 15_003)
    spike, stair = landmarks(steps, values)
    assert (spike.kind, spike.before, stair.kind) == ("spike", 6999, "transition")
    assert 15_000 <= stair.before <= 15_003 < stair.after <= 15_007


@pytest.mark.parametrize(
    "name",
    [
        "ρ = 0.8, smoothed by a moving average of 0.9",
        "Flips between two levels, which stop halfway",
        "A constant, and then 5 noisy points",
    ],
)
def test_smoothing_flips_and_a_few_noisy_points_are_noise(name):
    assert false_alarms(series.OTHER_NOISE[name], np.arange(40), 60, seeded()) <= 0.12


def test_a_clean_s_does_not_pass_for_smoothed_noise():
    curve, rng = 100 * np.tanh(np.linspace(-4, 4, 25)), np.random.default_rng(0)
    found = [kinds(range(25), curve + noise) for noise in rng.normal(size=(20, 25))]
    assert found.count(["transition"]) >= 16


def test_a_few_slow_flips_that_stop_are_no_transitions():
    flipping = np.repeat([0.63, 0.37, 0.63, 0.37, 0.63, 0.37], [9, 8, 12, 7, 10, 34])
    assert kinds(np.arange(80), flipping + np.random.default_rng(0).normal(0, 0.002, 80)) == []


def test_a_rise_that_stays_is_no_spike_though_the_drift_before_it_would_catch_up():
    values = [0.08, 0.105, 0.08, 0.105, 0.125, 0.115, 0.175, 0.775, 0.86, 0.86, 0.815, 0.865]
    assert kinds(series.SPARSE_GRIDS["logarithmic"](12), values) == ["transition"]


def with_onset(steps, curve, noise, at):
    """In how many of 20 noisy copies of a curve an onset is confirmed within 8 points of `at`."""
    copies = curve + np.random.default_rng(0).normal(0, noise, (20, len(curve)))
    return sum(
        any(
            found.kind == "onset" and abs(np.searchsorted(steps, found.legs[0].start) - at) <= 8
            for found in landmarks(steps, values, level=0.01)
        )
        for values in copies
    )


def test_several_shapes_do_not_pass_together_for_a_random_walk():
    steps = np.r_[0, 6, 15, 35, 85, 100:17_600:100]
    curve = np.interp(range(180), [0, 1, 5, 7, 80, 100, 153, 179], [0, 6, 7, 1, 1, 6, 9, 27])
    assert with_onset(steps, curve, 1, at=153) >= 18


def test_the_way_back_from_a_trough_may_hold_an_onset():
    curve = np.interp(range(100), [0, 10, 85, 99], [30, 0, 25, 70])
    assert with_onset(np.arange(100), curve, 1, at=85) >= 17


def test_a_long_plateau_is_no_sign_that_noise_grows_with_the_level():
    curve = np.interp(range(80), [0, 5, 70, 79], [5, 1.3, 1.3, 0.15])
    copies = curve + np.random.default_rng(0).normal(0, 0.02, (40, 80))
    scales = [curve_of(np.arange(80), values, None, None).is_logarithm for values in copies]
    assert sum(scales) <= 6
