"""What happens before a command does its work."""

import json
import os
import subprocess
import sys

import pytest

from helpers import COMMAND
from trace_analysis.signals import catalogue
from trace_launch import signal_help


def test_help_inspect_generate_and_logs_do_not_import_jax(tmp_path):
    lines = [
        ["--help"],
        ["run", "--help"],
        ["generate", "--sentences=20", f"--out={tmp_path}"],
        ["inspect", f"{tmp_path}/corpus.jsonl"],
    ]
    script = (
        "import json, sys, trace_launch.from_logs; from trace_launch.cli import execute; "
        "assert not any(map(execute, json.loads(sys.argv[1]))); sys.exit('jax' in sys.modules)"
    )
    ended = subprocess.run([sys.executable, "-c", script, json.dumps(lines)], capture_output=True)
    assert (ended.returncode, b"curvature.k=10" in ended.stdout) == (0, True), ended.stderr


def test_the_help_of_the_signals_is_current():
    assert catalogue.stored() == signal_help.from_source(), "python -m trace_launch.signal_help"


def test_an_entry_left_by_a_kill_does_not_stop_the_cache(tmp_path):
    (tmp_path / "cut-short-cache").write_bytes(b"x")
    script = (
        "from trace_launch.process import configure_process; configure_process(); "
        "import jax; jax.jit(lambda x: x + 1)(1)"
    )
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_COMPILATION_CACHE_MAX_SIZE": "999999"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | cache, check=True)
    assert len(list(tmp_path.glob("*-cache"))) > 1


@pytest.mark.parametrize("words", [["sweep", "--help"], ["--version"]])
def test_a_reader_that_has_gone_gets_silence(words):
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([*COMMAND, *words], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (141, b"")
