"""`--skill` on the checkpoints of a transformers model, against that model."""

import json

import numpy as np
import pytest
import torch

from helpers import curve, read_rows
from torch_models import save_tokenizer, tiny

pytestmark = pytest.mark.usefixtures("undrawn")
PAIRS = [("The dogs bark.", "The dogs barks."), ("A cat sleeps", "A cat sleep"), ("it is", "is it")]
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':\n' + m.content + '</s>' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
CHATS = [("Do dogs bark?", "They do!"), ("A cat?", "It sleeps!"), ("And", "the dogs!")]


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skills")
    networks = {
        step: tiny("llama", step, vocab_size=275, max_position_embeddings=64) for step in (1, 2)
    }
    for step, network in networks.items():
        network.save_pretrained(saved := folder / "saved" / f"checkpoint-{step}")
        tokenizer = save_tokenizer(saved)
        (saved / "chat_template.jinja").write_text(TEMPLATE)
    pairs = [{"sentence_good": good, "sentence_bad": bad} for good, bad in PAIRS]
    write(folder / "blimp" / "first.jsonl", pairs[:2])
    write(folder / "blimp" / "second.jsonl", pairs[1:])
    turns = [zip(("user", "assistant"), chat, strict=True) for chat in CHATS]
    write(
        folder / "habit.jsonl",
        [{"messages": [{"role": r, "content": c} for r, c in own]} for own in turns],
    )
    write(folder / "odd.jsonl", [{"Q": question, "A": " " + answer} for question, answer in CHATS])

    @torch.no_grad()
    def losses(step, prompt, answer):
        first, ids = len(tokenizer.encode(prompt)), torch.tensor(tokenizer.encode(prompt + answer))
        logits = networks[step](ids[None, :-1]).logits[0]
        return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[first - 1 :]

    return folder, losses


def chat_loss(losses, step):
    each = [losses(step, f"user:\n{q}</s>assistant:\n", f"{a}</s>") for q, a in CHATS]
    return float(torch.cat(each).mean())


def test_skills_need_no_corpus_and_a_replay_adds_one(made, cli, tmp_path):
    folder, losses = made
    flags = f"--skill={folder}/habit.jsonl", f"--skill=grammar={folder}/blimp", "--signals=skills"
    status, _, said = cli("run", f"--checkpoints={folder}/saved", *flags, f"--out={tmp_path}")
    assert status == 0, said
    columns = "--skill_columns=odd.prompt=Q,odd.completion=A"
    assert "--skill_columns" in cli("replay", tmp_path, f"--skill={folder}/odd.jsonl")[2]
    status, _, said = cli("replay", tmp_path, f"--skill={folder}/odd.jsonl", columns)
    assert status == 0, said
    for step in (1, 2):
        found = {
            row["label"]: float(row["value"])
            for row in read_rows(tmp_path, metric="loss", step=str(step))
        }
        assert found["habit"] == pytest.approx(chat_loss(losses, step), 1e-4)
        odd = torch.cat([losses(step, q, f" {a}") for q, a in CHATS]).mean()
        assert found["odd"] == pytest.approx(float(odd), 1e-4)
        margins = [
            float(losses(step, "</s>", " " + b).sum() - losses(step, "</s>", " " + g).sum())
            for g, b in PAIRS
        ]
        mean = np.mean([np.mean(margins[:2]), np.mean(margins[1:])])
        assert curve(tmp_path, metric="margin", label="grammar")[step] == pytest.approx(
            mean, abs=1e-3
        )


def test_columns_are_not_carried_to_another_file_and_a_misspelt_one_is_refused(made, cli, tmp_path):
    folder, _ = made
    flags = f"--skill={folder}/odd.jsonl", "--skill_columns=odd.prompt=Q,odd.completion=A"
    cli("run", f"--checkpoints={folder}/saved", *flags, "--signals=skills", f"--out={tmp_path}")
    habit = f"--skill={folder}/habit.jsonl"
    status, _, said = cli("replay", tmp_path, habit, "--skill_columns=messages=mesages")
    assert (status, "mesages" in said) == (2, True)
    assert cli("replay", tmp_path, habit)[0] == 0
    assert {row["label"] for row in read_rows(tmp_path, metric="loss")} == {"odd", "habit"}


def test_a_corpus_of_conversations_is_scored_on_the_assistants_tokens(made, cli, tmp_path):
    folder, losses = made
    corpus = [f"--corpus={split}={folder}/habit.jsonl" for split in ("train", "val")]
    flags = f"--skill={folder}/blimp/first.jsonl", "--signals=performance,heads@first"
    status, _, said = cli(
        "run", f"--checkpoints={folder}/saved", *corpus, *flags, f"--out={tmp_path}"
    )
    assert status == 0, said
    found = curve(tmp_path, signal="performance", metric="loss", split="val")
    assert found == pytest.approx({step: chat_loss(losses, step) for step in (1, 2)}, 1e-4)
    intact = torch.cat([losses(2, "</s>", " " + good) for good, _ in PAIRS[:2]]).mean()
    assert curve(tmp_path, signal="heads_on_first", metric="loss")[2] == pytest.approx(
        float(intact), 1e-4
    )
    assert {row["split"] for row in read_rows(tmp_path, metric="ablation")} == {"first"}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--skill=nowhere.jsonl", "no file or folder nowhere.jsonl"),
        ("--skill_columns=prompt=Q", "needs a --skill"),
        ("--skill=a={0}/habit.jsonl,a={0}/blimp/first.jsonl", "Two skills are named 'a'"),
    ],
)
def test_a_mistake_in_the_flags_is_named_and_nothing_is_written(made, cli, tmp_path, flag, cause):
    given = f"--checkpoints={made[0]}/saved", flag.format(made[0]), f"--out={tmp_path}/run"
    status, _, said = cli("run", *given)
    assert (status, cause in said, (tmp_path / "run").exists()) == (2, True, False), said
