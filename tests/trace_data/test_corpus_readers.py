import bz2
import dataclasses
import gzip
import json
import lzma
import os
import random
import unicodedata

import numpy as np
import pytest
from xopen import xopen

from trace_data import (
    DataError,
    alchemy_task,
    files,
    generate_corpus,
    language_task,
    read_corpus,
    read_episodes,
)
from trace_data.corpus import json_lines
from trace_data.storage import load_task, save_task, task_digest


def row(number, form, upos="_", relation="_"):
    return "\t".join([str(number), form, "_", upos, "_", "_", "0", relation, "_", "_"]) + "\n"


PUBLISHED = {
    "sentence": "noun1 TRANSITIVE_VERB8 adjective2 noun1 café",
    "semantics": "∃e (Agent(e, noun1) ∧ Patient(e, noun1))",
}
SAMPLES = {
    ".txt": "the café opens\na dog barks twice\n",
    ".jsonl": '{"tokens": ["the", "café"], "pos": ["DET", null]}\n'
    '{"text": "a dog", "pos": ["DET", "NOUN"]}\n',
    ".conllu": "# text = x\n"
    + row("1-2", "du")
    + row(1, "de", "ADP", "case")
    + row(2, "le", "DET", "det")
    + row(2.1, "_")
    + row(3, "café", "NOUN", "root")
    + "\n"
    + row(1, "#", "SYM")
    + "\n",
    ".csv": 'id,text\n1,the café opens\n2,"a dog, barking"\n',
    ".tsv": 'text\tid\nthe café opens\t1\n"a dog\t2\n',
    ".conll": "the DET O\ncafé NOUN B-LOC\n\na DET O\n",
    ".conllup": "# global.columns = FORM UPOS\nthe\tDET\ncafé\tNOUN\n",
    ".json": json.dumps([PUBLISHED], indent=1, ensure_ascii=False),
}
SAVED_AS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32 without a mark": lambda text: text.encode("utf-32-le"),
    "big-endian utf-32 without a mark": lambda text: text.encode("utf-32-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n\t\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "spaces": lambda text: text.replace(" ", "   ").replace("\n", " \n").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("suffix", SAMPLES)
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them(tmp_path, suffix, way):
    name = f"mon été 2{suffix.upper()}" + {"gzip": ".GZ", "bz2": ".bz2", "xz": ".XZ"}.get(way, "")
    clean = read_corpus(saved(tmp_path, f"clean{suffix}", SAMPLES[suffix]))
    assert "café" in clean[0].tokens
    assert read_corpus(saved(tmp_path, name, SAVED_AS[way](SAMPLES[suffix]))) == clean


def test_compression_is_told_from_the_content_and_not_the_name(tmp_path):
    clean = read_corpus(saved(tmp_path, "a.csv", SAMPLES[".csv"]))
    with xopen(tmp_path / "a.csv.zst", "wt", threads=0) as file:
        file.write(SAMPLES[".csv"])
    assert (tmp_path / "a.csv.zst").read_bytes().startswith(bytes.fromhex("28b52ffd"))
    assert read_corpus(tmp_path / "a.csv.zst") == clean
    assert read_corpus(saved(tmp_path, "unpacked.csv.gz", SAMPLES[".csv"])) == clean


@pytest.mark.parametrize("escaped", [False, True])
def test_a_byte_order_mark_is_no_part_of_a_word_however_json_spells_it(tmp_path, escaped):
    records = [{"text": "so good\ufeff"}, {"tokens": ["a", "\ufeff", "b"], "pos": list("XYZ")}]
    lines = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    first, second = read_corpus(saved(tmp_path, "a.jsonl", lines))
    assert (first.tokens, first.text) == (["so", "good"], "so good\ufeff")
    assert (second.tokens, second.labels) == (["a", "b"], {"pos": ["X", "Z"]})


def test_conllu_ranges_and_empty_nodes_are_not_words(tmp_path):
    first, second = read_corpus(saved(tmp_path, "a.conllu", SAMPLES[".conllu"]))
    assert first.tokens == ["de", "le", "café"]
    assert first.labels == {"upos": ["ADP", "DET", "NOUN"], "deprel": ["case", "det", "root"]}
    assert (second.tokens, second.labels["deprel"]) == (["#"], [None])


def test_the_authors_formats(tmp_path):
    (sentence,) = read_corpus(saved(tmp_path, "a.json", SAMPLES[".json"]))
    assert sentence.labels == {
        "pos": ["NOUN", "TRANSITIVE_VERB", "ADJ", "NOUN", None],
        "roles": ["AGENT", None, None, "PATIENT", None],
    }
    text = "noun5 motion_verb7s location9"
    entry = {
        "sentence": text,
        "semantic_roles": {"arg1": {"word": "location9", "role": "Goal", "position": 2}},
    }
    for content, roles in (
        ([text], None),
        ([entry], [None, None, "GOAL"]),
        ({"corpus": [entry]}, [None, None, "GOAL"]),
    ):
        (sentence,) = read_corpus(saved(tmp_path, "b.json", json.dumps(content)))
        assert sentence.labels["pos"] == ["NOUN", "MOTION_VERB", "LOCATION"]
        assert sentence.labels.get("roles") == roles


@pytest.mark.parametrize("seed", range(3))
def test_a_generated_corpus_gives_the_same_task_from_its_file_and_from_storage(tmp_path, seed):
    corpus = generate_corpus(100, lexicon="compact", seed=seed)
    task = language_task(corpus)
    assert task.splits["val"].logprobs is not None
    assert task_digest(
        language_task(read_corpus(saved(tmp_path, "c.jsonl", "".join(json_lines(corpus)))))
    ) == task_digest(task)
    with (tmp_path / "t.npz").open("wb") as file:
        save_task(task, file)
    assert task_digest(load_task(tmp_path / "t.npz")) == task_digest(task)
    assert task_digest(dataclasses.replace(task, classes=task.classes + 1)) != task_digest(task)


@pytest.mark.parametrize("seed", range(10))
def test_any_words_survive_json_lines_and_text(tmp_path, seed):
    rng = random.Random(seed)
    sentences = [
        [
            "".join(rng.choices("ab$=\"'\\<é語😀,#", k=rng.randint(1, 5)))
            for _ in range(rng.randint(1, 6))
        ]
        for _ in range(9)
    ]
    forms = {
        "a.txt": ["\t".join(s) for s in sentences],
        "a.jsonl": [json.dumps({"tokens": s}) for s in sentences],
    }
    for name, lines in forms.items():
        assert [s.tokens for s in read_corpus(saved(tmp_path, name, "\n".join(lines)))] == sentences


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\ncafé".encode("cp1252"), "line 2: byte 0xe9 is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbffine\ncaf\xe9 x", "line 2: byte 0xe9 is not UTF-8"),
        ("a.json", '[\r"a",\r"b" "c"]', "line 3: not valid JSON"),
        ("a.txt", " \n", "line 1: the file is empty"),
        ("a.txt", b"a\n\x00\x01\x02" + b"x" * 50, "line 2: control character"),
        ("a.txt", "x\n" + "y" * (files.MAX_LINE + 1), "line 2: the line is over"),
        ("a.txt.gz", gzip.compress(b"some words")[:-6], "compressed data is damaged"),
        ("a.txt.bz2", bz2.compress(b"some words")[:-6], "compressed data is damaged"),
        ("a.txt.xz", lzma.compress(b"some words")[:-6], "compressed data is damaged"),
        (
            "a.jsonl",
            '{"tokens": ["a"]}\n{"tokens": ["a"], "pos": ["X", "Y"]}',
            "line 2: `pos` has 2 entries for 1 words",
        ),
        ("a.jsonl", '{"tokens": ["a"]}\n\n{"tokens": ["a"', "line 3: not valid JSON"),
        ("a.jsonl", '{"tokens": ["a"], "tokens": ["b"]}', "line 1: the key 'tokens' appears twice"),
        ("a.jsonl", '{"tokens": [1.5]}', "line 1: `tokens` holds"),
        ("a.json", "[" * 100_000, "line 1: the JSON is nested"),
        (
            "a.json",
            '[\n"fine",\n{"sentence": "a b", "semantics": "Agent(e, c)"}]',
            "line 3: record 2: the semantics",
        ),
        ("a.conllu", row(1, "a") + row(1, "b"), "line 2: the id is '1' where 2 is due"),
        ("a.conllu", row(1, "a") + "2\tb\n", "line 2: a CoNLL-U row has 10 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_refusals_name_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError) as refusal:
        read_corpus(saved(tmp_path, name, content))
    assert name in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch, library):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(DataError, match="over 1 MiB"):
        read_corpus(saved(tmp_path, "a.txt", library.compress(b"a b\n" * 2**19)))


ODD_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**400,
    float("nan"),
    "",
    "\ud800",
    "x y",
    [],
    [[]],
    [None],
    {},
    {"a": {}},
    {"a": {"word": []}},
]


