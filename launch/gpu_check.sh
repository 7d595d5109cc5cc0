#!/usr/bin/env bash
# The numerical tests, our side of the benchmarks and two full-size runs on this machine's
# accelerator, within 10 minutes. A run that meets its limit reports how far it got.
# Usage, from a clone with `pip install ".[cuda,dev]"`: launch/gpu_check.sh RESULTS.txt
set -uo pipefail
results=${1:?give a file for the results}
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
: > "$results"
status=0

timed() {  # seconds allowed, then a command
    local start=$SECONDS
    echo "\$ ${*:2}" >> "$results"
    timeout --kill-after=5 "$1" "${@:2}" | tail -n 12 >> "$results" || status=1
    echo "$((SECONDS - start)) s" >> "$results"
}

XLA_FLAGS='' XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_DEFAULT_MATMUL_PRECISION=highest \
    timed 120 python -m pytest --numprocesses=8 tests/trace_jax
timed 80 python -m benchmarks step-large eigenvalues-large two-nn-20000 --ours_only
for preset in trace-large alchemy-withheld; do
    early=$([ $preset = trace-large ] || echo --stop_early)
    timed 190 trace-jax run --preset=$preset $early --out="$runs/$preset"
    grep -E '"(step|status)"' "$runs/$preset/progress.json" >> "$results"
done
exit $status
