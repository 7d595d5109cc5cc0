"""Folders that release 007566f wrote open whole, and only what was corrected is measured again."""

import json
import runpy
import shutil
import tarfile

import numpy as np
import pytest

import trace_analysis
import trace_jax
from helpers import ROOT, curve, findings, read_rows

pytestmark = pytest.mark.usefixtures("undrawn")
FIXTURES = ROOT / "tests" / "fixtures" / "format-2"
USERS = runpy.run_path(str(FIXTURES / "users_code.py"))
RUNS = ["live", "from_trainer", "monitored", "sweep/seed0", "sweep/seed1"]
# Written out, so that a key which drifts cannot pass for a correction.
CORRECTED = {"performance", "events", "weights", "probes", "paper_probes", "density", "sharpness"}
CORRECTED |= {"curvature", "curvature_detail"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-2")
    with tarfile.open(FIXTURES / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def here(released, tmp_path):
    """A copy, as on another machine, without what a report makes."""
    folder = shutil.copytree(released, tmp_path / "copy")
    for run in RUNS:
        (folder / run / "metrics.csv").unlink()
        (folder / run / "findings.json").unlink()
    return folder


def results(folder):
    """The signal and step of each result that is stored in it or its forks, by its log."""
    return {
        log.relative_to(folder): [json.loads(line)["step"] for line in log.read_text().splitlines()]
        for log in folder.rglob("results/*/*.jsonl")
    }


def measured_since(original, run):
    old, new, steps = results(original), results(run), {}
    assert old and all(new[log] == old[log] for log in old)
    for log in new.keys() - old.keys():
        assert log.parts[0] == "results", f"a fork was trained or measured again: {log}"
        steps[log.parent.name] = sorted([*steps.get(log.parent.name, ()), *new[log]])
    return steps


def by_series(folder):
    names = ("step", "signal", "metric", "split", "layer", "label")
    return {tuple(row[name] for name in names): row for row in read_rows(folder)}


def assert_nothing_lost(original, run):
    """What is measured again may round differently, as may what a solver says of its own work."""
    new = by_series(run)
    for series, old in by_series(original).items():
        reach = 1e-4
        if old["metric"].startswith(("trace", "gradient_in")):  # from eigenvectors found to 1%
            reach = max(reach, 0.1 * float(new[series]["stderr"] or 0))
        kept = pytest.approx(float(old["value"]), rel=5e-3, abs=reach, nan_ok=True)
        # Sharpness now leaves out the weights that had no gradient.
        may_move = old["signal"] == "sharpness" or old["metric"] in ("residual", "products")
        assert float(new[series]["value"]) == kept or may_move, series


def assert_same_arrays(original, run, signal, metric):
    old, new = (trace_analysis.open_run(x).array(signal, metric) for x in (original, run))
    np.testing.assert_array_equal(new.sel(step=old.step).values, old.values)


def forks_of(folder):
    found = findings(folder)
    (test,) = found["fork_tests"]
    delays = [(e["layer"], e["delay"]) for x in (found["plasticity"], test) for e in x["effects"]]
    assert len(delays) == 3
    return found["stages"], delays


@pytest.mark.parametrize("name", RUNS)
def test_a_report_has_every_row(cli, released, here, name):
    assert cli("report", here / name)[0] == 0
    assert read_rows(here / name) == read_rows(released / name)
    assert findings(here / name)["stages"] == findings(released / name)["stages"]
    assert measured_since(released / name, here / name) == {}


def test_a_run_with_live_results_arrays_and_forks_goes_on(cli, released, here):
    old, run, saved = released / "live", here / "live", [0, 10, 20, 30]
    assert cli("report", run)[0] == 0
    assert any("At 4 of its steps, paper_probes was stored" in x for x in findings(run)["cautions"])
    assert [cli(command, run)[0] for command in ("replay", "report")] == [0, 0]
    assert not any("paper_probes was stored" in x for x in findings(run)["cautions"])
    errors = [{row["stderr"] for row in read_rows(x, metric="pos/confidence")} for x in (old, run)]
    assert "" not in errors[0] and errors[1] == {""}
    signals = {row["signal"] for row in read_rows(old)}
    assert len(signals) == 16
    assert measured_since(old, run) == dict.fromkeys(signals & CORRECTED, saved)
    assert_nothing_lost(old, run)
    assert forks_of(run) == forks_of(old)
    assert list(curve(run)) == list(range(0, 31, 2))

    assert cli("freeze", run, "--at=4", "--frozen=head", "--replicates=2")[0] == 0
    assert measured_since(old, run) == dict.fromkeys(signals & CORRECTED, saved)
    assert cli("run", "--steps=40", "--signals=performance,tokens", f"--out={run}")[0] == 0
    assert list(curve(run)) == list(range(0, 41, 2))
    assert_nothing_lost(old, run)
    assert forks_of(run) == forks_of(old)
    for array in (("tokens", "loss"), ("heads", "attention")):
        assert_same_arrays(old, run, *array)


def test_a_run_of_a_trainer_that_has_deleted_checkpoints_and_moved_goes_on(cli, released, here):
    old, run = released / "from_trainer", here / "from_trainer"
    assert cli("replay", run, f"--checkpoints={here}/trainer")[0] == 0
    signals = {row["signal"] for row in read_rows(old)}
    # Its pad token is its end token, so its curvature left out an embedding that was trained.
    again = {*signals & CORRECTED, "curvature"}
    assert measured_since(old, run) == {signal: [6, 8] for signal in again}
    assert_nothing_lost(old, run)
    # It needs the first checkpoint, so it could not have been measured again.
    assert curve(run, metric="distance") == curve(old, metric="distance")

    given = f"--checkpoints={here}/later", f"--corpus={here}/text.jsonl", f"--out={run}"
    assert cli("run", *given, "--signals=performance,weights")[0] == 0
    assert list(curve(run)) == [2, 4, 6, 8, 10, 12]
    assert_nothing_lost(old, run)


def test_a_trainers_later_steps_are_joined_on_the_users_word(cli, released, here):
    """That release kept nothing of the Trainer's log."""
    run, flags = here / "from_trainer", (f"--checkpoints={here}/later", "--signals=performance")
    status, _, said = cli("replay", run, *flags)
    assert (status, "--continues" in said) == (2, True)
    assert cli("replay", run, *flags, "--continues")[0] == 0
    assert list(curve(run)) == [2, 4, 6, 8, 10, 12]


def test_steps_that_it_set_aside_come_back(cli, released, here):
    run = here / "from_trainer"
    # What that release wrote when it met the later steps in another place.
    event = {"kind": "set_aside", "steps": [2, 4, 6, 8], "order": 2**52}
    (run / "results" / "journal-0000000000000000.jsonl").write_text(json.dumps(event) + "\n")
    flags = f"--checkpoints={here}/later", "--signals=performance"
    assert (cli("replay", run, *flags)[0], list(curve(run))) == (0, [10, 12])
    assert cli("replay", run, *flags, "--continues")[0] == 0
    assert list(curve(run)) == [2, 4, 6, 8, 10, 12]
    assert_nothing_lost(released / "from_trainer", run)


@pytest.mark.filterwarnings("ignore:.*earlier release")
def test_a_users_signals_and_monitor_go_on(released, here):
    old, run, task = released / "monitored", here / "monitored", USERS["task"]()
    model, signals = USERS["model"](task), USERS["SIGNALS"]
    saved = trace_jax.Trajectory([15, 20], USERS["weights"])
    trace_analysis.analyse(model, task, saved, run, signals=signals)
    ours = {row["signal"] for row in read_rows(old)} & CORRECTED
    assert measured_since(old, run) == {signal: [15, 20] for signal in ours}
    with trace_analysis.Monitor(model, task, run, signals=signals) as monitor:
        for step in (20, 25):
            monitor.measure(step, USERS["weights"](step))
    assert list(curve(run, signal="weight_norm")) == list(curve(run)) == [0, 5, 10, 15, 20, 25]
    assert_nothing_lost(old, run)
    # The monitor measured step 20 again, on a processor that may round otherwise.
    before, after = (trace_analysis.open_run(x).array("unit_means", "mean") for x in (old, run))
    np.testing.assert_array_equal(after[:4], before[:4])
    np.testing.assert_allclose(after[4], before[4], rtol=1e-5)


def test_a_sweep_takes_another_seed(cli, released, here):
    request = json.loads((here / "sweep" / "seed0" / "sweep.json").read_text())
    flags = [f"--{name}={value}" for name, value in request["changes"].items() if name != "seed"]
    flags += ["--preset=quick", "--signals=performance,dimension", f"--out={here}/sweep"]
    assert cli("sweep", *flags, "--seeds=0,1,2")[0] == 0
    assert [group["runs"] for group in findings(here / "sweep")["groups"].values()] == [3]
    for name in RUNS[-2:]:
        assert measured_since(released / name, here / name) == {"performance": [0, 10, 20, 30]}
        assert_nothing_lost(released / name, here / name)
