"""From settings to sentences or episodes. Nothing here needs JAX."""

from pathlib import Path

from trace_data import (
    FRAMES,
    Sentence,
    generate_corpus,
    generate_episodes,
    read_corpus,
    read_episodes,
)
from trace_data.absynth.frames import read_frames
from trace_data.alchemy.episodes import KINDS, Episodes
from trace_data.corpus import SPLIT_NAMES
from trace_data.corpus_readers import Files
from trace_jax.errors import require, unknown
from trace_launch.config import DataConfig, listed

_TASKS = ("absynth", "induction", *KINDS)


def source_of(data: DataConfig) -> str:
    """`own`, `alchemy`, `induction` or `language`."""
    given = [
        flag
        for flag, on in (
            ("--corpus", data.corpus),
            ("--episodes", data.episodes),
            ("--task", ":" in data.task),
        )
        if on
    ]
    require(len(given) < 2, f"Give only one of {' and '.join(given)}.")
    if ":" in data.task:
        return "own"
    if data.task not in _TASKS:
        raise unknown("task", data.task, _TASKS)
    if data.task == "induction" and not given:
        return "induction"
    return "alchemy" if data.episodes or (data.task in KINDS and not data.corpus) else "language"


def corpus_files(text: str) -> Files:
    """From files with commas between them, each perhaps after its split, as in `val=FILE`."""
    items = [text] if Path(text).expanduser().is_file() else listed(text)
    by_split: dict[str, list[str]] = {}
    for item in items:
        split, _, file = item.partition("=")
        if split in SPLIT_NAMES and file:
            by_split.setdefault(split, []).append(file)
    require(
        sum(map(len, by_split.values())) in (0, len(items)),
        "Name the split of every --corpus file, as in --corpus=train=FILE, or of none.",
    )
    return by_split or items


def build_sentences(data: DataConfig) -> list[Sentence]:
    how = {"format": data.corpus_format, "text_column": data.text_column, "tokens": data.tokens}
    if data.corpus:
        return read_corpus(corpus_files(data.corpus), **how)
    require(not any(how.values()), "--corpus_format, --text_column and --tokens need a --corpus.")
    frames = read_frames(data.frames) if data.frames else FRAMES
    return generate_corpus(data.sentences, lexicon=data.lexicon, frames=frames, seed=data.data_seed)


def build_episodes(data: DataConfig) -> tuple[Episodes, Episodes]:
    if not data.episodes:
        return generate_episodes(data.task, data.hops, seed=data.data_seed)
    paths = listed(data.episodes)
    require(len(paths) == 2, f"--episodes takes two files, as TRAIN,VAL; it got {len(paths)}.")
    return read_episodes(paths[0]), read_episodes(paths[1])
