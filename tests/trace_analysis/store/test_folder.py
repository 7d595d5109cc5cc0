"""The records of forks, as earlier releases wrote them."""

import json
import tarfile

import pytest

from helpers import ROOT
from trace_analysis.store.folder import RunFolder

RUN = {"name": "", "notes": [], "config": {}, "data_hash": "", "versions": {}, "parameters": 1}


@pytest.mark.parametrize(
    ("stored", "intervention"),
    [
        ({"format_version": 2, "fork_step": None, "frozen": "", "frozen_leaves": None}, {}),
        (
            {"format_version": 1, "fork_step": 0, "frozen": "head"},
            {"kind": "freeze", "name": "head", "words": "head frozen", "covers": None},
        ),
        (
            {"format_version": 2, "fork_step": 4, "frozen": "head", "frozen_leaves": ["w"]},
            {"kind": "freeze", "name": "head", "words": "head frozen", "covers": ["w"]},
        ),
        (
            {"format_version": 2, "fork_step": 4, "frozen": "none", "frozen_leaves": []},
            {"kind": "none", "name": "none", "words": "nothing changed", "covers": []},
        ),
    ],
)
def test_a_frozen_part_is_read_as_an_intervention(tmp_path, stored, intervention):
    (tmp_path / "run.json").write_text(text := json.dumps(RUN | stored))
    folder = RunFolder(tmp_path)
    assert folder.manifest().intervention == intervention
    assert (tmp_path / "run.json").read_text() == text
    folder.amend(horizon=9)
    assert folder.manifest().intervention == intervention


def test_a_design_of_format_1_has_the_keys_of_its_forks(tmp_path):
    with tarfile.open(ROOT / "tests" / "fixtures" / "format-1" / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    signals = json.loads((tmp_path / "live/results/index.json").read_text())["signals"]
    assert RunFolder(tmp_path / "live").design().keys == {
        "performance": signals["performance"]["key"]
    }
