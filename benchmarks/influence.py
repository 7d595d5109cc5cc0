"""Which chats taught a habit? Our scoring of examples beside its peers', and our memory.

    python -m benchmarks.planted_habit CHATS.jsonl FOLDER
    python -m benchmarks.influence FOLDER [CONTENDER...] --peers=PYTHON

The contenders are `ours`, `ours-one`, `memory` and those of influence_peers.py; by default all.
"""

import functools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from absl import app, flags, logging

from benchmarks import influence_peers
from trace_data import read_training_data
from trace_data.formats.skill_examples import shared_length

_PEERS = flags.DEFINE_string("peers", sys.executable, "A Python with the peers installed.")
_SIZES, _WORDS = (300, 3_000, 30_000), [f"w{number}" for number in range(100)]
_HEADINGS = {
    **{"wall": "Scoring", "cpu": "Its CPU", "compiling": "Compiling", "checking": "Checking"},
    **{"start": "Start-up", "start_cpu": "Its CPU", "megabytes": "Peak MB"},
}
_OURS = {"ours": (), "ours-one": ("--data_checkpoints=1",)}
_COMMAND = (sys.executable, "-m", "trace_launch")


def _measured(command: Sequence[str | Path], scratch: Path) -> dict[str, Any]:
    """What the command prints, with the seconds that it spent on other things, and its memory."""
    caches = {"JAX_ENABLE_COMPILATION_CACHE": "false", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
    cores = {"OMP_NUM_THREADS": str(psutil.cpu_count())}  # JAX takes them all, whatever this says
    start, environment = time.perf_counter(), os.environ | caches | cores
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(command, stdout=out, stderr=said, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0)
        said.seek(0)
        if status or not (printed := out.read()):
            raise SystemExit(said.read())
    reply = json.loads(printed)
    return {
        "start": time.perf_counter() - start - reply["wall"],
        "start_cpu": usage.ru_utime + usage.ru_stime - reply["cpu"],
        "megabytes": usage.ru_maxrss / 1024,
        **reply,
    }


@functools.cache
def _replayed(checkpoints: Path, skill: Path, out: Path) -> Path:
    arguments = [f"--checkpoints={checkpoints}", f"--skill={skill}", f"--out={out}"]
    done = subprocess.run([*_COMMAND, "run", *arguments, "--signals=skills"], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return out


def _ours(run: Path, data: Path, *others: str) -> dict[str, Any]:
    """On a copy of the run, so that nothing is already scored."""
    with tempfile.TemporaryDirectory() as name:
        copy = shutil.copytree(run, Path(name, "run"))
        command = [sys.executable, "-m", "benchmarks.influence_ours", str(copy)]
        return _measured([*command, f"--data={data}", *others], Path(name))


def _write_tokens(folder: Path, checkpoint: Path, scratch: Path) -> None:
    """The training chats with a loss on every token, and the pairs with one where they differ."""

    def tokens(path: Path) -> list[list[int]]:
        split = read_training_data(path, checkpoint, scored="all").whole().split
        rows = zip(split.inputs, split.targets, split.weights > 0, strict=True)
        return [[int(inputs[0]), *targets[real].tolist()] for inputs, targets, real in rows]

    def write(name: str, rows: list[list[int]], unscored: Sequence[int]) -> None:
        records = (
            {"input_ids": ids, "labels": [influence_peers.IGNORED] * count + ids[count:]}
            for ids, count in zip(rows, unscored, strict=True)
        )
        (scratch / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))

    train, sides = tokens(folder / "train.jsonl"), {}
    write("train", train, [0] * len(train))
    pairs = [json.loads(line) for line in (folder / "habit.jsonl").read_text().splitlines()]
    for side in ("chosen", "rejected"):
        chats = (json.dumps({"messages": pair["prompt"] + pair[side]}) for pair in pairs)
        (scratch / "chats.jsonl").write_text("\n".join(chats))
        sides[side] = tokens(scratch / "chats.jsonl")
    for side, rows in sides.items():
        write(side, rows, list(map(shared_length, *sides.values())))


def _peer(name: str, folder: Path) -> dict[str, Any]:
    last = max((folder / "trainer").glob("checkpoint-*"), key=lambda x: int(x.name[11:]))
    with tempfile.TemporaryDirectory() as scratch:
        _write_tokens(folder, last, Path(scratch))
        return _measured(
            [_PEERS.value, influence_peers.__file__, name, last, scratch], Path(scratch)
        )


def _save_tiny_checkpoints(folder: Path) -> None:
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: index for index, word in enumerate(_WORDS)})
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.logging.disable_progress_bar()
    sizes = {"vocab_size": len(_WORDS), "n_embd": 16, "n_head": 2, "n_layer": 1}
    config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None, **sizes)
    for step in (1, 2):
        transformers.set_seed(step)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / f"checkpoint-{step}")
        tokenizer.save(str(folder / f"checkpoint-{step}" / "tokenizer.json"))


def _memory(scratch: Path) -> Iterator[tuple[int, float]]:
    """Our peak megabytes with so many examples, of 8 to 64 random words, and a tiny model."""
    chance = random.Random(0)

    def texts(count: int) -> Path:
        lines = (" ".join(chance.choices(_WORDS, k=chance.randint(8, 64))) for _ in range(count))
        (path := scratch / f"{count}.txt").write_text("\n".join(lines))
        return path

    _save_tiny_checkpoints(scratch / "tiny")
    skill = scratch / "skill.jsonl"
    skill.write_text("\n".join(json.dumps({"prompt": x, "completion": " w0"}) for x in _WORDS))
    run = _replayed(scratch / "tiny", skill, scratch / "tiny-run")
    for count in _SIZES:
        yield count, _ours(run, texts(count), "--between=1,2")["megabytes"]


def main(arguments: Sequence[str]) -> None:
    known = [*_OURS, *influence_peers.CONTENDERS, "memory"]
    if len(arguments) < 2 or not set(arguments[2:]) <= set(known):
        raise app.UsageError(f"Give planted_habit's folder, and any of {', '.join(known)}.")
    logging.set_verbosity(logging.WARNING)
    folder, names = Path(arguments[1]).resolve(), arguments[2:] or known
    planted = set(json.loads((folder / "planted.json").read_text()))
    count = len((folder / "train.jsonl").read_text().splitlines())
    print(f"The precision of the top {len(planted)} of {count} examples, and seconds")
    print(f"{'':22}" + "".join(f"{heading:>11}" for heading in ("Precision", *_HEADINGS.values())))
    print(f"{'random, on average':22}{len(planted) / count:11.2f}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in names if name != "memory"):
            if name in _OURS:
                run = _replayed(folder / "trainer", folder / "habit.jsonl", Path(scratch, "run"))
                found = _ours(run, folder / "train.jsonl", *_OURS[name])
            else:
                found = _peer(name, folder)
            precision = len(planted.intersection(found["ranking"][: len(planted)])) / len(planted)
            figures = "".join(f"{found.get(field, 0):11.1f}" for field in _HEADINGS)
            print(f"{name:22}{precision:11.2f}{figures}", flush=True)
        for size, megabytes in _memory(Path(scratch)) if "memory" in names else ():
            print(f"{size:,} examples and a tiny model: {megabytes:.0f} MB at most", flush=True)


if __name__ == "__main__":
    app.run(main)
