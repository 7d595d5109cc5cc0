#!/usr/bin/env bash
# TRACE's full grid: 3 sizes, 3 ablations and 5 seeds. On a GPU the seeds train as one program.
# Usage: launch/trace_grid.sh OUT [flags]
set -euo pipefail
trace-jax sweep --preset=trace-small --sizes=small,medium,large \
    --ablations=none,no_ffn,single_head --seeds=0,1,2,3,4 --out="${1:?give an output folder}" "${@:2}"
