import dataclasses

import numpy as np
import pytest

from torch_models import save_tokenizer
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.schemas import Manifest
from trace_data import DataError, Sentence, Split, Task, language_task, read_corpus, subword_task
from trace_data.descriptions import in_context
from trace_data.task import target_labels
from trace_data.token_ids import next_token_split


def linked(task, name):
    """Each position's text, with the text of all that it is linked to."""
    val = task.splits["val"]
    return [
        (task.token_names[token].strip(), "".join(task.token_names[i] for i in ids[keys]).strip())
        for ids, wants, offers in zip(val.inputs, *val.links[name], strict=True)
        for token, wanted in zip(ids, wants, strict=True)
        if wanted >= 0 and (keys := (offers == wanted).any(1)).any()
    ]


@pytest.fixture
def treebank(tmp_path):
    words = {"The": 2, "dogs": 3, "bark": 0, "loudly": 3, "!": "_"}
    rows = [f"{i}\t{w}\t_\tX\t_\t_\t{words[w]}\t_\t_\t_" for i, w in enumerate(words, 1)]
    (tmp_path / "tree.conllu").write_text("\n".join(rows))
    (read,) = read_corpus(tmp_path / "tree.conllu")
    return [dataclasses.replace(read, split=split) for split in ("train", "val")]


def test_a_word_is_linked_to_its_head_and_its_dependents(treebank, tmp_path):
    whole, cut = language_task(treebank), language_task(treebank, max_words=2)
    assert linked(whole, "syntactic_head") == [
        ("The", "dogs"),
        ("dogs", "bark"),
        ("loudly", "bark"),
    ]
    assert linked(whole, "dependents") == [("dogs", "The"), ("bark", "dogsloudly")]
    assert linked(cut, "syntactic_head") == [("The", "dogs"), ("loudly", "bark")]
    save_tokenizer(tmp_path)
    pieces = linked(subword_task(treebank, tmp_path), "syntactic_head")
    assert [head for _, head in pieces] == ["dogs", "bark", "bark"]
    assert pieces[-1][0] == "y"


def test_a_role_is_linked_to_the_filler_that_follows_it():
    roles = {"roles": ["AGENT", "ACTION", "PATIENT"]}
    corpus = [Sentence(["dogs", "chase", "cats"], roles, split) for split in ("train", "val")]
    task = language_task(corpus, objective="frame")
    assert linked(task, "filler") == [("AGENT", "dogs"), ("PATIENT", "cats")]


def test_a_folder_takes_links_and_names_without_becoming_other_data(treebank, tmp_path):
    task, folder = language_task(treebank), RunFolder(tmp_path / "run")
    splits = {name: dataclasses.replace(split, links={}) for name, split in task.splits.items()}
    bare = dataclasses.replace(task, splits=splits, token_names=())
    folder.create(Manifest.new(bare, 1, {}))
    for given in (bare, task, bare):
        folder.keep_task(given)
    for name in ("syntactic_head", "dependents"):
        assert linked(folder.task(), name) == linked(task, name)


def test_a_target_is_new_or_seen_or_the_end_of_a_repeated_pair():
    split = next_token_split(np.array([[-1, 1, 2, 2, 1, 2, 3]]))
    task = Task({"train": split, "val": split}, token_names=["", "a", " b", "\n"])
    ids, names = target_labels(task, split, np.array([0]))["repetition"]
    assert [names[i].split()[0] for i in ids[0, 1:]] == ["new", "token", "token", "repeated", "new"]
    assert in_context(task, split, 0, 5) == ("a b b a b", "'\\n'")


def test_malformed_links_and_names_are_refused():
    ids = np.ones((2, 3), int)
    with pytest.raises(DataError, match="pair of integer arrays"):
        Split(ids, ids, links={"parent": ids})
    with pytest.raises(DataError, match="as lists"):
        Task(dict.fromkeys(("train", "val"), Split(ids, ids)), token_names={"a": 1})
    with pytest.raises(DataError, match="an index from 0"):
        language_task([Sentence(["a"], split=split, heads=[1]) for split in ("train", "val")])
