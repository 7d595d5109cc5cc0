"""Each command's absl flags, drawn from the settings' own fields."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags as absl_flags

from trace_experiments.question import Question
from trace_jax import TraceError
from trace_jax.errors import unknown
from trace_jax.settings import parse_like
from trace_launch.config import FIELDS, SECTIONS
from trace_launch.study_flags import FreezeFlags, SweepFlags


class Flag(NamedTuple):
    name: str
    like: Any  # a value of its type; a list if it may be repeated
    description: str


class Command(NamedTuple):
    summary: str
    arguments: str
    flags: Sequence[Flag]
    module: str = "commands"  # which has the function of its name, and is imported only to run it


def flags_of(fields: Sequence[dataclasses.Field[Any]]) -> list[Flag]:
    def described(field: dataclasses.Field[Any]) -> str:
        choices = ", ".join(filter(None, field.metadata["choices"]))
        return field.metadata["description"] + (f" One of: {choices}." if choices else "")

    return [Flag(field.name, field.default, described(field)) for field in fields]


_WHERE = [
    Flag("preset", "", "The settings to start from. Default: the folder's own, else quick."),
    Flag("out", "", "The folder to write."),
]
_SET = Flag(
    "set", [], "Signals' settings, such as curvature.k=5,dimension.points=token. May be repeated."
)
_SIGNALS = [
    Flag(
        "signals",
        "",
        "What to measure, with commas: names from the list below, or module:function.",
    ),
    _SET,
]
_TOGETHER = Flag(
    "together", 0, "Runs to train side by side in one program. Default: 1 on a CPU, else 64."
)
_SHARD = Flag(
    "shard", "", "I/N: do share I, from 0, of the N that workers on one folder do between them."
)
_CONTINUES = Flag(
    "continues",
    False,
    "Whether your checkpoints are of the training that the folder holds, where nothing shows it.",
)
_HOSTS = [
    Flag(
        "coordinator",
        "",
        "HOST:PORT of the first of several hosts that share each batch, or 'auto' under Slurm.",
    ),
    Flag("hosts", 0, "How many processes there are."),
    Flag("host_index", 0, "Which this one is, from 0."),
]
_CONFIG = flags_of(list(FIELDS.values()))
_OF_CHECKPOINTS = ("checkpoints", "base", "revisions", "ignore_options", "subtree", "step_pattern")
_REPLAYED = flags_of([FIELDS[name] for name in ("model", *_OF_CHECKPOINTS)])
_TRAINED_BY = flags_of([FIELDS[name] for name in ("model", "optimiser")])
_READING = flags_of([FIELDS[name] for name in ("corpus_format", "text_column", "tokens")])
# Given again, these name one more file. Any other flag replaces its earlier value.
_FILE_LISTS = ("corpus", "episodes")
COMMANDS = {
    "run": Command(
        "Make the data, train, replay and report. Run again, it goes on where it stopped.",
        "",
        [*_WHERE, *_SIGNALS, _CONTINUES, *_CONFIG],
    ),
    "train": Command("Make the data and train.", "", [*_WHERE, *_SIGNALS, *_HOSTS, *_CONFIG]),
    "replay": Command(
        "Measure signals on a run's checkpoints; only what is missing is computed.",
        "DIR",
        [*_SIGNALS, _SHARD, _CONTINUES, *_REPLAYED],
    ),
    "report": Command(
        "Write a run's report, or compare several runs. A sweep's folder stands for its runs.",
        "DIR...",
        [
            Flag("out", "", "Where a comparison goes."),
            Flag("tensorboard", "", "Also write TensorBoard events here."),
        ],
    ),
    "restore": Command(
        "Show a training that was set aside again, and set aside the one that is shown.",
        "DIR",
        [Flag("training", 1, "Which, if there are several: 1 is the latest to be set aside.")],
    ),
    "freeze": Command(
        "Fork a finished run with one part frozen at a time, and report each part's window.",
        "DIR",
        [*flags_of(dataclasses.fields(FreezeFlags)), _TOGETHER, _SHARD, *_TRAINED_BY, *_SIGNALS],
    ),
    "explain": Command(
        "Fork before a transition, and test whether it needed the heads that changed with it.",
        "DIR",
        [*flags_of(dataclasses.fields(Question)), _TOGETHER, _SHARD, *_TRAINED_BY, _SET],
    ),
    "sweep": Command(
        "Run a grid of sizes, ablations, seeds or any settings, and compare the runs.",
        "",
        [
            *_WHERE,
            *flags_of(dataclasses.fields(SweepFlags)),
            Flag("grid", [], "Another axis, such as hops=2,3,4,5. May be repeated."),
            _TOGETHER,
            _SHARD,
            *_SIGNALS,
            *_CONFIG,
        ],
    ),
    "generate": Command(
        "Write the data only: corpus.jsonl, or Alchemy's train.json and val.json.",
        "",
        [*_WHERE, *flags_of([*dataclasses.fields(SECTIONS["data"]), FIELDS["seed"]])],
        "data_commands",
    ),
    "inspect": Command(
        "Print, as JSON, what is read from a corpus or an episode file.",
        "FILE...",
        _READING,
        "data_commands",
    ),
}


def usage(name: str) -> str:
    command = COMMANDS[name]
    flags = "[--flag=value ...]" if command.flags else ""
    return " ".join(filter(None, ("trace-jax", name, command.arguments, flags)))


def parse(name: str, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags that were given, and the other arguments."""
    command, values = COMMANDS[name], absl_flags.FlagValues()
    for flag in command.flags:
        kinds: dict[type, Any] = {
            bool: absl_flags.DEFINE_boolean,
            list: absl_flags.DEFINE_multi_string,
        }
        kinds.get(list if flag.name in _FILE_LISTS else type(flag.like), absl_flags.DEFINE_string)(
            flag.name, None, flag.description, flag_values=values
        )
    try:
        arguments = values([name, *words])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        elsewhere = {flag.name for other in COMMANDS.values() for flag in other.flags}
        if not command.flags or error.flagname in elsewhere:
            raise TraceError(
                f"`{name}` does not take --{error.flagname}. Usage: {usage(name)}. "
                f"See `trace-jax {name} --help`."
            ) from None
        raise unknown(
            "flag", f"--{error.flagname}", [f"--{flag.name}" for flag in command.flags]
        ) from None
    except absl_flags.Error as error:
        raise TraceError(f"{error}. See `trace-jax {name} --help`.") from None
    wanted = len(command.arguments.split())
    if len(arguments) < wanted or (
        len(arguments) > wanted and not command.arguments.endswith("...")
    ):
        raise TraceError(f"Usage: {usage(name)}. It got the arguments {arguments}.")
    given = {}
    for flag in (flag for flag in command.flags if values[flag.name].present):
        value: Any = values[flag.name].value
        value = ",".join(dict.fromkeys(value)) if flag.name in _FILE_LISTS else value
        given[flag.name] = parse_like(flag.like, f"--{flag.name}", value)
    return given, arguments
