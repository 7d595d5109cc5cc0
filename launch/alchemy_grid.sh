#!/usr/bin/env bash
# The Alchemy study: nine tasks with 3 seeds, then a freeze every 10 epochs on the withheld task.
# Usage: launch/alchemy_grid.sh OUT [flags]
# FREEZE_AT and FREEZE_REPLICATES change the freezes, which are most of the cost.
set -euo pipefail
out=${1:?give an output folder}
trace-jax sweep --preset=alchemy-withheld --seeds=0,1,2 --out="$out/withheld" "${@:2}"
for task in composition decomposition; do
    trace-jax sweep --preset="alchemy-$task" --grid=hops=2,3,4,5 --seeds=0,1,2 --out="$out/$task" "${@:2}"
done
for run in "$out"/withheld/seed*; do
    trace-jax freeze "$run" --at="${FREEZE_AT:-10:300:10}" ${FREEZE_REPLICATES:+"--replicates=$FREEZE_REPLICATES"}
done
trace-jax report "$out/withheld"
