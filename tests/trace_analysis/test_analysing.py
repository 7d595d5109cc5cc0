import shutil

import numpy as np
import pytest

import trace_jax
from helpers import BATCH, KEY, Network, X, linen
from trace_analysis import Monitor, Plot, Signal, analyse
from trace_data import DataError, Split, Task
from trace_experiments.spec import Schedule
from trace_jax import TraceError


def test_ordinary_mistakes_are_named(tmp_path, unrendered):
    split = Split(X, BATCH.targets)
    task, model = Task({"train": split, "val": split}), linen()
    trajectory = trace_jax.Trajectory([0], lambda _: model.init(KEY))

    def replay(signal):
        return analyse(model, task, trajectory, tmp_path, signals=[signal])

    def norm(model, variables, batch, context, key):
        return {"norm": np.linalg.norm(variables["params"]["inner"]["kernel"])}

    for mistake, remedy in [
        (lambda: analyse(task, model, trajectory, tmp_path), "task second"),
        (lambda: Monitor(Network(), task, tmp_path), "from_linen"),
        (lambda: trace_jax.open_checkpoints(tmp_path, like={"inner": X}), "key 'params'"),
        (lambda: linen(hidden="inner"), "as a list"),
        (lambda: Task({"train": (X, X), "val": (X, X)}), "trace_data.Split"),
        (lambda: Signal(norm, "norm"), "name first"),
        (lambda: Signal("norm", norm, settings=Schedule), "an instance"),
        (lambda: replay(Signal("norm", norm, prepare=lambda s, _: s.batch("val", 4))), "a pair"),
        (lambda: replay(Signal("norm", norm, prepare=lambda s, _: s.batch("vall", 4))), "'val'"),
        (lambda: replay(norm), "jit=False"),
    ]:
        with pytest.raises((TraceError, DataError), match=remedy):
            mistake()
    report = replay(Signal("size", norm, jit=False, plots=[Plot("Size", ["nrom"])]))
    assert "Mend the Plot" in report.read_text()
    shutil.rmtree(tmp_path / "results" / "size")
    assert "Size" not in replay(Signal("other", norm, jit=False)).read_text()
