"""What turns text into a task's ids: a model's Hugging Face tokenizer, or a corpus's own words."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from trace_data.corpus import BYTE_ORDER_MARK, SPACE, encodable
from trace_data.errors import DataError, require

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_END_OF_TEXT = "<|endoftext|>"
# The classes that obey `add_bos_token` and `add_eos_token`, with their usual such tokens. The
# others save those settings if they are given them, and go by tokenizer.json.
_OBEYING = {
    "LlamaTokenizer": ("<s>", "</s>"),
    "CodeLlamaTokenizer": ("<s>", "</s>"),
    "GemmaTokenizer": ("<bos>", "<eos>"),
    "CohereTokenizer": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "GPTNeoXTokenizer": (_END_OF_TEXT, _END_OF_TEXT),
}
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token
_NO_TOKEN = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """`documents` gives texts' ids as a task has them. `encode` gives each token's place too."""

    inner: Any  # a tokenizers.Tokenizer
    start: list[int]  # what it puts before every text
    closing: list[int]  # and after
    end: list[int]  # the token that ends a document, if there is one
    unknown: list[int]
    folder: Path | None = None  # of a model's own, where its chat template is too

    def encode(self, texts: Sequence[str]) -> list[Any]:
        """Each text's `tokenizers.Encoding`, without `start` and `closing`."""
        return self.inner.encode_batch(texts, add_special_tokens=False)

    def framed(self, encoding: Any) -> list[int]:
        """Its ids as a document's, with one end token after them."""
        ids = [*self.start, *encoding.ids, *self.closing]
        return ids if ids[-1:] == self.end else ids + self.end

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        return list(map(self.framed, self.encode(texts)))

    def names(self) -> list[str]:
        ids = [[token] for token in range(1 + max(self.inner.get_vocab().values()))]
        return self.inner.decode_batch(ids, skip_special_tokens=False)

    def names_in_text(self) -> list[str]:
        """Each as it reads after a word. Many decoders drop the space before a first token."""
        names = self.names()
        word = next((token for token, name in enumerate(names) if name.isalnum()), 0)
        pairs = [[word, token] for token in range(len(names))]
        texts = self.inner.decode_batch(pairs, skip_special_tokens=False)
        return [text.removeprefix(names[word]) for text in texts]


def word_tokenizer(
    special: Sequence[str], words: Sequence[str], start: list[int], end: int, unknown: int
) -> Tokenizer:
    """Of the ids that number `special` and then `words`. It splits text as `read_corpus` does.

    Where every word is one character, that is how the corpus was read, and so is new text.
    """
    # No word of a text opens with a space, so none is taken for a special token.
    names = [*(f" {name}" for name in special), *(encodable(str(word)) for word in words)]
    vocabulary = {name: index for index, name in enumerate(names)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, names[unknown]))
    normalizers = tokenizers.normalizers
    steps = [normalizers.Replace(BYTE_ORDER_MARK, ""), normalizers.NFC(), normalizers.Strip()]
    if all(len(word) == 1 for word in names[len(special) :]):
        steps.append(normalizers.Replace(tokenizers.Regex(r"\s+"), SPACE if SPACE in words else ""))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    else:
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.normalizer = normalizers.Sequence(steps)
    return Tokenizer(inner, start, [], [end], [unknown])


def load_tokenizer(given: str | Path) -> Tokenizer:
    """From a `tokenizer.json` or its folder, set up to give the ids that its model was trained on.

    That file is what transformers ran when it saved the tokenizer. Version 4 also changes some of
    it at every load, as the files beside it say. Version 5 saves no such settings.
    """
    path = Path(given).expanduser()
    path = path / FILES[0] if path.is_dir() else path
    try:
        inner, settings = tokenizers.Tokenizer.from_file(str(path)), _settings(path)
        _set_up(inner, settings)
        start, closing = _around_a_text(inner, settings)
        end, unknown = (_special(inner, settings, kind) for kind in ("eos", "unk"))
    except Exception as error:  # tokenizers raises plain Exception
        raise DataError(
            f"The tokenizer {path} cannot be read ({error}). Give the folder with the "
            "tokenizer.json that a fast tokenizer's save_pretrained writes."
        ) from error
    return Tokenizer(inner, start, closing, end, unknown if unknown != end else [], path.parent)


