"""Folders of format 3 open whole, and nothing in them is measured or trained again."""

import shutil
import tarfile

import pytest

from helpers import ROOT, curve, findings, read_rows

pytestmark = pytest.mark.usefixtures("undrawn")
FIXTURES = ROOT / "tests" / "fixtures"


def unpacked(version, folder):
    with tarfile.open(FIXTURES / f"format-{version}" / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked(3, tmp_path_factory.mktemp("format-3"))


def copied(released, name, folder):
    """As on another machine, without what a report makes."""
    made = shutil.ignore_patterns("metrics.csv", "findings.json")
    return shutil.copytree(released / name, folder / name, ignore=made)


def stored(run):
    """The files of results, scores and forks."""
    files = (*run.rglob("results/*/*.jsonl"), *run.glob("explained/**/*.np[yz]"))
    return {path.relative_to(run): path.read_bytes() for path in files}


def answers(run):
    found = findings(run)
    verdicts = [(x["confirmation"] or {}).get("verdict") for x in found["explained"]]
    forks = [(x["skill"], round(x["change"]["mean"], 6)) for x in found["fork_outcomes"]]
    fates = [(x["name"], x["fates"]) for x in found["skills"]]
    return found["parts"], found["examples"], verdicts, forks, fates


@pytest.mark.parametrize("name", ["live", "explained", "from_trainer", "logs"])
def test_a_report_has_every_row_and_every_answer(cli, released, tmp_path, name):
    run = copied(released, name, tmp_path)
    assert cli("report", run)[0] == 0
    assert read_rows(run) == read_rows(released / name) != []
    assert answers(run) == answers(released / name)


def test_every_signals_results_are_found_again(cli, released, tmp_path):
    run = copied(released, "live", tmp_path)
    assert cli("replay", run)[0] == 0
    assert len({row["signal"] for row in read_rows(run)}) == 17
    assert stored(run) == stored(released / "live")


def test_an_explained_run_keeps_its_scores_and_forks_and_goes_on(cli, released, tmp_path):
    old, run = released / "explained", copied(released, "explained", tmp_path)
    assert all(answers(old)) and answers(old)[2] == ["confirmed"]
    assert cli("explain", run, "--skill=sounds", "--data=train", "--between=0,240")[0] == 0
    assert (stored(run), answers(run)) == (stored(old), answers(old))
    assert cli("run", "--steps=300", f"--out={run}")[0] == 0
    assert (list(curve(run)), answers(run)[:3]) == (list(range(0, 301, 60)), answers(old)[:3])


def test_a_trainers_run_finds_its_checkpoints_in_another_place(cli, released, tmp_path):
    run, moved = copied(released, "from_trainer", tmp_path), unpacked(2, tmp_path / "moved")
    assert cli("replay", run, f"--checkpoints={moved}/trainer")[0] == 0
    assert stored(run) == stored(released / "from_trainer")
