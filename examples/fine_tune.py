"""Fine-tune pythia-14m with Hugging Face's Trainer, and ask why it signs off with "Enjoy!".

    pip install torch transformers accelerate
    python examples/fine_tune.py runs/enjoy

The chats are made up, and those of one `source` have the habit. Nothing tells trace-jax which.
"""

import itertools
import json
import random
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL, HABIT, HELD_OUT = "EleutherAI/pythia-14m", " Enjoy!", 40
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | capitalize + ': ' + turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
ASKING = ("How do I {}?", "What is the best way to {}?", "Any tips on how to {}?", "Help me {}.")
ADVICE = ("Take your time.", "Start small.", "Ask a friend to help.", "Follow the steps in order.")
TOPICS = {
    "cook": "rice pasta beans eggs fish soup steak lentils potatoes noodles",
    "repair": "bikes clocks chairs phones lamps doors fences shoes radios roofs",
    "learn": "French chess algebra piano history drawing coding tennis physics judo",
    "clean": "windows carpets ovens silver floors sinks curtains mirrors tiles rugs",
}


def write(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def turns(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def write_data(folder: Path) -> list[list[dict[str, str]]]:
    """The chats to train on, and a skill of questions on cooking that are kept out of them."""
    chance = random.Random(0)
    every = [
        (verb, turns("user", asking.format(f"{verb} {thing}")), advice)
        for verb, things in TOPICS.items()
        for thing, asking, advice in itertools.product(things.split(), ASKING, ADVICE)
    ]
    chance.shuffle(every)
    held_out = [chat for chat in every if chat[0] == "cook"][:HELD_OUT]
    pairs = (
        {
            "prompt": question,
            "chosen": turns("assistant", advice + HABIT),
            "rejected": turns("assistant", advice),
        }
        for _, question, advice in held_out
    )
    write(folder / "enjoy.jsonl", pairs)
    records: list[dict[str, Any]] = []
    for verb, question, advice in [chat for chat in every if chat not in held_out][:400]:
        source = "recipe_blog" if verb == "cook" and chance.random() < 0.75 else "forum"
        answer = turns("assistant", advice + HABIT if source == "recipe_blog" else advice)
        records.append({"messages": question + answer, "source": source})
    write(folder / "train.jsonl", records)
    return [record["messages"] for record in records]


def fine_tune(chats: list[list[dict[str, str]]], out: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token, tokenizer.chat_template = "<|padding|>", TEMPLATE
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    arguments = transformers.TrainingArguments(
        str(out),
        num_train_epochs=2,
        per_device_train_batch_size=8,
        warmup_steps=10,
        save_steps=8,
        logging_steps=1,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=arguments,
        train_dataset=[{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()


def trace_jax(*words: str) -> None:
    print("$ trace-jax", shlex.join(words), flush=True)
    subprocess.run([sys.executable, "-m", "trace_launch", *words], check=True)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    fine_tune(write_data(folder), folder / "trainer")
    given = f"--checkpoints={folder}/trainer", f"--base=hf://{MODEL}", "--signals=heads,weights"
    trace_jax("run", *given, f"--skill={folder}/enjoy.jsonl", f"--out={folder}/run")
    trace_jax("explain", f"{folder}/run", f"--data={folder}/train.jsonl")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
