"""Folders that the first release wrote lose no row to anything that a later one does to them."""

import json
import runpy
import shutil
import tarfile
from unittest import mock

import pytest

import trace_analysis
import trace_jax
from helpers import ROOT, findings, read_rows
from trace_analysis.store import corrections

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


def as_kept(row):
    """Where a replay corrects the error, the value is measured again and may round differently."""
    if not corrections.since(row["signal"], 0):
        return row
    value = pytest.approx(float(row["value"]), rel=1e-4, abs=1e-6, nan_ok=True)
    if row["metric"].startswith(("trace", "gradient_in")):  # from eigenvectors that are found to 1%
        reach = 0.05 * float(row["stderr"] or 0)
        value = pytest.approx(float(row["value"]), rel=1e-2, abs=reach, nan_ok=True)
    value = mock.ANY if row["metric"] == "products" else value  # a solver's count of its own work
    note = mock.ANY if row["value"] == "nan" else row["note"]  # the reason may be worded anew
    return row | {"value": value, "stderr": mock.ANY, "note": note}


def with_number(row):
    return row | {"value": float(row["value"])} if corrections.since(row["signal"], 0) else row


def lost_rows(original, run, **wanted):
    """Of the run and its forks. Values are compared as text, so a recomputed one may count too."""
    tables = [path.parent.relative_to(original) for path in original.rglob("metrics.csv")]
    return [
        row
        for table in tables
        for kept in [[with_number(row) for row in read_rows(run / table)]]
        for row in read_rows(original / table)
        if as_kept(row) not in kept
        and all(row[column] in values for column, values in wanted.items())
    ]


def copy_of(original, tmp_path):
    run = shutil.copytree(original, tmp_path / original.name)
    for made in ("metrics.csv", "findings.json"):
        (run / made).unlink()
    return run


def holds(new, old):
    """Whether `new` is `old`, but for keys that were added at any depth."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old


def steps_of(run, **wanted):
    return sorted({int(row["step"]) for row in read_rows(run, **wanted)})


@pytest.mark.parametrize("name", [*TRAINED, "analysed", "monitored"])
def test_a_report_has_the_same_rows_and_findings(cli, released, tmp_path, name):
    run = copy_of(released / name, tmp_path)
    assert cli("report", run)[0] == 0
    assert read_rows(run) == read_rows(released / name)
    # Transitions are estimates, which a corrected method may move.
    old = findings(released / name)
    searched = [{k: v for k, v in one.items() if k != "changes"} for one in old.pop("transitions")]
    new = findings(run)
    new["warnings"] = [text for text in new["warnings"] if "an earlier release" not in text]
    assert holds(new, old)
    assert searched
    assert all(any(holds(new, one) for new in findings(run)["transitions"]) for one in searched)


@pytest.mark.parametrize("name", TRAINED)
def test_every_row_survives_replay_and_further_training(cli, released, tmp_path, name, undrawn):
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
    assert holds(findings(run)["plasticity"], findings(original)["plasticity"])


def test_the_solvers_errors_carry_a_caution_until_a_replay_corrects_them(
    cli, released, tmp_path, undrawn
):
    run, score = copy_of(released / "live", tmp_path), {"signal": "curvature", "metric": "score"}
    cli("report", run)
    assert any("curvature was stored by an earlier" in text for text in findings(run)["cautions"])
    assert [cli(command, run)[0] for command in ("replay", "report")] == [0, 0]
    assert not any(
        "curvature was stored by an earlier" in text for text in findings(run)["cautions"]
    )
    for old, new in zip(
        read_rows(released / "live", **score), read_rows(run, **score), strict=True
    ):
        assert float(new["stderr"]) > float(old["stderr"])


@pytest.mark.parametrize("name", ["live", "own_model"])
def test_old_forks_stand_beside_new_ones(cli, released, tmp_path, name, undrawn):
    run = copy_of(released / name, tmp_path)
    study = "--at=10", "--frozen=none", "--replicates=1"
    assert cli("freeze", run, *TRAINED[name][0], *study)[0] == 0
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
    monitor = trace_analysis.Monitor(USERS["model"](task), task, run, signals=["performance"])
    with monitor, pytest.warns(UserWarning, match="no record of the model or code"):
        monitor.measure(15, USERS["weights"](15))
    assert lost_rows(released / "monitored", run) == []
    assert steps_of(run, signal="performance") == [0, 5, 10, 15]


def test_a_key_that_drifts_loses_rows(cli, released, tmp_path, monkeypatch):
    """So the tests above can fail."""
    monkeypatch.setattr(
        "trace_jax.models.transformer.identifying", lambda config, _: vars(config) | {"new": 0}
    )
    run = copy_of(released / "run-v1", tmp_path)
    assert "measured at 3 more steps" in cli("replay", run)[2]
    assert {"5", "15", "25"} <= {row["step"] for row in lost_rows(released / "run-v1", run)}


def test_another_model_is_told_from_the_one_that_it_stored(cli, released, tmp_path):
    (edited := tmp_path / "edited.py").write_text(
        USERS_CODE.read_text().replace("nn.tanh", "nn.relu")
    )
    run = copy_of(released / "own_model", tmp_path)
    status, _, message = cli("train", f"--model={edited}:model", "--steps=40", f"--out={run}")
    assert (status, "trained with another model" in message) == (2, True)
    assert (
        "another model or loss than was trained" in cli("replay", run, f"--model={edited}:model")[2]
    )
    assert steps_of(run) == [0, 10, 20, 30]
    assert cli("replay", run, MODEL)[0] == 0
    assert lost_rows(released / "own_model", run) == []


def test_a_run_is_a_seed_beside_one_of_today(cli, released, tmp_path, undrawn):
    config = json.loads((released / "run-v1" / "run.json").read_text())["config"]
    flags = [
        f"--{name}={value}" for name, value in (config | {"seed": 1}).items() if name != "epochs"
    ]
    assert cli("run", *flags, "--signals=performance", f"--out={tmp_path / 'new'}")[0] == 0
    trace_analysis.compare([released / "run-v1", tmp_path / "new"], tmp_path / "both")
    assert [group["runs"] for group in findings(tmp_path / "both")["groups"].values()] == [2]
