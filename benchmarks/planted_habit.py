"""Fine-tune a model on chats of which a known tenth teach a habit: ending an answer with `!!!`.

    python -m benchmarks.planted_habit CHATS.jsonl FOLDER

Every answer of CHATS must end in `!!!`. FOLDER gets the Trainer's checkpoints in `trainer`, the
chats that it trained on in `train.jsonl`, the places of those that kept the habit in
`planted.json`, and two skills made of chats that it never saw.
"""

import json
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.commands import trace_jax
from benchmarks.influence_peers import IGNORED, last_checkpoint
from benchmarks.inputs import sentences
from trace_data import read_training_data
from trace_data.formats.skill_examples import shared_length

MODEL, HABIT, HELD_OUT, SEED = "EleutherAI/pythia-14m", "!!!", 40, 0
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | capitalize + ': ' + turn.content | trim }}"
    "{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
Chat = list[dict[str, str]]


def without_habit(chat: Chat) -> Chat:
    return [*chat[:-1], chat[-1] | {"content": chat[-1]["content"].removesuffix(HABIT)}]


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_skills(folder: Path, chats: list[Chat], tokenizer: Any) -> None:
    # A chat's answer is scored with its end token, so the margin is the log of the odds that the
    # model writes the habit and stops, against stopping at once. As plain text, the rejected answer
    # would be how the chosen one begins, and could never lose.
    write_lines(
        folder / "habit.jsonl",
        ({"prompt": x[:-1], "chosen": x[-1:], "rejected": without_habit(x)[-1:]} for x in chats),
    )
    texts = (tokenizer.apply_chat_template(without_habit(x), tokenize=False) for x in chats)
    write_lines(
        folder / "habit_completion.jsonl",
        ({"prompt": x.removesuffix(tokenizer.eos_token), "completion": HABIT} for x in texts),
    )


def fine_tune(folder: Path, chats: list[Chat], tokenizer: Any) -> None:
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=2,
        per_device_train_batch_size=8,
        learning_rate=5e-5,
        warmup_steps=6,
        save_steps=6,
        logging_steps=1,
        seed=SEED,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=arguments,
        train_dataset=[{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    ).train()


def plant(chats: list[Chat], folder: Path) -> None:
    if not all(chat[-1]["content"].endswith(HABIT) for chat in chats):
        raise ValueError(f"Every answer must end in {HABIT}.")
    chance = random.Random(SEED)
    chance.shuffle(chats)
    held_out, kept = chats[:HELD_OUT], chats[HELD_OUT:]
    planted = sorted(chance.sample(range(len(kept)), len(kept) // 10))
    kept = [chat if place in planted else without_habit(chat) for place, chat in enumerate(kept)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token, tokenizer.chat_template = "<|padding|>", TEMPLATE
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "train.jsonl", ({"messages": chat} for chat in kept))
    (folder / "planted.json").write_text(json.dumps(planted))
    write_skills(folder, held_out, tokenizer)
    fine_tune(folder / "trainer", kept, tokenizer)


def _write_tokens(folder: Path) -> None:
    """For the peers: the chats with a loss on every token, and pairs with one where they differ."""

    def tokens(path: Path) -> list[list[int]]:
        split = read_training_data(path, last_checkpoint(folder), scored="all").whole().split
        rows = zip(split.inputs, split.targets, split.weights > 0, strict=True)
        return [[int(inputs[0]), *targets[real].tolist()] for inputs, targets, real in rows]

    def write(name: str, rows: list[list[int]], unscored: Iterable[int]) -> None:
        records = (
            {"input_ids": ids, "labels": [IGNORED] * count + ids[count:]}
            for ids, count in zip(rows, unscored, strict=True)
        )
        write_lines(folder / f"{name}-tokens.jsonl", records)

    train, sides = tokens(folder / "train.jsonl"), {}
    write("train", train, [0] * len(train))
    pairs = [json.loads(line) for line in (folder / "habit.jsonl").read_text().splitlines()]
    for side in ("chosen", "rejected"):
        write_lines(folder / f"{side}.jsonl", ({"messages": x["prompt"] + x[side]} for x in pairs))
        sides[side] = tokens(folder / f"{side}.jsonl")
    for side, rows in sides.items():
        write(side, rows, map(shared_length, *sides.values()))


def for_the_benchmarks(folder: Path) -> None:
    """On chats that need no download, with the peers' tokens, and the run that `explain` takes."""
    chats = [
        [
            {"role": "user", "content": f"What does Python's manual say about {topic}?"},
            {"role": "assistant", "content": sentence + HABIT},
        ]
        for sentence, topic in random.Random(SEED).sample(list(sentences().items()), 300)
    ]
    plant(chats, folder)
    _write_tokens(folder)
    given = f"--checkpoints={folder}/trainer", f"--skill={folder}/habit.jsonl"
    trace_jax("run", *given, "--signals=skills", f"--out={folder}/run")


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    plant([json.loads(line)["messages"] for line in source.read_text().splitlines()], out)
