"""`trace-jax logs`, and what other commands do with its folder."""

import json
import shutil

import numpy as np
import pytest

import trace_analysis
from helpers import curve, findings, read_rows
from made_up import table, text_of
from trace_analysis.report.words import short_names

pytestmark = pytest.mark.usefixtures("undrawn")


def falling(count, seed=0):
    return (
        2 + 3 / np.arange(1, count + 1) ** 0.5 + np.random.default_rng(seed).normal(0, 0.01, count)
    )


def write_log(folder, **columns):
    """A Trainer's, with an entry at each step from 1."""
    rows = enumerate(
        zip(*map(np.ndarray.tolist, map(np.asarray, columns.values())), strict=True), 1
    )
    history = [dict(zip(columns, row, strict=True), step=step) for step, row in rows]
    folder.mkdir(exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def logs(cli, tmp_path):
    def report(*words):
        status, printed, said = cli("logs", *words, f"--out={tmp_path}/out")
        assert (status, printed) == (0, f"{tmp_path}/out/report.html\n"), said
        return tmp_path / "out"

    return report


def test_a_folder_of_logs_stands_alone_and_grows(logs, cli, tmp_path):
    loss, steps = falling(60), np.arange(1, 61)
    loss[7] = np.nan
    logs(write_log(tmp_path / "a", loss=loss[:40]))
    others = {"grad_norm": falling(60, 1), "learning_rate": 1e-3 / steps, "epoch": steps / 100}
    out = logs(write_log(tmp_path / "a", loss=loss, **others))
    shutil.rmtree(tmp_path / "a")
    (out / "metrics.csv").unlink()
    assert cli("report", out)[0] == 0
    stored = curve(out, signal="log", metric="loss", split="train", label="")
    np.testing.assert_array_equal([list(stored), list(stored.values())], [steps, loss])
    run = trace_analysis.open_run(out)
    np.testing.assert_array_equal(run.array("log", "loss"), loss)
    assert set(run.metrics.metric) == {"loss", *others}
    assert [x["metric"] for x in findings(out)["transitions"]] == ["loss", "grad_norm"]
    assert run.figure("learning-rate").axes[0].get_xscale() == "linear"
    text = text_of(out / "report.html").lower()
    assert [x for x in ("checkpoint", "example", "model", "fork", "signal") if x in text] == []


def test_a_folder_that_holds_anything_else_is_left_as_it_is(logs, cli, tmp_path):
    first, second = (write_log(tmp_path / f"run{n}", loss=falling(12, n)) for n in (0, 1))
    out, theirs = logs(first), tmp_path / "theirs"
    shutil.copytree(out, theirs)
    manifest = json.loads((out / "run.json").read_text())
    (theirs / "run.json").write_text(json.dumps(manifest | {"only_logs": False}))
    refusals = [
        (["logs", second, f"--out={out}"], "holds the log of run0"),
        (["logs", first, f"--out={second}"], "is not empty"),
        (["logs", first, f"--out={theirs}"], "holds a run with a model"),
        (["logs", first, f"--out={out}", "--metrics=los"], "Did you mean 'loss'?"),
        (["run", f"--out={out}"], "holds logs alone"),
        (["replay", out], "holds logs alone"),
        (["explain", out], "holds logs alone"),
        (["fork", out, "--at=1", "--frozen=head"], "holds logs alone"),
        (["report", out, theirs], "holds logs alone"),
    ]
    before = contents(tmp_path)
    for words, cause in refusals:
        status, _, said = cli(*words)
        assert (status, cause in said) == (2, True), said
    assert contents(tmp_path) == before
    moved = write_log(tmp_path / "moved", loss=falling(15, 0))
    assert {row["label"] for row in read_rows(logs(moved, second))} == {"moved", "run1"}


def test_runs_share_a_chart_on_which_one_that_diverged_flattens_no_other(logs, tmp_path):
    sound, broken = falling(50), np.r_[falling(30, 1), 10.0 ** np.arange(1, 16), [np.inf] * 3]
    names = "=<b>sound", "broken"
    runs = [write_log(tmp_path / x, loss=y) for x, y in zip(names, (sound, broken), strict=True)]
    out = logs(*runs)
    ended = [list(row.values())[:3] for row in table(out, "how-each-run-ended")]
    assert ended == [["'=<b>sound", "50", str(sound[-1])], ["broken", "48", "inf"]]
    assert {row["label"] for row in read_rows(out)} == {"'=<b>sound", "broken"}
    assert "<b>sound" not in (out / "report.html").read_text()
    figure = trace_analysis.open_run(out).figure("training-loss")
    low, high = figure.axes[0].get_ylim()
    assert (figure.axes[0].get_yscale(), low < sound.min(), 10 < high < 100) == ("log", True, True)
    assert [x.get_text().strip() for x in figure.legends[0].get_texts()][:2] == list(names)


def test_a_wide_table_draws_some_and_says_which_not(logs, tmp_path):
    columns = {f"task{n}/acc": falling(6, n) / 10 for n in range(30)}
    source = write_log(tmp_path / "wide", **columns, **{"a*b,[c]": falling(6)})
    out = logs(source)
    drawn = {x.get_title() for x in trace_analysis.open_run(out).figure("accuracy").axes}
    left = [name for name in columns if name not in drawn]
    said = f"Not drawn, but in metrics.csv: {', '.join(left[:6])} and 13 more."
    assert (len(drawn), said in text_of(out / "report.html")) == (12, True)
    assert len(findings(out)["transitions"]) == len(table(out, "every-metric")) == 31
    logs(source, "--metrics=task2[89]/*,task0/acc", "--metrics=a*b,[c]")
    searched = [x["metric"] for x in findings(out)["transitions"]]
    assert searched == ["task28/acc", "task29/acc", "task0/acc", "a*b,[c]"]
    assert len(read_rows(out)) == 31 * 6


def test_the_loss_of_reinforcement_learning_has_no_direction(logs, tmp_path):
    out = logs(write_log(tmp_path / "grpo", loss=falling(6), reward=falling(6)))
    better = {row["metric"]: row["better"] for row in table(out, "every-metric")}
    assert better == {"loss": "not known", "reward": "higher"}


def test_long_names_of_runs_are_cut_to_what_tells_them_apart():
    stem = "llama-3.1-8b-instruct_sft_ultrachat_packed_"
    short = short_names([f"{stem}lr1e-4_seed0", f"{stem}lr1e-5_seed0"])
    assert list(short.values()) == ["…lr1e-4_…", "…lr1e-5_…"]
    assert len(set(short_names(["x" * 50 + "1", "x" * 50 + "2"]).values())) == 2
