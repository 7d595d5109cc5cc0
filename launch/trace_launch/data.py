"""From settings to sentences or episodes, and the commands that need no more than those.

Nothing here imports JAX, which takes seconds, so these commands and their refusals are quick.
"""

import json
from pathlib import Path

from trace_analysis.store.files import atomic_write
from trace_data import (
    FRAMES,
    Sentence,
    generate_corpus,
    generate_episodes,
    read_corpus,
    read_episodes,
)
from trace_data.absynth.grammar import read_frames
from trace_data.alchemy import published
from trace_data.alchemy.episodes import KINDS, Episodes
from trace_data.corpus import SPLIT_NAMES, assign_splits, describe_corpus, json_lines
from trace_data.files import read_document
from trace_data.formats import Files, check_openings, files_with_splits, is_parquet
from trace_data.formats.skill_files import stem_of
from trace_data.formats.skills import check_skill_opening, holds_records, meant_for
from trace_data.token_ids import holds_ids
from trace_experiments.spec import listed
from trace_jax.errors import require, unknown
from trace_launch.config import FIELDS, OF_SKILLS, DataConfig, make_config, preset
from trace_launch.flags import Flags, out_of
from trace_launch.process import OK

_READING = ("corpus", "corpus_format", "text_column")
_GENERATED = ("diaries", "induction")  # which are made as ids, with no file to write
_TASKS = ("absynth", *_GENERATED, *KINDS)


def source_of(data: DataConfig) -> str:
    """`own`, `alchemy`, `diaries`, `induction` or `language`."""
    sources = {"--corpus": data.corpus, "--episodes": data.episodes, "--task": ":" in data.task}
    given = [flag for flag, value in sources.items() if value]
    require(len(given) < 2, f"Give only one of {' and '.join(given)}.")
    if ":" in data.task:
        return "own"
    if data.task not in _TASKS:
        raise unknown("task", data.task, _TASKS)
    if data.task in _GENERATED and not given:
        return data.task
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


def corpus_name(data: DataConfig) -> str:
    return ", ".join(Path(file).name for file in listed(data.corpus))


def is_of_records(data: DataConfig) -> bool:
    """Whether the corpus is of conversations, completions, pairs or choices."""
    files = corpus_files(data.corpus)
    if data.text_column or data.corpus_format or holds_ids(files):
        return False
    return any(holds_records(path) for path, _ in files_with_splits(files))


def skill_sources(data: DataConfig) -> list[tuple[str, Path, dict[str, str]]]:
    """For each --skill: the name that it was given or nothing, its path, and its columns."""
    is_one = data.skill and Path(data.skill).expanduser().exists()
    sources = []
    for item in [data.skill] if is_one else listed(data.skill):
        name, _, path = item.partition("=")
        if not path or Path(item).expanduser().exists():
            name, path = "", item
        file = Path(path).expanduser()
        require(file.exists(), f"There is no file or folder {path}. Check the path of --skill.")
        sources.append((name, file, dict[str, str]()))
    names = [name or (x.resolve().name if x.is_dir() else stem_of(x)) for name, x, _ in sources]
    by_skill: dict[str, dict[str, str]] = {name: {} for name in ("", *names)}
    for item in listed(data.skill_columns):
        role, is_given, column = item.partition("=")
        require(
            is_given and sources,
            f"--skill_columns={item} needs a --skill, and the form prompt=COLUMN.",
        )
        whose, _, role = role.rpartition(".")
        if whose not in by_skill:
            raise unknown("skill", whose, names)
        by_skill[whose][role] = column
    meant = meant_for([path for _, path, _ in sources], by_skill[""])
    for name, (_, file, columns) in zip(names, sources, strict=True):
        is_meant = file in meant or not meant  # columns that no file has are for all to refuse
        columns |= (by_skill[""] if is_meant else {}) | by_skill[name]
    return sources


def refuse_early(flags: Flags) -> None:
    """Mistakes of `run`, `train` or `sweep`. A folder in use may remember what those leave out."""
    varied = {axis.partition("=")[0] for axis in flags.get("grid", ())}
    if varied & {*_READING, *OF_SKILLS}:
        return
    is_new = not any(out_of(flags).glob("*"))
    data = DataConfig(**{name: flags[name] for name in (*_READING, *OF_SKILLS) if name in flags})
    for _, path, columns in skill_sources(data):
        check_skill_opening(path, columns)
    if is_new and data.corpus:
        files = corpus_files(data.corpus)
        if not (holds_ids(files) or is_of_records(data)):
            check_openings(files, data.corpus_format, data.text_column)


def generate(flags: Flags) -> int:
    # Here there is only data to seed, so --seed does what --data_seed does.
    changes = {"data_seed": flags.get("seed", 0), **{k: v for k, v in flags.items() if k in FIELDS}}
    out = out_of(flags)
    data = make_config(preset(flags.get("preset", "quick")).config, changes).data
    require(
        source_of(data) in ("alchemy", "language"),
        f"generate writes ABSynth or Alchemy data, and not that of --task={data.task}.",
    )
    if source_of(data) == "alchemy":
        splits = zip(("train", "val"), build_episodes(data), strict=True)
        files = {
            out / f"{name}.json": published.episodes_json(episodes, name)
            for name, episodes in splits
        }
    else:
        sentences = build_sentences(data)
        sentences = sentences if sentences[0].split else assign_splits(sentences, data.data_seed)
        files = {out / "corpus.jsonl": "".join(json_lines(sentences))}
    for path, text in files.items():
        require(
            not path.exists() or path.read_bytes() == text.encode(),
            f"{path} holds other data. Nothing was changed. Give a new --out folder.",
        )
    for path, text in files.items():
        with atomic_write(path) as file:
            file.write(text)
        print(path)
    return OK


def inspect(flags: Flags, *files: str) -> int:
    data = DataConfig(corpus=",".join(files), **flags)
    is_text = corpus_files(data.corpus) == [*files[:1]] and not is_parquet(
        files[0], data.corpus_format
    )
    if is_text and published.holds_episodes(document := read_document(files[0])):
        facts = published.describe_episodes(published.episodes_of(document))
    else:
        facts = describe_corpus(build_sentences(data))
    print(json.dumps(facts, indent=1))
    return OK
