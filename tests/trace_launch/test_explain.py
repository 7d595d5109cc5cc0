"""`explain` and `fork` on a Trainer's folder, in which it is known which examples teach a fact."""

import json
import shlex
import shutil

import pytest
import torch
import transformers

from helpers import findings
from planted_data import planted_training
from trace_launch.cli import execute

pytestmark = pytest.mark.usefixtures("undrawn")
SMALL = {"examples": 400, "teachers": 8, "decoys": 8, "max_steps": 100, "base_steps": 60}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_training(tmp_path_factory.mktemp("planted"), **SMALL)


@pytest.fixture(scope="module")
def measured(planted, tmp_path_factory):
    out = tmp_path_factory.mktemp("measured") / "run"
    flags = f"--checkpoints={planted.checkpoints} --skill={planted.skill} --signals=skills"
    assert execute(["run", *flags.split(), f"--out={out}"]) == 0
    return out


@pytest.fixture
def run(measured, tmp_path):
    return shutil.copytree(measured, tmp_path / "run")


def test_one_command_names_the_teachers_and_its_own_remedy_confirms_them(planted, run, cli):
    assert cli("explain", run, "--skill=fact", f"--data={planted.data}", "--minutes=0")[0] == 0
    found = findings(run)
    assert sorted(row["index"] for row in found["examples"][:8]) == planted.teachers
    shares = [row["share"] for row in found["parts"] if not row["within"]]
    assert (sum(shares), shares[0]) == (pytest.approx(1, 0.02), max(shares))
    (answer,) = found["explained"]
    assert answer["confirmation"]["verdict"] == "unconfirmed"
    assert cli(*shlex.split(answer["confirmation"]["remedy"])[1:])[0] == 0
    assert findings(run)["explained"][0]["confirmation"]["verdict"] == "confirmed"
    assert "Trained again without them" in (run / "report.html").read_text()

    # It remembers the data.
    assert cli("fork", run, "--at=0", "--without=source=teacher", "--replicates=3")[0] == 0
    assert [x["verdict"] for x in findings(run)["fork_outcomes"]] == ["worse"]


def test_one_checkpoint_is_enough_to_rank_the_teachers_first(planted, run, cli):
    flags = f"--data={planted.data}", "--minutes=0", "--data_checkpoints=1"
    assert cli("explain", run, *flags)[0] == 0
    found = findings(run)
    assert sorted(row["index"] for row in found["examples"][:8]) == planted.teachers
    assert len(found["explained"][0]["data"]["steps"]) == 1


def fact_loss(folder, skill):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    for record in map(json.loads, skill.read_text().splitlines()):
        ids = torch.tensor([tokenizer(record["prompt"] + record["completion"])["input_ids"]])
        losses.append(-network(ids).logits[0, -2].log_softmax(0)[ids[0, -1]].item())
    return sum(losses) / len(losses)


def test_a_graft_loses_in_transformers_what_the_parts_necessity_says(planted, run, cli, tmp_path):
    flags = "--between=20,80", f"--graft={tmp_path / 'graft'}", "--undo=head"
    assert cli("explain", run, *flags)[0] == 0
    (row,) = (row for row in findings(run)["parts"] if row["part"] == "head")
    folders = [planted.checkpoints / f"checkpoint-{step}" for step in (20, 80)]
    old, new, graft = (fact_loss(x, planted.skill) for x in (*folders, tmp_path / "graft"))
    assert row["necessity"] == pytest.approx((graft - new) / (old - new), abs=1e-3)
    status, _, said = cli("explain", run, *flags)
    assert (status, "graft" in said) == (2, True)


def test_an_answer_goes_with_its_weights_and_its_examples(planted, run, cli, tmp_path):
    assert cli("explain", run)[0] == 0
    assert findings(run)["parts"]
    fewer = tmp_path / "fact.jsonl"
    fewer.write_text("".join(planted.skill.read_text().splitlines(keepends=True)[:9]))
    for skill, is_shown in ((fewer, False), (planted.skill, True)):
        assert cli("replay", run, f"--skill={skill}")[0] == cli("report", run)[0] == 0
        assert bool(findings(run)["parts"]) == is_shown

    other = planted_training(tmp_path / "other", seed=1, **SMALL | {"base_steps": 0})
    assert cli("replay", run, f"--checkpoints={other.checkpoints}")[0] == cli("report", run)[0] == 0
    assert findings(run)["parts"] == []


def test_a_skill_that_did_not_change_gets_no_parts_and_no_culprits(planted, cli, tmp_path):
    for step in (0, 10, 20, 30):
        shutil.copytree(planted.base, tmp_path / "still" / f"checkpoint-{step}")
    flags = f"--checkpoints={tmp_path / 'still'}", f"--skill={planted.skill}", "--signals=skills"
    assert cli("run", *flags, f"--out={tmp_path / 'run'}")[0] == 0
    status, _, said = cli("explain", tmp_path / "run", f"--data={planted.data}")
    assert (status, "fact did not clearly change" in said) == (0, True)
    assert findings(tmp_path / "run")["parts"] == findings(tmp_path / "run")["examples"] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--skill=facts", "Did you mean 'fact'?"),
        ("--between=40,20", "the earlier first"),
        ("--between=500,600", "no two checkpoints"),
        ("--undo=head", "--graft=FOLDER"),
        ("--scored=all", "--data=FILE"),
        ("--data=missing.jsonl", "missing.jsonl"),
    ],
)
def test_a_mistake_gets_its_remedy_and_stores_nothing(run, cli, flags, message):
    status, _, said = cli("explain", run, flags)
    assert (status, message in said, (run / "explained").exists()) == (2, True, False), said
