"""Twelve checkpoints of pythia-70m on minimal pairs, beside lm-evaluation-harness run for each.

The checkpoints are the published weights, each with a little noise. Both contenders are whole
commands in float32, and an answer is every pair's margin at every checkpoint.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy

import trace_analysis
from benchmarks.commands import trace_jax
from benchmarks.inputs import Work, sentences

_MODEL, _STEPS = "EleutherAI/pythia-70m", range(1, 13)
_PAIRS, _WORDS, _BATCH = 1000, 7, 64
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# The harness's own BLiMP task, on a local file.
_TASK = {
    "task": "pairs",
    "dataset_path": "json",
    "output_type": "multiple_choice",
    "test_split": "test",
    "doc_to_text": "",
    "doc_to_target": 0,
    "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
    "metric_list": [{"metric": "acc"}],
}


def _save_checkpoints(folder: Path) -> None:
    weights = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(_MODEL, "model.safetensors")
    )
    for step in _STEPS:
        (own := folder / f"checkpoint-{step}").mkdir(parents=True)
        for name in _FILES:
            shutil.copy(huggingface_hub.hf_hub_download(_MODEL, name), own)
        rng = np.random.default_rng(step)
        noisy = {
            name: np.asarray(x * (1 + 1e-3 * rng.standard_normal(x.shape, np.float32)), x.dtype)
            for name, x in weights.items()
        }
        safetensors.numpy.save_file(noisy, own / "model.safetensors", {"format": "pt"})


def _pairs() -> Iterator[dict[str, str]]:
    """In BLiMP's format: how a sentence opens, and the same with two neighbours swapped."""
    openings = dict.fromkeys(tuple(sentence.split()[:_WORDS]) for sentence in sentences())
    swaps = [(x, at) for x in openings for at in range(1, _WORDS - 1) if x[at] != x[at + 1]]
    for good, at in random.Random(0).sample(swaps, _PAIRS):
        bad = (*good[:at], good[at + 1], good[at], *good[at + 2 :])
        yield {"sentence_good": " ".join(good), "sentence_bad": " ".join(bad)}


def write(folder: Path) -> None:
    (pairs := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, _pairs())))
    (folder / "task").mkdir()
    task = _TASK | {"dataset_kwargs": {"data_files": {"test": str(pairs)}}}
    (folder / "task" / "pairs.yaml").write_text(json.dumps(task))
    _save_checkpoints(folder / "saved")


def ours(folder: Path) -> Work:
    def work() -> list[float]:
        out = Path(tempfile.mkdtemp(), "run")
        given = f"--checkpoints={folder}/saved", f"--skill={folder}/pairs.jsonl"
        trace_jax("run", *given, "--signals=skills", f"--out={out}")
        margins = trace_analysis.open_run(out).array("skills", "example_margin/pairs")
        return margins.values.ravel().tolist()

    return work


def _by_harness(folder: Path, step: int) -> list[float]:
    out = Path(tempfile.mkdtemp())
    model = f"pretrained={folder}/saved/checkpoint-{step},dtype=float32"
    command = [sys.executable, "-m", "lm_eval", "--model=hf", f"--model_args={model}"]
    command += ["--tasks=pairs", f"--include_path={folder}/task", "--device=cpu", "--log_samples"]
    subprocess.run([*command, f"--batch_size={_BATCH}", f"--output_path={out}"], check=True)
    (samples,) = out.glob("*/samples_pairs_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    return [float(good) - float(bad) for (good, _), (bad, _) in (x["filtered_resps"] for x in rows)]


def harness(folder: Path) -> Work:
    return lambda: [margin for step in _STEPS for margin in _by_harness(folder, step)]
