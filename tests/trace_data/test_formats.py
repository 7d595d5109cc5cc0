"""Tables, columns and several files, as people save them."""

import csv
import json
import random

import pandas as pd
import pytest

from trace_data import DataError, Sentence, files, language_task, read_corpus

TEXTS = ['the cat, "Tom", sat', "NA", "a dog; barks | twice", "two\nlines", "007"]
WORDS = [text.split() for text in TEXTS]
FRAME = pd.DataFrame({"Id": range(6), "Text": [*TEXTS[:2], None, *TEXTS[2:]], "tokens": 3})
NER = "EU NNP B-NP B-ORG\nrejects VBZ B-VP O\n\nPeter NNP B-NP B-PER\n# # O O\n"


@pytest.fixture
def read(tmp_path):
    def read(name, text, **how):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_corpus(tmp_path / name, **how)

    return read


def words(sentences):
    return [list(sentence.tokens) for sentence in sentences]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.txt"])
@pytest.mark.parametrize("above", ["", "My reviews, 2026\n\n"])
def test_a_table_gives_its_column_of_text(read, separator, name, above):
    assert words(read(name, above + FRAME.to_csv(sep=separator))) == WORDS
    renamed = above + FRAME.rename(columns={"Text": "Review"}).to_csv(sep=separator)
    assert words(read(name, renamed, text_column="review")) == WORDS


def test_tables_that_quote_nothing(read):
    assert words(read("a.tsv", 'sentence\tlabel\n"a b\t0\nc d"\t1\n')) == [['"a', "b"], ["c", 'd"']]
    assert words(read("a.csv", "text\nyes, no\nmaybe\n")) == [["yes,", "no"], ["maybe"]]


def test_parquet_has_text_or_lists_of_words_and_labels(tmp_path, monkeypatch):
    FRAME.to_parquet(path := tmp_path / "a.PARQUET")
    assert words(read_corpus(path)) == WORDS
    pd.DataFrame({"tokens": [["a", "b"]], "ner": [[3, -100]], "split": "Dev"}).to_parquet(path)
    assert read_corpus(path) == [Sentence(["a", "b"], {"ner": ["3", None]}, "val")]
    pd.DataFrame({"text": ["a b " * 1000] * 1000}).to_parquet(path)
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(DataError, match="over 1 MiB"):
        read_corpus(path)


def test_a_damaged_parquet_file_is_read_or_clearly_refused(tmp_path):
    sound, rng, refused = FRAME.to_parquet(), random.Random(0), 0
    for _ in range(100):
        at = rng.randrange(len(sound))
        (path := tmp_path / "a.parquet").write_bytes(
            sound[:at] + rng.randbytes(2) + sound[at + 2 :]
        )
        try:
            read_corpus(path)
        except DataError as refusal:
            assert str(path) in str(refusal)
            refused += 1
    assert refused


@pytest.mark.parametrize(
    "record",
    [
        {"text": "the cat sat", "tokens": 3},
        {"sentence": 7, "words": "3", "Text": "the cat sat"},
        {"tokens": None, "text": "the cat sat"},
    ],
)
def test_a_count_is_not_the_text(read, record):
    assert words(read("a.jsonl", json.dumps(record))) == [["the", "cat", "sat"]]


def test_the_ignored_label_is_unknown(read):
    (sentence,) = read(
        "a.jsonl", '{"body": "a b c", "tags": [1, -100, "-100"]}', text_column="body"
    )
    assert sentence.labels == {"tags": ["1", None, None]}


@pytest.mark.parametrize("above", ["", "-DOCSTART- -X- -X- O\n\n", "# id = 1\n"])
@pytest.mark.parametrize(("name", "between"), [("train.txt", " "), ("a.tsv", "\t")])
def test_a_word_and_its_tags_to_a_line(read, above, name, between):
    first, second = read(name, above + NER.replace(" ", between))
    assert words([first, second]) == [["EU", "rejects"], ["Peter", "#"]]
    assert first.labels["column_4"] == ["B-ORG", "O"]


def test_conllu_plus_is_read_by_its_header(read):
    text = (
        "# global.columns = ID UPOS FORM PARSEME:MWE\n# text = a\n1\tDET\tthe\t_\n2\tNOUN\tcat\t1\n"
    )
    labels = {"upos": ["DET", "NOUN"], "parseme:mwe": [None, "1"]}
    assert read("a.txt", text) == read("a.conllu", text) == [Sentence(["the", "cat"], labels)]


