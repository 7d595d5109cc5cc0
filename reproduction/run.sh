#!/usr/bin/env bash
# The runs behind docs/reproduction.md, sized for a CPU. Finished ones are skipped.
# Usage: reproduction/run.sh OUT [STUDY ...]
set -euo pipefail
out=${1:?give an output folder}

compact=(--preset=trace-small --lexicon=compact --state_every=0
    "--signals=performance,curvature,dimension" "--set=curvature.tolerance=0.01,curvature.trace_samples=8")
hops=(--preset=alchemy-quick --encoding=transitions --time_unit=step --measure_every=20
    --checkpoint_every=5000 --early_checkpoints=0 --epochs=10 --signals=events
    "--grid=hops=2,3,4,5" "--seeds=0,1,2")

grid() {
    trace-jax sweep "${compact[@]}" --steps=2000 --checkpoint_every=200 --early_checkpoints=2 \
        --sizes=small,medium,large --ablations=none,no_ffn,single_head --seeds=0,1,2 --out="$out/grid"
}
information() {
    for run in "$out"/grid/medium-none-seed*; do
        trace-jax replay "$run" --signals=information
        trace-jax report "$run"
    done
}
probes() {
    trace-jax sweep --preset=trace-medium --lexicon=compact --state_every=0 --steps=2000 --checkpoint_every=32 \
        --early_checkpoints=0 --seeds=0,1,2 --signals=performance,dimension,probes,paper_probes \
        --set=paper_probes.fit_tokens=279984 --out="$out/probes"
}
objectives() {
    local flags=("${compact[@]}" --steps=4000 --checkpoint_every=250 --early_checkpoints=2 "--seeds=0,1,2")
    trace-jax sweep "${flags[@]}" --grid=objective=next_token,frame --out="$out/objectives"
    trace-jax sweep "${flags[@]}" --grid=mask=inverted --out="$out/objectives"
    trace-jax report "$out/objectives"
}
flat() {
    mkdir -p "$out/flat"
    for run in "$out"/objectives/{objective=next_token,mask=inverted}-seed*; do
        copy=$out/flat/$(basename "$run")
        [[ -d $copy ]] || cp -r "$run" "$copy"
        trace-jax replay "$copy" --signals=dimension --set=dimension.points=flat
        trace-jax report "$copy"
    done
}
leak() {
    trace-jax sweep "${compact[@]}" --mask=inverted --steps=2000 --checkpoint_every=200 --early_checkpoints=2 \
        --sizes=small,medium,large --out="$out/leak"
}
long() {
    trace-jax sweep "${compact[@]}" --sizes=small --checkpoint_every=2500 --early_checkpoints=5 --out="$out/long"
    trace-jax sweep "${compact[@]}" --sizes=large --steps=10000 --checkpoint_every=625 --early_checkpoints=3 \
        --out="$out/long"
    trace-jax report "$out/long"
}
withheld() { trace-jax sweep --preset=alchemy-quick --checkpoint_every=2 --seeds=0,1,2,3,4 --out="$out/withheld"; }
new_seeds() {
    trace-jax sweep --preset=alchemy-quick --checkpoint_every=2 --seeds=5,6,7,8,9 \
        --signals=performance,events,dimension --out="$out/new_seeds"
}
plasticity() {
    # The first two of the new seeds, each with the epoch ten before its last stage was complete.
    for pair in 5:104 6:51; do
        trace-jax freeze "$out/new_seeds/seed${pair%:*}" --at="${pair#*:}" --max_delay=20 --replicates=4
        trace-jax freeze "$out/new_seeds/seed${pair%:*}" --at=2 --max_delay=20 --replicates=3
    done
}
early() {
    for seed in 5 6 7 8 9; do
        trace-jax run --preset=alchemy-quick --seed=$seed --epochs=400 --checkpoint_every=400 --early_checkpoints=0 \
            --signals=events --out="$out/early/seed$seed"
        trace-jax freeze "$out/early/seed$seed" --at=2 --max_delay=40 --replicates=2
    done
    for seed in 6 7 8; do
        trace-jax freeze "$out/early/seed$seed" --at=2 --max_delay=40 --replicates=5 --frozen=embedding,layer_0
    done
}
features() {
    PYTHONPATH=$(dirname "$0")/.. trace-jax run --preset=alchemy-quick --task=composition --hops=2 \
        --encoding=features --model=reproduction.lean:model --epochs=400 --checkpoint_every=400 \
        --early_checkpoints=0 --signals=events --set=events.examples=24 --out="$out/composition-features/hops=2-seed0"
}
heads() {
    local signals=performance,heads,tokens,weights
    trace-jax run --preset=quick --checkpoint_every=50 --signals=$signals --out="$out/heads/quick"
    for seed in 0 1 2; do
        trace-jax run --preset=alchemy-quick --seed=$seed --checkpoint_every=2 --early_checkpoints=8 \
            --signals=events,$signals --out="$out/heads/alchemy$seed"
    done
}
composition() { trace-jax sweep "${hops[@]}" --task=composition --out="$out/composition"; }
decomposition() { trace-jax sweep "${hops[@]}" --task=decomposition --out="$out/decomposition"; }

studies=("${@:2}")
((${#studies[@]})) || studies=(grid information probes objectives flat leak long withheld new_seeds plasticity
    early features heads composition decomposition)
for study in "${studies[@]}"; do "$study"; done
