import pytest

from trace_data import DataError, Sentence, language_task
from trace_data.language import END, SEPARATOR, UNKNOWN


def test_the_frame_objective_scores_only_the_frame():
    labels = {"roles": ["AGENT", "ACTION", "PATIENT"]}
    task = language_task(
        [Sentence(list("abc"), labels, "train"), Sentence(list("cbz"), labels, "val")],
        objective="frame",
    )
    (a, b, c), (agent, patient), split = (5, 6, 7), (8, 9), task.splits["train"]
    assert split.inputs.tolist() == [[a, b, c, SEPARATOR, agent, a, patient, c]]
    assert split.targets[split.weights > 0].tolist() == [agent, a, patient, c, END]
    assert split.annotations["roles"].tolist() == [[1, 0, 2, -1, -1, -1, -1, -1]]
    assert split.target_annotations["roles"].tolist() == [[-1, -1, -1, -1, 1, -1, 2, -1]]
    assert task.splits["val"].inputs[0, :3].tolist() == [c, b, UNKNOWN]


def test_labels_that_differ_only_in_case_are_pointed_out():
    labels = {"pos": ["NOUN", "VERB", "noun"]}
    task = language_task([Sentence(list("abc"), labels, split) for split in ("train", "val")])
    assert "['NOUN', 'noun'] differ only in case" in task.notes[-1]


def test_long_sentences_are_cut_and_counted_and_the_vocabulary_is_capped():
    sentences = [Sentence(list("aaaaabbbc"), split="train"), Sentence(list("dd"), split="val")]
    task = language_task(sentences, max_words=4, max_vocabulary=2)
    assert task.splits["train"].weights.sum(1).tolist() == [5, 5, 2]
    assert task.vocabulary == SEPARATOR + 3
    assert "1 of 2 sentences were longer than 4" in task.notes[0]
    with pytest.raises(DataError, match="--objective=next_token"):
        language_task(sentences, objective="frame")