def test_characters_keep_their_words_labels(read):
    assert words(read("a.txt", "我们在北京工作。", tokens="characters")) == [
        list("我们在北京工作。")
    ]
    assert words(read("a.txt", "我们 在 北京 工作 。")) == [["我们", "在", "北京", "工作", "。"]]
    (sentence,) = read("a.jsonl", '{"text": "a bc", "pos": ["X", "Y"]}', tokens="characters")
    assert (sentence.tokens, sentence.labels) == (list("a▁bc"), {"pos": ["X", None, "Y", "Y"]})


@pytest.mark.parametrize(
    ("name", "text", "remedy", "how", "first"),
    [
        (
            "a.txt",
            "我们在北京工作。",
            "--tokens=characters",
            {"tokens": "words"},
            ["我们在北京工作。"],
        ),
        (
            "a.txt",
            "a DT\nb NN\n\nc DT\nd NN\n",
            "format=columns",
            {"format": "columns"},
            ["a", "b"],
        ),
        ("a.txt", "a DT\nb NN\n\nc DT\nd NN\n", "format=text", {"format": "text"}, ["a", "DT"]),
        ("a.txt", "id,body\n1,a b\n2,c\n", "--text_column", {"text_column": "body"}, ["a", "b"]),
        ("a.csv", "id,body\n1,a b\n", "--text_column", {"text_column": "body"}, ["a", "b"]),
        ("a.csv", "text,sentence\na,b\n", "text or sentence", {"text_column": "text"}, ["a"]),
        ("a.conll", "1 a O\n2 b O\n", "--text_column=2", {"text_column": "2"}, ["a", "b"]),
        ("a.json", '{"sentence": "s1", "text": "a"}', "could be", {"text_column": "text"}, ["a"]),
    ],
)
def test_two_readings_are_refused_until_one_is_named(read, name, text, remedy, how, first):
    with pytest.raises(DataError, match=remedy):
        read(name, text)
    assert words(read(name, text, **how))[0] == first


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,text\n1,fine\n2,yes, no\n", "line 3: the row has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: the row cannot be read"),
        ("a.csv", "id,text\n1," + "y" * files.MAX_LINE, "line 2: the line is over"),
        ("a.csv", "text,id\n\"['a', 'b']\",1\n", "line 2: the text is a printed list"),
        ("a.conll", "a X O\nb O\n", "line 2: this row has 2 columns"),
        ("a.zip", "PK", ".zip files are not read"),
    ],
    ids=range(6),
)
def test_refusals_name_the_line(read, name, text, message):
    with pytest.raises(DataError, match=message):
        read(name, text)


def test_a_row_is_not_taken_for_the_header(read):
    numbered = "1\tThe cat sat\n2\tText\n3\tA dog ran\n"
    assert words(read("a.tsv", numbered, text_column="2")) == [
        ["The", "cat", "sat"],
        ["Text"],
        ["A", "dog", "ran"],
    ]
    with pytest.raises(DataError, match="no column is named"):
        read("a.tsv", numbered)
    assert words(read("a.txt", "token\ttag\na\tO\ntext\tB-X\n\nb\tO\n", format="columns")) == [
        ["a", "text"],
        ["b"],
    ]
    assert len(read("a.txt", "a\tO\ntext\tB-X\n\nb\tO\n")) == 2


def test_lists_that_are_not_words_or_their_labels(read):
    text = '{"text": "a b", "topics": [3]}\n{"text": ""}\n{"text": "c", "topics": [4]}'
    assert read("a.jsonl", text, text_column="text") == [Sentence(["a", "b"]), Sentence(["c"])]
    assert words(read("a.jsonl", '["a", "b"]\n["c"]\n')) == [["a", "b"], ["c"]]
    with pytest.raises(DataError, match="a list of sentences"):
        read("a.json", '{"text": ["the cat sat", "a dog ran"]}')
    with pytest.raises(DataError, match="--text_column=2"):
        read("a.conll", "O\twhat\nO\tis\nO\tthis\n")


