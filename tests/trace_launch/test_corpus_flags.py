"""From a command line to the ids that a model is measured on."""

import json
import subprocess
import sys

import numpy as np
import pytest

from helpers import curve
from torch_models import TEXT, save_tokenizer, tiny
from trace_analysis.store.folder import RunFolder
from trace_jax import TraceError
from trace_launch import building
from trace_launch.building import build_task
from trace_launch.config import make_config, preset


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model whose tokenizer adds the start token 1."""
    folder = tmp_path_factory.mktemp("model")
    tiny("gpt2", vocab_size=280).save_pretrained(folder)
    return folder, save_tokenizer(folder, starts=True)


def task_from(**flags):
    flags = {name: str(value) for name, value in flags.items()}
    return build_task(make_config(preset("quick").config, flags))


def test_mistakes_are_refused_before_jax_is_imported(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "some words"}')
    lines = [
        [command, flag, f"--out={tmp_path}/run"]
        for command in ("run", "train", "sweep")
        for flag in (f"--corpus={tmp_path}/a.jsonl", f"--skill={tmp_path}/a.jsonl")
    ]
    script = (
        "import json, sys; from trace_launch.cli import execute; "
        "print(*map(execute, json.loads(sys.argv[1])), 'jax' in sys.modules)"
    )
    command = [sys.executable, "-c", script, json.dumps(lines)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout.split() == ["2"] * 6 + ["False"], ended.stderr
    assert ended.stderr.count("--text_column") == ended.stderr.count("--skill_columns") == 3


def test_a_folder_remembers_how_its_corpus_is_read(saved, cli, tmp_path):
    records = [json.dumps({"body": f"dogs bark {i}"}) for i in range(20)]
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    command = "train", f"--corpus={tmp_path}/a.jsonl", f"--out={tmp_path}/run"
    first = f"--checkpoints={saved[0]}", "--text_column=body", "--signals=weights"
    assert cli(*command, *first)[0] == cli(*command)[0] == 0


@pytest.fixture
def large(saved, tmp_path):
    """A command whose corpus has some 45,000 windows."""
    lines = [f"{i} {TEXT[0]}" for i in range(12_000)]
    (tmp_path / "large.txt").write_text("\n".join(lines))
    data = f"--checkpoints={saved[0]}", f"--corpus={tmp_path}/large.txt", "--window=4"
    return "train", *data, "--signals=weights", f"--out={tmp_path}/run"


def test_only_what_signals_read_is_kept_and_a_replay_needs_no_more(large, cli, tmp_path):
    out = tmp_path / "run"
    assert cli(*large)[0] == cli(*large)[0] == 0
    assert len(RunFolder(out).task().splits["train"]) == 2500
    (tmp_path / "large.txt").unlink()
    assert cli("replay", out, "--signals=performance")[0] == 0
    assert np.isfinite(curve(out)[0])
    status, _, said = cli("replay", out, "--set=performance.examples=3000")
    assert (status, "a larger --max_examples" in said) == (2, True)


def test_the_sample_is_as_large_as_a_signal_is_told_to_read(large, cli, tmp_path):
    assert cli(*large, "--signals=performance", "--set=performance.examples=3000")[0] == 0
    assert len(RunFolder(tmp_path / "run").task().splits["train"]) == 3000


def test_a_folder_from_before_sampling_keeps_its_whole_corpus(large, cli, tmp_path):
    assert cli(*large, "--max_examples=0")[0] == 0
    manifest = json.loads((path := tmp_path / "run/run.json").read_text())
    del manifest["config"]["max_examples"], manifest["defaults"]["max_examples"]
    path.write_text(json.dumps(manifest))
    assert cli(*large)[0] == 0
    assert len(RunFolder(path.parent).task().splits["train"]) > 30_000


def test_a_folder_whose_corpus_was_held_whole_keeps_its_sample(large, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(building.build_task, "__defaults__", (False,))
        assert cli(*large)[0] == 0
    assert cli(*large)[0] == cli(*large[:-1], f"--out={tmp_path}/new")[0] == 0
    old, new = (RunFolder(tmp_path / name).manifest() for name in ("run", "new"))
    assert old.data_hash != new.data_hash
    with (tmp_path / "large.txt").open("a") as file:
        file.write(" more")
    status, _, said = cli(*large)
    assert (status, "made from other data" in said) == (2, True)


def test_long_work_shows_its_progress(saved, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n".join(f"{i} {TEXT[0] * 50}" for i in range(3000)))
    task_from(corpus=tmp_path / "a.txt", tokenizer=saved[0], max_examples=10)
    said = capsys.readouterr().err
    assert "read a.txt: 100%" in said
    assert "tokenise train: 100%" in said


def test_your_own_model_reads_the_tokenizer_beside_its_checkpoints(saved, tmp_path):
    folder, tokenizer = saved
    for split in ("train", "val"):
        (tmp_path / f"{split}.txt").write_text(TEXT[0])
    corpus = f"{tmp_path}/train.txt,{tmp_path}/val.txt"
    task = task_from(model="own:model", checkpoints=folder, corpus=corpus, objective="next_token")
    assert task.splits["val"].inputs.tolist() == [tokenizer(TEXT[0]).input_ids]
    with pytest.raises(TraceError, match="Give --skill=FILE, --corpus=FILE"):
        task_from(model="own:model", checkpoints=folder)


@pytest.mark.parametrize("shape", [(-1,), (4, -1)])
@pytest.mark.parametrize("first", [1, 2])
def test_ids_that_hold_the_start_token_have_it_in_every_window(saved, shape, first, tmp_path):
    ids = np.arange(100, 260)
    ids[::40] = first
    np.save(tmp_path / "ids.npy", ids.reshape(shape))
    splits = task_from(checkpoints=saved[0], corpus=tmp_path / "ids.npy", window=8).splits.values()
    assert all(set(split.inputs[:, 0]) == {1} for split in splits) == (first == 1)
    scored = np.concatenate([split.targets[split.weights > 0] for split in splits])
    assert sorted(scored[scored > 2]) == ids[ids > 2].tolist()


def test_many_rows_of_ids_are_sampled(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(4000).reshape(1000, 4))
    task = task_from(corpus=tmp_path / "ids.npy", max_examples=7)
    assert ([len(split) for split in task.splits.values()], task.vocabulary) == ([7, 7, 7], 4000)


@pytest.mark.parametrize("first", ["", '{"text": "a b", "tokens": [5, 7]}'])
def test_ids_in_json_are_not_tokenised_as_digits(saved, cli, first, tmp_path):
    lines = [first, *(f'{{"tokens": [{i}, 7]}}' for i in range(20))]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    flags = f"--checkpoints={saved[0]}", f"--corpus={tmp_path}/a.jsonl", f"--out={tmp_path}/run"
    status, _, said = cli("train", *flags, "--signals=weights")
    assert (status, "--corpus=ids.npy" in said) == (2, True)


def test_columns_go_to_the_skills_that_have_them_and_a_misspelt_one_is_refused(
    saved, cli, tmp_path
):
    (tmp_path / "a.v2.jsonl").write_text('{"question": "q", "answer": "long", "short": "s"}')
    (tmp_path / "b.jsonl").write_text('{"prompt": "p", "chosen": "x", "rejected": "y"}')
    skill = f"{tmp_path}/a.v2.jsonl,{tmp_path}/b.jsonl"

    def firsts(columns):
        task = task_from(checkpoints=saved[0], skill=skill, skill_columns=columns)
        return [skill.examples[0].options[0] for skill in task.skills]

    assert firsts("completion=short") == [" s", " x"]
    assert firsts("a.v2.completion=short,b.prompt=") == [" s", "x"]
    for columns in ("completion=shrot", "b.completion=short"):
        flags = f"--skill={skill}", f"--skill_columns={columns}", f"--out={tmp_path}"
        status, _, said = cli("run", f"--checkpoints={saved[0]}", *flags)
        assert (status, "--skill_columns names sh" in said) == (2, True)


def test_records_keep_the_split_that_they_name(saved, tmp_path):
    def sizes(*names):
        records = [{"prompt": "a", "completion": f"{i}", "split": x} for i, x in enumerate(names)]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        task = task_from(checkpoints=saved[0], corpus=tmp_path / "a.jsonl")
        return {name: len(split) for name, split in task.splits.items()}

    assert sizes("train", "dev", "train", "train") == {"train": 3, "val": 1}
    assert sizes(*["train"] * 4) == {"train": 2, "val": 2}
