"""Training data has the tokens and the loss that TRL trains on, and each record keeps its place."""

import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import tokenizers
import transformers
import trl

from chat_tokenizers import save_chat_tokenizer
from trace_data import DataError, Split, Task, read_training_data, training_data_of
from trace_data.tokenizer import Tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SPECIAL = ["</s>", "<s>", "<|im_start|>", "<|im_end|>", "<mask>"]
TEXT = "The dogs bark.\n\nThe dog barks. Yes, hello there! No. user assistant\n"


def save_tokenizer(folder, template="smollm2", starts=False):
    return save_chat_tokenizer(
        folder, TEXT, SPECIAL, (TEMPLATES / f"{template}.jinja").read_text(), starts
    )


def data_of(folder, records, **options):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return read_training_data(folder / "a.jsonl", folder, **options)


def as_in_torch(block):
    """By place: the ids that are read, and the label of each."""
    split, found = block.split, {}
    for row, owner in enumerate(block.owners):
        real = split.branches[row] >= 0
        labels = np.where(split.weights[row] > 0, split.targets[row], -100)
        found[block.places[owner]] = split.inputs[row, real].tolist(), labels[real].tolist()
    return found


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


LONG = "The dog barks. " * 20
CHATS = [turns("hello", "Yes"), turns("No.", "", "Yes ", " The dog"), turns(LONG, "No.")]
ANSWERS = [("The dog", " barks."), ("The do", "gs"), (LONG, "No."), ("No.", "Yes</s>"), ("No", "")]
LAYOUTS = {
    "text": [{"text": x} for x in ("The dog barks.", "", LONG, "No.</s>", "The dog barks.")],
    "alpaca": [{"instruction": "hello", "output": "Yes", "text": "user hello assistant Yes"}],
    "messages": [{"messages": x, "label": i} for i, x in enumerate(CHATS)],
    "completions": [{"prompt": x, "completion": y} for x, y in ANSWERS],
    "chat completions": [{"prompt": x[:-1], "completion": x[-1:]} for x in CHATS],
    "ids": [{"input_ids": list(range(3, 3 + size))} for size in (4, 90)],
    "labels": [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 9, 8]}],
    "masks": [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "assistant_masks": [1, 1, 1]}],
}


