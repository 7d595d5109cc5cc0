"""A task's tokenizer makes of new text the ids that the model was trained on."""

import dataclasses
import pickle

import pytest

from torch_models import TEXT, save_tokenizer
from trace_data import DataError, Sentence, language_task, read_corpus, subword_task
from trace_data.storage import load_task, save_task, task_digest


def twice(sentences):
    return [dataclasses.replace(s, split=split) for split in ("train", "val") for s in sentences]


@pytest.mark.parametrize(
    ("lines", "tokens"),
    [
        (["the  cafe\u0301 opens ", "the [end] of the caf\ufeff\u00e9!", "a rare\tword"], "words"),
        ([" the  cafe\u0301", "he\tate a chef"], "characters"),
        (["我们在北京工作。", "我们工作。"], "characters"),
        (["a b c", "c a"], "words"),
    ],
)
def test_a_corpus_s_text_gives_its_own_rows_again(tmp_path, lines, tokens):
    (tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    task = language_task(twice(read_corpus(tmp_path / "a.txt", tokens=tokens)), max_vocabulary=6)
    val = task.splits["val"]
    rows = [
        [inputs[0], *targets[weights > 0]]
        for inputs, targets, weights in zip(val.inputs, val.targets, val.weights, strict=True)
    ]
    assert task.tokenizer.documents(lines) == rows


def test_a_word_is_neither_a_special_token_nor_a_role():
    sentence = Sentence(["dogs", "bark"], {"roles": ["AGENT", "ACTION"]})
    tokenizer = language_task(twice([sentence]), objective="frame").tokenizer
    assert tokenizer.documents(["bark [end] AGENT dogs"]) == [[6, 1, 1, 5, 3]]


@pytest.mark.parametrize("starts", [False, True])
def test_new_text_gets_the_ids_that_transformers_gives(tmp_path, starts):
    peer, text = save_tokenizer(tmp_path, starts), "Dogs that it never saw ☃"
    task = subword_task(twice([Sentence(TEXT[0].split())]), tmp_path)
    assert task.tokenizer.documents([text]) == [[*peer(text).input_ids, peer.eos_token_id]]
    assert task.tokenizer.folder == tmp_path


def test_the_tokenizer_is_copied_with_a_task_and_is_not_stored(tmp_path):
    task = language_task(twice([Sentence(["dogs", "bark"])]))
    assert pickle.loads(pickle.dumps(task)).tokenizer.documents(["bark"]) == [[2, 6, 3]]
    with (tmp_path / "task.npz").open("wb") as file:
        save_task(task, file)
    stored = load_task(tmp_path / "task.npz")
    assert (stored.tokenizer, task_digest(stored)) == (None, task_digest(task))
    with pytest.raises(DataError, match="subword_task"):
        dataclasses.replace(task, tokenizer="gpt2")
