"""The commands' flags and `--help`, drawn from the fields of their specs. Nothing imports JAX."""

import dataclasses
import functools
import shlex
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags as absl_flags

from trace_analysis.signals import catalogue
from trace_experiments.spec import DataFile, Explaining, Forking, Freezing, Sweeping, Workers
from trace_jax.errors import TraceError, local_path, require, unknown
from trace_jax.settings import parse_like
from trace_launch.config import FIELDS, OF_SKILLS, PRESETS, DataConfig

Flags = dict[str, Any]  # only those that the user gave


class Flag(NamedTuple):
    name: str
    like: Any  # a value of its type; a list if it may be repeated
    description: str
    parse: Callable[[str, str], Any] | None = None  # of the flag and its text; by default as `like`


class Command(NamedTuple):
    summary: str
    arguments: str
    flags: Sequence[Flag]
    module: str = "commands"  # which has the function of its name, and is imported only to run it


def flags_of(fields: Sequence[dataclasses.Field[Any]]) -> list[Flag]:
    def described(field: dataclasses.Field[Any]) -> str:
        choices = ", ".join(filter(None, field.metadata["choices"]))
        return field.metadata["description"] + (f" One of: {choices}." if choices else "")

    return [Flag(f.name, f.default, described(f), f.metadata.get("parse")) for f in fields]


