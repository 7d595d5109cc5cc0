"""The errors whose messages are meant for the user, and checks of what a user gave."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np


class TraceError(ValueError):
    """A model, checkpoint or setting that cannot be used. The message names cause and remedy."""


class NotFinite(TraceError):
    """A model's outputs at one checkpoint, which says nothing of its other checkpoints."""


class DamagedCheckpoint(TraceError):
    """One step cannot be read. The others may still be."""


class CannotResume(TraceError):
    """A training that can be measured, but not gone on with. The message says why."""


class Diverged(TraceError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"The loss stopped being finite at step {step}. The last good state is kept. "
            "Train into a new folder with a lower learning rate, or with a clipped gradient "
            "(--learning_rate, --clip_norm)."
        )
        self.step = step


def require(condition: object, message: str) -> None:
    if not condition:
        raise TraceError(message)


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote as the cause in a message of ours."""
    return str(error).partition("\n")[0].partition(" (http")[0][:300] or type(error).__name__


def unknown(kind: str, name: str, known: Iterable[str]) -> TraceError:
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    return TraceError(f"Unknown {kind} {name!r}. {hint}")


def whole(name: str, value: Any) -> int:
    """Any scalar that is a whole number, such as `1e3` or an array of no dimensions."""
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    require(is_number and float(value).is_integer(), f"{name} is {value!r}; give a whole number.")
    return int(value)


def local_path(path: str | Path) -> Path:
    """`Path` would take `gs://bucket` for a folder named `gs:`."""
    require(
        not re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(path)),
        f"{path} is a URL, and only checkpoints and logs are read from gs:// and s3://. Mount the "
        "storage, or give a local path and copy it.",
    )
    return Path(path).expanduser().resolve()
