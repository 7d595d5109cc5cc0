"""What every command takes and returns."""

import re
from pathlib import Path
from typing import Any

from trace_analysis.shards import Shard, as_shard
from trace_jax.errors import TraceError, require
from trace_jax.paths import local_path

OK, FAILED, REFUSED, DAMAGED = range(4)
Flags = dict[str, Any]  # only those that the user gave


def out_of(flags: Flags) -> Path:
    require(flags.get("out"), "Say where to write, with --out=DIR.")
    return local_path(flags["out"])


def shard_of(flags: Flags) -> Shard:
    text = flags.get("shard", "0/1")
    if (parts := re.fullmatch(r"(\d+)/(\d+)", text)) is None:
        raise TraceError(f"--shard is {text!r}. Give I/N with I from 0 to N - 1.")
    return as_shard([int(number) for number in parts.groups()])
