"""Which entries of a folder are checkpoints, and the step of each.

A number is a step only where something says so: the user's pattern, the words of a name, names that
differ in nothing else, or the checkpoint's own record.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from trace_jax import trees
from trace_jax.buckets import fetched
from trace_jax.checkpoints import read
from trace_jax.errors import DamagedCheckpoint, TraceError, require

TRAINER_STATE = read.TRAINER_STATE
STEP_NAMES = ("step", "global_step")  # under which a step is saved beside the weights

_NUMBER = r"(?<!\d)(?P<number>\d+(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?(?![\da-z]))?(?:[km](?![a-z]))?)"
_STEP = r"(?:steps?|iter(?:ation)?s?|updates?)"
_THOUSANDS = r"(?P<thousands>(?:_\d{3}(?!\d))*)"  # as in 1_000, unless they are other numbers
_AFTER_STEP = rf"(?<![a-z])(?:global|train|n|num)?{_STEP}[-_=.: ]?{_NUMBER}{_THOUSANDS}"
_BEFORE_STEP = rf"{_NUMBER}[-_ ]?{_STEP}(?![a-z]|[-_=.: ]?\d)"
_EPOCH = r"(?<![a-z])(?:epochs?|ep)[-_=. ]?(\d+)"
_DATE = r"20\d\d-\d\d-\d\d(?:[_t ]\d\d(?:[-:]\d\d){1,2})?|20[1-3]\d[01]\d[0-3]\d(?:[-_t]\d{4,6})?"
_PART = r"(?:stage|phase|ingredient|run|seed|fold|trial)"  # each counts its own steps
_SETTING = rf"(?:{_PART}|epoch|ep|width|depth|layer|head|dim|size|rank|shard|token|version|lr)s?"
# Unlike `70m` or `7b`, which are sizes, and the ten digits of a Unix time.
_COUNT = r"(?P<number>0*\d{1,9}(?:,\d{3})*|\d+(?:\.\d+)?k)"
# As in `100`, `model_100_ema` or `run2_ckpt_100`, but not `model_2_layers` or `ckpt_1_300`.
_OF_CHECKPOINT = (
    rf"(?:^|(?:^model|checkpoint|ckpt)[-_=. ]?){_COUNT}"
    rf"(?:$|[-_ ](?!\d+(?![\d.])|{_SETTING}(?![a-z]|[-_=.]?\d)|of-\d)|\.[a-z])"
)
# After a model's name, as in `mlp_100` or `llama-7b-100`. The last word of `mlp_hidden_64` says
# what the number is.
_AFTER_NAME = (
    rf"(?P<name>(?!{_SETTING}[-_. ])[a-z]+|.*\d[a-z]*|.*(?:model|weights|params|state))"
    rf"(?<!-of)(?<!\de)(?:[-_ ]|(?<!\d)\.){_COUNT}"
)
_UNFINISHED = r"^\.|(?<![a-z])tmp(?![a-z])"
_REMEDY = r"Say where the step is with a pattern, such as --step_pattern='_(\d+)'."

Readings = dict[Path, set[int]]  # the steps that each name could mean


def find_steps(folder: Path, pattern: str, warn: Callable[[str], None]) -> dict[int, Path]:
    """The checkpoints by rising step. Entries that a `pattern` does not fit are left out."""
    read_names = functools.partial(_by_pattern, pattern) if pattern else _by_name
    candidates = _candidates(folder, read_names)
    readings = read_names(candidates)
    if read.is_model_folder(folder) and not any(_is_numbered(p, readings) for p in candidates):
        return {_recorded_step(folder) or step_called(folder.name) or 0: folder}
    require(readings or not candidates, f"The step pattern fits no name in {folder}.")
    steps = _settled(readings)
    paths: dict[int, Path] = {}
    # A copy such as `best` or `last` may record a step that a numbered checkpoint has too.
    for path in sorted(steps, key=lambda path: str(steps[path]) not in path.name):
        if (step := steps[path]) is not None and paths.setdefault(step, path) != path:
            require(
                not pattern and str(step) not in path.name and _recorded_step(path) == step,
                f"{paths[step]} and {path} are both step {step}. Keep one run to a folder, or "
                "choose among them with a step pattern (--step_pattern).",
            )
    paths = dict(sorted(paths.items()))
    if not pattern:
        _check_one_count(paths)
    adapters = read.adapters_in(folder)  # a final copy, which may have others beside its default
    final = adapters.values() if "default" in adapters else ()
    unplaced = [path for path in steps if steps[path] is None and path not in final]
    if left_out := list(filter(read.holds_weights, unplaced)):
        require(
            paths,
            f"Nothing tells the step of {left_out[0]}: its name does not call a number the step, "
            f"and it records none. {_REMEDY}",
        )
        warn(
            f"Left out {', '.join(path.name for path in left_out)} in {folder}: no step is named "
            "or recorded. To replay such a checkpoint, put its step in its name, as in step_100."
        )
    return paths


def numbered_folders(folder: Path) -> dict[int, Path]:
    """By rising step: those that we write ourselves, whose names are their steps."""
    found = {int(path.name): path for path in folder.glob("*") if path.name.isdecimal()}
    return dict(sorted(found.items()))


def is_trainers(path: Path) -> bool:
    """Whether a Hugging Face Trainer saved this checkpoint."""
    return (path / TRAINER_STATE).exists()


# Which entries are checkpoints


def entries(folder: Path) -> list[Path]:
    """Without what a saver has not finished, and without run folders of ours."""
    every = sorted(folder.glob("*"))
    return [p for p in every if not re.search(_UNFINISHED, p.name) and not _is_run_folder(p)]


def _is_run_folder(path: Path) -> bool:
    """Its `data.npz` would pass for weights."""
    try:
        return b'"format_version"' in (path / "run.json").read_bytes()
    except OSError:
        return False


def _candidates(folder: Path, read_names: Callable[[Sequence[Path]], Readings]) -> list[Path]:
    """An entry with no weights in it is a damaged checkpoint only if it is named like the rest."""

    def has_steps(paths: Sequence[Path]) -> bool:
        return any(read_names(paths).values())

    every = entries(folder)
    held = list(filter(read.holds_weights, every))
    if read.is_model_folder(folder):  # a Trainer leaves a copy of its last or best weights here
        held = [path for path in held if not read.is_part_of_model(path)]
    # Beside surer checkpoints, `eval-500/predictions.npz` or `train.bin` is something else.
    if has_steps(list(filter(read.is_model_folder, held))):
        sure = list(filter(_holds_named_tensors, held))
    else:
        sure = [path for path in held if not read.is_torch_file(path)]
        if not sure or (not has_steps(sure) and has_steps(held)):
            sure = held
    shapes = {_shape(path) for path in sure if "#" in _shape(path)}

    def is_alike(path: Path) -> bool:
        possible = path.is_dir() or (not path.suffix and path.name[-1].isdecimal())
        return possible and (_shape(path) in shapes if shapes else bool(_called_step(_stem(path))))

    return sorted({*sure, *filter(is_alike, every)})


def _holds_named_tensors(path: Path) -> bool:
    """Whether it is a safetensors file, or a folder with one or with transformers' weights."""
    files = (path, *path.glob("*"), *path.glob(f"*/{read.ADAPTER_FILES[0]}"))
    return any(file.suffix == ".safetensors" or read.is_part_of_model(file) for file in files)


