"""No stale value is served, and none that still holds is computed again."""

import dataclasses
import json
import os
import sys
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import (
    LABELS,
    curve,
    dense_model,
    dense_task,
    findings,
    read_rows,
    two_layers,
    value,
    weights,
)
from trace_analysis import Monitor, Reading, Signal, analyse
from trace_analysis.signals import registry
from trace_jax import TraceError, Trajectory
from trace_jax.checkpoints.optimisers import AdamState
from trace_jax.checkpoints.read import stamp
from trace_jax.models.model import cross_entropy

pytestmark = pytest.mark.usefixtures("undrawn")
SAVED = Trajectory([0, 10], weights)


def weighted(class_weights, wrap=lambda function: function):
    class_weights = jnp.array(class_weights)
    return dense_model(criterion=wrap(lambda y, t: cross_entropy(y, t) * class_weights[t]))


def replay(model, out, signals=("performance",), trajectory=SAVED):
    analyse(model, dense_task(), trajectory, out, signals=signals)


def levels(steps):
    """Every weight is the step."""
    return Trajectory(list(steps), lambda step: jax.tree.map(lambda w: 0 * w + step, weights(0)))


def count_of(folder, signal):
    return sum(log.read_text().count("\n") for log in folder.glob(f"results/{signal}/*.jsonl"))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit, jax.checkpoint])
def test_another_constant_in_the_criterion_is_another_loss(tmp_path, wrap):
    replay(weighted([1.0, 1.0], wrap), tmp_path, ["performance", "dimension"])
    with pytest.warns(UserWarning, match="Skipped dimension: its results are of another model"):
        replay(weighted([1.0, 9.0], wrap), tmp_path)
    logits = two_layers(weights(10)["params"], dense_task().splits["val"].inputs)[0]
    expected = np.mean(cross_entropy(logits, LABELS[48:]) * np.array([1, 9])[LABELS[48:]])
    assert curve(tmp_path)[10] == pytest.approx(expected)
    assert {row["signal"] for row in read_rows(tmp_path)} == {"performance"}
    before = stamp(tmp_path / "results" / "performance")
    replay(weighted([1.0, 1.0], wrap), tmp_path)
    assert stamp(tmp_path / "results" / "performance") == before
    assert findings(tmp_path)["skipped"] == {}


def test_live_results_outlast_a_new_jax_and_other_hidden_states(tmp_path, monkeypatch):
    with Monitor(
        dense_model(hidden=[]), dense_task(), tmp_path, signals=["performance"]
    ) as monitor:
        for step in (0, 5, 10):
            monitor.measure(step, weights(step))
    before = stamp(tmp_path / "results" / "performance")

    def respelled(params, x):
        return (2 * jax.nn.sigmoid(2 * x @ params["layer_0"]) - 1) @ params["head"]

    monkeypatch.setattr("trace_jax.computation.library_versions", lambda: "later")
    for model in (trace_jax.from_function(respelled), dense_model()):
        monkeypatch.setattr("trace_jax.computation.library_versions", lambda m=model: str(id(m)))
        replay(model, tmp_path)
        assert list(curve(tmp_path)) == [0, 5, 10]
    assert stamp(tmp_path / "results" / "performance") == before


def test_other_groups_are_measured_again(tmp_path):
    replay(dense_model(), tmp_path, ["curvature"])
    whole = value(tmp_path, step="10", metric="trace")
    replay(dense_model(groups={"layer": {"all": ["*"]}}), tmp_path, ["curvature"])
    assert value(tmp_path, step="10", metric="trace_by_layer", label="all") == pytest.approx(whole)


def test_what_a_signal_changes_itself_is_no_edit_and_what_the_user_changes_is(tmp_path):
    state = {"calls": 0, "scale": 1.0}

    def counted(model, variables, batch, context, key):
        state["calls"] += 1
        return {"scale": state["scale"]}

    # A call that repeats a finished one checks three results, and stores nothing.
    for scale, calls, stored in ((1.0, 8, 8), (1.0, 11, 8), (3.0, 19, 16)):
        state["scale"] = scale
        replay(dense_model(), tmp_path, [Signal("counted", counted, jit=False)], levels(range(8)))
        assert curve(tmp_path, metric="scale") == dict.fromkeys(range(8), scale)
        assert (state["calls"], count_of(tmp_path, "counted")) == (calls, stored)


