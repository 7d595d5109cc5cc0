import concurrent.futures

import pytest

from helpers import curve, dense_model, dense_task, read_rows, true_loss, weights
from trace_analysis import Monitor, analyse
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal, read_index
from trace_analysis.store.schemas import Manifest
from trace_jax import Trajectory


@pytest.fixture
def folder(tmp_path):
    RunFolder(tmp_path).create(Manifest.new(dense_task(), 1, {}))
    return RunFolder(tmp_path)


def test_writers_lose_nothing_of_each_others_even_with_a_clock_behind(folder, monkeypatch):
    one, other = Journal(folder), Journal(folder)
    one.note_weights(1, "a", "")
    other.note_weights(2, "b", "")
    one.note_stages(["early"])
    monkeypatch.setattr("time.time_ns", lambda: 0)
    Journal(folder).note_stages(["late"])
    assert (read_index(folder).weights, read_index(folder).stages) == ({1: "a", 2: "b"}, ["late"])


def test_a_writer_still_at_an_earlier_training_is_ignored(folder):
    earlier = Journal(folder)
    earlier.note_weights(1, "a", "")
    later = Journal(folder)
    later.set_aside([1])
    later.note_weights(5, "x", "")
    earlier.note_weights(2, "b", "")
    assert read_index(folder).weights == {5: "x"}


def test_a_line_cut_short_loses_only_itself(folder):
    journal = Journal(folder)
    for step in (1, 2):
        journal.note_weights(step, "a", "")
    (path,) = folder.results.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    Journal(folder).note_weights(3, "c", "")
    assert list(read_index(folder).weights) == [1, 3]


def test_a_training_and_several_replays_share_a_folder(tmp_path, undrawn):
    model, task, signals = dense_model(), dense_task(), ["performance", "dimension", "scales"]
    with Monitor(model, task, tmp_path, signals=["performance"]) as monitor:
        for step in range(4):
            monitor.measure(step, weights(step))
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            saved = Trajectory([0, 2], weights)
            replays = [
                pool.submit(analyse, model, task, saved, tmp_path, signals=[s]) for s in signals
            ]
            for step in range(4, 8):
                monitor.measure(step, weights(step))
        assert {replay.result().name for replay in replays} == {"report.html"}
    assert curve(tmp_path) == pytest.approx({s: true_loss(weights(s)) for s in range(8)}, rel=1e-5)
    for signal in signals[1:]:
        assert {row["step"] for row in read_rows(tmp_path, signal=signal)} == {"0", "2"}
