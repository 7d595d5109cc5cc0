"""Twelve checkpoints of pythia-70m on minimal pairs, beside lm-evaluation-harness run for each.

python -m benchmarks.skills PAIRS.jsonl... [--harness=PYTHON] [--checkpoints=12]

The files are BLiMP's. The checkpoints are the published weights, each with a little noise. Both
contenders are whole commands, in float32 on the same cores, and ours starts with no compiled
programs. It fails unless every pair's margin agrees at every checkpoint.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy
from absl import app, flags, logging

import trace_analysis

_HARNESS = flags.DEFINE_string("harness", sys.executable, "A Python that has lm_eval.")
_CHECKPOINTS = flags.DEFINE_integer("checkpoints", 12, "How many.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch_size", 64, "The harness's.", lower_bound=1)
_MODEL, _TOLERANCE = "EleutherAI/pythia-70m", 0.01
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


def _save_checkpoints(folder: Path, steps: Sequence[int]) -> None:
    weights = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(_MODEL, "model.safetensors")
    )
    for step in steps:
        (own := folder / f"checkpoint-{step}").mkdir(parents=True)
        for name in _FILES:
            shutil.copy(huggingface_hub.hf_hub_download(_MODEL, name), own)
        rng = np.random.default_rng(step)
        noisy = {
            name: np.asarray(x * (1 + 1e-3 * rng.standard_normal(x.shape, np.float32)), x.dtype)
            for name, x in weights.items()
        }
        safetensors.numpy.save_file(noisy, own / "model.safetensors", {"format": "pt"})


def _timed(command: Sequence[str | Path], environment: Mapping[str, str]) -> tuple[float, float]:
    """Its seconds and peak gigabytes."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(command, stdout=said, stderr=said, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            said.seek(0)
            raise SystemExit(said.read())
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def _by_harness(folder: Path, step: int) -> tuple[float, float, np.ndarray]:
    """With each pair's margin."""
    out = folder / f"harness-{step}"
    model = f"pretrained={folder}/saved/checkpoint-{step},dtype=float32"
    command = [_HARNESS.value, "-m", "lm_eval", "--model=hf", f"--model_args={model}"]
    command += ["--tasks=pairs", f"--include_path={folder}/task", "--device=cpu", "--log_samples"]
    command += [f"--batch_size={_BATCH.value}", f"--output_path={out}"]
    seconds, memory = _timed(command, {"HF_DATASETS_CACHE": f"{folder}/datasets"})
    (samples,) = out.glob("*/samples_pairs_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    scores = np.array([[float(score) for score, _ in row["filtered_resps"]] for row in rows])
    return seconds, memory, scores[:, 0] - scores[:, 1]


def main(arguments: Sequence[str]) -> int:
    if len(arguments) < 2:
        raise app.UsageError("Give files of BLiMP's pairs.")
    logging.set_verbosity(logging.WARNING)
    steps = range(1, 1 + _CHECKPOINTS.value)
    with tempfile.TemporaryDirectory() as name:
        folder, pairs = Path(name), Path(name, "pairs.jsonl")
        lines = [line for file in arguments[1:] for line in Path(file).read_text().splitlines()]
        pairs.write_text("\n".join(lines))
        (folder / "task").mkdir()
        task = _TASK | {"dataset_kwargs": {"data_files": {"test": str(pairs)}}}
        (folder / "task" / "pairs.yaml").write_text(json.dumps(task))
        _save_checkpoints(folder / "saved", steps)
        command = [sys.executable, "-m", "trace_launch", "run", f"--checkpoints={folder}/saved"]
        command += [f"--skill={pairs}", "--signals=skills", f"--out={folder}/run"]
        ours, memory = _timed(command, {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"})
        print(f"{len(steps)} checkpoints, {len(lines):,} pairs")
        print(f"{'trace-jax':24}{ours:8.1f} s{memory:6.2f} GB", flush=True)
        margins = trace_analysis.open_run(folder / "run").array("skills", "example_margin/pairs")
        times, peaks, theirs = zip(*(_by_harness(folder, step) for step in steps), strict=True)
    gaps = np.abs(margins.values - np.array(theirs))
    print(f"{'lm-evaluation-harness':24}{sum(times):8.1f} s{max(peaks):6.2f} GB")
    print(f"{sum(times) / ours:.2f} times faster. Margins differ by up to {gaps.max():.4f}.")
    return int(not gaps.max() <= _TOLERANCE)


if __name__ == "__main__":
    app.run(main)