def special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """By the names that transformers has for them, such as `bos_token`."""
    if tokenizer.folder is None:
        return {}
    path = tokenizer.folder / FILES[0]
    given, settings = _given_settings(path), _settings(path)
    if "eos_token" in given and _class_of(given) not in (*_OBEYING, "GPT2Tokenizer"):
        settings = given  # Qwen has GPT-2's start token in its vocabulary, and no use for it
    named = {name: x for name, x in settings.items() if name.endswith("_token")}
    tokens = {name: _content(x) for name, x in named.items() if isinstance(x, str | dict)}
    return {name: x for name, x in tokens.items() if tokenizer.inner.token_to_id(x) is not None}


def opening_ids(tokenizer: Tokenizer) -> list[int]:
    """What a text's first token is predicted after: the start token, or else the end token."""
    start = special_tokens(tokenizer).get("bos_token")
    return tokenizer.start or ([tokenizer.inner.token_to_id(start)] if start else tokenizer.end)


def _given_settings(path: Path) -> dict[str, Any]:
    """Of the files beside tokenizer.json. The special tokens' map overrules an old config only."""
    config, special = (_read_settings(path.with_name(name)) for name in FILES[1:])
    layers = (special, config) if "added_tokens_decoder" in config else (config, special)
    return {name: x for layer in layers for name, x in layer.items() if x is not None}


def _settings(path: Path) -> dict[str, Any]:
    given = _given_settings(path)
    # GPT-2's files, for one, leave its special token to its class.
    start, end = _OBEYING.get(_class_of(given), (_END_OF_TEXT, _END_OF_TEXT))
    return {"bos_token": start, "eos_token": end, **given}


def _read_settings(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _set_up(inner: Any, settings: Mapping[str, Any]) -> None:
    # A tokenizer is saved with whatever cutting and padding its last call asked for.
    inner.no_truncation()
    inner.no_padding()
    # Dropout is for training only. A Unigram model's sampling is never saved.
    if isinstance(inner.model, tokenizers.models.BPE):
        inner.model.dropout = None
    _add_tokens(inner, settings)
    inner.encode_special_tokens = settings.get("split_special_tokens", False)
    is_version_4 = "backend" not in settings
    is_byte_level = isinstance(inner.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    if is_version_4 and is_byte_level and "add_prefix_space" in settings:
        inner.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]


def _add_tokens(inner: Any, settings: Mapping[str, Any]) -> None:
    """The config's added and special tokens are found whole in a text."""
    for _, token in sorted(
        settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])
    ):
        matching = {name: token[name] for name in _MATCHING if name in token}
        inner.add_tokens([tokenizers.AddedToken(token["content"], **matching)])
    special = [x for name, x in settings.items() if name.endswith("_token")]
    special += settings.get("additional_special_tokens", [])
    contents = {_content(token) for token in special if isinstance(token, str | dict)}
    contents -= {token.content for token in inner.get_added_tokens_decoder().values()}
    inner.add_special_tokens([x for x in sorted(contents) if inner.token_to_id(x) is not None])


def _around_a_text(inner: Any, settings: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The ids that go before it and after it."""
    stand_in = inner.encode("", add_special_tokens=False)
    stand_in.pad(1, pad_id=_NO_TOKEN)
    ids = inner.post_process(stand_in).ids
    around = {"bos": ids[: ids.index(_NO_TOKEN)], "eos": ids[ids.index(_NO_TOKEN) + 1 :]}
    for kind in around:
        setting = f"add_{kind}_token"
        if setting in settings and _class_of(settings) in ("", *_OBEYING):
            around[kind] = _special(inner, settings, kind) if settings[setting] else []
            require(
                around[kind] or not settings[setting],
                f"{FILES[1]} sets {setting}, and names no {kind}_token that is in the vocabulary",
            )
    return around["bos"], around["eos"]


def _special(inner: Any, settings: Mapping[str, Any], kind: str) -> list[int]:
    found = inner.token_to_id(_content(settings.get(f"{kind}_token", "")))
    return [] if found is None else [found]


def _class_of(settings: Mapping[str, Any]) -> str:
    return settings.get("tokenizer_class", "").removesuffix("Fast")


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
