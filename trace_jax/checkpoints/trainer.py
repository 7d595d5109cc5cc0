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
    arguments: str  # the digest of `training_args.bin`, which is the same throughout one launch

    @property
    def last(self) -> Entry | None:
        return max(self.log.items(), default=None)

    def confirms(self, entry: Entry) -> bool:
        return self.log.get(entry[0]) == entry[1]

    def contradicts(self, entry: Entry) -> bool:
        return entry[0] in self.log and not self.confirms(entry)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _entry_digest(entry: dict[str, Any]) -> str:
    """Times and speeds are left out, since they differ between two runs of one training."""
    values = [entry.get(name) for name in ("loss", "grad_norm", "learning_rate")]
    return _digest(json.dumps(values).encode())


def history_of(checkpoint: Path) -> History | None:
    """None if no Trainer saved it, or if one is still writing it or has begun to delete it."""
    try:
        entries = files.read_json(checkpoint / files.TRAINER_STATE).get("log_history") or ()
        arguments = b"".join(map(Path.read_bytes, checkpoint.glob("training_args.bin")))
    except (FileNotFoundError, NotADirectoryError, files.DamagedCheckpoint):
        return None
    log = {x["step"]: _entry_digest(x) for x in entries if "loss" in x and "step" in x}
    return History(log, _digest(arguments) if arguments else "")
