"""Skills for models that read a whole text at once: masked language models and classifiers.

A masked model scores an option by its pseudo-log-likelihood (Salazar et al. 2020): the sum, over
the option's tokens, of each one's log-probability when it alone is masked. That takes a row for
each token. Shapes: R rows of T positions.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trace_data.errors import DataError, require
from trace_data.formats.skill_examples import SECOND_TEXT
from trace_data.formats.skills import Omissions
from trace_data.skill import Example, Skill
from trace_data.split import Split
from trace_data.tokenizer import FILES, Tokenizer, special_tokens

MASKED_SHARE = 0.15
_MASK_TOKENS = ("[MASK]", "<mask>")  # where the tokenizer's files name none
_MOST_CELLS = 2**26  # R * T, which is about a gigabyte of arrays


class _Text(NamedTuple):
    """An option in its prompt, or a stretch of a document, with the special tokens around it."""

    ids: np.ndarray
    masked: Sequence[Any]  # for each of its rows, the positions that are masked and scored
    option: int = 0


def encoder_skill(
    name: str,
    kind: str,
    examples: Sequence[Example],
    tokenizer: Tokenizer,
    *,
    objective: str,
    window: int,
    classes: Sequence[str] = (),
    seed: int = 0,
) -> Skill:
    """`objective` is `masked` or `classes`. `window` is the most tokens in a row, special ones too.

    An option follows its prompt as it is written, or else takes the place of the prompt's mask.
    """
    require(examples, f"The skill {name!r} has no examples.")
    require(
        window > len(tokenizer.start) + len(tokenizer.closing),
        f"A window of {window} tokens holds only the tokenizer's special ones. Raise --window.",
    )
    if objective == "classes":
        require(
            kind == "labels",
            f"The model is a classifier, so it cannot score the {kind} of {name!r}. Give records "
            "with a `text` and a `label`.",
        )
        return _labelled(name, examples, tokenizer, window, tuple(classes))
    require(
        kind != "labels",
        f"The skill {name!r} has labels, and the model is no classifier. Write them as choices.",
    )
    mask = _mask_token(tokenizer)
    if kind == "text":
        texts = [_stretches(example, tokenizer, window, seed) for example in examples]
        notes = [f"The same {MASKED_SHARE:.0%} of the tokens are masked and scored at every step."]
        if long := sum(len(own) > 1 for own in texts):
            notes.append(f"{long:,} long documents are read in pieces of up to {window:,} tokens.")
    else:
        texts = [_options(example, tokenizer, mask) for example in examples]
        notes = ["Scores are pseudo-log-likelihoods: each token of an answer is masked in turn."]
    omissions, kept = Omissions(), []
    for example, own in zip(examples, texts, strict=True):
        if not (own and all(text.masked for text in own)):
            omissions.add("have no token to score", example.place)
        elif max(len(text.ids) for text in own) > window:
            omissions.add(f"are longer than {window:,} tokens", example.place)
        else:
            kept.append((example, own))
    omissions.refuse_most(Path(name), len(examples))
    notes += omissions.notes(len(examples))
    examples, scored = zip(*kept, strict=True)
    split, owners, options = _masked_rows(name, scored, tokenizer.inner.token_to_id(mask))
    return Skill(
        name, split, kind=kind, examples=examples, owners=owners, options=options, notes=notes
    )


def _mask_token(tokenizer: Tokenizer) -> str:
    for token in (special_tokens(tokenizer).get("mask_token"), *_MASK_TOKENS):
        if token and tokenizer.inner.token_to_id(token) is not None:
            return token
    raise DataError(
        "The tokenizer has no mask token, and a masked language model needs one. Give the "
        "tokenizer that the model was trained with (--tokenizer)."
    )


def _framed(ids: Sequence[int], tokenizer: Tokenizer) -> np.ndarray:
    return np.array([*tokenizer.start, *ids, *tokenizer.closing], np.int32)


def _options(example: Example, tokenizer: Tokenizer, mask: str) -> list[_Text]:
    """A token that is partly the prompt's and partly the option's is scored."""
    before, has_gap, after = example.prompt.partition(mask)
    require(
        mask not in after and not any(mask in option for option in example.options),
        f"Record {example.place}, counting from 0, has {mask} in an answer, or twice. Keep one, "
        "in the prompt, where the answer goes.",
    )
    options = [option.strip() if has_gap else option for option in example.options]
    encodings, texts = tokenizer.encode([before + option + after for option in options]), []
    for index, (option, encoding) in enumerate(zip(options, encodings, strict=True)):
        starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
        is_own = (ends > len(before)) & ((starts < len(before + option)) | (not after))
        places = len(tokenizer.start) + np.flatnonzero(is_own)
        texts.append(_Text(_framed(encoding.ids, tokenizer), [[x] for x in places], index))
    return texts


def _stretches(example: Example, tokenizer: Tokenizer, window: int, seed: int) -> list[_Text]:
    """Of a document, in pieces of like length. Its masks do not depend on the other documents."""
    (encoding,) = tokenizer.encode([example.prompt + example.options[0]])
    if not encoding.ids:
        return []
    is_own = np.array(encoding.offsets)[:, 1] > len(example.prompt)
    random, own = np.random.default_rng([seed, example.place]), np.flatnonzero(is_own)
    is_masked = np.zeros_like(is_own)
    is_masked[random.permutation(own)[: max(1, round(MASKED_SHARE * len(own)))]] = True
    count = -(-len(is_own) // (window - len(tokenizer.start) - len(tokenizer.closing)))
    pieces = zip(np.array_split(encoding.ids, count), np.array_split(is_masked, count), strict=True)
    return [
        _Text(_framed(ids.tolist(), tokenizer), [len(tokenizer.start) + np.flatnonzero(masked)])
        for ids, masked in pieces
        if masked.any()
    ]


def _padded(rows: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """[R, T] with zeros after each row's end, and which positions are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(real.shape, np.int32)
    padded[real] = np.concatenate(rows)
    return padded, real


