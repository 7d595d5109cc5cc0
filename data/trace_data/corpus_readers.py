"""A corpus from one file or several, in any format that is read."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trace_data.corpus import SPLIT_NAMES, Sentence, words_of
from trace_data.errors import require
from trace_data.files import Document, read_bytes, read_document
from trace_data.formats import records, rows, tables
from trace_data.formats.telling import format_of
from trace_data.formats.tokens import as_characters, is_unspaced
from trace_data.progress import progress_bar

Files = str | Path | Sequence[str | Path] | Mapping[str, str | Path | Sequence[str | Path]]
_OPENING = 100  # sentences
_NEARLY_ALWAYS = 0.8


def _read_text(document: Document, text_column: str) -> Iterator[Sentence]:
    if text_column:
        raise document.error(1, f"there is no column {text_column!r}. Check --text_column.")
    for (_, line), written in zip(document.lines(), document.written_lines(), strict=False):
        yield Sentence(words_of(line), text=written.rstrip("\r\n"))


_READERS = {
    "text": _read_text,
    "jsonl": records.read_json_lines,
    "json": records.read_json,
    "conllu": rows.read_conllu,
    "columns": rows.read_columns,
    "csv": tables.read_table,
    "tsv": tables.read_table,
    "table": tables.read_table,
}
FORMATS = (*_READERS, "parquet")
TOKENS = ("words", "characters")


def is_parquet(path: str | Path, form: str) -> bool:
    return form == "parquet" or (
        not form and bool(re.search(r"\.(parquet|parq|pq)(\.\w+)?$", str(path).lower()))
    )


def _with_word_labels(sentences: list[Sentence], path: Path, text_column: str) -> list[Sentence]:
    """Without the lists that are about something else, such as a document's tags.

    Those match the number of words only by chance. One that nearly always does has a mistake in it.
    """
    fits: dict[str, list[bool]] = collections.defaultdict(list)
    for sentence in sentences:
        for name, labels in sentence.labels.items():
            fits[name].append(len(labels) == len(sentence.tokens))
    others = [name for name in fits if not all(fits[name])]
    for name in others:
        odd = [s for s in sentences if name in s.labels][fits[name].index(False)]
        require(
            text_column or sum(fits[name]) < _NEARLY_ALWAYS * len(fits[name]),
            f"{path}: `{ascii(name)[1:-1]}` has an entry for each word in most sentences, but not "
            f"in {' '.join(odd.tokens)[:60]!r}. Mend that. If it is no label of words, name the "
            "text with --text_column, and it is left out.",
        )
    if not others:
        return sentences
    return [
        dataclasses.replace(s, labels={n: v for n, v in s.labels.items() if n not in others})
        for s in sentences
    ]


def _sentences(path: Path, form: str, text_column: str) -> tuple[Iterator[Sentence], int]:
    """Those that have words, and about how many characters there are to go through."""
    if is_parquet(path, form):
        data = read_bytes(path)
        found, size = tables.read_parquet(path, data, text_column), len(data)
    else:
        document = read_document(path)
        reader = _READERS[form or format_of(document, text_column)]
        found, size = reader(document, text_column), len(document.text)
    return (sentence for sentence in found if sentence.tokens), size


def check_openings(files: Files, form: str, text_column: str) -> None:
    """Refuse at once what `read_corpus` would refuse in the first sentences of any file."""
    for path, _ in files_with_splits(files):
        list(itertools.islice(_sentences(path, form, text_column)[0], _OPENING))


def _read_file(path: Path, form: str, text_column: str, tokens: str) -> list[Sentence]:
    found, size = _sentences(path, form, text_column)
    with progress_bar(f"read {path.name}", "sentence", size, found) as counted:
        sentences = _with_word_labels(list(counted), path, text_column)
    require(sentences, f"{path}, line 1: there are no sentences in the file.")
    require(
        tokens or not is_unspaced(sentences),
        f"{path}: the text has no spaces between its words, so whole clauses would be tokens. Give "
        "--tokens=characters, or split it into words first. --tokens=words reads it as it is.",
    )
    return list(map(as_characters, sentences)) if tokens == "characters" else sentences


def _split_in_name(path: Path) -> str:
    """As the whole name of its folder, or as a word of its own."""
    words = re.findall(r"([a-z]+?)(?:ing|set|data)?(?![a-z])", path.name.lower())
    found = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return SPLIT_NAMES.get(path.parent.name.lower(), found.pop() if len(found) == 1 else "")


def files_with_splits(files: Files) -> list[tuple[Path, str]]:
    """Each file with the split that it is, or with none."""
    if isinstance(files, str | Path):
        return [(Path(files), "")]
    if isinstance(files, Mapping):
        for name in files:
            require(name in SPLIT_NAMES, f"There is no split {name!r}. Use train, val or test.")
        return [(p, SPLIT_NAMES[name]) for name in files for p, _ in files_with_splits(files[name])]
    paths = list(map(Path, files))
    by_folder = len({path.parent for path in paths}) > 1
    named = [(path, _split_in_name(path if by_folder else Path(path.name))) for path in paths]
    # Parts of one split, such as train-1 and train-2, are a corpus that has yet to be split.
    return named if len({split for _, split in named}) > 1 else [(path, "") for path, _ in named]


def _in_split(sentences: Iterable[Sentence], split: str, path: Path) -> Iterator[Sentence]:
    for sentence in sentences:
        require(
            not split or sentence.split in ("", split),
            f"{path} is the {split} split, but holds a sentence whose `split` is {sentence.split}. "
            "Mend one or the other.",
        )
        yield dataclasses.replace(sentence, split=split) if split else sentence


def read_corpus(
    path: Files, *, format: str = "", text_column: str = "", tokens: str = ""
) -> list[Sentence]:
    """Read the sentences of one file or several.

    The format is told from a file's extension and from how its text opens. A file that could be
    read in two ways is refused until `format` says which.

    - `text` has a sentence on each line, split at white space, and no labels.
    - `jsonl` has an object on each line, with a `tokens` list or a `text` string, and perhaps
      `split`, `logprobs` and `end_logprob`. Any other list with an entry for each word holds
      their labels.
    - `json` is a list of such objects, or a corpus in a format that ABSynth's authors publish.
      `parquet` is a table of them, and needs the `parquet` extra.
    - `csv`, `tsv` or `table` has a header, a `text` or `sentence` column, and perhaps `split`.
    - `conllu` gives the labels `upos` and `deprel`, and `heads`. Multiword ranges and empty nodes
      are not words.
    - `columns` has a word and its labels on each line, and a blank line after each sentence.

    Args:
        path: A file, in UTF-8, -16 or -32, compressed by gzip, bzip2 or xz or not, of up to 512 MiB
            once decompressed. Or a list of files, whose names may say `train`, `dev` or `test`. Or
            a dict from those splits to their files.
        format: One of the above, for every file.
        text_column: The column or key that holds the text. With no header, its place from 1.
        tokens: `characters` makes each character a token, and each space one too. `words` is the
            default, except that it must be asked for where the text puts no space between words.

    Returns:
        A `Sentence` for each of the files', in order, with its words in Unicode's composed form
        (NFC) and its `text` as written. `split` is empty unless the files give it. A label of -100
        is unknown, so None.

    Raises:
        DataError: If a file cannot be read, is malformed or holds no sentence, or if only some of
            the sentences have a `split`.

    Example:
        >>> from pathlib import Path
        >>> from trace_data import read_corpus
        >>> _ = Path("pets.jsonl").write_text('{"text": "dogs bark", "pos": ["NOUN", null]}')
        >>> (sentence,) = read_corpus("pets.jsonl")
        >>> sentence.tokens, sentence.labels
        (['dogs', 'bark'], {'pos': ['NOUN', None]})
    """
    for name, value, known in (("format", format, FORMATS), ("tokens", tokens, TOKENS)):
        require(value in ("", *known), f"{name} is {value!r}. Choose from: {', '.join(known)}.")
    named = files_with_splits(path)
    paths = [file.expanduser().resolve() for file, _ in named]
    require(paths and len(set(paths)) == len(paths), "Give each file of the corpus, once.")
    parts = {
        file: list(_in_split(_read_file(file, format, str(text_column), tokens), split, file))
        for file, split in named
    }
    sentences = [sentence for part in parts.values() for sentence in part]
    marked = sum(bool(sentence.split) for sentence in sentences)
    unmarked = next((file for file in parts if not all(s.split for s in parts[file])), None)
    require(
        marked in (0, len(sentences)),
        f"{unmarked}: {marked} of {len(sentences)} sentences have a `split`. Give all or none."
        + " Name a file's split as in --corpus=train=FILE." * (len(parts) > 1),
    )
    return sentences
