"""`trace-jax explain`, with a clock on its scoring of examples, and nothing done after that."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.inputs import Done, Work, planted_found
from trace_analysis.attribution.influence import score_examples
from trace_analysis.findings.examples import data_finding
from trace_experiments import explaining
from trace_launch import cli


class _Scored(BaseException):
    """Ends the command."""


def scoring(folder: Path, *flags: str) -> Work:
    run = shutil.copytree(folder / "run", Path(tempfile.mkdtemp(), "run"))

    def timed(question: Any, *arguments: Any, **keywords: Any) -> None:
        start = time.perf_counter()
        score_examples(question, *arguments, **keywords)
        seconds, found = time.perf_counter() - start, data_finding(question.folder)
        assert found is not None
        ranking = [row.index for row in found.rows]
        raise _Scored(Done(seconds=seconds, note=planted_found(folder, ranking)))

    def work() -> Done:
        with mock.patch.multiple(explaining, score_examples=timed, measure_parts=mock.DEFAULT):
            try:
                cli.execute(["explain", str(run), f"--data={folder}/train.jsonl", *flags])
            except _Scored as scored:
                return scored.args[0]
        raise RuntimeError("explain scored no examples.")

    return work


def one_checkpoint(folder: Path) -> Work:
    return scoring(folder, "--data_checkpoints=1")