@pytest.mark.parametrize("beside", [{}, {"tokens": ["a", "b"]}])
def test_lists_about_a_whole_text_are_left_out(read, beside):
    others = [["news"], ["fits", "by chance"], [], [{"name": "x"}, {"name": "y"}], [0.5, 0.5]]
    records = [{"text": "a b", "tags": tags, "pos": ["X", "Y"], **beside} for tags in others]
    corpus = read("a.jsonl", "\n".join(map(json.dumps, records)))
    assert corpus == [Sentence(["a", "b"], {"pos": ["X", "Y"]})] * 5


def test_labels_with_one_mistake_are_not_taken_for_such_a_list(read):
    records = [{"text": "a b", "pos": ["X", "Y"]}] * 9 + [{"text": "c d e", "pos": ["X", "Y"]}]
    with pytest.raises(DataError, match=r"`pos` has an entry for each word .* not in 'c d e'"):
        read("a.jsonl", "\n".join(map(json.dumps, records)))


@pytest.mark.parametrize("logprobs", [[-1.0] * 3, [None, -1.0]])
def test_the_logprobs_of_subwords_are_left_out(read, logprobs):
    record = json.dumps({"text": "a b", "logprobs": logprobs})
    assert read("a.jsonl", record) == [Sentence(["a", "b"])]


def test_text_may_be_or_open_with_a_printed_list(read):
    texts = ['["a", "b"]', "['a', 'b'] is a list", "so it is"]
    corpus = read("a.csv", pd.DataFrame({"text": texts}).to_csv())
    assert [sentence.text for sentence in corpus] == texts


def test_half_a_character_is_the_replacement_character(read):
    (sentence,) = read("a.jsonl", json.dumps({"text": "cut 😀 \ud83d"}))
    assert (sentence.text, sentence.tokens) == ("cut 😀 \ufffd", ["cut", "😀", "\ufffd"])


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.json"])
def test_a_document_may_be_a_book(read, name):
    book, limit = 'he said, "no" ' * 80_000 + "\nthe end", csv.field_size_limit()
    frame = pd.DataFrame({"id": [1, 2], "text": [book, "short"]})
    content = frame.to_json(orient="records", lines=True)
    if name.endswith("sv"):
        content = frame.to_csv(sep="," if name == "a.csv" else "\t", index=False)
    assert [sentence.text for sentence in read(name, content)] == [book, "short"]
    assert csv.field_size_limit() == limit


def test_prose_is_not_a_table(read):
    assert len(read("a.txt", "call,text,or email me\nsoon\nor later\n")) == 3
    assert (
        len(read("a.txt", "well, text, and more\nyes, no, maybe so\none, two, three four\n")) == 3
    )


def test_several_files_are_all_read_and_keep_their_splits(tmp_path, cli):
    names = ["en-train.txt", "DevSet.txt", "en-test.txt", "latest.txt", "more.txt"]
    train, dev, test, *others = paths = [tmp_path / name for name in names]
    for index, path in enumerate(paths):
        path.write_text(f"the cat {index}\n" * (index + 1))

    def splits(files):
        return [sentence.split for sentence in read_corpus(files)]

    assert splits([train, dev, test]) == ["train", "val", "val", "test", "test", "test"]
    assert splits({"train": [dev], "dev": train}) == ["train", "train", "val"]
    assert splits(others) == [""] * 9
    with pytest.raises(DataError, match=r"latest\.txt: 1 of 5 sentences have a `split`"):
        splits([train, others[0]])
    for index, flags in enumerate([(train, dev), (f"train={train}", f"val={dev}")]):
        out = tmp_path / str(index)
        assert cli("generate", *(f"--corpus={flag}" for flag in flags), f"--out={out}")[0] == 0
        assert splits(out / "corpus.jsonl") == ["train", "val", "val"]
    assert json.loads(cli("inspect", train, dev)[1])["splits"] == {"train": 1, "val": 2}


def test_a_corpus_whose_validation_words_are_all_new_was_misread(read):
    joined = "".join(f"the,cat,number,{index}\n" for index in range(100))
    with pytest.raises(DataError, match=r"10 of the 10 validation words never occur.*misread"):
        language_task(read("a.txt", joined))


def test_no_sentence_is_dropped_for_the_name_of_its_split():
    corpus = [Sentence(["a"], split=split) for split in ("train", "val", "dev")]
    assert len(language_task(corpus).splits["val"]) == 2
    with pytest.raises(DataError, match="the split ''"):
        language_task([*corpus, Sentence(["a"])])
