"""What a Hugging Face Trainer's checkpoint says of the training that led to it."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from trace_jax.checkpoints import files

Entry = tuple[int, str]  # a step at which the training loss was logged, and a digest of that entry


class History(NamedTuple):
    """A resumed Trainer carries the log on, so it outlasts the checkpoints that are deleted."""

    log: dict[int, str]  # each entry's digest, by its step
    step: int  # the checkpoint's own
    arguments: str  # the digest of `training_args.bin`, which is the same throughout one launch

    @property
    def last(self) -> Entry | None:
        return max(self.log.items(), default=None)

    def confirms(self, entry: Entry) -> bool:
        return self.log.get(entry[0]) == entry[1]

    def contradicts(self, entry: Entry) -> bool:
        """A log lacks none of its ancestors' entries, unless a callback has cut its start off."""
        step, digest = entry
        if step in self.log:
            return self.log[step].partition(" ")[0] != digest.partition(" ")[0]
        return min(self.log, default=step) < step <= self.step


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _entry_digest(entry: dict[str, Any]) -> str:
    """In two words: of what was true at that step, and of the loss.

    The loss is a mean since the last entry or resume, so it alone tells no two trainings apart
    where there is a gradient's norm. Times and speeds are left out.
    """
    instant = entry.get("grad_norm") or entry["loss"], entry.get("learning_rate")
    return " ".join(_digest(json.dumps(x).encode()) for x in (instant, entry["loss"]))


def history_of(checkpoint: Path) -> History | None:
    """None if no Trainer saved it, or if one is still writing it or has begun to delete it."""
    try:
        state = files.read_json(checkpoint / files.TRAINER_STATE)
        arguments = b"".join(map(Path.read_bytes, checkpoint.glob("training_args.bin")))
    except (FileNotFoundError, NotADirectoryError, files.DamagedCheckpoint):
        return None
    entries = state.get("log_history") or ()
    log = {x["step"]: _entry_digest(x) for x in entries if "loss" in x and "step" in x}
    return History(log, state.get("global_step") or 0, _digest(arguments) if arguments else "")
