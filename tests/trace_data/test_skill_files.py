"""Records of every usual shape and format become the right examples, or are refused clearly."""

import gzip
import json
import tracemalloc

import pandas as pd
import pytest

from trace_data import DataError
from trace_data.formats.skill_examples import SECOND_TEXT
from trace_data.formats.skills import (
    check_skill_opening,
    holds_records,
    read_examples,
)

ASKED = "Question: Who barks?\nAnswer:"
USER, GOOD = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
BAD = {"role": "assistant", "content": "No"}


def save(folder, records, name="a.jsonl"):
    path, table = folder / name, pd.DataFrame(records) if "json" not in name else None
    if name.endswith(".parquet"):
        table.to_parquet(path)
    elif table is not None:
        table.to_csv(path, index=False, sep="\t" if name.endswith(".tsv") else ",")
    elif name.endswith(".json"):
        path.write_text(json.dumps(records, indent=1))
    else:
        data = "\n".join(map(json.dumps, records)).encode()
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


def read(path, classes=(), most=0, seed=0, **columns):
    return read_examples(path, columns, classes, most, seed)


def asked(**fields):
    return {"question": "Who barks?", **fields}


CHOICE = ("choices", ASKED, (" cats", " dogs"), 1)
PAIR = ("pairs", "user: Hi", ("Yes", "No"), 0)
SHAPES = {
    "blimp": (
        {"sentence_good": "Dogs bark.", "sentence_bad": "Dogs barks.", "one_prefix_prefix": "Dogs"},
        ("pairs", "", ("Dogs bark.", "Dogs barks."), 0),
    ),
    "preference": (
        {"prompt": "Dogs", "chosen": " bark", "rejected": "purr"},
        ("pairs", "Dogs", (" bark", " purr"), 0),
    ),
    "implicit": (
        {"chosen": "All dogs bark.", "rejected": "All dogs barks."},
        ("pairs", "All dogs", (" bark.", " barks."), 0),
    ),
    "chat preference": ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, PAIR),
    "ultrafeedback": (
        {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
        PAIR,
    ),
    "preference beside its chosen turns": (
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No", "messages": [USER, GOOD]},
        ("pairs", "Hi", (" Yes", " No"), 0),
    ),
    "preference after turns": ({"messages": [USER, GOOD], "chosen": "Yes", "rejected": "No"}, PAIR),
    "aqua": (asked(options=["A)cats", "B)dogs"], rationale="So.", correct="B"), CHOICE),
    "mmlu": (asked(choices=["cats", "dogs"], answer=2), CHOICE),
    "arc": (asked(choices={"text": ["cats", "dogs"], "label": ["1", "2"]}, answerKey="2"), CHOICE),
    "lettered": (asked(A="cats", B="dogs", C="", Answer="b"), CHOICE),
    "by text": (asked(choices=["cats", "dogs"], answer="dogs"), CHOICE),
    "medqa": (asked(options={"A": "cats", "B": "dogs"}, answer="dogs", answer_idx="B"), CHOICE),
    "piqa": (
        {"goal": "Who barks?", "sol1": "dogs", "sol2": "cats", "label": 0},
        ("choices", ASKED, (" dogs", " cats"), 0),
    ),
    "sciq": (
        asked(distractor1="cats", distractor2="eels", correct_answer="dogs", support=" Woof."),
        ("choices", f"Woof.\n{ASKED}", (" cats", " eels", " dogs"), 2),
    ),
    "hellaswag": (
        {"activity_label": "Pets", "ctx_a": "[header] Walk [title] Go.", "ctx_b": "a dog"}
        | {"ctx": "unused", "endings": ["barks [step] on.", "flies."], "label": "0"},
        ("choices", "Pets: Walk. Go. A dog", (" barks on.", " flies."), 0),
    ),
    "winogrande": (
        {"sentence": "The _ barks.", "option1": "cat", "option2": "dog", "answer": "2"},
        ("choices", "The", (" cat barks.", " dog barks."), 1),
    ),
    "completion": ({"prompt": "a?", "completion": "b"}, ("completions", "a?", ("b",), 0)),
    "gsm8k": (asked(answer="Dogs."), ("completions", ASKED, (" Dogs.",), 0)),
    "alpaca": (
        {"instruction": "Add.", "input": "1 1", "output": "2", "text": "unused"},
        ("completions", "user: Add.\n\n1 1", ("2",), 0),
    ),
    "messages": ({"messages": [USER, GOOD]}, ("completions", "user: Hi", ("Yes",), 0)),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        ("completions", "user: Hi", ("Yes",), 0),
    ),
    "text": ({"text": "Dogs bark.", "label": 1}, ("text", "", ("Dogs bark.",), 0)),
}
NESTED = {
    "openai preference": (
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        PAIR,
    ),
    "original arc": (
        {
            "question": {
                "stem": "Who barks?",
                "choices": [{"text": "cats", "label": "A"}, {"text": "dogs", "label": "B"}],
            },
            "answerKey": "B",
        },
        CHOICE,
    ),
    "parts": (
        {"messages": [USER, GOOD | {"content": [{"type": "text", "text": "Yes"}]}]},
        ("completions", "user: Hi", ("Yes",), 0),
    ),
}


