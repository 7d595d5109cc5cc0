import json

import numpy as np
import pytest

from torch_models import TEXT, save_tokenizer
from trace_data import DataError, Sentence, read_corpus, subword_task
from trace_data.token_ids import ids_task


@pytest.mark.parametrize("starts", [False, True])
def test_every_token_of_the_written_text_is_predicted_once(starts, tmp_path):
    tokenizer, splits = save_tokenizer(tmp_path, starts), ("train", "val")
    records = [json.dumps({"text": text, "split": split}) for split in splits for text in TEXT]
    (tmp_path / "text.jsonl").write_text("\n".join(records))
    val = subword_task(read_corpus(tmp_path / "text.jsonl"), tmp_path, window=7).splits["val"]
    stream = [token for text in TEXT for token in (*tokenizer(text).input_ids, 0)]
    assert val.inputs.shape[1] == 7
    assert val.inputs[val.weights > 0].tolist() == stream[:-1]
    assert val.targets[val.weights > 0].tolist() == stream[1:]


@pytest.mark.parametrize(("starts", "window"), [(False, 64), (True, 64), (False, 5)])
def test_a_label_is_on_the_last_token_of_its_word(starts, window, tmp_path):
    tokenizer = save_tokenizer(tmp_path, starts)
    words = ["Ünder", "the", "☃", "(", "dogs", ")", "bark", "!"]
    rows = [f"{i}\t{word}\t_\tT{i}\t_\t_\t0\t_\t_\t_" for i, word in enumerate(words, 1)]
    text = "Ünder the ☃ (dogs) bark!"
    (tmp_path / "tree.conllu").write_text("\n".join([f"# text = {text}", *rows]), "utf-8")
    (read,) = read_corpus(tmp_path / "tree.conllu")
    corpus = [Sentence(read.tokens, read.labels, name, text=read.text) for name in ("train", "val")]
    val = subword_task(corpus, tmp_path, window=window).splits["val"]
    real = val.branches >= 0
    assert real.sum(1).max() <= window
    real[1:, 0] = False  # the last token of the piece before
    ids, labels = val.inputs[real], val.annotations["upos"][real]
    assert tokenizer.decode(ids) == ("<s>" if starts else "</s>") + text
    assert labels[labels >= 0].tolist() == list(range(8))
    for word, place in zip(words, np.flatnonzero(labels >= 0), strict=True):
        assert tokenizer.decode(ids[: place + 1]).endswith(word)
    if window > len(ids):
        begun = np.flatnonzero(val.target_annotations["upos"][0] >= 0)
        before = ["".join(tokenizer.decode(ids[1 : place + 1]).split()) for place in begun]
        assert before == ["".join(words[:count]) for count in range(8)]


def test_ids_keep_their_rows_and_padding_and_no_copy_crosses_a_split(tmp_path):
    ids = np.arange(120).reshape(30, 4).repeat(2, axis=0)
    ids[::3, 3], ids[1::3, 0] = -100, -1
    np.save(tmp_path / "ids.npy", np.concatenate([ids, ids]))
    splits = ids_task(tmp_path / "ids.npy").splits.values()
    rows = [{(*x, *w) for x, w in zip(s.inputs, s.weights, strict=True)} for s in splits]
    assert sum(map(len, rows)) == len(set.union(*rows))
    assert sum(split.weights.sum() for split in splits) == 2 * (60 * 3 - 40)
    assert all(np.all((s.targets == s.inputs + 1)[s.weights > 0]) for s in splits)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.ones((9, 4)), "must hold integers"),
        (np.arange(40_000).astype(np.int16), "too narrow"),
        (np.ones((9, 1), int), "no sequence of two"),
        (np.ones((9, 4), int), "no train and val"),
        (np.array([{}]), "cannot be read"),
    ],
)
def test_a_file_that_is_no_ids_is_refused(ids, message, tmp_path):
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(DataError, match=message):
        ids_task(tmp_path / "ids.npy")
