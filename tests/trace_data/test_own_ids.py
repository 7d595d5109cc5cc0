"""A model sees the ids that its own tokenizer, and its own training, would give it."""

import csv
import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.schemas import Manifest
from trace_data import DataError, Sentence, language_task, read_corpus, subword_task
from trace_data.storage import task_digest

END = "<|endoftext|>"
LINE = " the cafe\u0301\u200b  sent\ther \ufeffre\u0301sume\u0301\u2028\x1b\u00a0back "
PARAGRAPH = f'{LINE}\r\n\n"and" \nmore\n\u0301\n'


def save(tokenizer, folder, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def of_bytes():
    """It gives other ids for any change to a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([END])
    return tokenizer


def of_words(template="$A", count=60):
    """The word `wN` has the id N, from 3."""
    names = ["<unk>", "<s>", "</s>", *(f"w{i}" for i in range(3, count))]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return tokenizer


def task_of(sentences, folder, **how):
    both = [dataclasses.replace(s, split=split) for split in ("train", "val") for s in sentences]
    return subword_task(both, folder, **how)


def val_of(sentences, folder, **how):
    return task_of(sentences, folder, **how).splits["val"]


def stream(split):
    return [int(split.inputs[0, 0]), *split.targets[split.weights > 0].tolist()]


def documents(*texts):
    return [Sentence(text.split(), text=text) for text in texts]


def table(*rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


FILES = {
    "plain.txt": (LINE, f"\ufeff{LINE}\r\n"),
    "table.csv": (PARAGRAPH, table(["id", "text"], [1, PARAGRAPH])),
    "unquoted.csv": (LINE, table(["id", "text"], [1, LINE])),
    "table.tsv": (PARAGRAPH, table(["text", "id"], [PARAGRAPH, 1], delimiter="\t")),
    "padded.csv": ("cafe\u0301, sir", 'id, text\n1, "cafe\u0301, sir"\n'),
    "raw.jsonl": (PARAGRAPH, json.dumps({"text": PARAGRAPH}, ensure_ascii=False)),
    "raw.json": (PARAGRAPH, json.dumps([PARAGRAPH], ensure_ascii=False)),
    "escaped.jsonl": (PARAGRAPH, json.dumps({"text": PARAGRAPH})),
    "words.jsonl": ("cafe\u0301 sir", json.dumps({"tokens": ["cafe\u0301", "sir"]})),
    "table.parquet": (PARAGRAPH, pd.DataFrame({"text": [PARAGRAPH]}).to_parquet()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_ids_of_the_text_as_written(name, tmp_path):
    (text, content), tokenizer = FILES[name], save(of_bytes(), tmp_path)
    val = val_of(read_corpus(written(tmp_path, name, content)), tmp_path)
    assert stream(val) == tokenizer.encode(text + END).ids


def row(number, form, tag="_", misc="_"):
    return "\t".join([str(number), form, "_", tag, *"_____", misc]) + "\n"


CAFE, NO_SPACE = "cafe\u0301", "SpaceAfter=No"
TREE = row(1, "le", "A") + row(2, CAFE, "B", NO_SPACE) + row(3, "!", "C")
CONTRACTED = row("1-2", "du") + row(1, "de", "D") + row(2, "le", "A") + row(3, CAFE, "B")
SPLIT_UP = row("1-2", "don't", misc=NO_SPACE) + row(1, "do", "A") + row(2, "n't", "B")
BANK = {"tokens": ["a", "-LRB-", "do", "n't", "``", "a", "-RRB-", "."], "upos": list("ABCDEFGH")}
SPACY = {"text": "a b\n\nc", "tokens": ["a", "b", "\n\n", "c"], "upos": list("ABCD")}
PAIR = {"tokens": ["a", "!"], "upos": ["A", "B"]}
# Each file's content, and its text with a bar after each word whose label is probed.
LABELLED = {
    "commented.conllu": (f"# text = le {CAFE}!\n{TREE}", f"le| {CAFE}|!|"),
    "bare.conllu": (TREE, f"le| {CAFE}|!|"),
    "contracted.conllu": (f"# text = du {CAFE}\n{CONTRACTED}", f"du {CAFE}|"),
    "split.conllu": (SPLIT_UP + row(3, "!", "C"), "do|n't|!|"),
    "columns.conll": (f"le A\n{CAFE} B\n", f"le| {CAFE}|"),
    "words.jsonl": (json.dumps({"tokens": ["le", CAFE], "upos": ["A", "B"]}), f"le| {CAFE}|"),
    "text.jsonl": (json.dumps({"text": f"le  {CAFE}", "upos": ["A", "B"]}), f"le|  {CAFE}|"),
    "bank.jsonl": (json.dumps({"text": "a (don't \"a).", **BANK}), "a| (do|n't| \"a|).|"),
    "other.conllu": (f"# text = Le {CAFE}!\n{TREE}", f"Le {CAFE}|!|"),
    "spacy.jsonl": (json.dumps(SPACY), "a| b|\n\nc|"),
    "sentence.jsonl": (json.dumps({"sentence": "a!", **PAIR}), "a|!|"),
    "capital.jsonl": (json.dumps({"Text": "so a!", **PAIR}), "so a|!|"),
    "string.jsonl": (json.dumps({**PAIR, "text": "a!", "tokens": "a !"}), "a|!|"),
    "named.jsonl": (json.dumps({"sentence": "s1", **PAIR}), "a| !|"),
}


@pytest.mark.parametrize("name", LABELLED)
def test_labelled_words_are_read_as_written_too(name, tmp_path):
    (content, marked), tokenizer = LABELLED[name], save(of_bytes(), tmp_path)
    val = val_of(read_corpus(written(tmp_path, name, content)), tmp_path)
    assert val.inputs[0].tolist() == tokenizer.encode(END + marked.replace("|", "")).ids
    (labels,) = val.annotations.values()
    lengths = [len(part.encode()) for part in marked.split("|")[:-1]]
    assert np.flatnonzero(labels[0] >= 0).tolist() == np.cumsum(lengths).tolist()


@pytest.mark.parametrize("tokens", [[510, 4370, 15], ["The", "Ġdog", "Ġbarks"]])
def test_tokens_that_are_not_the_texts_words_are_refused_until_it_is_named(tokens, tmp_path):
    tokenizer, text = save(of_bytes(), tmp_path), "The dog barks at me"
    record = {"text": text, "tokens": tokens, "mask": [0, 1, 1], "logprobs": [-1.0] * 3}
    file = written(tmp_path, "a.jsonl", json.dumps(record))
    with pytest.raises(DataError, match=r"labelled words are in .*--text_column"):
        val_of(read_corpus(file), tmp_path)
    val = val_of(read_corpus(file, text_column="text"), tmp_path)
    assert stream(val) == tokenizer.encode(text + END).ids


def test_a_token_of_a_found_word_and_a_missing_one_has_no_label(tmp_path):
    save(Tokenizer(models.Unigram([(x, -1.0) for x in (END, "a", "b", ").")], 0)), tmp_path)
    words = ["a", "-RRB-", ".", "b"]
    task = task_of([Sentence(words, {"self": words}, text="a).b")], tmp_path)
    names = [*task.labels["self"], None]
    assert [names[i] for i in task.splits["val"].annotations["self"][0]] == [None, "a", None, "b"]


def test_words_are_the_same_however_their_accents_are_written(tmp_path):
    digests = set()
    for index, word in enumerate(["caf\u00e9", CAFE, "ca\ufefff\u00e9"]):
        lines = [f"the {word} number {i % 20}" for i in range(30)]
        for name, content in {
            "txt": "\n".join(lines),
            "csv": table(["id", "text"], *enumerate(lines)),
            "jsonl": "\n".join(json.dumps({"text": x}, ensure_ascii=False) for x in lines),
        }.items():
            corpus = read_corpus(written(tmp_path, f"{index}.{name}", content))
            assert corpus[0].tokens == ["the", "caf\u00e9", "number", "0"]
            digests.add(task_digest(language_task(corpus)))
    assert digests == {"254ee4bd09be9bf649e543c1693dc461"}  # as released run folders hold it


def test_dropout_is_off(tmp_path):
    text = "the cat sat under another little table there " * 20
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(show_progress=False))
    expected = tokenizer.encode(text).ids
    tokenizer.model.dropout = 0.3
    assert save(tokenizer, tmp_path).encode(text).ids != expected
    assert stream(val_of(documents(text), tmp_path)) == expected


@pytest.mark.parametrize("window", [2, 5, 8, 9, 64])
def test_every_window_opens_with_one_start_token(window, tmp_path):
    save(of_words("<s> $A"), tmp_path, eos_token="</s>")
    parts = [range(3, 9), range(9, 50), range(50, 52)]
    texts = [" ".join(f"w{i}" for i in part) for part in parts]
    val = val_of(documents(*texts), tmp_path, window=window)
    expected = [token for part in parts for token in (1, *part, 2)]
    assert val.inputs.shape[1] <= window
    assert set(val.inputs[:, 0]) == {1}
    assert not np.any((val.inputs[:, 1] == 1) & (val.branches[:, 1] == 0))
    assert val.inputs[val.weights > 0].tolist() == expected[:-1]
    assert val.targets[val.weights > 0].tolist() == expected[1:]


def test_every_piece_of_a_long_sentence_opens_with_the_start_token(tmp_path):
    save(of_words("<s> $A"), tmp_path)
    words = [f"w{i}" for i in range(3, 20)]
    task = task_of([Sentence(words, {"self": words})], tmp_path, window=5)
    val, names = task.splits["val"], np.array(task.labels["self"])
    assert (set(val.inputs[:, 0]), val.inputs.shape[1]) == ({1}, 5)
    for ids, labels in ((val.inputs, val.annotations), (val.targets, val.target_annotations)):
        known = labels["self"] >= 0
        assert names[labels["self"][known]].tolist() == [f"w{i}" for i in ids[known]] == words
    assert np.array_equal(val.weights > 0, val.target_annotations["self"] >= 0)


@pytest.mark.parametrize("window", [2, 5, 17])
def test_a_long_sentence_with_no_start_token_has_every_token_predicted_once(window, tmp_path):
    save(of_words(), tmp_path, eos_token="</s>")
    words = [f"w{i}" for i in range(10, 27)]
    val = val_of([Sentence(words, {"self": words})], tmp_path, window=window)
    assert stream(val) == [2, *range(10, 27)]
    for labels in (val.annotations["self"], val.target_annotations["self"]):
        assert labels[labels >= 0].tolist() == list(range(17))


LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": {"content": "<s>"}, "eos_token": "</s>"}


@pytest.mark.parametrize(
    ("template", "config", "expected"),
    [
        ("$A", LLAMA | {"add_bos_token": True}, [1, 3, 4, 2]),
        ("<s> $A", LLAMA | {"add_bos_token": False}, [3, 4, 2]),
        ("$A", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, [1, 3, 4, 2]),
        ("$A", LLAMA | {"add_bos_token": True, "add_eos_token": True}, [1, 3, 4, 2]),
        ("<s> $A", LLAMA, [1, 3, 4, 2]),
        # transformers 4 gives these classes no start token, whatever their config says.
        ("$A", LLAMA | {"add_bos_token": True, "tokenizer_class": "GPT2Tokenizer"}, [3, 4, 2]),
        ("<s> $A", {"add_bos_token": False, "tokenizer_class": "Qwen2Tokenizer"}, [1, 3, 4]),
    ],
)
def test_a_version_4_config_decides_on_the_start_token(template, config, expected, tmp_path):
    save(of_words(template), tmp_path, **config)
    assert stream(val_of(documents("w3 w4"), tmp_path)) == expected


def test_a_start_token_that_is_asked_for_and_missing_is_refused(tmp_path):
    save(of_words(), tmp_path, add_bos_token=True)
    with pytest.raises(DataError, match="sets add_bos_token, and names no bos_token"):
        val_of(documents("w3 w4"), tmp_path)


ADDED = {"256": {"content": END, "special": True}, "257": {"content": "<new>", "lstrip": True}}


@pytest.mark.parametrize(
    ("config", "special"),
    [
        ({"add_prefix_space": True}, {}),
        ({"split_special_tokens": True}, {}),
        ({"added_tokens_decoder": ADDED}, {}),
        ({"eos_token": END}, {"eos_token": "~"}),
        ({"eos_token": END, "added_tokens_decoder": {}}, {"eos_token": "~"}),
    ],
    ids=["prefix", "split", "added", "old map", "new map"],
)
def test_the_files_beside_the_tokenizer_count_as_in_transformers(config, special, tmp_path):
    import transformers

    save(of_bytes(), tmp_path, tokenizer_class="GPT2Tokenizer", **config)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special))
    peer, text = transformers.AutoTokenizer.from_pretrained(tmp_path), f"a <new> b{END} c"
    assert stream(val_of(documents(text), tmp_path)) == [*peer(text).input_ids, peer.eos_token_id]


def with_lone_spaces(kind):
    if kind == "bytes":
        tokenizer = of_bytes()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        return tokenizer
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in (END, *"▁1234")], 0))
    if kind == "llama":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        first = [pre_tokenizers.WhitespaceSplit()] if kind == "t5" else []
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Metaspace()])
    return tokenizer


@pytest.mark.parametrize("kind", ["metaspace", "llama", "t5", "bytes"])
def test_a_word_is_scored_at_its_first_real_token(kind, tmp_path):
    tokenizer = save(with_lone_spaces(kind), tmp_path)
    val = val_of([Sentence(["12", "3", "41"], {"pos": ["NUM"] * 3})], tmp_path)
    scored = val.targets[val.target_annotations["pos"] >= 0]
    probed = val.inputs[val.annotations["pos"] >= 0]
    assert [tokenizer.id_to_token(token) for token in (*scored, *probed)] == list("134231")


def test_a_folder_with_an_earlier_releases_ids_says_so(tmp_path):
    save(of_bytes(), tmp_path)
    now = task_of(documents(CAFE), tmp_path)
    composed = task_of(documents("caf\u00e9"), tmp_path)
    for name, old in {"old": dataclasses.replace(composed, notes=()), "new": composed}.items():
        folder = RunFolder(tmp_path / name)
        folder.create(Manifest.new(old, 1, {}))
        folder.keep_task(old)
        with pytest.raises(Changed, match="a new --out folder") as refusal:
            folder.check_task(now)
        assert ("earlier release" in str(refusal.value)) == (name == "old")
        folder.check_task(composed)


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
@pytest.mark.parametrize("length", [7, 3000])
def test_a_sample_is_true_windows_from_all_over_the_text(template, length, tmp_path):
    save(of_words(template, 6003), tmp_path, eos_token="</s>")
    parts = [range(first, min(first + length, 6003)) for first in range(3, 6003, length)]
    corpus = documents(*(" ".join(f"w{i}" for i in part) for part in parts))
    task = task_of(corpus, tmp_path, window=32, max_examples=40)
    val, start = task.splits["val"], [1] * (template != "$A")
    whole = ",".join(str(token) for part in parts * 2 for token in (*start, *part, 2))
    assert val.inputs.shape == (40, 32)
    assert set(val.weights.sum(1)) == {32 - len(start)}
    for ids, targets, scored in zip(val.inputs, val.targets, val.weights > 0, strict=True):
        assert ",".join(map(str, [*ids[scored], targets[scored][-1]])) in whole
        assert ids[: len(start)].tolist() == start
    words = val.targets[(val.targets > 2) & (val.weights > 0)]
    assert np.histogram(words, 3, (0, 6003))[0].min() > 0
    assert task_digest(task_of(corpus, tmp_path, window=32, max_examples=40)) == task_digest(task)
    assert task_digest(task_of(corpus, tmp_path, max_examples=40)) == task_digest(
        task_of(corpus, tmp_path)
    )


@pytest.mark.parametrize("words", [2, 2000])
def test_every_token_has_the_same_chance_and_windows_are_independent(words, tmp_path):
    """Half of the tokens have 2 characters each, and half have 12."""
    long = "x" * 11
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, long: 2, END: 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    save(tokenizer, tmp_path)
    texts = [" ".join([word] * words) for word in ("a", long) for _ in range(16_000 // words)]
    val = val_of(documents(*texts), tmp_path, window=8, max_examples=2000)
    short, whole = (val.targets == 1).mean(1), words / (words + 1)
    assert len(short) == 2000
    assert short.mean() == pytest.approx(whole / 2, abs=3 * 0.5 / 2000**0.5)
    assert (val.targets == 3).mean() == pytest.approx(1 - whole, abs=0.01)
    assert abs(np.corrcoef(short[1:], short[:-1])[0, 1]) < 3 / 2000**0.5


def test_labelled_sentences_are_sampled_whole(tmp_path):
    save(of_words(), tmp_path)
    corpus = [Sentence([f"w{i}"] * 4, {"self": [str(i)] * 4}) for i in range(10, 60)]
    task = task_of(corpus, tmp_path, window=4, max_examples=9)
    val = task.splits["val"]
    assert len(set(val.inputs[:, 0])) == len(val) == 9
    assert np.array_equal(val.inputs - 10, val.annotations["self"])