@pytest.mark.parametrize("shape", [*SHAPES, *NESTED])
def test_each_usual_shape_in_each_format(tmp_path, shape):
    record, (kind, *expected) = (SHAPES | NESTED)[shape]
    names = ["a.jsonl", "a.jsonl.gz", "a.json"]
    paths = [save(tmp_path, [record] * 2, name) for name in names]
    if shape in SHAPES:
        paths += [save(tmp_path, [record] * 2, name) for name in ("a.parquet", "a.csv", "a.tsv")]
        # By way of parquet, pandas prints a list as NumPy does.
        pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "numpy.csv")
        paths.append(tmp_path / "numpy.csv")
    for path in paths:
        check_skill_opening(path)
        found = read(path)
        assert (found.kind, found.examples) == (kind, [(0, *expected), (1, *expected)]), path


def choices(answers, options=("x", "y", "z")):
    return [asked(choices=options, answer=answer) for answer in answers]


@pytest.mark.parametrize(
    ("records", "columns", "rights"),
    [
        (choices([1, 2, 0]), {}, [1, 2, 0]),
        (choices([1, "2", 3.0]), {}, [0, 1, 2]),
        (choices([1, 2]), {"answer_from_1": "answer"}, [0, 1]),
        (choices([1, 2]), {"answer_from_0": "Answer"}, [1, 2]),
        (choices([1, 9], ["9", "1", "2"]), {}, [1, 0]),
        (choices([1, 3], [1, 2, 3]), {}, [0, 2]),
        (choices(["(c)", None, "A"]), {}, [2, 0]),
    ],
)
def test_the_whole_file_says_how_answers_are_written(tmp_path, records, columns, rights):
    assert [x.right for x in read(save(tmp_path, records), **columns).examples] == rights


