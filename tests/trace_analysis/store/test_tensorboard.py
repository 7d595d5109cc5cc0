from tensorboardX.record_writer import RecordWriter

from helpers import dense_model, dense_task, weights
from trace_analysis import analyse, write_tensorboard
from trace_analysis.store.export import _events
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_jax import Trajectory


def events_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*tfevents*")}


def test_no_event_is_lost_and_a_run_that_has_grown_is_not_doubled(tmp_path, undrawn):
    def export(name, steps):
        saved = Trajectory(steps, weights)
        analyse(dense_model(), dense_task(), saved, tmp_path / name, signals=["weights"])
        write_tensorboard(tmp_path / name, board)

    (board := tmp_path / "board").mkdir()
    (board / "events.out.tfevents.1700000000.host").write_bytes(b"a training's own")
    export("one", [0, 1])
    export("one", [0, 1, 2])
    before = events_in(board)
    assert sorted(content.count(b"weights/norm\x15") for content in before.values()) == [0, 3]
    export("another", [5])
    export("another", [5, 6])
    after = events_in(board)
    assert before.items() < after.items()
    (added,) = after.keys() - before.keys()
    assert (added.parent.name, after[added].count(b"weights/norm\x15")) == ("export-2", 2)


def test_the_events_are_framed_as_tensorboardx_frames_them(tmp_path, undrawn):
    run, saved = tmp_path / "run", Trajectory([0, 1], weights)
    analyse(dense_model(), dense_task(), saved, run, signals=["weights"])
    writer = RecordWriter(str(tmp_path / "theirs"))
    for event in _events(StoredRun(RunFolder(run)).rows()):
        writer.write(event)
    writer.close()
    (ours,) = write_tensorboard(run, tmp_path / "board").iterdir()
    assert ours.read_bytes() == (tmp_path / "theirs").read_bytes()
