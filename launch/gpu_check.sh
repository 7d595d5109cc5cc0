#!/usr/bin/env bash
# Ten minutes of checks and timings on this machine's accelerator. See benchmarks/gpu_check.py.
# Usage, from a clone with `pip install ".[cuda,dev]"`: launch/gpu_check.sh RESULTS.txt [--small]
set -euo pipefail
results=$(realpath -m "${1:?give a file for the results}")
cd "$(dirname "$0")/.."
PYTHONPATH=.:data:analysis:launch${PYTHONPATH:+:$PYTHONPATH} \
    exec "${PYTHON:-python3}" -m benchmarks.gpu_check "$results" "${@:2}"