def test_a_record_outside_the_sample_decides_too(tmp_path):
    found = read(save(tmp_path, choices([1] * 200 + [3])), most=3)
    assert [(x.place < 200, x.right) for x in found.examples] == [(True, 0)] * 3


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            choices([1, 2]),
            "from 0 or a number from 1. Say which with --skill_columns=answer_from_0=",
        ),
        (choices([0, 1], [1, 0, 5]), "from 0 or the option's text"),
        (choices([0, 1, 3]), "line 3: this answer can only be a number from 1"),
        (choices(["A", "D"]), "line 2: the answer 'D' is no letter"),
        (choices([-1, "", "A"]), "2 of 3 records have no answer"),
        ([{"Q": "a", "R": "b"}], "the columns are q, r.*--skill_columns=prompt=Q,completion=A"),
        ([{"prompt": "a", "response": "b", "output": "c"}], "could be response or output"),
        ([{"choices": ["b", "c"], "answer": "A"}], "hold the question"),
        ([asked(first="a", second="b", answer="B")], "key to multiple choice"),
        ([{"text": "a", "choices": ["b", "c"]}], "choices but none of answer"),
        ([{"prompt": "a", "completion": "b"}, {"text": "c"}], "line 2: .* opens with completions"),
        ([{"prompt": "a", "completion": "b", "label": False}], "unwanted"),
        ([{"messages": [USER, {"role": "robot", "content": "a"}]}], "role is 'robot'"),
        ([{"messages": [USER | {"content": [{"type": "image"}]}, GOOD]}], "only text is read"),
        ([asked(choices="a|b", answer="A")], "not a list"),
        ([{"sentence": "A [MASK].", "answer": "b"}], "completion but none of prompt"),
        ([asked(text="a", choices=["b", "c"], answer="A")], "could be a passage"),
        ([{"messages": [USER, GOOD, USER], "response": "a"}], "completion=response"),
        ([{"prompt": "a", "completion": "b", "label": x} for x in (0, 1, 2)], "label is 2"),
        ([[1, 2], [3]], "must be an object"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused(tmp_path, records, message):
    with pytest.raises(DataError, match=message):
        read(save(tmp_path, records))


def test_other_columns_are_named(tmp_path):
    path = save(tmp_path, [{"Q": "Who barks?", "X": "cats", "Y": "dogs", "K": "B"}], "a.csv")
    assert read(path, question="Q", choices="X+Y", answer="K").examples == [(0, *CHOICE[1:])]
    assert read(path, prompt="Q", answer="Y").examples == [(0, "Who barks?", ("dogs",), 0)]
    with pytest.raises(DataError, match="names z, but the columns are q, x, y, k"):
        read(path, prompt="Q", completion="Z")
    with pytest.raises(DataError, match="The roles are prompt"):
        read(path, promt="Q")


@pytest.mark.parametrize(
    ("fields", "columns", "prompt", "unread"),
    [
        ({"prompt": "p", "context": "c"}, {}, "p", "context, "),
        ({"prompt": "p", "x": "c"}, {"context": "x"}, "c\n\np", ""),
        ({"prompt": "p", "x": "Who barks?"}, {"question": "x"}, ASKED, "prompt, "),
        (asked(instruction="i", input="n"), {}, f"i\nn\n{ASKED}", ""),
        (asked(text="t"), {"context": "text"}, f"t\n{ASKED}", ""),
        (asked(text="t"), {"text": ""}, ASKED, "text, "),
    ],
)
def test_the_model_reads_just_the_columns_that_the_note_says(
    tmp_path, fields, columns, prompt, unread
):
    record = fields | {"choices": ["a", "b"], "answer": "B", "id": 1}
    found = read(save(tmp_path, [record]), **columns)
    assert found.examples[0].prompt == prompt and f"and not {unread}id " in found.notes[0]


def test_turns_that_datasets_stores_as_json(tmp_path):
    import datasets

    calls = [[{"name": "f", "arguments": {name: 1}}] for name in "xy"]
    tools = [[{"name": "f", "parameters": {name: {"type": "number"}}}] for name in "xy"]
    records = [
        {"messages": [USER, GOOD | {"tool_calls": call}], "tools": tool}
        for call, tool in zip(calls, tools, strict=True)
    ]
    path = tmp_path / "a.parquet"
    datasets.Dataset.from_list(records, on_mixed_types="use_json").to_parquet(path)
    assert read(path).drafts == read(save(tmp_path, records)).drafts


def test_a_table_without_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("Who barks?,cats,dogs,B\nWho barks?,1,2,A")
    assert read(path).examples[0] == (0, *CHOICE[1:])
    assert read(path, chosen="3", rejected="2").examples[1] == (1, "", ("2", "1"), 0)


def test_unwanted_answers_are_left_out_and_counted(tmp_path):
    records = [{"prompt": "a", "completion": "b", "label": x} for x in (False, False, True)]
    for name in ("a.jsonl", "a.csv"):
        found = read(save(tmp_path, records, name))
        assert [example.place for example in found.examples] == [2]
        assert "2 of 3 records are marked as unwanted" in found.notes[-1]


@pytest.mark.parametrize(
    ("labels", "rights"), [([1, 1], [1, 1]), ([1, 2], [0, 1]), (["Yes", "no"], [1, 0])]
)
def test_a_classifier_s_labels(tmp_path, labels, rights):
    records = [{"premise": "a", "hypothesis": "b", "label": label} for label in labels]
    found = read(save(tmp_path, records), ("no", "yes"))
    assert found.kind == "labels"
    assert [x[1:] for x in found.examples] == [
        (f"a{SECOND_TEXT}b", ("no", "yes"), r) for r in rights
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_large_file_is_sampled_in_flat_memory(tmp_path, name):
    path = save(tmp_path, [{"text": f"{n} " + "word " * 800} for n in range(4000)], name)
    tracemalloc.start()
    found = read(path, most=50)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    places = [example.place for example in found.examples]
    assert places == sorted(int(example.options[0].split()[0]) for example in found.examples)
    assert 1500 < sum(places) / 50 < 2500 and "sample of 50 of the 4,000" in found.notes[-1]
    assert peak < path.stat().st_size / 2


def test_the_seed_decides_the_sample(tmp_path):
    path = save(tmp_path, [{"text": str(n)} for n in range(50)])
    first, again, other = (read(path, most=5, seed=seed).examples for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    "text", ['[{"text": "a"},\n{"text": }]', '[{"text": "a"}\n{"text": "b"}]', '[\n{"text": "a"}']
)
def test_a_broken_json_list_is_refused_by_line(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match="line 2: not valid JSON"):
        read(tmp_path / "a.json")


def test_which_corpora_hold_records(tmp_path):
    held = {name for name, (record, _) in SHAPES.items() if holds_records(save(tmp_path, [record]))}
    assert SHAPES.keys() - held == {"text", "alpaca", "winogrande"}  # these have plain text too
    assert not holds_records(save(tmp_path, [{"tokens": ["a"], "pos": ["X"]}]))
    (tmp_path / "a.txt").write_text("A question, an answer, and more.\nThe end.")
    assert not holds_records(tmp_path / "a.txt") and not holds_records(tmp_path / "missing.txt")
    assert len(read(tmp_path / "a.txt").examples) == 2


def test_an_mmlu_row_whose_options_look_like_names_is_no_header(tmp_path):
    (path := tmp_path / "ethics.csv").write_text(
        "Lying is,good,bad,odd,rare,B\nIce is,hot,dry,cold,red,C"
    )
    read = read_examples(path, {}, (), 0, 0)
    assert (read.kind, [example.right for example in read.examples]) == ("choices", [1, 2])
