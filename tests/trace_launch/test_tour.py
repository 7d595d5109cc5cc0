"""The first run, by the Makefile's own commands, against what its texts were made to teach."""

import re
import shlex

import numpy as np

from helpers import ROOT, findings
from made_up import table, text_of
from trace_analysis import open_run
from trace_data.diaries import diaries_task

TASK = diaries_task(3000, 0)


def words(ids):
    return [TASK.token_names[number] for number in ids]


def test_no_skill_is_won_by_a_liking_for_a_word_and_every_answer_is_right():
    sounds, agreement, copying = (skill.examples for skill in TASK.skills)
    for examples in (sounds, agreement):
        rights, wrongs = zip(*(one.options for one in examples), strict=True)
        assert sorted(rights) == sorted(wrongs)
    lessons = " ".join(words(TASK.splits["train"].inputs.ravel()))
    assert all(f"a {x.prompt.split()[-1]} {x.options[0]}" in lessons for x in sounds)
    assert not any(f"a {x.prompt.split()[-1]} {x.options[1]}" in lessons for x in sounds)
    assert all(x.prompt.split()[1].endswith("s") != x.options[0].endswith("s") for x in agreement)
    for one in copying:
        tune = one.prompt.partition("sing ")[2].split()
        assert tune[tune.index(tune[-1]) + 1] == one.options[0] != one.options[1]
        assert tune.count(one.options[0]) == tune.count(one.options[1])


def test_the_links_lead_to_the_subject_and_to_the_syllable_that_comes_next():
    val = TASK.splits["val"]
    rows, columns = np.nonzero((wants := val.links["next_syllable"][0]) >= 0)
    assert np.all(val.inputs[rows, wants[rows, columns]] == val.targets[rows, columns])
    rows, columns = np.nonzero((wants := val.links["subject"][0]) >= 0)
    subjects, verbs = (
        words(val.inputs[rows, wants[rows, columns]]),
        words(val.targets[rows, columns]),
    )
    assert len(rows) > 200
    assert all(x.endswith("s") != y.endswith("s") for x, y in zip(subjects, verbs, strict=True))


def test_make_run_answers_all_four_questions(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"\$\(BIN\)/trace-jax (.*)", (ROOT / "Makefile").read_text()):
        assert cli(*shlex.split(line))[0] == 0
    found, run = findings(tmp_path / "runs/tour"), open_run("runs/tour")
    sure = [(x["first"], x["second"]) for x in found["orders"] if x["confidence"] > 0.95]
    assert {("sounds", "agreement"), ("sounds", "copying")} <= set(sure)
    heads = [x["metric"] for x in found["inside"] if x["skill"] == "copying"]
    assert heads[0] == "attention_to/next_syllable"
    largest = next(x["part"] for x in found["parts"] if x["skill"] == "copying")
    assert largest == "attention_1"
    lessons = {i for i, row in enumerate(TASK.splits["train"].inputs) if "sing" not in words(row)}
    named = {x["index"] for x in found["examples"] if x["skill"] == "sounds" and x["culprit"]}
    assert named <= lessons and len(named) > len(lessons) / 2
    first_screen = text_of(run.report).partition("Go to…")[0]
    assert first_screen.count("Which data") == 3 and first_screen.count("confirmed by forks") == 1
    assert "An epoch starts at steps 95, 189, 283" in first_screen  # 94 batches hold 3,000


def test_a_skill_of_ones_own_joins_the_tours_and_settings_that_differ_are_told(cli, tmp_path):
    (tmp_path / "cows.csv").write_text("prompt,chosen,rejected\na cow,moos,barks\n")
    short = "--preset=tour", "--steps=2", "--sentences=64", "--signals=skills"
    assert cli("run", *short, f"--skill={tmp_path}/cows.csv", f"--out={tmp_path}/a")[0] == 0
    assert [x["name"] for x in findings(tmp_path / "a")["skills"]][-2:] == ["copying", "cows"]
    assert cli("run", *short, "--learning_rate=0.01", f"--out={tmp_path}/b")[0] == 0
    assert cli("report", tmp_path / "a", tmp_path / "b", f"--out={tmp_path}/both")[0] == 0
    rows = [list(row.values()) for row in table(tmp_path / "both", "what-differs")]
    assert ["learning_rate", "0.004", "0.01"] in rows
