"""A long corpus is sampled as it is read, and a short one gives what it gives when held whole."""

import collections
import gzip
import json
import random
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from trace_data import DataError, files, read_corpus, streaming, subword_task, token_ids
from trace_data.sampling import END_OF_DOCUMENT, Passages, sample_of_each
from trace_data.storage import task_digest
from trace_data.streaming import corpus_task
from trace_data.token_ids import STREAMED, ids_task

WORDS = [f"w{i}" for i in range(3, 6003)]  # `wN` has the id N
DOCUMENTS = [" ".join(WORDS[first : first + 6]) for first in range(0, 6000, 6)]
SMALL = {"window": 8, "max_examples": 20}


def tokenizer_in(folder, words=WORDS, template="$A"):
    names = ["<unk>", "<s>", "<|endoftext|>", *words]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def written(path, documents):
    frame = pd.DataFrame({"id": range(len(documents)), "text": documents})
    match path.suffix:
        case ".txt":
            path.write_text("\n".join(documents))
        case ".gz":
            path.write_bytes(gzip.compress("\r\n".join(documents).encode("utf-16")))
        case ".jsonl" | ".json":
            frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
        case ".csv" | ".tsv":
            frame.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
        case ".parquet":
            frame.to_parquet(path, row_group_size=300)
        case ".conllu":
            row = "{}\t{}\t_\tT{}\t_\t_\t0\t_\t_\t_\n".format
            blocks = [enumerate(text.split(), 1) for text in documents]
            path.write_text("\n".join("".join(row(i, w, w[-1]) for i, w in b) for b in blocks))
    return path


def windows_of(split):
    rows = zip(split.inputs, split.targets, split.weights > 0, strict=True)
    return [[*ids[scored].tolist(), int(targets[scored][-1])] for ids, targets, scored in rows]


