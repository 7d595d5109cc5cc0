"""Which entries of a folder are checkpoints, and the step of each.

A step comes from the user's pattern; else from what the name calls the step; else from the one
number that tells the names apart; else from the checkpoint's own record. It is never a guess.
"""

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from trace_jax.checkpoints import files
from trace_jax.errors import TraceError, require

_NUMBER = r"(?<!\d)(?P<number>\d+(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?(?![\da-z]))?(?:[km](?![a-z]))?)"
_STEP = r"(?:steps?|iter(?:ation)?s?|updates?)"
_CALLED_STEP = (
    re.compile(rf"(?<![a-z])(?:global|train|n|num)?{_STEP}[-_=.: ]?{_NUMBER}(?!_\d{{3}}(?!\d))"),
    re.compile(rf"{_NUMBER}[-_ ]?{_STEP}(?![a-z]|[-_=.: ]?\d)"),
)
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=. ]?(\d+)")
# A number with one of these labels is no step, even if it is the only one.
_OTHER_NUMBER = re.compile(
    r"(?<![a-z])(?:loss|acc|accuracy|ppl|bleu|f1|lr|wd|seed|fold|trial|rank|shard|tokens?)[-_=. ]?"
    r"\d[\d.]*(?:e-?\d+)?|\d+-of-\d+|\d[\d.]*[kmbt]?[-_ ]?tokens|\d[\d.]*e-\d+"
)
_REMEDY = r"Say where the step is with a pattern, such as --step_pattern='ckpt_(\d+)'."


class Steps(NamedTuple):
    paths: dict[int, Path]  # by rising step
    left_out: list[Path]  # checkpoints whose step nothing tells


def numbered_folders(folder: Path) -> dict[int, Path]:
    """Those that we write ourselves."""
    found = {int(path.name): path for path in folder.glob("*") if path.name.isdecimal()}
    return dict(sorted(found.items()))


def _whole(text: str) -> int | None:
    """Of `1500`, `1,500`, `1.5k` or `1.5e3`."""
    scale = {"k": 10**3, "m": 10**6}.get(text[-1], 1)
    value = Decimal(text.rstrip("km").replace(",", "")) * scale
    return int(value) if value == int(value) else None


def _stem(path: Path) -> str:
    return (path.stem if path.suffix.lower() in files.FILE_TYPES else path.name).lower()


def _steps_in(matches: Sequence[re.Match[str]]) -> set[int]:
    return {step for match in matches if (step := _whole(match["number"])) is not None}


def _called_step(stem: str) -> set[int]:
    after, before = (_steps_in(list(pattern.finditer(stem))) for pattern in _CALLED_STEP)
    return after or before


def _shared(names: Sequence[list[str]]) -> int:
    """The length of the opening that they share. Each is in pieces, so no number is cut in two."""
    alike = itertools.takewhile(lambda pieces: len(set(pieces)) == 1, zip(*names, strict=False))
    return sum(len(pieces[0]) for pieces in alike)


def _unexplained(stem: str, opening: int | None = None, closing: int = 0) -> set[int]:
    """The numbers of a name, less those that have another meaning.

    All the names share so many characters of `opening` and `closing`, unless this is the only one.
    """
    blanked = _OTHER_NUMBER.sub(lambda match: " " * len(match[0]), stem)
    numbers = [m for m in re.finditer(_NUMBER, blanked) if _whole(m["number"]) is not None]
    numbers = [m for m in numbers if m.end() > (opening or 0) and m.start() < len(stem) - closing]
    if len(numbers) > 1:
        epochs = [epoch.span(1) for epoch in _EPOCH.finditer(stem)]
        numbers = [m for m in numbers if m.span() not in epochs]
    if opening is None:  # the 2 of `gpt2_100` is part of a word
        numbers = [m for m in numbers if not stem[: m.start()][-1:].isalpha()] or numbers
    return _steps_in(numbers)


def _shape(path: Path) -> str:
    return re.sub(r"\d+", "#", path.name)