def _is_numbered(path: Path, readings: Readings) -> bool:
    """One model's folder may hold copies for other frameworks, or DeepSpeed's own state."""
    has_number = bool(readings.get(path)) or (path.is_dir() and "#" in _shape(path))
    return has_number and read.holds_weights(path) and not path.match("global_step*")


def _shape(path: Path) -> str:
    """Its name without the numbers: `step_#` for `step_100.npz`."""
    return re.sub(_NUMBER, "#", _stem(path))


# What a name says


def step_called(name: str) -> int | None:
    """What one name calls its step, if that has one reading."""
    found = _called_step(re.sub(_DATE, "date", name.lower()))
    return found.pop() if len(found) == 1 else None


def without_counts(name: str) -> list[str]:
    """Its words but for steps and tokens: `stage2-step100-tokens4B` gives `stage2`."""
    rest = re.sub(_BEFORE_STEP, " ", name.lower())
    counts = rf"{_AFTER_STEP}|(?:tokens?|epoch)[-_=]?[\d.]+[kmbt]?"
    return re.findall(r"[a-z\d]+", re.sub(rf"{counts}|\d+$", " ", rest))


def _by_name(paths: Sequence[Path]) -> Readings:
    stems = {path: _stem(path) for path in paths}
    has_thousands = any(re.search(rf"{_STEP}\D?[\d_]+_0\d\d(?!\d)", s) for s in stems.values())
    called = {path: _called_step(stem, has_thousands) for path, stem in stems.items()}
    if any(map(is_trainers, paths)):
        # Its checkpoints record their steps, so nothing is guessed: `model-1` is a final copy.
        unsaid = [p for p in paths if not re.search(rf"{_STEP}|checkpoint|ckpt", stems[p])]
        return called | {path: set() for path in unsaid if not is_trainers(path)}
    ends = {path: m for path, stem in stems.items() if (m := re.fullmatch(_AFTER_NAME, stem))}
    model_names = {re.sub(_EPOCH, "", match["name"]) for match in ends.values()}
    if any(called.values()) or len(model_names) > 1:
        return called
    return called | {path: _steps_in(_NUMBER, match["number"]) for path, match in ends.items()}


