import subprocess
import sys
import time

import matplotlib as mpl
import numpy as np
import pytest

from trace_analysis.report import drawing, paper
from trace_analysis.report.document import Chart, Line, Panel, Picture, Timeline
from trace_analysis.store.export import Outputs
from trace_analysis.store.results import Series
from trace_jax import TraceError


def picture(name):
    steps = np.arange(5)
    line = Line("loss", Series(steps, steps / len(name), 0.1 * np.ones(5), {}))
    return Picture(name, Chart([Panel(name, "$y", [line], Timeline("step", 1, steps))]), name=name)


PICTURES = [picture("a"), picture("bb"), picture("ccc")]


@pytest.fixture
def with_a_helper(monkeypatch):
    monkeypatch.setattr(drawing, "PANELS_FOR_A_HELPER", 1)
    monkeypatch.setattr(drawing, "cores", lambda: 2)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("figures/*.p*")}


def test_a_helper_draws_the_same_bytes(tmp_path, request, monkeypatch):
    with drawing.drawn_meanwhile(PICTURES, Outputs(tmp_path / "alone")):
        assert not files_in(tmp_path / "alone")
    request.getfixturevalue("with_a_helper")
    (tmp_path / "matplotlib.py").write_text("raise SystemExit('a file of the user was imported')")
    monkeypatch.chdir(tmp_path)
    deadline = time.monotonic() + 100
    with drawing.drawn_meanwhile(PICTURES, Outputs(tmp_path / "helped")):
        while len(files_in(tmp_path / "helped")) < 6:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert files_in(tmp_path / "helped") == files_in(tmp_path / "alone")


@pytest.mark.usefixtures("with_a_helper")
def test_a_style_set_in_this_process_holds_for_every_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_COMMAND", [sys.executable, "-c", "raise SystemExit(5)"])
    with (
        mpl.rc_context({"axes.facecolor": "red"}),
        drawing.drawn_meanwhile(PICTURES, Outputs(tmp_path)),
    ):
        time.sleep(0.5)
    assert len(files_in(tmp_path)) == 6


@pytest.mark.usefixtures("with_a_helper")
def test_a_helper_that_dies_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_COMMAND", [sys.executable, "-c", "raise SystemExit(5)"])
    with (
        pytest.raises(TraceError, match="ended with status 5"),
        drawing.drawn_meanwhile(PICTURES, Outputs(tmp_path)),
    ):
        time.sleep(0.5)


def test_a_helper_ends_quietly_when_its_parent_has_gone():
    ended = subprocess.run(drawing._COMMAND, input=b"\x80\x04", capture_output=True, timeout=100)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


def drawn_by_a_helper(folder):
    deadline = time.monotonic() + 60
    with drawing.drawn_meanwhile(PICTURES, Outputs(folder)):
        while len(files_in(folder)) < 6:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    return files_in(folder)


@pytest.fixture
def drawn_alone(tmp_path):
    for one in PICTURES:
        paper.save(one, Outputs(tmp_path / "alone"))
    return files_in(tmp_path / "alone")


@pytest.mark.usefixtures("with_a_helper")
def test_a_helper_may_print_as_it_starts(tmp_path, monkeypatch, drawn_alone):
    (tmp_path / "sitecustomize.py").write_text("print('site: modules loaded', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    assert drawn_by_a_helper(tmp_path / "helped") == drawn_alone


@pytest.mark.usefixtures("with_a_helper")
def test_a_helper_has_the_style_that_this_process_began_with(tmp_path, monkeypatch, drawn_alone):
    (tmp_path / "matplotlibrc").write_text("axes.facecolor: red")
    monkeypatch.chdir(tmp_path)
    assert drawn_by_a_helper(tmp_path / "helped") == drawn_alone
