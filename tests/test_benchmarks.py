"""The driver of the benchmarks, on contenders that do no real work."""

import sys

import pytest

from benchmarks import table
from benchmarks.cases import Case
from benchmarks.measure import measure, with_inputs
from helpers import ROOT

_CONTENDERS = """
import subprocess, sys
from benchmarks.inputs import Done

def write(folder):
    with (folder.parent / "made").open("a") as file:
        file.write("once")
    (folder / "answer").write_text("200")

def ours(folder):
    seconds = iter([50, 4, 8, 6])  # the first call compiles
    return lambda: Done([float((folder / "answer").read_text()), 1], next(seconds))

def wrong(folder):
    return lambda: Done([200, 5], 18)

def undefined(folder):
    return lambda: [200, float("nan")]

def command(folder):
    def work():
        subprocess.run([sys.executable, "-c", "print('no reply'); x = b'x' * 2**28"], check=True)
        return Done(note="a note")
    return work

def broken(folder):
    raise MemoryError
"""


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Workers find `benchmarks.made_up` beside the real modules."""
    (package := tmp_path / "benchmarks").mkdir()
    (package / "__init__.py").write_text(f"__path__.append({str(ROOT / 'benchmarks')!r})")
    (package / "made_up.py").write_text(_CONTENDERS)
    monkeypatch.chdir(tmp_path)
    names = ("ours", "wrong", "undefined", "command", "broken")
    contenders = {name: f"made_up:{name}" for name in names}
    return Case("Sums", contenders, tolerance=0.01, rounds=3, per_call=2, inputs="made_up:write")


def test_the_table_has_each_contenders_time_memory_and_gap(case, tmp_path):
    pythons = dict.fromkeys(("ours", "wrong", "undefined", "command"), sys.executable)
    found = measure(with_inputs(case, tmp_path), pythons)
    ours, wrong, _, command = table.rows(case, found)
    assert ours[:4] == ["Sums", "ours", "3.0 s", ""]
    assert (wrong[2], wrong[3], wrong[6], command[6]) == ("9.0 s", "3.0", "2% from ours", "a note")
    assert found["ours"].megabytes < 256 < found["command"].megabytes
    assert table.disagreeing(case, found) == ["wrong", "undefined"]
    assert table.disagreeing(case._replace(inexact=("wrong",)), found) == ["undefined"]


def test_inputs_are_made_once_and_a_contender_that_fails_is_named(case, tmp_path):
    with_inputs(case, tmp_path)
    with pytest.raises(SystemExit, match="made_up:broken failed"):
        measure(with_inputs(case, tmp_path), {"broken": sys.executable})
    assert (tmp_path / "made").read_text() == "once"
