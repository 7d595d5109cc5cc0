"""Which entries of a folder are checkpoints, and the step of each.

A step comes from the user's pattern; else from what the name calls the step; else from the one
number that tells the names apart; else from the checkpoint's own record.
"""

import collections
import itertools
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from trace_jax.checkpoints import files
from trace_jax.errors import TraceError, require

_NUMBER = r"(?<!\d)(?P<number>\d+(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?(?![\da-z]))?(?:[km](?![a-z]))?)"
_STEP = r"(?:steps?|iter(?:ation)?s?|updates?)"
_GROUPS = r"(?P<groups>(?:_\d{3}(?!\d))*)"  # thousands as in 1_000, or other numbers
_CALLED_STEP = (
    re.compile(rf"(?<![a-z])(?:global|train|n|num)?{_STEP}[-_=.: ]?{_NUMBER}{_GROUPS}"),
    re.compile(rf"{_NUMBER}[-_ ]?{_STEP}(?![a-z]|[-_=.: ]?\d)"),
)
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=. ]?(\d+)")
# A number with one of these labels is no step, even if it is the only one.
_OTHER_NUMBER = re.compile(
    r"(?<![a-z])(?:loss|acc|accuracy|ppl|bleu|f1|lr|wd|seed|fold|trial|rank|shard|tokens?)[-_=. ]?"
    r"\d[\d.]*(?:e-?\d+)?|\d+-of-\d+|\d[\d.]*[kmbt]?[-_ ]?tokens|\d[\d.]*e-\d+"
    r"|20\d\d-\d\d-\d\d(?:[_t ]\d\d(?:[-:]\d\d){1,2})?|20\d{6}[-_t]\d{4,6}"
)
_GLUED = r"(?<!ckpt)(?<!checkpoint)(?<!model)(?<!epoch)(?<=[a-z])$"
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
    is_clear = value == int(value) and not text.endswith(".000")  # which may be thousands
    return int(value) if is_clear else None


def _stem(path: Path) -> str:
    has_suffix = path.suffix.lower() in files.FILE_TYPES or files.is_torch_file(path)
    return (path.stem if has_suffix else path.name).lower()


def _steps_in(matches: Sequence[re.Match[str]]) -> set[int]:
    return {step for match in matches if (step := _whole(match["number"])) is not None}


def _called_step(stem: str, has_thousands: bool) -> set[int]:
    after, before = (list(pattern.finditer(stem)) for pattern in _CALLED_STEP)
    grouped = [m for m in after if m["groups"] and m["number"].isdecimal() and len(m["number"]) < 4]
    joined = {int(m["number"] + m["groups"]) for m in grouped}
    return joined if joined and has_thousands else (_steps_in(after) | joined or _steps_in(before))


def step_called(name: str) -> int | None:
    """What one name calls its step, if that has one reading."""
    found = _called_step(name.lower(), has_thousands=False)
    return found.pop() if len(found) == 1 else None


class _Family(NamedTuple):
    """The names that are the same but for their numbers."""

    size: int
    varies: list[bool]  # for each of those numbers


def _family(stems: Collection[str]) -> _Family:
    numbers = zip(*(re.findall(_NUMBER, stem) for stem in stems), strict=False)
    return _Family(len(stems), [len(set(column)) > 1 for column in numbers])


def _unexplained(stem: str, family: _Family) -> set[int]:
    """The numbers of a name, less those that have another meaning or that its `family` shares."""
    blanked = _OTHER_NUMBER.sub(lambda match: " " * len(match[0]), stem)
    numbers = [m for m in re.finditer(_NUMBER, blanked) if _whole(m["number"]) is not None]
    if family.size > 1:
        places = [m.span() for m in re.finditer(_NUMBER, stem)]
        numbers = [
            m for m in numbers if m.span() in places and family.varies[places.index(m.span())]
        ]
    else:  # those of `gpt2`, `bf16` and `70m` are parts of the model's name
        numbers = [m for m in numbers if not m["number"].endswith("m")]
        numbers = [m for m in numbers if not re.search(_GLUED, stem[: m.start()])]
    # What follows an epoch with no label of its own, as in `epoch2_700`, is its step.
    epoch = _EPOCH.search(stem)
    if epoch and len(numbers) == 2 and numbers[1].start() == epoch.end() + 1:
        numbers = numbers[1:]
    return _steps_in(numbers)


def _shape(path: Path) -> str:
    """Names of one shape are a family."""
    return re.sub(_NUMBER, "#", _stem(path))


def _candidates(folder: Path) -> list[Path]:
    """An entry with no weights in it is a damaged checkpoint only if it is named like the rest."""
    entries = [
        path
        for path in (sorted(folder.iterdir()) if folder.is_dir() else ())
        if ".orbax-checkpoint-tmp" not in path.name and not path.name.startswith(".")
    ]
    sure = [path for path in entries if files.holds_weights(path)]
    if files.is_model_folder(folder):  # a Trainer leaves a copy of its last or best weights here
        sure = [path for path in sure if not files.is_part_of_model(path)]
    # Beside checkpoints of another kind, a file such as `train.bin` is something else.
    sure = [path for path in sure if not files.is_torch_file(path)] or sure
    shapes = {_shape(path) for path in sure if "#" in _shape(path)}

    def is_alike(path: Path) -> bool:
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
    stems, families = {path: _stem(path) for path in paths}, collections.defaultdict(set)
    for path, stem in stems.items():
        families[_shape(path)].add(stem)
    described = {shape: _family(members) for shape, members in families.items()}
    has_thousands = any(
        re.search(rf"{_STEP}\D?\d+(_\d{{3}})*_0\d\d(?!\d)", s) for s in stems.values()
    )
    found = {path: _called_step(stem, has_thousands) for path, stem in stems.items()}
    says_step = any(found.values())
    for path, stem in stems.items():
        if not found[path] and not (says_step and _EPOCH.search(stem)):
            found[path] = _unexplained(stem, described[_shape(path)])
    steps: dict[Path, int | None] = {path: min(n) for path, n in found.items() if len(n) == 1}
    if len(steps) == len(paths):
        return steps
    # Records count in the names' unit unless a named one shows otherwise, as `epoch_3` would.
    witness = max(steps, key=lambda path: steps[path] or 0, default=None)
    agree = witness is None or files.recorded_step(witness) in (None, steps[witness])
    for path in (path for path in paths if len(found[path]) != 1):
        steps[path] = files.recorded_step(path) if agree else None
        require(
            steps[path] is not None or not found[path],
            f"The step of {path} could be {' or '.join(map(str, sorted(found[path])))}. {_REMEDY}",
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
    # One model may come with copies for other frameworks, or with DeepSpeed's own state.
    numbered = [p for p in candidates if "#" in _shape(p) and not p.match("global_step*")]
    if files.is_model_folder(folder) and not any(map(files.holds_weights, numbered)):
        named = re.fullmatch(r"checkpoint-(\d+)", folder.name)
        step = files.recorded_step(folder) or (int(named[1]) if named else step_called(folder.name))
        return Steps({step or 0: folder}, [])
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