@pytest.mark.parametrize("seed", range(4))
def test_lines_are_the_same_wherever_a_block_ends(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    text = "a" + "".join(rng.choices("é😀 \r\r\n\ufeff\x1a", k=600)) + "\x1a"
    (path := tmp_path / "a.txt").write_bytes(f"\ufeff{text}".encode(["utf-8", "utf-16"][seed % 2]))
    cleaned = re.sub("([\r\n])\ufeff+", r"\1", text.rstrip("\x1a"))
    monkeypatch.setattr(files, "_BLOCK", 4 + seed)
    lines = [line for _, line in files.read_document(path).lines()]
    assert lines == re.split(r"\r{0,3}\n|\r", cleaned)


@pytest.mark.parametrize(("bad", "cause"), [(b"\xe9 ", "byte 0xe9"), (b"\0", "control character")])
def test_a_fault_far_into_a_file_is_named_by_its_line(bad, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 7)
    (tmp_path / "a.txt").write_bytes(b"so it is\r\n" * 50 + bad)
    with pytest.raises(DataError, match=f"line 51: {cause}"):
        read_corpus(tmp_path / "a.txt")


def test_every_place_and_item_has_the_same_chance():
    texts = ["abc", "d", "efghijklm", "no", "pqrstuvw", "xy", "z"]
    ring = "".join(text + END_OF_DOCUMENT for text in texts)
    passages = Passages(1000 * len(ring), 4, 5, np.random.default_rng(0))
    for text in texts:
        passages.add(text)
    counts = collections.Counter(passages.finish())
    assert counts.keys() == {(ring * 2)[place : place + 4] for place in range(len(ring))}
    assert all(abs(count - 1000) < 4 * 1000**0.5 for count in counts.values())
    samples = [sample_of_each((("a", i) for i in range(5)), 2, seed)["a"] for seed in range(2000)]
    pairs = collections.Counter(map(tuple, samples))
    assert len(pairs) == 20
    assert all(abs(count - 100) < 40 for count in pairs.values())


@pytest.mark.parametrize("name", ["a.txt", "a.conllu"])
@pytest.mark.parametrize("how", [{}, {"max_examples": 300}, {"max_examples": 20, "streams": False}])
def test_a_corpus_that_is_held_gives_the_task_of_its_sentences(name, how, tmp_path):
    path, folder = written(tmp_path / name, DOCUMENTS), tokenizer_in(tmp_path)
    task, count = corpus_task(path, folder, window=8, **how), how.get("max_examples", 0)
    held = subword_task(read_corpus(path), folder, window=8, max_examples=count)
    assert (task_digest(task), task.notes) == (task_digest(held), held.notes)


def test_every_format_gives_the_same_sample_whatever_its_size(tmp_path, monkeypatch):
    folder, names = tokenizer_in(tmp_path), ["txt", "txt.gz", "jsonl", "csv", "tsv", "parquet"]
    single = corpus_task(written(tmp_path / "a.json", DOCUMENTS), folder, **SMALL)
    assert STREAMED in single.notes
    monkeypatch.setattr(files, "MAX_BYTES", 2**12)
    for name in names:
        task = corpus_task(written(tmp_path / f"a.{name}", DOCUMENTS), folder, **SMALL)
        assert task_digest(task) == task_digest(single), name
    assert task_digest(corpus_task(tmp_path / "a.txt", folder, seed=1, **SMALL)) != task_digest(
        task
    )
    with pytest.raises(DataError, match="the limit for a file that is read whole"):
        corpus_task(tmp_path / "a.json", folder, **SMALL)


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
def test_windows_are_true_text_and_copies_are_on_one_side(template, tmp_path):
    folder, start = tokenizer_in(tmp_path, template=template), [1] * (template != "$A")
    respaced = [f" {text}".replace(" ", "  ") for text in DOCUMENTS]
    path = written(tmp_path / "a.txt", (DOCUMENTS + respaced) * 2)
    seen = []
    for split in corpus_task(path, folder, window=8, max_examples=150).splits.values():
        assert split.inputs.shape == (150, 8)
        assert set(split.weights.sum(1)) == {8 - len(start)}
        assert not start or set(split.inputs[:, 0]) == {1}
        ids = np.array(windows_of(split))
        before, after = ids[:, :-1], ids[:, 1:]
        assert (after == np.where(before % 6 == 2, 2, before + 1))[before > 2].all()
        assert (after % 6 == 3)[(before <= 2) & (after > 2)].all()
        seen.append(set(ids[ids > 2].tolist()))
        assert np.histogram(list(seen[-1]), 4, (0, 6003))[0].min() > 0
    assert sum(map(len, seen)) == len(set.union(*seen))


@pytest.mark.parametrize("letters", [5, 19])
def test_every_token_has_the_same_chance_and_errors_are_honest(letters, tmp_path):
    """Half of the tokens are of one letter. The longer ones need a second reading."""
    folder = tokenizer_in(tmp_path, ["a", "x" * letters])
    texts = [" ".join([word] * 999) for word in ("a", "x" * letters) for _ in range(6)]
    named = {
        "train": written(tmp_path / "a.txt", texts),
        "val": written(tmp_path / "b.txt", ["a a"]),
    }
    means, errors = [], []
    for seed in range(40):
        task = corpus_task(named, folder, window=32, max_examples=25, seed=seed)
        assert task.splits["train"].weights.all()
        short = (task.splits["train"].targets == 3).mean(1)
        means.append(short.mean())
        errors.append(short.std(ddof=1) / 5)
    assert STREAMED in task.notes
    assert windows_of(task.splits["val"]) == [[3, 3, 2]]
    assert np.mean(means) == pytest.approx(0.5, abs=3 * 0.1 / 40**0.5)
    assert np.std(means) / np.mean(errors) == pytest.approx(1, abs=0.3)


def test_one_huge_line_is_cut_between_words(tmp_path, monkeypatch):
    for module, name, value in [(streaming, "MAX_LINE", 9000), (files, "MAX_LINE", 9000)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(files, "_PIECE", 200)
    monkeypatch.setattr(files, "_BLOCK", 1000)
    path = written(tmp_path / "a.txt", [" ".join(WORDS)])
    assert "".join(files.read_document(path).lines_or_pieces(9000)) == " ".join(WORDS)
    for split in corpus_task(path, tokenizer_in(tmp_path), **SMALL).splits.values():
        ids = np.array(windows_of(split))
        assert (ids.shape, ids.min() > 1) == ((20, 9), True)
        assert (np.diff(ids) == 1)[(ids[:, 1:] > 2) & (ids[:, :-1] > 2)].all()


def test_labelled_sentences_are_sampled_whole(tmp_path):
    task = corpus_task(
        written(tmp_path / "a.conllu", DOCUMENTS * 2), tokenizer_in(tmp_path), **SMALL
    )
    assert STREAMED in task.notes
    firsts = [set(split.inputs[:, 1].tolist()) for split in task.splits.values()]
    assert sum(map(len, firsts)) == len(set.union(*firsts)) > 50
    val = task.splits["val"]
    assert np.array_equal(val.inputs[:, 1:] % 10, val.annotations["upos"][:, 1:])


def test_a_few_books_still_give_every_split(tmp_path):
    books = [" ".join(WORDS[first : first + 2000]) for first in range(0, 6000, 2000)]
    path, folder = written(tmp_path / "a.txt", books), tokenizer_in(tmp_path)
    for seed in range(4):
        assert {"train", "val"} <= corpus_task(path, folder, seed=seed, **SMALL).splits.keys()


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ({}, '{"text": "w3"', "line 1001: not valid JSON"),
        ({}, '{"text": "w3", "split": "val"}', "1 of 1001 sentences have a `split`"),
        ({"split": "train"}, "", "needs both a train and a val split"),
        ({"pos": list("ABCDEF")}, '{"text": "w3", "pos": []}', "`pos` has an entry for each word"),
    ],
)
def test_a_mistake_anywhere_in_a_long_corpus_is_refused(first, last, message, tmp_path):
    lines = [json.dumps({"text": text, **first}) for text in DOCUMENTS]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, last]))
    with pytest.raises(DataError, match=message):
        corpus_task(tmp_path / "a.jsonl", tokenizer_in(tmp_path), **SMALL)


