"""The memory and time of the default signals on a model with the shapes of Pythia-1B.

python -m benchmarks.large [--run] [--signals=curvature] [--set=curvature.k=4]

Its weights and its 4,096 tokens are random. Without --run the programs are only compiled, which
takes no memory for the weights, and the compiler's plan for each is printed.
"""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags

from benchmarks.machine import described
from trace_analysis.replay.meter import Meter
from trace_analysis.selection import select
from trace_analysis.signals.study import Study
from trace_data import Split, Task
from trace_jax import devices, trees
from trace_jax.models.families import architecture_of
from trace_jax.models.huggingface import model_of

_RUN = flags.DEFINE_boolean("run", False, "Measure one checkpoint too. That needs a large GPU.")
_TOY = flags.DEFINE_boolean("toy", False, "A tiny model and 32 tokens, to try this out.")
_SIGNALS = flags.DEFINE_list("signals", "performance,dimension,probes,curvature", "Their names.")
_SET = flags.DEFINE_list("set", "", "The signals' settings.")
_PYTHIA_1B = {
    "model_type": "gpt_neox",
    "vocab_size": 50_304,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 8,
    "num_hidden_layers": 16,
}
_TINY = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1}
_SETTINGS = {"curvature.few_vectors": 2, "dimension.points": "token"}


def main(_: Sequence[str]) -> None:
    if not _RUN.value:
        devices.free_memory = lambda: 2**60  # type: ignore[assignment]
    config: dict[str, Any] = _PYTHIA_1B | (_TINY if _TOY.value else {})
    model = model_of(architecture_of(config, (), "Pythia-1B"))
    shape = 2, 17 if _TOY.value else 2049
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=shape)
    split = Split(ids[:, :-1], ids[:, 1:], annotations={"parity": ids[:, :-1] % 2})
    task = Task({"train": split, "val": split}, labels={"parity": ["even", "odd"]})
    like, settings = model.state_dict.like, dict(item.split("=") for item in _SET.value)
    print(described())
    print(f"{trees.count(like):,} parameters")
    variables = jax.device_get(model.init(jax.random.key(0))) if _RUN.value else None  # type: ignore[misc]
    for signal in select(task, _SIGNALS.value, _SETTINGS | settings).signals:
        start = time.perf_counter()
        meter = Meter(signal, Study(model, task, like), like)
        meter.compile(like)
        compiled = time.perf_counter()
        line = f"{signal.name:12}{meter.planned_bytes / 1e9:6.1f} GB planned"
        line += f"{compiled - start:6.0f} s to compile"
        if variables:
            (result,) = meter.results([variables])
            line += f"{time.perf_counter() - compiled:7.1f} s to run"
            line += "".join(
                f", {r.value:.0f} products" for r in result.rows if r.metric == "products"
            )
            line += "".join(sorted({f"; {row.note}" for row in result.rows if row.note}))
        print(line, flush=True)


if __name__ == "__main__":
    app.run(main)
