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
from typing import NamedTuple

from trace_jax.checkpoints import files
from trace_jax.errors import TraceError, require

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
    return re.sub(_DATE, "date", (path.stem if has_suffix else path.name).lower())


def _steps_in(pattern: str, stem: str) -> set[int]:
    steps = (_whole(match["number"]) for match in re.finditer(pattern, stem))
    return {step for step in steps if step is not None}


def _called_step(stem: str, has_thousands: bool = False) -> set[int]:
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
    if any((path / files.TRAINER_STATE).exists() for path in paths):
        # A Trainer's checkpoints say that they are, and `model-1` beside them is a final copy.
        unsaid = [p for p in paths if not re.search(rf"{_STEP}|checkpoint|ckpt", stems[p])]
        called |= {path: set() for path in unsaid if not (path / files.TRAINER_STATE).exists()}
    if any(called.values()):
        return called
    ends = {path: m for path, stem in stems.items() if (m := re.fullmatch(_AFTER_NAME, stem))}
    if len({re.sub(_EPOCH, "", match["name"]) for match in ends.values()}) > 1:
        return called
    # A Trainer's record says more than a number that no word explains.
    return called | {
        path: _steps_in(_NUMBER, match["number"])
        for path, match in ends.items()
        if not (path / files.TRAINER_STATE).exists()
    }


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


def entries(folder: Path) -> list[Path]:
    """Without what a saver has not finished, and without run folders of ours."""
    return [
        path
        for path in sorted(folder.glob("*"))
        if not re.search(_UNFINISHED, path.name) and not files.is_run_folder(path)
    ]


def _shape(path: Path) -> str:
    return re.sub(_NUMBER, "#", _stem(path))


def _candidates(folder: Path, read: Callable[[Sequence[Path]], Readings]) -> list[Path]:
    """An entry with no weights in it is a damaged checkpoint only if it is named like the rest."""
    every = entries(folder)
    held = [path for path in every if files.holds_weights(path)]
    if files.is_model_folder(folder):  # a Trainer leaves a copy of its last or best weights here
        held = [path for path in held if not files.is_part_of_model(path)]
    # Beside surer checkpoints, `train.bin` or `eval-500/predictions.npz` is something else.
    kinds = [[path for path in held if not files.is_torch_file(path)], held]
    if any(read([path for path in held if files.is_model_folder(path)]).values()):
        kinds = [[path for path in held if files.holds_named_tensors(path)]]
    sure = next((kind for kind in kinds if any(read(kind).values())), kinds[0] or held)
    shapes = {_shape(path) for path in sure if "#" in _shape(path)}

    def is_alike(path: Path) -> bool:
        possible = path.is_dir() or (not path.suffix and path.name[-1].isdecimal())
        return possible and (_shape(path) in shapes if shapes else bool(_called_step(_stem(path))))

    return sorted({*sure, *filter(is_alike, every)})


def _settled(found: Readings) -> dict[Path, int | None]:
    """A checkpoint's record settles what its name leaves open."""
    steps: dict[Path, int | None] = {path: min(n) for path, n in found.items() if len(n) == 1}
    if len(steps) == len(found):
        return steps
    # Records count in the names' unit unless a named one shows otherwise.
    witness = max(steps, key=lambda path: steps[path] or 0, default=None)
    agree = witness is None or files.recorded_step(witness) in (None, steps[witness])
    for path in (path for path in found if len(found[path]) != 1):
        steps[path] = files.recorded_step(path) if agree else None
        require(
            steps[path] is not None or not found[path],
            f"The step of {path} could be {' or '.join(map(str, sorted(found[path])))}. {_REMEDY}",
        )
    return steps


def _check_one_count(paths: Mapping[int, Path]) -> None:
    """Of checkpoints by rising step."""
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


def find_steps(folder: Path, pattern: str = "") -> Steps:
    """With a `pattern`, the entries that it does not fit are left out without a word."""
    read = functools.partial(_by_pattern, pattern) if pattern else _by_name
    candidates = _candidates(folder, read)
    found = read(candidates)
    # One model may come with copies for other frameworks, or with DeepSpeed's own state.
    numbered = [
        path
        for path in candidates
        if (found.get(path) or (path.is_dir() and "#" in _shape(path)))
        if files.holds_weights(path) and not path.match("global_step*")
    ]
    if files.is_model_folder(folder) and not numbered:
        return Steps({files.recorded_step(folder) or step_called(folder.name) or 0: folder}, [])
    require(found or not candidates, f"The step pattern fits no name in {folder}.")
    steps = _settled(found)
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
        paths or not left_out,
        f"Nothing tells the step of {left_out and left_out[0]}: its name does not call a number "
        f"the step, and it records none. {_REMEDY}",
    )
    paths = dict(sorted(paths.items()))
    if not pattern:
        _check_one_count(paths)
    return Steps(paths, left_out)
