"""Text as the tokens of a Hugging Face tokenizer: documents in windows, or labelled sentences."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trace_data.corpus import SPLITS, Sentence
from trace_data.errors import DataError, require
from trace_data.language import label_ids, padded, probed_labels, syntactic_links, with_splits
from trace_data.split import MAX_SEQUENCE, Split
from trace_data.task import Task
from trace_data.token_ids import WINDOW, in_windows, next_token_split

_SPECIAL_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_NOT_ITS_SPLITS = "'train' and 'val' are parts of this corpus, whatever the model was trained on."


class _Tokenizer(NamedTuple):
    inner: Any  # a tokenizers.Tokenizer
    end: list[int]  # the token that ends a document, if there is one
    unknown: list[int]


def _special(path: Path, inner: Any, kind: str) -> list[int]:
    for file in (path.with_name(name) for name in _SPECIAL_FILES if path.with_name(name).exists()):
        if token := json.loads(file.read_bytes()).get(f"{kind}_token"):
            found = inner.token_to_id(token["content"] if isinstance(token, dict) else token)
            return [] if found is None else [found]
    # GPT-2's files leave its one special token to the defaults of its class.
    found = inner.token_to_id("<|endoftext|>") if kind == "eos" else None
    return [] if found is None else [found]


def _load(given: str | Path) -> _Tokenizer:
    import tokenizers

    path = Path(given).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        inner = tokenizers.Tokenizer.from_file(str(path))
        end, unknown = (_special(path, inner, kind) for kind in ("eos", "unk"))
    except Exception as error:  # tokenizers raises plain Exception
        raise DataError(
            f"The tokenizer {path} cannot be read ({error}). Give the folder with the "
            "tokenizer.json that a fast tokenizer's save_pretrained writes."
        ) from error
    # A tokenizer is saved with whatever cutting and padding its last call asked for.
    inner.no_truncation()
    inner.no_padding()
    return _Tokenizer(inner, end, unknown if unknown != end else [])


def _text(sentence: Sentence) -> str:
    return sentence.text or " ".join(sentence.tokens)


def _documents(sentences: Sequence[Sentence], tokenizer: _Tokenizer, window: int) -> Split:
    encoded = (found.ids for found in tokenizer.inner.encode_batch(list(map(_text, sentences))))
    ended = (ids + tokenizer.end * (ids[-1:] != tokenizer.end) for ids in encoded)
    stream = np.fromiter(itertools.chain.from_iterable(ended), np.int32)
    return next_token_split(in_windows(stream, window))


def _word_spans(sentence: Sentence) -> tuple[str, np.ndarray]:
    """A text, and [words, 2] places in it. The written text serves if it is just these words."""
    is_spelled = "".join(sentence.text.split()) == "".join("".join(sentence.tokens).split())
    is_spelled &= all(word in sentence.text for word in sentence.tokens)
    text, spans, end = sentence.text if is_spelled else " ".join(sentence.tokens), [], 0
    for word in sentence.tokens:
        start = text.index(word, end)
        spans.append((start, end := start + len(word)))
    return text, np.array(spans)


def _aligned(sentence: Sentence, tokenizer: _Tokenizer) -> np.ndarray:
    """[4, tokens]: each id, and the word that it ends, that it begins and that it is in; or -1.

    A token that covers parts of two words belongs to neither.
    """
    text, words = _word_spans(sentence)
    encoded = tokenizer.inner.encode(text)
    starts, ends = np.array(encoded.offsets).reshape(-1, 2).T
    covers = (starts < words[:, 1:]) & (ends > words[:, :1])  # [words, tokens]
    rows = np.full((4, len(encoded.ids)), -1)
    rows[0] = encoded.ids
    for word, tokens in enumerate(map(np.flatnonzero, covers)):
        for row, place in ((1, tokens[-1:]), (2, tokens[:1]), (3, tokens)):
            rows[row, place[covers[:, place].sum(0) == 1]] = word
    # With no start token of its own, a sentence follows the end of a document, as in training.
    opening = [] if encoded.special_tokens_mask[:1] == [1] else tokenizer.end
    return np.hstack([np.array([[id_, -1, -1, -1] for id_ in opening], int).reshape(-1, 4).T, rows])


def _labelled(
    sentences: Sequence[Sentence],
    tokenizer: _Tokenizer,
    window: int,
    labels: Mapping[str, Sequence[str]],
) -> Split:
    pieces = [
        (sentence, rows[:, start : start + window])
        for sentence in sentences
        for rows in [_aligned(sentence, tokenizer)]
        for start in range(0, rows.shape[1], window)
    ]
    width = max(rows.shape[1] for _, rows in pieces)
    ids, ended, begun, within = (
        padded([r[i] for _, r in pieces], width, -1, np.int32) for i in range(4)
    )
    read, written = {}, {}
    for name, names in labels.items():
        by_word = label_ids([sentence for sentence, _ in pieces], name, names)
        read[name] = np.take_along_axis(by_word, ended, 1)
        written[name] = np.take_along_axis(by_word, begun, 1)[:, 1:]
    split = next_token_split(ids, read, written)
    if sentences[0].split != "val":
        return split
    links = syntactic_links([sentence for sentence, _ in pieces], ended, within)
    return dataclasses.replace(split, links=links)


def subword_task(
    sentences: Sequence[Sentence],
    tokenizer: str | Path,
    *,
    window: int = WINDOW,
    seed: int = 0,
    name: str = "corpus",
) -> Task:
    """Next-token prediction with a model's own tokenizer.

    Text without labels is a list of documents. Each is followed by the tokenizer's end token, and
    all those of a split are joined and cut into windows. Sentences with labels stay apart. A word's
    label is probed at its last token, where the model has read all of it, and its accuracy is that
    of its first token.

    Args:
        sentences: from `read_corpus`. If the first has no `split`, all are split 80/10/10.
        tokenizer: a `tokenizer.json`, or its folder.
        window: the most tokens that the model reads at a time.
        seed: decides the random split.
        name: what to call the corpus.

    Example:
        >>> import tokenizers
        >>> from trace_data import Sentence, subword_task
        >>> pieces = tokenizers.models.WordPiece({"dog": 0, "##s": 1, "bark": 2})
        >>> tokenizer = tokenizers.Tokenizer(pieces)
        >>> tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> tokenizer.save("tokenizer.json")
        >>> labels = {"pos": ["NOUN", "VERB"]}
        >>> corpus = [Sentence(["dogs", "bark"], labels, split) for split in ("train", "val")]
        >>> val = subword_task(corpus, "tokenizer.json").splits["val"]
        >>> val.inputs.tolist(), val.annotations["pos"].tolist()
        ([[0, 1, 2]], [[-1, 0, 1]])
    """
    require(2 <= window < MAX_SEQUENCE, f"window is {window}; give 2 to {MAX_SEQUENCE - 1}.")
    loaded, sentences = _load(tokenizer), with_splits(sentences, seed)
    labels, notes = probed_labels(sentences)
    groups = {split: [s for s in sentences if s.split == split] for split in SPLITS}
    splits = {
        split: _labelled(group, loaded, window, labels)
        if labels
        else _documents(group, loaded, window)
        for split, group in groups.items()
        if group
    }
    end = "".join(map(loaded.inner.id_to_token, loaded.end)) or "nothing"
    notes.append(
        f"Each sentence is read by itself, in pieces of at most {window:,} tokens (--window)."
        if labels
        else f"Each line or record is a document. They are joined, with {end} after each, and cut "
        f"into windows of {window:,} tokens (--window)."
    )
    val = splits["val"]
    if unknown := np.isin(val.targets[val.weights > 0], loaded.unknown).mean():
        notes.append(f"The tokenizer reads {unknown:.1%} of the validation tokens as unknown.")
    notes.append(_NOT_ITS_SPLITS)
    ids = [[token] for token in range(1 + max(loaded.inner.get_vocab().values()))]
    texts = loaded.inner.decode_batch(ids, skip_special_tokens=False)
    return Task(splits, name=f"{name}, next_token", labels=labels, notes=notes, token_names=texts)
