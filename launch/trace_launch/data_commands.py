"""The commands that only read or write data. They start without JAX."""

import json

from trace_analysis.store.files import atomic_write
from trace_data.alchemy import published
from trace_data.corpus import assign_splits, describe_corpus, json_lines
from trace_data.corpus_readers import is_parquet
from trace_data.files import read_document
from trace_jax.errors import require
from trace_launch import data_sources
from trace_launch.config import FIELDS, DataConfig, make_config
from trace_launch.given import OK, Flags, out_of
from trace_launch.presets import preset


def generate(flags: Flags) -> int:
    # Here there is only data to seed, so --seed does what --data_seed does.
    changes = {"data_seed": flags.get("seed", 0), **{k: v for k, v in flags.items() if k in FIELDS}}
    out, data = (
        out_of(flags),
        make_config(preset(flags.get("preset", "quick")).config, changes).data,
    )
    require(
        data_sources.source_of(data) in ("alchemy", "language"),
        "generate writes ABSynth or Alchemy data, not induction sequences or your own task.",
    )
    if data_sources.source_of(data) == "alchemy":
        splits = zip(("train", "val"), data_sources.build_episodes(data), strict=True)
        files = {
            out / f"{name}.json": published.episodes_json(episodes, name)
            for name, episodes in splits
        }
    else:
        sentences = data_sources.build_sentences(data)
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
    is_text = data_sources.corpus_files(data.corpus) == [*files[:1]] and not is_parquet(
        files[0], data.corpus_format
    )
    if is_text and published.holds_episodes(document := read_document(files[0])):
        facts = published.describe_episodes(published.episodes_of(document))
    else:
        facts = describe_corpus(data_sources.build_sentences(data))
    print(json.dumps(facts, indent=1))
    return OK