@pytest.mark.parametrize(
    ("layout", "scored", "settings"),
    [
        *((layout, None, {}) for layout in LAYOUTS),
        ("messages", "answers", {"assistant_only_loss": True}),
        ("completions", "all", {"completion_only_loss": False}),
        ("chat completions", "all", {"completion_only_loss": False}),
        ("masks", "answers", {"completion_only_loss": True}),
    ],
)
@pytest.mark.parametrize("starts", [False, True])
def test_records_have_trl_s_ids_and_labels(tmp_path, layout, scored, settings, starts):
    peer = save_tokenizer(tmp_path, "smollm2_training" if starts else "smollm2", starts)
    sizes = {"n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(peer), **sizes))
    config = trl.SFTConfig(tmp_path / "out", use_cpu=True, bf16=False, max_length=80, **settings)
    records = [record | {"place": place} for place, record in enumerate(LAYOUTS[layout])]
    given = datasets.Dataset.from_list(records)
    trained = trl.SFTTrainer(model, config, train_dataset=given, processing_class=peer)
    theirs = {
        x["place"]: (x["input_ids"][:-1], x["labels"][1:])
        for x in trained.train_dataset
        if x.get("text") != "</s>"  # we leave a blank record out
    }
    assert as_in_torch(data_of(tmp_path, records, window=80, scored=scored).whole()) == theirs


def test_ids_lose_their_padding_and_must_be_the_tokenizer_s(tmp_path):
    save_tokenizer(tmp_path)
    padded = {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}
    assert as_in_torch(data_of(tmp_path, [padded]).whole()) == {0: ([5, 6], [6, 7])}
    with pytest.raises(DataError, match=r"line 2: `input_ids` must be .* this model's tokenizer"):
        data_of(tmp_path, [padded, {"input_ids": [5, 50_000]}])


TEXTS = ["The dog", "", "No.", "The dog", " ", "Yes, hello"]


@pytest.mark.parametrize("name", ["jsonl", "jsonl.gz", "json", "csv", "one.csv", "parquet", "txt"])
def test_blank_and_repeated_records_keep_their_places_in_every_format(tmp_path, name):
    save_tokenizer(tmp_path)
    path, frame = tmp_path / f"a.{name}", pandas.DataFrame({"text": TEXTS})
    if name == "txt":
        path.write_text("\n".join(TEXTS) + "\n")
    elif name == "parquet":
        frame.to_parquet(path)
    elif "csv" in name:
        frame = frame if name == "one.csv" else frame.assign(source="")
        frame.to_csv(path, index=False, quoting=csv.QUOTE_ALL)
    else:
        frame.to_json(path, orient="records", lines=name != "json")
    data = read_training_data(path, tmp_path)
    block = data.whole()
    assert len(data) == len(TEXTS)
    assert dict(zip(block.places, block.texts, strict=True)) == {i: TEXTS[i] for i in (0, 2, 3, 5)}
    assert "2 of 6 records are blank (counting from 0: 1, 4)" in data.notes[-1]


def test_blocks_are_numbered_by_place_and_only_the_wanted_are_tokenised(tmp_path, monkeypatch):
    save_tokenizer(tmp_path)
    data = data_of(tmp_path, [{"text": "" if i in (2, 3) else f"No {i}"} for i in range(9)])
    encoded, encode = set(), Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda x, t: encoded.update(t) or encode(x, t))
    found = {n: block.places.tolist() for n, block in data.blocks(2, lambda n: n != 2)}
    assert found == {0: [0, 1], 3: [6, 7], 4: [8]}
    assert encoded - {""} == {f"No {i}" for i in (0, 1, 6, 7, 8)}
    taken = data.take([8, 2, 1, 8])
    assert taken.places.tolist() == [1, 8]
    assert "".join(data.token_texts(taken.split.targets[1])) == " 8</s>"
    with pytest.raises(DataError, match=r"no record 9\. Give places from 0 to 8"):
        data.take([9])


def test_memory_does_not_grow_with_the_file(tmp_path):
    save_tokenizer(tmp_path)

    def peak(count):
        record = json.dumps({"text": "The dog", "unread": "x" * 10_000}) + "\n"
        (tmp_path / "a.jsonl").write_text(record * count)
        tracemalloc.start()
        blocks = read_training_data(tmp_path / "a.jsonl", tmp_path).blocks(16)
        assert sum(len(block.places) for _, block in blocks) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1200) < 1.2 * peak(300)


def test_columns_are_the_other_short_fields_of_any_record(tmp_path):
    save_tokenizer(tmp_path)
    records = [
        {"text": "No.", "url": "a", "tags": ["x"], "meta": {"source": "web"}},
        {"text": "Yes", "url": "a" * 200, "year": 2020},
    ]
    blocks = [block.columns for _, block in data_of(tmp_path, records).blocks(1)]
    assert blocks == [
        {"meta.source": ["web"], "year": [""]},
        {"meta.source": [""], "year": ["2020"]},
    ]


def test_other_layouts_are_their_right_answers_and_say_so(tmp_path):
    peer = save_tokenizer(tmp_path)

    def answers(data):
        labels = (labels for _, labels in as_in_torch(data.whole()).values())
        return [peer.decode([x for x in own if x >= 0]) for own in labels]

    pairs = data_of(tmp_path, [{"prompt": "The dog", "chosen": "barks", "rejected": "bark"}])
    assert answers(pairs) == [" barks</s>"]
    assert any("Only each pair's chosen answer" in note for note in pairs.notes)
    choices = [{"question": "dog", "choices": ["No", "Yes"], "answer": x} for x in (1, 2)]
    assert answers(data_of(tmp_path, choices)) == [" No</s>", " Yes</s>"]
    named = [{"Q": "The dog", "A": " barks"}]
    with pytest.raises(DataError, match=r"kind of record cannot be told.*--data_columns=prompt=Q"):
        data_of(tmp_path, named)
    columns = {"prompt": "Q", "completion": "A"}
    assert answers(data_of(tmp_path, named, columns=columns)) == [" barks</s>"]