def _masked_rows(
    name: str, examples: Sequence[Sequence[_Text]], mask: int
) -> tuple[Split, np.ndarray, np.ndarray]:
    """With each row's example [R], and each prediction's option [R, T]."""
    rows = [
        (owner, text.option, text.ids, places)
        for owner, texts in enumerate(examples)
        for text in texts
        for places in text.masked
    ]
    owners, options, texts, masked = zip(*rows, strict=True)
    require(
        len(rows) * max(map(len, texts)) <= _MOST_CELLS,
        f"A masked model would read {len(rows):,} rows of up to {max(map(len, texts)):,} tokens "
        f"for the skill {name!r}, which is too much to hold. Give fewer examples, or leave out the "
        "long ones with --window.",
    )
    targets, real = _padded(texts)
    is_masked = np.zeros_like(real)
    for row, places in enumerate(masked):
        is_masked[row, places] = True
    inputs = {"input_ids": np.where(is_masked, mask, targets), "attention_mask": real}
    by_cell = np.broadcast_to(np.array(options, np.int16)[:, None], real.shape)
    return Split(inputs, targets, is_masked), np.array(owners), by_cell


def _labelled(
    name: str,
    examples: Sequence[Example],
    tokenizer: Tokenizer,
    window: int,
    classes: tuple[str, ...],
) -> Skill:
    """A long text is cut as transformers' `truncation=True` cuts it in training."""
    require(
        all(tuple(example.options) == classes for example in examples),
        f"The options of each example of {name!r} must be the model's classes, in its order.",
    )
    read = [_classified(example.prompt, tokenizer, window) for example in examples]
    rows, types, is_cut = zip(*read, strict=True)
    for example, row in zip(examples, rows, strict=True):
        require(len(row), f"{name}: record {example.place}, from 0, has no text. Take it out.")
    ids, real = _padded(rows)
    inputs = {"input_ids": ids, "attention_mask": real}
    if any(map(any, types)) and _gives_types(tokenizer):
        inputs["token_type_ids"], _ = _padded(types)
    cut = f"{sum(is_cut):,} of {len(rows):,} texts are cut at their end, to {window:,} tokens."
    return Skill(
        name,
        Split(inputs, np.array([example.right for example in examples])),
        kind="labels",
        examples=examples,
        options=np.zeros(len(rows)),
        notes=[cut] if any(is_cut) else [],
    )


def _classified(prompt: str, tokenizer: Tokenizer, window: int) -> tuple[Any, Any, bool]:
    """The ids of a text or of two, which of them each token is of, and whether any was cut."""
    first, *second = encodings = tokenizer.encode(prompt.split(SECOND_TEXT, 1))
    if not second:
        room = window - len(tokenizer.start) - len(tokenizer.closing)
        ids = _framed(first.ids[:room], tokenizer)
        return ids, np.zeros_like(ids), len(first) > room
    room = max(0, window - tokenizer.inner.num_special_tokens_to_add(True))
    shorter, longer = sorted(encodings, key=len)
    is_cut = len(shorter) + len(longer) > room
    if is_cut:
        shorter.truncate(room // 2)
        longer.truncate(room - len(shorter))
    joined = tokenizer.inner.post_process(*encodings)
    return joined.ids, joined.type_ids, is_cut


def _gives_types(tokenizer: Tokenizer) -> bool:
    """Whether transformers would pass them on. A model that never got them reads zeros."""
    file = tokenizer.folder and tokenizer.folder / FILES[1]
    settings = json.loads(file.read_bytes()) if file and file.exists() else {}
    # In version 5, the class of a tokenizer that is of no family gives none by default.
    usual = [] if settings.get("tokenizer_class") == "TokenizersBackend" else ["token_type_ids"]
    return "token_type_ids" in settings.get("model_input_names", usual)
