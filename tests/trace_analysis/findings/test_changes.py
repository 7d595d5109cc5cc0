import dataclasses

import numpy as np
import pytest
import scipy.stats

from calibration.reports import report
from helpers import dense_model, dense_task, findings, series, weights
from trace_analysis import Reading, Signal, analyse
from trace_analysis.findings.changes import (
    chance_by_sampling,
    changes,
    controlled,
    late_move,
    share_of_loss,
    thresholds,
)
from trace_analysis.findings.records import Watched
from trace_analysis.store.results import Key
from trace_jax import Trajectory
from trace_jax.estimators.sampling import ratio


def unknown(step):
    return None


def test_a_change_within_the_error_of_its_values_is_not_reported():
    step = series([0] * 8 + [1] * 8)
    (change,) = changes(step._replace(errors=np.full(16, 0.4), notes={8: "unconverged"}), unknown)
    assert (change.after, change.course[1].value, change.flagged) == (8, 1, True)
    assert changes(step._replace(errors=np.full(16, 0.6)), unknown) == ()


def test_a_change_on_shared_examples_gets_the_paired_t_test():
    rng = np.random.default_rng(0)
    first = 10 * rng.standard_normal(16)
    rows = [first, first + rng.normal(0.6, 1, 16)]
    found = [ratio(row, np.ones(16)) for row in rows]
    both = series([x.value for x in found])._replace(errors=np.array([x.stderr for x in found]))
    paired = chance_by_sampling(both, lambda step: np.array(found[step].parts), 0, 1)
    assert paired == pytest.approx(scipy.stats.ttest_rel(*rows).pvalue, rel=1e-3)
    assert paired < 0.1 < 0.5 < chance_by_sampling(both, unknown, 0, 1)


def test_equal_weights_give_benjamini_and_hochbergs_discoveries():
    p_values = np.random.default_rng(0).random(40) ** 5
    found = p_values <= thresholds(p_values, np.full(40, 1 / 40))
    assert found.tolist() == (scipy.stats.false_discovery_control(p_values) <= 0.025).tolist()
    assert 0 < found.sum() < np.sum(p_values <= 0.05)


def test_a_report_of_noise_is_seldom_wrong_where_its_series_often_are():
    rng = np.random.default_rng(0)
    before, after, _ = np.array([report(rng, real=0) for _ in range(12)]).T
    assert np.count_nonzero(after) <= 3 < 6 <= np.count_nonzero(before)


def test_only_a_function_of_the_loss_restates_it():
    steps = np.arange(60)
    loss = series(0.1 + 5 * np.exp(-steps / 8))
    for echo in (3 - 2 * loss.values, np.log(loss.values), loss.values**2):
        assert share_of_loss(series(echo), loss, ()) > 0.99
    assert share_of_loss(series(np.sin(steps / 5)), loss, ()) is None
    assert share_of_loss(series((loss.values - 2) ** 2), loss, ()) is None
    first = 1.0 * (steps == 0)
    shared_start = series(50 * first + np.sin(steps / 4)), series(100 * first + loss.values)
    assert share_of_loss(*shared_start, ()) is None
    own_jump = series(loss.values + 0.3 * (steps > 45))
    assert share_of_loss(own_jump, loss, ()) is not None
    assert share_of_loss(own_jump, loss, changes(own_jump, unknown)) is None


def test_a_move_of_the_last_point_alone_is_too_late_to_tell():
    values = 3 - np.log1p(np.arange(20)) / 4 + np.random.default_rng(0).normal(0, 0.01, 20)
    jumped = series(values + (np.arange(20) == 19))
    assert [point.step for point in late_move(jumped, unknown)] == [18, 19]
    assert late_move(jumped._replace(errors=np.full(20, 1.0)), unknown) == ()
    assert late_move(series(values), unknown) == ()
    steps = np.array([0, 1, 2, 3, 4, 5, 100])
    assert late_move(series(1.0 * steps, steps), unknown) == ()


def test_measuring_more_hides_no_landmark_of_a_series_with_a_family():
    (jump,) = changes(series([0] * 8 + [1] * 8), unknown)
    loss = Watched("", Key("a", "loss"), 16, (dataclasses.replace(jump, p_value=0.02),))
    others = [Watched("", Key("b", str(index)), 16) for index in range(23)]
    assert controlled([loss, *others], {loss.key: "the loss"})[0].landmarks
    assert controlled([loss, *others], {})[0].candidates


def test_labels_and_splits_are_searched_and_parts_reach_the_test(tmp_path, undrawn):
    spread = np.random.default_rng(0).standard_normal(16)
    spread -= spread.mean()

    def measure(model, variables, batch, context, key):
        late = float(variables["params"]["head"].flat[0] > 14)
        return [
            Reading("score", np.array([late, 0.0]), labels=("moves", "still"), split="train"),
            Reading("score", 1 - late, split="val"),
            Reading("unpaired", late, 4.0),
            Reading("paired", late, 4.0, spread),
            Reading("reshuffled", late, 0.01, spread * (2 * late - 1)),
        ]

    def counting(step):
        params = weights(0)["params"]
        return {"params": params | {"head": np.full_like(params["head"], step)}}

    signals = [Signal("mine", measure, jit=False)]
    analyse(dense_model(), dense_task(), Trajectory(range(30), counting), tmp_path, signals=signals)
    found = {
        entry["title"]: [(change["before"], change["after"]) for change in entry["changes"]]
        for entry in findings(tmp_path)["transitions"]
    }
    assert found == {
        "mine: score (train): moves": [(14, 15)],
        "mine: score (train): still": [],
        "mine: score": [(14, 15)],
        "mine: unpaired": [],
        "mine: paired": [(14, 15)],
        "mine: reshuffled": [],
    }
    page = (tmp_path / "report.html").read_text()
    assert "mine: score fell from 1 to 0 between steps 14 and 15" in page


@pytest.mark.parametrize("shape", [[3, 6, 10, 3], [4, 8, 10, 6, 3, 1], [0.2, 1.75, 6, 1.75, 0.2]])
def test_a_slow_spike_is_one_turn_and_has_its_whole_height(shape):
    values = 1 + 0.0005 * np.random.default_rng(1).normal(size=80)
    values[40 : 40 + len(shape)] += shape
    (found,) = (one for one in changes(series(values), unknown) if one.size > 0)
    assert found.course[1].value == values.max()
    assert found.size == pytest.approx(values.max() - found.course[0].value)