def _of(spec: type, *names: str) -> list[Flag]:
    """All of its fields, or those that are named."""
    return flags_of([f for f in dataclasses.fields(spec) if f.name in names or not names])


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
_MINUTES = Flag(
    "minutes",
    10.0,
    "The time for measuring a pretrained model without --signals. A signal that would not fit in "
    "what is left is not begun. Those that answer your question are always measured.",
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
_MOVED = flags_of([FIELDS[name] for name in ("checkpoints", "base")])
_READING = _of(DataConfig, "corpus_format", "text_column", "tokens")
_GENERATED = [flag for flag in _of(DataConfig) if flag.name not in OF_SKILLS]
# Given again, these name one more file. Any other flag replaces its earlier value.
_FILE_LISTS = ("corpus", "episodes", *OF_SKILLS)
COMMANDS = {
    "run": Command(
        "Make the data, train, replay and report. Run again, it goes on where it stopped.",
        "",
        [*_WHERE, *_SIGNALS, _MINUTES, _CONTINUES, *_CONFIG],
    ),
    "train": Command("Make the data and train.", "", [*_WHERE, *_SIGNALS, *_HOSTS, *_CONFIG]),
    "replay": Command(
        "Measure signals on a run's checkpoints; only what is missing is computed.",
        "DIR",
        [
            *_SIGNALS,
            _MINUTES,
            *_of(Workers, "shard"),
            _CONTINUES,
            *_REPLAYED,
            *_of(DataConfig, *OF_SKILLS),
        ],
    ),
    "logs": Command(
        "Report on the logs of any training or evaluation, with no model. Folders are searched.",
        "PATH...",
        [
            Flag("out", "", "The folder to write."),
            Flag(
                "metrics",
                [],
                "Those to draw and search, with commas, such as 'loss,*/acc'. May be repeated. By "
                "default all that can show learning are searched, and up to 12 are drawn.",
            ),
            Flag("step_column", "", "The column or key that holds the step, if it is not found."),
        ],
        "from_logs",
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
    "fork": Command(
        "Train a run on from an earlier step with a change, and compare it with a twin.",
        "DIR",
        [*_of(Forking), *_of(DataFile), *_TRAINED_BY, *_MOVED, *_SIGNALS, *_HOSTS],
    ),
    "freeze": Command(
        "Fork a finished run with each layer frozen in turn, and report each one's window.",
        "DIR",
        [*_of(Freezing), *_TRAINED_BY, *_SIGNALS, *_HOSTS],
    ),
    "explain": Command(
        "Find which parts carry a skill, and with --data which examples taught it, and confirm "
        "that by forks.",
        "DIR",
        [*_of(Explaining), *_of(DataFile), *_TRAINED_BY, *_MOVED, _SET],
    ),
    "sweep": Command(
        "Run a grid of sizes, ablations, seeds or any settings, and compare the runs.",
        "",
        [
            *_WHERE,
            Flag("sizes", "", "TRACE's sizes to run, such as small,medium,large."),
            Flag("ablations", "", "Ablations to run, such as none,no_ffn,single_head."),
            Flag("grid", [], "Another axis, such as hops=2,3,4,5. May be repeated."),
            *_of(Sweeping),
            *_SIGNALS,
            *_CONFIG,
        ],
    ),
    "generate": Command(
        "Write the data only: corpus.jsonl, or Alchemy's train.json and val.json.",
        "",
        [*_WHERE, *_GENERATED, *flags_of([FIELDS["seed"]])],
        "data",
    ),
    "inspect": Command(
        "Print, as JSON, what is read from a corpus or an episode file.",
        "FILE...",
        _READING,
        "data",
    ),
}


def usage(name: str) -> str:
    command = COMMANDS[name]
    flags = "[--flag=value ...]" if command.flags else ""
    return " ".join(filter(None, ("trace-jax", name, command.arguments, flags)))


def parse(name: str, words: Sequence[str]) -> tuple[Flags, list[str]]:
    """The flags that were given, and the other arguments."""
    command, values = COMMANDS[name], absl_flags.FlagValues()
    for flag in command.flags:
        define: Any = absl_flags.DEFINE_string
        if isinstance(flag.like, bool):
            define = absl_flags.DEFINE_boolean
        elif isinstance(flag.like, list) or flag.name in _FILE_LISTS:
            define = absl_flags.DEFINE_multi_string
        define(flag.name, None, flag.description, flag_values=values)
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
        read = flag.parse or functools.partial(parse_like, flag.like)
        given[flag.name] = read(f"--{flag.name}", value)
    return given, arguments


def command_line(name: str, argument: str, flags: Flags) -> str:
    """One that `parse` reads as these flags, less the shard."""
    texts = {
        flag: ",".join(map(str, value)) if isinstance(value, list) else value
        for flag, value in flags.items()
        if flag != "shard"
    }
    return shlex.join(["trace-jax", name, argument, *(f"--{f}={x}" for f, x in texts.items())])


def out_of(flags: Flags) -> Path:
    require(flags.get("out"), "Say where to write, with --out=DIR.")
    return local_path(flags["out"])


def _listing(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries), default=0) + 4
    lines = (
        textwrap.fill(
            text, 100, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width
        )
        for name, text in entries.items()
    )
    return f"\n{title}:\n" + "\n".join(lines) + "\n" if entries else ""


def _spelled(flag: Flag) -> str:
    if isinstance(flag.like, bool):
        return f"--[no]{flag.name}"
    return f"--{flag.name}" + (f"={flag.like}" if flag.like and not flag.parse else "")


def help_text(name: str | None) -> str:
    signals = catalogue.stored()
    presets = _listing("Presets", {key: preset.description for key, preset in PRESETS.items()})
    costs = _listing(
        "Signals, and the cost of each at one checkpoint",
        signals["summaries"],
    )
    if name is None:
        summaries = {f"{k} {c.arguments}": c.summary for k, c in COMMANDS.items()}
        return (
            f"Usage: trace-jax COMMAND [--flag=value ...]\n{_listing('Commands', summaries)}"
            f"{presets}{costs}\n`trace-jax COMMAND --help` lists its flags, "
            "and `trace-jax --version` "
            "the version."
        )
    command = COMMANDS[name]
    described = {_spelled(flag): flag.description for flag in command.flags}
    has_presets = "--preset" in described
    title = "Flags, with the defaults that a preset may change" if has_presets else "Flags"
    parts = [
        f"Usage: {usage(name)}\n{command.summary}\n",
        _listing(title, described),
        presets if has_presets else "",
        costs if "--signals" in described else "",
        _listing("Settings for --set", signals["settings"]) if "--set" in described else "",
    ]
    return "".join(parts)