def mutated_value(value, rng):
    if isinstance(value, list | dict) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated_value(value[key], rng)
        return value
    return rng.choice(ODD_VALUES)


def mutated(text, rng):
    if text[0] in "[{" and rng.random() < 0.5:
        return json.dumps(mutated_value(json.JSONDecoder().raw_decode(text)[0], rng)).encode()
    data = bytearray(text.encode())
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 9, 400])] = rng.choice(
            [
                b"",
                rng.randbytes(1),
                data[other : other + 20],
                rng.choice(b'" { } [ ] , : - . 0 9 _'.split()),
                b"\t",
                b"\n",
            ]
        )
    return bytes(data)


@pytest.mark.parametrize("kind", [*SAMPLES, "generated", "exported", "episodes"])
def test_every_fuzzed_file_is_read_or_clearly_refused(tmp_path, two_episodes, kind):
    exported = {
        "corpus": [
            PUBLISHED
            | {"semantic_roles": {"arg0": {"word": "noun1", "role": "Agent", "position": 0}}}
        ]
    }
    others = {
        "generated": lambda: "".join(json_lines(generate_corpus(10, lexicon="compact"))),
        "exported": lambda: json.dumps(exported),
        "episodes": lambda: two_episodes,
    }
    text, rng, outcomes = SAMPLES.get(kind) or others[kind](), random.Random(0), []
    for _ in range(int(os.environ.get("FUZZ_CASES", 300))):
        path = saved(tmp_path, f"f{kind if kind in SAMPLES else '.json'}", mutated(text, rng))
        try:
            read = read_episodes(path) if kind == "episodes" else read_corpus(path)
        except DataError as refusal:
            assert str(path) in str(refusal)
            assert "\n" not in str(refusal)
            outcomes.append(False)
        else:
            both = (
                [dataclasses.replace(s, split=split) for split in ("train", "val") for s in read]
                if kind != "episodes"
                else None
            )
            task = alchemy_task(read, read) if both is None else language_task(both)
            outcomes.append(task.splits["val"].weights.any())
    assert 0 < np.mean(outcomes) < 1
