import dataclasses

import numpy as np
import optax
import pytest

from helpers import TINY, curve, dense_model, dense_task, findings
from trace_analysis.signals import registry
from trace_analysis.signals.built_in import performance
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_experiments import sweep
from trace_jax import TraceError
from trace_jax.checkpoints.read import stamp

pytestmark = pytest.mark.usefixtures("undrawn")
NET = """
import helpers, parts, trace_jax

task = helpers.dense_task

def model(task):
    return trace_jax.from_function(
        lambda p, x: parts.activation(x @ p["layer_0"]) @ p["head"], helpers.two_layer_init
    )
"""


def test_shards_share_a_grid_and_a_failure_is_raised_last(tmp_path):
    rates = {"slow": optax.sgd(0.1), "wild": optax.sgd(float("inf")), "fast": optax.sgd(1.0)}

    def call(names, **options):
        grid = {"optimiser": {name: rates[name] for name in names}}
        how = {"seeds": [0, 1], "steps": 4, "signals": ["performance"], "together": 2}
        return sweep(dense_model(), dense_task(), tmp_path, grid=grid, **how, **options)

    assert call(["slow", "fast"], shard=(0, 2)) is None
    with pytest.raises(TraceError, match=r"optimiser=wild-seed. failed.*finite"):
        call(rates)
    groups = {name: group["runs"] for name, group in findings(tmp_path)["groups"].items()}
    assert groups == {"optimiser slow": 2, "optimiser fast": 2}
    page = (tmp_path / "report.html").read_text()
    assert "optimiser=wild-seed0 diverged, and is left out" in page
    assert curve(tmp_path / "optimiser=fast-seed0")[4] < curve(tmp_path / "optimiser=slow-seed0")[4]
    with pytest.raises(TraceError, match="Did you mean 'batch_size'"):
        call(["slow"], batchsize=4)


def test_a_finished_run_is_measured_again_by_a_corrected_signal(tmp_path, monkeypatch):
    def call():
        sweep(dense_model(), dense_task(), tmp_path, seeds=[0], steps=2, signals=["performance"])
        return StoredRun(RunFolder(tmp_path / "seed0")).index.signals["performance"].version

    def corrected(task, made=performance.performance):
        return dataclasses.replace(made(task), version="9")

    assert call() != "9"
    monkeypatch.setitem(registry._MAKERS, "performance", corrected)
    assert call() == "9"


def test_files_of_one_name_are_each_their_own_with_what_they_import(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for version, activation in (("v1", "tanh"), ("v2", "cos")):
        (tmp_path / version).mkdir()
        (tmp_path / version / "net.py").write_text(NET)
        (tmp_path / version / "parts.py").write_text(
            f"from jax.numpy import {activation} as activation"
        )
    grid = "--grid=model=v1/net.py:model,v2/net.py:model"
    assert (
        cli(
            "sweep", grid, "--task=v1/net.py:task", "--steps=1", "--signals=performance", "--out=s"
        )[0]
        == 0
    )
    first, second = (curve(run) for run in sorted(tmp_path.glob("s/*seed0")))
    assert first != second
    assert list(findings(tmp_path / "s")["groups"]) == [
        "model v1/net.py:model",
        "model v2/net.py:model",
    ]


def test_an_edited_corpus_is_refused_and_an_edited_signal_measured_again(cli, tmp_path):
    corpus, own, run = tmp_path / "corpus.txt", tmp_path / "own.py", tmp_path / "sweep" / "seed0"
    corpus.write_text("".join(f"a b w{n % 7} w{n}\n" for n in range(40)))
    command = ["sweep", *TINY, "--objective=next_token", f"--corpus={corpus}", "--steps=1"]
    command += [f"--signals={own}:constant", f"--out={run.parent}"]
    for number in (1.0, 2.0):
        own.write_text(
            f"def constant(model, variables, batch, context, key): return {{'c': {number}}}"
        )
        assert cli(*command)[0] == 0
        assert curve(run, metric="c") == {0: number, 1: number}
    before = stamp(run)
    corpus.write_text(corpus.read_text() + "".join(f"b a w{n}\n" for n in range(10)))
    status, _, message = cli(*command)
    assert (status, "train has 32 examples there and 40 here" in message) == (2, True)
    assert stamp(run) == before


def test_finished_runs_follow_a_file_that_a_signal_reads(tmp_path):
    table, out = str(tmp_path / "table.txt"), tmp_path / "sweep"

    def looked_up(model, variables, batch, context, key):
        return {"scale": np.loadtxt(table)}

    def call(scale, seeds, **options):
        np.savetxt(table, [scale])
        how = {"seeds": seeds, "steps": 1, "signals": [looked_up], "together": 1}
        return sweep(dense_model(), dense_task(), out, **how, **options)

    call(1, [0])
    call(2, [0, 1])
    assert [curve(run, metric="scale") for run in out.glob("seed*")] == [{0: 2, 1: 2}] * 2
    assert call(3, [0, 1], shard=(0, 2)) is None
    before = stamp(out / "seed0")
    assert call(3, [0, 1], shard=(1, 2)) == call(3, [0, 1]) == out / "report.html"
    assert stamp(out / "seed0") == before