def _candidates(folder: Path) -> list[Path]:
    """An entry with no weights in it is a damaged checkpoint only if it is named like the rest."""
    entries = [
        path
        for path in (sorted(folder.iterdir()) if folder.is_dir() else ())
        if ".orbax-checkpoint-tmp" not in path.name and not path.name.startswith(".")
    ]
    sure = [path for path in entries if files.holds_weights(path)]
    shapes = {_shape(path) for path in sure if "#" in _shape(path)}

    def is_alike(path: Path) -> bool:
        # Flax's own files have no extension.
        possible = path.is_dir() or (not path.suffix and path.name[-1].isdecimal())
        return possible and (_shape(path) in shapes if shapes else "#" in _shape(path))

    return sorted({*sure, *filter(is_alike, entries)})


def _by_pattern(paths: Sequence[Path], pattern: str) -> dict[Path, int | None]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise TraceError(
            f"The step pattern is not a regular expression ({error}). Mend it."
        ) from None
    require(compiled.groups == 1, f"The step pattern needs one group in brackets. {_REMEDY}")
    steps: dict[Path, int | None] = {}
    for path in paths:
        if match := compiled.search(path.name):
            text = (match[1] or "").lower().replace("_", "")
            steps[path] = _whole(text) if re.fullmatch(_NUMBER, text) else None
            require(
                steps[path] is not None,
                f"The step pattern reads {match[1]!r} from {path.name}, which is no step. Mend it.",
            )
    require(steps or not paths, f"The step pattern fits no name in {paths and paths[0].parent}.")
    return steps


def _by_name(paths: Sequence[Path]) -> dict[Path, int | None]:
    called = {path: _called_step(_stem(path)) for path in paths}
    numbered = {_stem(path) for path in paths if re.search(r"\d", _stem(path))}
    pieces = [re.findall(r"\d+|\D", stem) for stem in numbered]
    shared = (_shared(pieces), _shared([p[::-1] for p in pieces])) if len(pieces) > 1 else ()
    steps: dict[Path, int | None] = {}
    for path in paths:
        # Beside names that say `step`, another kind of number is no step.
        is_other = any(called.values()) and _EPOCH.search(_stem(path))
        found = called[path] or (set() if is_other else _unexplained(_stem(path), *shared))
        steps[path] = next(iter(found)) if len(found) == 1 else files.recorded_step(path)
        require(
            steps[path] is not None or not found,
            f"The step of {path} could be {' or '.join(map(str, sorted(found)))}. {_REMEDY}",
        )
    return steps


def _check_epochs(paths: Sequence[Path]) -> None:
    dated = [(int(m[1]), path) for path in paths if (m := _EPOCH.search(_stem(path)))]
    for (epoch, path), (later, following) in itertools.pairwise(dated):
        require(
            epoch <= later,
            f"{following.name} has a later step than {path.name} but an earlier epoch, so the "
            "steps seem to start again in each epoch. Rename them, or give a Trajectory.",
        )


def find_steps(folder: Path, pattern: str = "") -> Steps:
    """With a `pattern`, the entries that it does not fit are left out without a word."""
    candidates = _candidates(folder)
    steps = _by_pattern(candidates, pattern) if pattern else _by_name(candidates)
    paths: dict[int, Path] = {}
    # A copy such as `best` or `last` may record a step that a numbered checkpoint has too.
    for path in sorted(steps, key=lambda path: str(steps[path]) not in path.name):
        if (step := steps[path]) is not None and paths.setdefault(step, path) != path:
            require(
                not pattern and str(step) not in path.name and files.recorded_step(path) == step,
                f"{paths[step]} and {path} are both step {step}. Keep one run to a folder, or "
                "choose among them with a step pattern (--step_pattern).",
            )
    left_out = [path for path in steps if steps[path] is None and files.holds_weights(path)]
    require(
        paths or not left_out, f"Nothing tells the step of {left_out and left_out[0]}. {_REMEDY}"
    )
    paths = dict(sorted(paths.items()))
    if not pattern:
        _check_epochs(list(paths.values()))
    return Steps(paths, left_out)
