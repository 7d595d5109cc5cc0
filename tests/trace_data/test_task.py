import collections

import numpy as np
import pytest

from trace_data import DataError, Split, Task
from trace_data.descriptions import passage
from trace_data.storage import load_task, save_task, task_digest
from trace_data.task import at_last_position

IDS = np.array([[0, 5, 6], [7, 8, 9], [0, 0, 4]])
LABELS = np.array([0, 1, 0])
Inputs = collections.namedtuple("Inputs", "ids extra")


def task_of(split):
    return Task({"train": split, "val": split})


@pytest.mark.parametrize(
    "inputs", [{"b": IDS, "a": (LABELS, IDS / 2)}, (IDS, LABELS), Inputs(IDS, LABELS)]
)
def test_structured_inputs_and_masks_are_stored_whole(tmp_path, inputs):
    task = task_of(Split(inputs, LABELS, mask=IDS > 0))
    with (tmp_path / "task.npz").open("wb") as file:
        save_task(task, file)
    again = load_task(tmp_path / "task.npz")
    assert repr(again.splits["val"]) == repr(task.splits["val"])
    assert task_digest(again) == task_digest(task) != task_digest(task_of(Split(inputs, LABELS)))


def test_a_tuple_of_examples_is_one_array():
    np.testing.assert_array_equal(Split(tuple(IDS), LABELS).inputs, IDS)


def test_a_tokenizers_mask_and_ignored_labels_set_the_weights():
    inputs = {"input_ids": IDS, "attention_mask": 1 * (IDS > 0)}
    split = Split(inputs, np.where(IDS == 8, -100, IDS))
    assert split.weights.tolist() == [[0, 1, 1], [1, 0, 1], [0, 0, 1]]
    np.testing.assert_array_equal(split.branches >= 0, IDS > 0)
    added = np.where(IDS > 0, 0, -1e9)[:, None, None]
    np.testing.assert_array_equal(Split(inputs | {"attention_mask": added}, LABELS).mask, IDS > 0)
    assert Split(inputs | {"decoder_input_ids": IDS}, IDS).weights.all()


def test_a_sequences_one_target_goes_to_its_last_real_position():
    task = at_last_position(task_of(Split(IDS, LABELS, lengths=[3, 1, 2])))
    assert task.splits["val"].weights.argmax(1).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Split([[1, 2], [3]], [0, 1]), "Pad them"),
        (lambda: Split({"a": IDS, "b": IDS[:2]}, LABELS), r"\(3, 3\), \(2, 3\)"),
        (lambda: Split(IDS, IDS, branches=(IDS > 0)[:, ::-1]), "give `mask`"),
        (lambda: Split(IDS, LABELS, mask=IDS), "1 for a real position"),
        (lambda: task_of(Split(IDS, -LABELS)), "must lie from 0"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(DataError, match=message):
        make()


def test_branches_take_the_place_of_lengths_as_they_did_when_released():
    assert Split(IDS, IDS, lengths=[1, 1, 1], branches=0 * IDS).weights.all()


def test_a_passage_puts_each_target_where_it_is_predicted():
    def quoted(split, row=0, column=0):
        task = Task({"train": split, "val": split}, token_names=list("abcdef"))
        return [tuple(word) for word in passage(task, split, row, column)]

    ids = np.array([[0, 1, 2, 3, 4]])
    prompted = Split(ids[:, :-1], ids[:, 1:], np.array([[0, 0, 1, 1]]))
    assert quoted(prompted, column=2) == [("a", None), ("b", None), ("c", None), ("d", 2), ("e", 3)]
    tagged = Split(ids[:, :2], np.array([[7, 9]]))
    assert quoted(tagged) == [("a", None), ("→ 7", 0), ("b", None), ("→ 9", 1)]
    assert quoted(Split(ids[:, :2], np.array([3]))) == [("a", None), ("b", None), ("→ 3", 0)]
    long = np.arange(301)[None] % 6
    words = quoted(Split(long[:, :-1], long[:, 1:]), column=200)
    assert (words[0], words[-1], ("d", 200) in words) == (("…", None), ("…", None), True)