def test_a_classifier_s_texts_are_cut_as_transformers_cuts_them(tmp_path):
    peer = save_tokenizer(tmp_path, starts=True)
    records = [{"text": LONG, "label": 1}, {"text": "No", "label": -1}, {"text": "Yes", "label": 0}]
    data = data_of(tmp_path, records, objective="classes", classes=["bad", "good"], window=6)
    block = data.whole()
    theirs = peer([LONG, "Yes"], truncation=True, max_length=6, padding=True)
    assert block.split.inputs["input_ids"].tolist() == theirs["input_ids"]
    assert (block.places.tolist(), block.split.targets.tolist()) == ([0, 2], [1, 0])
    assert data.rows_in(block.split, [1, 2]).tolist() == [1]


def test_a_masked_model_s_record_has_the_same_masks_in_any_block(tmp_path):
    save_tokenizer(tmp_path)
    data = data_of(tmp_path, [{"text": LONG}] * 3, objective="masked")
    whole, alone = data.whole().split, data.take([2]).split
    assert 0.1 < alone.weights.mean() < 0.2
    assert np.array_equal(whole.weights[2], alone.weights[0])


def test_the_digest_follows_the_records_and_how_they_are_read(tmp_path):
    save_tokenizer(tmp_path)
    records = LAYOUTS["messages"]
    first = data_of(tmp_path, records)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    assert read_training_data(tmp_path / "b.jsonl.gz", tmp_path).digest == first.digest
    others = [data_of(tmp_path, records, **how) for how in ({"window": 9}, {"scored": "answers"})]
    others.append(data_of(tmp_path, records[::-1]))
    save_tokenizer(tmp_path, "qwen2_5")
    others.append(data_of(tmp_path, records))
    assert len({data.digest for data in [first, *others]}) == 5
    data_of(tmp_path, records[1:])
    with pytest.raises(DataError, match="has changed since it was first read"):
        first.whole()


def test_copies_of_a_record_each_have_a_row_of_their_own(tmp_path):
    save_tokenizer(tmp_path)
    data = data_of(tmp_path, [{"text": text} for text in TEXTS])
    split = data.whole().split
    assert [data.rows_in(split, [i]).tolist() for i in range(6)] == [[0], [], [1], [2], [], [3]]


def test_arrays_of_any_shape_are_records_by_row():
    inputs = np.random.default_rng(0).normal(size=(600, 2, 3))
    split = Split(inputs, np.arange(600) % 3, np.arange(600) != 1)
    data = training_data_of(split, Task({"train": split, "val": split}))
    assert np.array_equal(data.whole().split.inputs, np.delete(split.inputs, 1, 0))
    assert data.rows_in(split, [599, 4]).tolist() == [4, 599]
    other = Split(inputs, np.arange(600) % 2)
    assert training_data_of(other, Task({"train": other, "val": other})).digest != data.digest


@pytest.mark.parametrize("kind", ["SentencePieceBPETokenizer", "BertWordPieceTokenizer"])
def test_a_row_s_tokens_read_as_its_text_whatever_the_decoder(tmp_path, kind):
    inner = getattr(tokenizers, kind)()
    inner.train_from_iterator(["the dog barks at the dark"], min_frequency=2, show_progress=False)
    inner.save(str(tmp_path / "tokenizer.json"))
    data = data_of(tmp_path, [{"text": "the dog barks"}])
    (targets,) = data.whole().split.targets
    assert len(targets) > 3
    assert "".join(data.token_texts(targets)) == " dog barks"


def test_tokens_that_are_bytes_of_one_character_read_as_that_character(tmp_path):
    save_tokenizer(tmp_path)
    text = "東京 dogs\n🐕é bark"
    data = data_of(tmp_path, [{"text": text}])
    split = data.whole().split
    texts = data.token_texts([split.inputs[0, 0], *split.targets[0]])
    assert "".join(texts) == f"{text}</s>"
    assert texts[:6] == ["", "", "東", "", "", "京"]
