"""Mistakes that are refused before JAX is imported or a model is loaded, which take seconds."""

import re
from pathlib import Path

from trace_data.corpus_readers import check_openings
from trace_data.token_ids import holds_ids
from trace_jax.errors import require
from trace_launch.config import DataConfig
from trace_launch.data_sources import corpus_files
from trace_launch.given import Flags, out_of

_READING = ("corpus", "corpus_format", "text_column")


def refuse_adapters(checkpoints: Path) -> None:
    """In the folder itself, or in any checkpoint inside it."""
    name = "adapter_config.json"
    inside = (path for path in checkpoints.glob(f"*/{name}") if re.search(r"\d", path.parent.name))
    require(
        not (checkpoints / name).is_file() and not any(inside),
        f"{checkpoints} holds PEFT adapters, not whole models. Merge each into its base model with "
        "merge_and_unload, and save that.",
    )


def check_flags(flags: Flags) -> None:
    """Of `run`, `train` or `sweep`. A folder that is in use may remember what they leave out."""
    varied = {axis.partition("=")[0] for axis in flags.get("grid", ())}
    if any(out_of(flags).glob("*")) or varied & {*_READING, "checkpoints", "model"}:
        return
    if flags.get("checkpoints") and not flags.get("model"):
        refuse_adapters(Path(flags["checkpoints"]).expanduser())
    data = DataConfig(**{name: flags[name] for name in _READING if name in flags})
    if data.corpus and not holds_ids(files := corpus_files(data.corpus)):
        check_openings(files, data.corpus_format, data.text_column)
