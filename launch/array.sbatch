#!/usr/bin/env bash
# A sweep, replay, freeze or explain as a Slurm job array, each task of which is one shard.
# A task that is pre-empted or nearly out of time saves, goes back into the queue, and later goes on.
# Usage: sbatch --array=0-8 --gpus=1 launch/array.sbatch replay runs/mine [flags]
# To run some of its tasks again: SHARDS=9 sbatch --array=3,5 ...
#SBATCH --job-name=trace-jax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail

[[ ${1:--} == -* ]] && set -- sweep "$@"
task=${SLURM_ARRAY_TASK_ID:-0}
count=${SLURM_ARRAY_TASK_COUNT:-1}
if [[ -z ${SHARDS:-} && ${SLURM_ARRAY_TASK_MAX:-$((count - 1))} -ne $((count - 1)) ]]; then
    echo "error: this array is not 0 to N - 1, so the number of shards is unknown." \
        "Give the first array's size, as in: SHARDS=9 sbatch --array=3,5 ..." >&2
    exit 2
fi
# One task of an array bears the whole array's SLURM_JOB_ID.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$task}

trace-jax "$@" --shard="$task/${SHARDS:-$count}" &
worker=$!
stop() {
    kill -TERM "$worker"
    wait "$worker"
}
trap 'stop; status=$?; ((status == 143)) && scontrol requeue "${job:-$SLURM_JOB_ID}"; exit $status' USR1
trap 'stop; exit' TERM
wait "$worker"
