"""Folders that the first release wrote lose no row to anything that a later one does to them."""

import runpy
import shutil
import tarfile

import pytest

import trace_analysis
import trace_jax
from helpers import ROOT, findings, read_rows

FIXTURES = ROOT / "tests" / "fixtures"
USERS_CODE = FIXTURES / "format-1" / "users_code.py"
MODEL = f"--model={USERS_CODE}:model"
OWN_SIGNALS = f"--signals=performance,{USERS_CODE}:weight_norm"
USERS = runpy.run_path(str(USERS_CODE))
# For each run that was trained: the flags that name its code, its length, and a greater one.
TRAINED = {
    "run-v1": ([], 30, 40),
    "live": ([], 30, 40),
    "half_trained": ([], 150, 300),
    "alchemy": ([], 12, 18),
    "own_model": ([MODEL, OWN_SIGNALS], 30, 40),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    with tarfile.open(FIXTURES / "format-1" / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    shutil.copytree(FIXTURES / "run-v1", folder / "run-v1")
    return folder


def lost_rows(original, run, **wanted):
    """Of the run and its forks. Values are compared as text, so a recomputed one may count too."""
    tables = [path.parent.relative_to(original) for path in original.rglob("metrics.csv")]
    return [
        row
        for table in tables
        for kept in [read_rows(run / table)]
        for row in read_rows(original / table)
        if row not in kept and all(row[column] in values for column, values in wanted.items())
    ]


def copy_of(original, tmp_path):
    run = shutil.copytree(original, tmp_path / original.name)
    for made in ("metrics.csv", "findings.json"):
        (run / made).unlink()
    return run


def steps_of(run, **wanted):
    return sorted({int(row["step"]) for row in read_rows(run, **wanted)})


@pytest.mark.parametrize("name", [*TRAINED, "analysed", "monitored"])
def test_a_report_has_the_same_rows_and_findings(cli, released, tmp_path, name):
    run = copy_of(released / name, tmp_path)
    assert cli("report", run)[0] == 0
    assert read_rows(run) == read_rows(released / name)
    assert findings(run).items() >= findings(released / name).items()


@pytest.mark.parametrize("name", TRAINED)
def test_every_row_survives_replay_and_further_training(cli, released, tmp_path, name):
    original, (flags, length, longer) = released / name, TRAINED[name]
    run = copy_of(original, tmp_path)
    assert cli("replay", run, *flags)[0] == 0
    assert lost_rows(original, run) == []
    assert cli("run", *flags, f"--steps={longer}", f"--out={run}")[0] == 0
    # Similarity is to the last checkpoint, which is now another.
    unmoved = {row["signal"] for row in read_rows(original)} - {"similarity"}
    assert lost_rows(original, run, signal=unmoved) == []
    assert steps_of(original)[-1] == length
    assert steps_of(run)[-1] == longer
    assert findings(run)["plasticity"] == findings(original)["plasticity"]


@pytest.mark.parametrize("name", ["live", "own_model"])
def test_old_forks_stand_beside_new_ones(cli, released, tmp_path, name):
    run = copy_of(released / name, tmp_path)
    assert cli("freeze", run, *TRAINED[name][0], "--at=10", "--frozen=none")[0] == 0
    old, new = (findings(folder)["plasticity"]["forks"] for folder in (released / name, run))
    assert [fork for fork in new if fork["step"] != 10] == old
    assert len(new) == len(old) + 1
    assert lost_rows(released / name, run) == []


def test_an_analysis_of_a_users_model_goes_on(released, tmp_path, unrendered):
    run, task = copy_of(released / "analysed", tmp_path), USERS["task"]()
    trajectory = trace_jax.Trajectory([0, 10, 20, 30], USERS["weights"])
    signals = ["performance", "dimension", USERS["weight_norm"]]
    trace_analysis.analyse(USERS["model"](task), task, trajectory, run, signals=signals)
    assert lost_rows(released / "analysed", run) == []
    assert steps_of(run, signal="weight_norm") == [0, 10, 20, 30]


@pytest.mark.filterwarnings("ignore:.*same training")
def test_a_monitor_goes_on(released, tmp_path, unrendered):
    run, task = copy_of(released / "monitored", tmp_path), USERS["task"]()
    with trace_analysis.Monitor(USERS["model"](task), task, run, signals=["performance"]) as live:
        live.measure(15, USERS["weights"](15))
    assert lost_rows(released / "monitored", run) == []
    assert steps_of(run, signal="performance") == [0, 5, 10, 15]