def peak_of(function, *args, **how):
    tracemalloc.start()
    try:
        function(*args, **how)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.tsv"])
def test_memory_does_not_grow_with_the_file(name, tmp_path):
    folder, peaks = tokenizer_in(tmp_path, []), []
    for count in (800, 2000):
        path = written(tmp_path / name, [f"{i}" + f" {'word' * 10}" * 50 for i in range(count)])
        peaks.append(peak_of(corpus_task, path, folder, window=2, max_examples=20))
    assert peaks[1] - peaks[0] < 2**19


@pytest.mark.parametrize("start", [[], [1]])
def test_a_long_sequence_of_ids_is_sampled_in_blocks(start, tmp_path, monkeypatch):
    monkeypatch.setattr(token_ids, "_BLOCK", 1000)
    np.save(path := tmp_path / "ids.npy", np.arange(1, 40_002, dtype=np.uint16))
    how = {"window": 8, "start": lambda: start, "streams": True}
    task = ids_task(path, max_examples=100, **how)
    assert (task.vocabulary, STREAMED in task.notes) == (40_002, True)
    for split in task.splits.values():
        windows = windows_of(split)
        assert len({ids[0] for ids in windows}) == 100
        assert all(set(np.diff(ids)) == {1} for ids in windows)
        assert np.histogram([ids[0] for ids in windows], 4, (0, 40_002))[0].min() > 10
        assert (set(split.inputs[:, 0]) == {1}) == bool(start)
    held = ids_task(path, max_examples=1000, **how | {"streams": False})
    assert task_digest(ids_task(path, max_examples=1000, **how)) == task_digest(held)


def test_rows_of_ids_are_never_all_held_and_copies_are_on_one_side(tmp_path, monkeypatch):
    monkeypatch.setattr(token_ids, "_BLOCK", 2**14)
    rows = np.tile(np.arange(200)[:, None] + np.arange(512), (20, 1))
    np.save(path := tmp_path / "ids.npy", rows)
    assert peak_of(ids_task, path, max_examples=10, streams=True) < rows.nbytes / 10
    splits = ids_task(path, max_examples=100, streams=True).splits.values()
    firsts = [set(split.inputs[:, 0].tolist()) for split in splits]
    assert sum(map(len, firsts)) == len(set.union(*firsts))
