#!/usr/bin/env bash
# A sweep as a Slurm job array. A task that is pre-empted or nearly out of time saves, goes back
# into the queue, and later goes on from there. The last one to finish writes the comparison.
# Usage: sbatch --array=0-8 --gpus=1 launch/sweep.sbatch --preset=trace-small --seeds=0,1,2 ...
#SBATCH --job-name=trace-jax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail

trace-jax sweep "$@" --shard="${SLURM_ARRAY_TASK_ID:-0}/${SLURM_ARRAY_TASK_COUNT:-1}" &
sweep=$!
trap 'kill -TERM $sweep; wait $sweep; scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill -TERM $sweep; wait $sweep; exit 143' TERM
wait $sweep
