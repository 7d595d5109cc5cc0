"""The records of --data are found among the rows of a run that trace-jax trained on that file."""

import dataclasses
import json
import random

import numpy as np
import pytest
import tokenizers

from trace_data import DataError
from trace_launch.building import build_task
from trace_launch.config import make_config, preset
from trace_launch.pretrained import training_data

WORDS = ["a", "b", "c", "d"]
COUNT = 60


def mark(place):
    """A word that only this record has."""
    return f"w{place}"


def texts():
    """Some are longer than a window, and one is blank. The mark may be anywhere in its text."""
    chance = random.Random(0)
    for place in range(COUNT):
        words = chance.choices(WORDS, k=chance.choice([2, 3, 20]))
        words.insert(chance.randint(1, len(words)), mark(place))
        yield "" if place == 4 else " ".join(words)


def save_tokenizer(folder, kind):
    special = {"ended": ["<|endoftext|>"], "opened": ["<|endoftext|>", "<s>"], "bare": []}[kind]
    names = ["?", *special, *WORDS, *map(mark, range(COUNT))]
    model = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    if kind == "opened":
        opened = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
        tokenizer.post_processor = opened
    tokenizer.save(str(folder / "tokenizer.json"))


def written(layout, text):
    words = text.split()
    if layout == "txt":
        return text
    if layout == "conllu":
        rows = (f"{i}\t{word}\t_\tX\t_\t_\t0\troot\t_\t_\n" for i, word in enumerate(words, 1))
        return "".join(rows) or "1\ta\t_\tX\t_\t_\t0\troot\t_\t_\n"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]
    records = {"text": {"text": text}, "tokens": {"tokens": words}, "chat": {"messages": turns}}
    records["frame"] = {"tokens": words, "roles": ["AGENT"] * len(words)}
    return json.dumps(records[layout] | {"source": "web"})


def run_on(folder, layout, tokenizer):
    path = folder / f"a.{layout if layout in ('txt', 'conllu') else 'jsonl'}"
    path.write_text("".join(written(layout, text) + "\n" for text in texts()))
    changes = {
        "corpus": str(path),
        "max_words": 8,
        "objective": "frame" if layout == "frame" else "next_token",
    }
    if tokenizer:
        save_tokenizer(folder, tokenizer)
        changes = {"corpus": str(path), "tokenizer": str(folder), "window": 8}
    config = make_config(preset("quick").config, changes)
    return config, build_task(config), path


@pytest.mark.parametrize(
    ("layout", "tokenizer"),
    [
        *((layout, "") for layout in ("txt", "text", "tokens", "frame", "conllu")),
        *(("text", tokenizer) for tokenizer in ("ended", "opened", "bare")),
        ("txt", "ended"),
        ("chat", "ended"),
        ("conllu", "ended"),
        ("conllu", "opened"),
    ],
)
def test_dropping_a_record_s_rows_drops_its_words(tmp_path, layout, tokenizer):
    config, task, path = run_on(tmp_path, layout, tokenizer)
    train, stored = task.splits["train"], dataclasses.replace(task, tokenizer=None)
    data = training_data(config, stored, path)
    words = np.array(task.token_names)[np.where(train.weights > 0, train.targets, 0)]
    holding = {i: set(np.flatnonzero((words == mark(i)).any(1))) for i in range(COUNT)}
    trained = {place for place, rows in holding.items() if rows}
    block = data.whole()
    assert 40 < len(trained) < 56
    assert set(block.places) - {4} == trained
    assert block.columns == (
        {} if layout in ("txt", "conllu") else {"source": ["web"] * len(block.places)}
    )
    for place, text in list(enumerate(texts()))[5:25]:
        rows = set(data.rows_in(train, [place]))
        assert holding[place] <= rows
        assert len(rows) <= (2 + len(text.split()) // 7) * (place in trained)
    assert data.rows_in(train, range(COUNT)).tolist() == list(range(len(train)))


@pytest.mark.parametrize("tokenizer", ["", "ended"])
def test_another_file_is_refused(tmp_path, tokenizer):
    config, task, _ = run_on(tmp_path, "txt", tokenizer)
    (tmp_path / "b.txt").write_text("\n".join(f"a {text}" for text in texts()))
    with pytest.raises(DataError, match=r"b\.txt is not what this run was trained on"):
        training_data(config, task, tmp_path / "b.txt")
