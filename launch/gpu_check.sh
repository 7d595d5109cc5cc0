#!/usr/bin/env bash
# The numerical tests and our side of the benchmarks on this machine's accelerator, within 10
# minutes. Writes OUT/tests.txt, OUT/benchmarks.json and OUT/runs.txt. Run it from a clone.
# Usage: launch/gpu_check.sh OUT
set -uo pipefail
out=${1:?give an output folder}
mkdir -p "$out"
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
status=0
XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_DEFAULT_MATMUL_PRECISION=highest timeout 180 \
    python -m pytest --numprocesses=4 tests/test_{curvature,representations,model,signals}.py \
    | tail -n 20 > "$out/tests.txt" || status=1
timeout 120 python -m benchmarks step-large eigenvalues-large two-nn-20000 --ours_only \
    --out="$out/benchmarks.json" || status=1
timeout 290 trace-jax run --preset=trace-large --out="$runs/large" &
start=$SECONDS
wait $! || status=1
echo "trace-large, 78,500 steps with its signals: $((SECONDS - start)) s, $(grep -o '"step": [0-9]*' "$runs/large/progress.json")" > "$out/runs.txt"
exit $status
