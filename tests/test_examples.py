import json
import runpy
import sys

import pytest

from helpers import ROOT, curve, read_rows

EXAMPLES = ROOT / "examples"


def test_an_outside_model_from_python_and_from_the_command_line(cli, tmp_path, monkeypatch):
    script = EXAMPLES / "linen_batchnorm.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    accuracy = [
        float(row["value"])
        for row in read_rows(tmp_path / "analysis", metric="token_accuracy", split="val")
    ]
    assert accuracy[0] < 0.5 < 0.9 < accuracy[-1]
    flags = [
        f"--task={script}:task",
        f"--model={script}:model",
        f"--checkpoints={tmp_path / 'checkpoints'}",
    ]
    assert (
        cli(
            "run",
            *flags,
            "--signals=performance,sharpness",
            "--set=sharpness.adam=true,sharpness.learning_rate=0.01",
            f"--out={tmp_path / 'again'}",
        )[0]
        == 0
    )
    assert read_rows(tmp_path / "again", signal="performance") == read_rows(
        tmp_path / "analysis", signal="performance"
    )
    assert float(read_rows(tmp_path / "again", metric="over_threshold")[-1]["value"]) > 0


def test_a_custom_task_with_custom_signals(cli, tmp_path):
    signals = ",".join(
        f"{EXAMPLES / 'custom_signal.py'}:{name}" for name in ("weight_norm", "activity")
    )
    task = f"--task={EXAMPLES / 'modular_addition.py'}:task"
    assert (
        cli(
            "run",
            task,
            "--steps=20",
            f"--signals={signals}",
            "--set=activity.above=0",
            f"--out={tmp_path}",
        )[0]
        == 0
    )
    assert json.loads((tmp_path / "findings.json").read_text())["stages"] == {
        "A": None,
        "B|A": None,
        "C|AB": None,
    }
    chance = [
        float(read_rows(tmp_path, metric=f"chance({name})")[0]["value"])
        for name in ("A", "B|A", "C|AB")
    ]
    assert chance == pytest.approx([1 / 2, 1 / 3, 1 / 4])
    assert {row["value"] for row in read_rows(tmp_path, signal="activity")} == {"1.0"}
    assert (tmp_path / "figures" / "weight-norm-l2.png").exists()


def test_modular_addition_is_memorised_long_before_it_is_grokked(tmp_path, undrawn):
    script = runpy.run_path(str(EXAMPLES / "grokking.py"))
    script["main"](str(tmp_path))
    stages = json.loads((tmp_path / "findings.json").read_text())["stages"]
    memorised, grokked = stages[script["MEMORISED"]], stages[script["GROKKED"]]
    accuracy = curve(tmp_path, metric="token_accuracy", split="val")
    assert 0 < 5 * memorised < grokked
    assert accuracy[memorised] < 0.2 < 0.99 <= accuracy[grokked]


def test_the_fine_tunes_habit_is_traced_to_the_chats_that_had_it(cli, tmp_path, monkeypatch):
    main = runpy.run_path(str(EXAMPLES / "fine_tune.py"))["main"]

    def without_forks(*words):
        assert cli(*words, *["--minutes=0"] * (words[0] == "explain"))[0] == 0

    monkeypatch.setitem(main.__globals__, "trace_jax", without_forks)
    main(tmp_path)
    found = json.loads((tmp_path / "run" / "findings.json").read_text())
    chats = (tmp_path / "train.jsonl").read_text().splitlines()
    teachers = {place for place, chat in enumerate(chats) if "Enjoy!" in chat}
    named = {one["index"] for one in found["examples"] if one["culprit"]}
    assert found["skills"][0]["verdict"] == "gain"
    assert len(named & teachers) > len(teachers) / 2 and len(named - teachers) <= 2