def _by_pattern(pattern: str, paths: Sequence[Path]) -> Readings:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise TraceError(
            f"The step pattern is not a regular expression ({error}). Mend it."
        ) from None
    require(compiled.groups == 1, f"The step pattern needs one group in brackets. {_REMEDY}")
    steps: Readings = {}
    for path in paths:
        if match := compiled.search(path.name):
            steps[path] = _steps_in(f"^{_NUMBER}$", (match[1] or "").lower().replace("_", ""))
            require(
                steps[path],
                f"The step pattern reads {match[1]!r} from {path.name}, which is no step. Mend it.",
            )
    return steps


def _stem(path: Path) -> str:
    has_suffix = path.suffix.lower() in read.FILE_TYPES or read.is_torch_file(path)
    return re.sub(_DATE, "date", (path.stem if has_suffix else path.name).lower())


def _called_step(stem: str, has_thousands: bool = False) -> set[int]:
    """`step_1_500` may be step 1 or 1,500, unless a name like `step_1_000` shows which."""
    joined = {
        int(match["number"] + match["thousands"])
        for match in re.finditer(_AFTER_STEP, stem)
        if match["thousands"] and re.fullmatch(r"\d{1,3}", match["number"])
    }
    if joined and has_thousands:
        return joined
    return (
        _steps_in(_AFTER_STEP, stem) | joined
        or _steps_in(_BEFORE_STEP, stem)
        or _steps_in(_OF_CHECKPOINT, stem)
    )


def _steps_in(pattern: str, stem: str) -> set[int]:
    steps = (_whole(match["number"]) for match in re.finditer(pattern, stem))
    return {step for step in steps if step is not None}


def _whole(text: str) -> int | None:
    """Of `1500`, `1,500`, `1.5k` or `1.5e3`."""
    scale = {"k": 10**3, "m": 10**6}.get(text[-1], 1)
    value = Decimal(text.rstrip("km").replace(",", "")) * scale
    is_clear = value == int(value) and not text.endswith(".000")  # which may be thousands
    return int(value) if is_clear else None


def _check_one_count(paths: Mapping[int, Path]) -> None:
    """Refuses checkpoints, given by rising step, whose names show that the count began again."""
    dated = [(int(m[1]), path) for path in paths.values() if (m := re.search(_EPOCH, _stem(path)))]
    for (epoch, path), (later, following) in itertools.pairwise(dated):
        require(
            epoch <= later,
            f"{following.name} has a later step than {path.name} but an earlier epoch, so the "
            "steps seem to start again in each epoch. Rename them, or give a Trajectory.",
        )
    first: dict[str, tuple[int, Path]] = {}
    for step, path in paths.items():
        for word, number in re.findall(rf"(?<![a-z])({_PART})[-_=]?(\d+)", _stem(path)):
            known, other = first.setdefault(word, (int(number), path))
            require(
                int(number) in (known, step),
                f"{other.name} and {path.name} differ in their {word}, and each {word} may count "
                "its own steps. Rename them, or choose among them with --step_pattern.",
            )


# What a checkpoint records


def _settled(found: Readings) -> dict[Path, int | None]:
    """A checkpoint's record settles what its name leaves open."""
    steps: dict[Path, int | None] = {path: min(n) for path, n in found.items() if len(n) == 1}
    if len(steps) == len(found):
        return steps
    # Records count in the names' unit unless a named one shows otherwise.
    latest = max(steps, key=lambda path: steps[path] or 0, default=None)
    agree = latest is None or _recorded_step(latest) in (None, steps[latest])
    for path in (path for path in found if len(found[path]) != 1):
        steps[path] = _recorded_step(path) if agree else None
        require(
            steps[path] is not None or not found[path],
            f"The step of {path} could be {' or '.join(map(str, sorted(found[path])))}. {_REMEDY}",
        )
    return steps


def _recorded_step(path: Path) -> int | None:
    """The step that a checkpoint holds beside its weights, or in a safetensors header."""
    try:
        if is_trainers(path):
            return _trainers_step(read.read_json(path / TRAINER_STATE))
        tree = {} if read.is_model_folder(path) else read.read_tree(path)
    except DamagedCheckpoint:  # with no step either, it is named among those left out
        return None
    if path.suffix.lower() == ".safetensors":
        with fetched(path) as own, safetensors.safe_open(own, "numpy") as file:
            header = file.metadata() or {}
        tree |= {name: int(header[name]) for name in STEP_NAMES if header.get(name, "").isdecimal()}
    steps = {
        int(np.ravel(leaf)[0])
        for parts, leaf in trees.by_parts(tree).items()
        if len(parts) in (1, 2) and parts[-1] in (*STEP_NAMES, "iter_num")
        if np.size(leaf) == 1 and np.asarray(leaf).dtype.kind in "iu"
    }
    return steps.pop() if len(steps) == 1 else None


def _trainers_step(state: dict[str, Any]) -> int | None:
    """After training, a Trainer may have loaded its best weights in place of the last."""
    step, best = state.get("global_step"), state.get("best_model_checkpoint")
    has_ended = any(
        "train_runtime" in entry and entry.get("step") == step
        for entry in state.get("log_history") or ()
    )
    return None if has_ended and best and not str(best).endswith(f"-{step}") else step