def test_a_result_follows_adams_state_and_outlasts_it(tmp_path):
    def moment(model, variables, batch, context, key):
        return {"mean": variables["adam"]["second_moment"]["head"].mean()}

    for size, expected in ((None, 0), (2.0, 2), (3.0, 3), (None, 3)):
        state = size and AdamState(jax.tree.map(lambda w, s=size: 0 * w + s, weights(0)["params"]))
        trajectory = Trajectory([0], weights, optimiser_state=lambda _, state=state: state)
        replay(dense_model(), tmp_path, [Signal("moment", moment, needs_adam=True)], trajectory)
        assert value(tmp_path, metric="mean") == expected


def test_an_edit_that_no_fingerprint_sees_is_found_by_measuring(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def capped(model, variables, batch, context, key):
        import users_limits

        return {"size": jnp.maximum(variables["params"]["head"][0, 0], users_limits.FLOOR)}

    steps = Trajectory([0, 1, 2], lambda s: jax.tree.map(lambda w: 0 * w + s, weights(0)))
    written = []
    for text, first in (("0.0", 0), ("0.5", 0.5), ("0.5  # a comment", 0.5), ("0.0", 0)):
        (tmp_path / "users_limits.py").write_text(f"FLOOR = {text}")
        sys.modules.pop("users_limits", None)
        replay(dense_model(), tmp_path / "run", [capped], steps)
        assert curve(tmp_path / "run", metric="size") == {0: first, 1: 1, 2: 2}
        written.append(stamp(tmp_path / "run" / "results" / "capped"))
    assert written[0] != written[1] == written[2] == written[3]


def test_a_variable_that_changed_under_a_monitor_is_followed_and_measured_again(tmp_path):
    state = {"scale": 1.0}

    def scaled(model, variables, batch, context, key):
        return {"scale": state["scale"]}

    with Monitor(dense_model(), dense_task(), tmp_path, signals=[scaled]) as monitor:
        for step, scale in ((0, 1.0), (5, 2.0), (10, 3.0)):
            state["scale"] = scale
            assert monitor.measure(step, weights(step)) == {"scaled/scale": scale}
    with pytest.warns(UserWarning, match="measured at 1 more steps"):
        replay(dense_model(), tmp_path, [scaled])
    assert curve(tmp_path, metric="scale") == {0: 3, 10: 3}


def test_steps_that_an_edited_model_cannot_measure_again_are_named(tmp_path):
    replay(weighted([1.0, 1.0]), tmp_path)
    with pytest.warns(UserWarning, match="performance was measured at 1 more steps"):
        replay(weighted([1.0, 9.0]), tmp_path, trajectory=Trajectory([10], weights))


@pytest.mark.parametrize("jit", [True, False])
def test_a_file_that_a_signal_opens_is_watched(tmp_path, jit):
    table = str(tmp_path / "table.txt")

    def looked_up(model, variables, batch, context, key):
        return {"scale": np.loadtxt(table)}

    for scale in (1, 2):
        np.savetxt(table, [scale])
        replay(dense_model(), tmp_path / "run", [Signal("looked_up", looked_up, jit=jit)])
        assert curve(tmp_path / "run", metric="scale") == {0: scale, 10: scale}


def test_a_variable_of_the_environment_is_watched(tmp_path, monkeypatch):
    def configured(model, variables, batch, context, key):
        return {"scale": float(os.environ["USERS_SCALE"])}

    for scale in (1, 2):
        monkeypatch.setenv("USERS_SCALE", str(scale))
        replay(dense_model(), tmp_path, [configured])
        assert curve(tmp_path, metric="scale") == {0: scale, 10: scale}


def test_an_upgraded_package_is_noticed(tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    usual = sysconfig.get_path
    monkeypatch.setattr(sysconfig, "get_path", lambda x: installed if x == "purelib" else usual(x))

    def scored(model, variables, batch, context, key):
        import some_scorer

        return {"score": some_scorer.SCORE}

    for version in (1, 2):
        (installed / "some_scorer.py").write_text(f"SCORE = {version}.0")
        (installed / f"some_scorer-{version}.dist-info").mkdir()
        sys.modules.pop("some_scorer", None)
        replay(dense_model(), tmp_path / "run", [scored])
        assert curve(tmp_path / "run", metric="score") == {0: version, 10: version}


def test_a_hidden_state_that_is_added_is_measured_at_every_step(tmp_path):
    for hidden in (["hidden"], ["input", "hidden"]):
        replay(dense_model(hidden=hidden), tmp_path, ["scales"])
        assert {row["layer"] for row in read_rows(tmp_path, step="0")} - {""} == set(hidden)


@pytest.mark.parametrize("built_in", [True, False])
def test_a_signals_own_data_is_in_its_key(tmp_path, built_in):
    signal = Signal("own", lambda *_: {"one": 1.0}, jit=False)
    if built_in:
        signal = registry.find("performance")(dense_task())
    counts = []
    for scale in (1, 1, 2, 1):
        data = {"words": ["a", "b"], "scores": np.full(3, scale)}
        replay(dense_model(), tmp_path, [dataclasses.replace(signal, data=data)])
        counts.append(count_of(tmp_path, signal.name))
    assert counts == [2, 2, 4, 4]


def test_live_results_that_an_edited_file_puts_in_doubt_are_kept_with_a_caution(tmp_path):
    table, run = str(tmp_path / "table.txt"), tmp_path / "run"

    def looked_up(model, variables, batch, context, key):
        return {"scale": np.loadtxt(table)}

    def watch(step, scale, version="1"):
        np.savetxt(table, [scale])
        signals = [Signal("looked_up", looked_up, jit=False, version=version)]
        with Monitor(dense_model(), dense_task(), run, signals=signals, continues=True) as monitor:
            monitor.measure(step, weights(step))
        cautions = " ".join(findings(run)["cautions"])
        return curve(run, metric="scale"), "before a change to table.txt" in cautions

    assert watch(0, 1) == ({0: 1}, False)
    assert watch(1, 1) == ({0: 1, 1: 1}, False)
    with pytest.warns(UserWarning, match="before a change to table.txt"):
        assert watch(2, 2) == ({0: 1, 1: 1, 2: 2}, True)
        assert watch(3, 2) == ({0: 1, 1: 1, 2: 2, 3: 2}, True)
    with pytest.warns(UserWarning, match="measured at 4 more steps"):
        assert watch(4, 2, version="2") == ({4: 2}, False)


@pytest.mark.parametrize(
    ("odd", "saved", "shown", "caution"),
    [
        (None, [0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5], "before an upgrade"),
        (1, [0, 1, 2, 3, 4], [0, 1, 2, 3, 4], "at 1 more steps"),
        (1, [6], [6], "at 6 more steps"),
    ],
)
def test_after_an_upgrade_every_step_tells_an_edit_from_another_fingerprint(
    tmp_path, monkeypatch, odd, saved, shown, caution
):
    """Step 5 is live, and step 1 is neither the first, the middle nor the last."""
    library = {"odd": None}

    def marked(model, variables, batch, context, key):
        return {"odd": float(variables["params"]["head"][0, 0] == library["odd"])}

    def at(step):
        return jax.tree.map(lambda w: 0 * w + step, weights(0))

    signals = [Signal("marked", marked, jit=False)]
    with Monitor(dense_model(), dense_task(), tmp_path, signals=signals) as monitor:
        for step in range(6):
            monitor.measure(step, at(step))
    library |= {"odd": odd, "a new field": 0}
    monkeypatch.setattr("trace_analysis.replay.provenance.library_versions", lambda: "later")
    with pytest.warns(UserWarning, match=caution):
        trajectory = Trajectory(saved, at)
        analyse(dense_model(), dense_task(), trajectory, tmp_path, signals=signals, continues=True)
    assert curve(tmp_path, metric="odd") == {step: step == odd for step in shown}


@pytest.mark.parametrize("which", ["start", "previous"])
def test_a_signal_that_reads_earlier_checkpoints_is_checked_with_them(tmp_path, which):
    table, run = tmp_path / "table.txt", tmp_path / "run"

    def moved(model, variables, batch, context, key):
        earlier = variables["earlier"]
        if (then := getattr(earlier, which)) is None or not earlier.gaps:
            return {"moved": 0.0}
        change = (variables["params"]["head"] - then["head"])[0, 0]
        return {"moved": np.loadtxt(table) * change / earlier.gaps[0]}

    signals = [Signal("moved", moved, jit=False, needs_earlier={"moved": which})]
    steps = Trajectory([0, 2, 4, 6, 8], lambda s: jax.tree.map(lambda w: 0 * w + s, weights(0)))
    written = []
    for text, scale in (("1", 1), ("1  # a comment", 1), ("3", 3)):
        table.write_text(text)
        replay(dense_model(), run, signals, steps)
        assert curve(run, metric="moved")[8] == scale * {"start": 4, "previous": 1}[which]
        written.append(stamp(run / "results" / "moved"))
    assert written[0] == written[1] != written[2]


def hidden_scale():
    name = "USERS" + "_scale".upper()
    return float(os.environ[name])


def scaled_level(model, variables, batch, context, key):
    return {"x": variables["params"]["head"][0, 0] * hidden_scale()}


def test_a_change_that_nothing_records_is_found_and_going_back_finds_the_old(tmp_path, monkeypatch):
    for scale, stored in ((1, 4), (2, 8), (3, 12), (2, 12), (1, 12)):
        monkeypatch.setenv("USERS_SCALE", str(scale))
        replay(dense_model(), tmp_path, [scaled_level], levels(range(4)))
        assert curve(tmp_path, metric="x") == {step: step * scale for step in range(4)}
        assert count_of(tmp_path, "scaled_level") == stored


@pytest.mark.filterwarnings("ignore:.*more steps")
def test_once_a_change_is_seen_results_that_cannot_be_checked_stay_out(tmp_path, monkeypatch):
    for scale, steps in ((1, [1, 2]), (2, [2, 3]), (3, [3, 4])):
        monkeypatch.setenv("USERS_SCALE", str(scale))
        replay(dense_model(), tmp_path, [scaled_level], levels(steps))
        assert curve(tmp_path, metric="x") == {step: step * scale for step in steps}


def test_a_file_added_to_a_folder_that_prepare_lists_is_noticed(tmp_path):
    def listed(study, settings):
        return np.float32(len(list(tmp_path.glob("*.txt")))), None

    signals = [Signal("files", lambda model, v, batch, *_: {"files": batch}, prepare=listed)]
    for count in (1, 2):
        (tmp_path / f"{count}.txt").touch()
        replay(dense_model(), tmp_path / "run", signals, levels(range(2 * count)))
        assert curve(tmp_path / "run", metric="files") == dict.fromkeys(range(2 * count), count)


@pytest.mark.parametrize("dims", [(), ("unit",)])
def test_another_error_or_flag_is_another_result(tmp_path, monkeypatch, dims):
    def doubted(model, variables, batch, context, key):
        one, scale = np.ones((1,) * len(dims)), hidden_scale()
        reading = Reading("x", one, abs(scale) * one, flags={"doubt": scale < 0}, dims=dims)
        return [reading, Reading("other", 1.0)]

    for scale, stored in ((1, 2), (1, 2), (2, 4), (-2, 6)):
        monkeypatch.setenv("USERS_SCALE", str(scale))
        replay(dense_model(), tmp_path, [Signal("doubted", doubted, jit=False)])
        assert count_of(tmp_path, "doubted") == stored


def test_a_value_that_never_repeats_is_no_sign_of_a_change(tmp_path, monkeypatch):
    def noisy(model, variables, batch, context, key):
        return {"noise": np.random.default_rng().normal(), "scale": hidden_scale()}

    for scale, stored in ((1, 2), (1, 2), (2, 4)):
        monkeypatch.setenv("USERS_SCALE", str(scale))
        replay(dense_model(), tmp_path, [noisy])
        assert count_of(tmp_path, "noisy") == stored


def test_values_from_while_a_variable_was_changed_do_not_pass_for_the_first_ones(tmp_path):
    state = {"scale": 1.0}

    def scaled(model, variables, batch, context, key):
        return {"scale": state["scale"]}

    for steps in (range(4), range(4, 7)):
        with Monitor(dense_model(), dense_task(), tmp_path, signals=[scaled], continues=True) as m:
            for step in steps:
                state["scale"] = 2.0 if step == 1 else 1.0
                m.measure(step, weights(step))
    assert list(curve(tmp_path, metric="scale").values()) == [1, 2, 1, 1, 1, 1, 1]
    replay(dense_model(), tmp_path, [scaled], Trajectory(range(7), weights))
    assert curve(tmp_path, metric="scale") == dict.fromkeys(range(7), 1)


def distances(model, variables, batch, context, key):
    earlier, head = variables["earlier"], variables["params"]["head"]
    for name, then in (("d", earlier.start), ("d_last", earlier.previous)):
        yield Reading(name, (head - then["head"])[0, 0] if then else np.nan)


def test_a_metric_reads_the_checkpoint_of_the_longest_name_that_it_begins_with(tmp_path):
    reads = {"d": "start", "d_last": "previous"}
    signals = [Signal("mine", distances, jit=False, needs_earlier=reads)]
    for steps in ([0, 4, 8], [4, 6, 8], [4, 6, 8]):
        replay(dense_model(), tmp_path, signals, levels(steps))
    assert (curve(tmp_path, metric="d")[8], curve(tmp_path, metric="d_last")[8]) == (8, 2)


def test_a_name_in_needs_earlier_that_begins_no_metric_is_refused(tmp_path):
    signals = [Signal("mine", distances, jit=False, needs_earlier={"drift": "start"})]
    with pytest.raises(TraceError, match=r"needs_earlier.*'drift'.*d, d_last"):
        replay(dense_model(), tmp_path, signals)


ORDER = "TRACE_JAX_TEST_ORDER"  # no fingerprint sees it, as none sees the processor


@pytest.mark.parametrize("scale", [1, 1e4])
def test_a_value_that_is_all_rounding_is_no_sign_of_a_change(tmp_path, monkeypatch, scale):
    def centred(model, variables, batch, context, key):
        x = np.float32(scale) * np.sin(np.outer(variables["params"]["layer_0"], np.float32([1, 2])))
        x = (x - x.mean()).ravel()[:: int(os.environ[ORDER])]
        return {"sum": np.cumsum(x)[-1], "spread": x.std()}

    signal = Signal("centred", centred, jit=False)
    monkeypatch.setenv(ORDER, "1")
    replay(dense_model(), tmp_path, [signal], Trajectory([0, 1, 2, 3], weights))
    monkeypatch.setenv(ORDER, "-1")
    replay(dense_model(), tmp_path, [signal], Trajectory([1, 2, 3], weights))
    assert list(curve(tmp_path, metric="spread")) == [0, 1, 2, 3]


def test_an_older_solvers_results_outlast_other_hidden_states(tmp_path):
    replay(dense_model(hidden=[]), tmp_path, ["curvature"])
    for log in (tmp_path / "results" / "curvature").glob("*.jsonl"):
        results = [json.loads(line) | {"version": 1} for line in log.read_text().splitlines()]
        for row in (row for result in results for row in result["rows"] if row[0] == "products"):
            row[4] -= 5
        log.write_text("".join(json.dumps(result) + "\n" for result in results))
    replay(dense_model(), tmp_path, ["curvature"], Trajectory([10], weights))
    assert list(curve(tmp_path, metric="score", split="train")) == [0, 10]
