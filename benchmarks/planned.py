"""The memory that the compiler plans for `explain`'s programs, with the shapes of Llama-3-8B.

    python -m benchmarks.planned [--toy]

Nothing is run, and the weights take no memory. Batches are an accelerator's, and examples have
2,048 random tokens. Each figure includes the weights, which are in float32.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags

from trace_analysis.attribution import score, slopes
from trace_analysis.replay.meter import Meter
from trace_analysis.selection import select
from trace_analysis.signals.study import Study
from trace_data import Skill, Split, skill_task
from trace_jax import devices, trees
from trace_jax.checkpoints.lora import Adapter, LowRank
from trace_jax.models.families import architecture_of
from trace_jax.models.huggingface import model_of
from trace_jax.models.model import PackedModel, PyTorchModel, Variables
from trace_jax.models.placing import placing_of
from trace_jax.training.interventions import Reweight
from trace_jax.training.loop import Trainer
from trace_jax.training.optimiser import TrainState, Updater
from trace_jax.trees import Tree

_TOY = flags.DEFINE_boolean("toy", False, "A tiny model and short examples, to try this out.")
_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 8192,
}
_TINY = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1}
_DEVICE_BYTES, _RANK, _BATCH = 80e9, 16, 16
Planned = Iterator[tuple[str, int]]


def _bytes(program: Any, *arguments: Any, **static: Any) -> int:
    return devices.needed_bytes(program.lower(*arguments, **static).compile())


class _Adapted:
    """LoRA on every matrix of the layers."""

    def __init__(self, model: PyTorchModel) -> None:
        self._placing, shapes = placing_of(model, model.state_dict), model.state_dict.parameters
        self.factors = {
            name: [jax.ShapeDtypeStruct(x, "float32") for x in ((rows, _RANK), (_RANK, columns))]
            for name in shapes
            if name.endswith("_proj.weight")
            for rows, columns in [shapes[name]]
        }

    def merged(self, factors: Tree, base: Variables, merge: bool = True) -> Variables:
        updates = {name: LowRank(left, right, 2.0) for name, (left, right) in factors.items()}
        return self._placing.changed(base, Adapter(updates, {}, {}, {}, {}), merge)

    def running(self, factors: Tree, base: Variables) -> Variables:
        return self.merged(factors, base, merge=False)


def _skills(study: Study) -> int:
    (signal,) = select(study.task, ["skills"], {}).signals
    (meter := Meter(signal, study, study.like)).compile(study.like)
    return meter.planned_bytes


def _gradient(own: score.Score, variables: Tree) -> tuple[int, int]:
    """The most for any group of leaves, and the number of groups."""
    room = (_DEVICE_BYTES - trees.size_in_bytes(variables)) / score._GRADIENT_COPIES
    groups = score.in_groups(trees.named_leaves({"params": variables["params"]}), room)
    batch, classes, outputs = own._chunks[0][0]
    given = variables, batch, np.zeros(outputs.stop - outputs.start, np.float32)
    return max(_bytes(own._with_gradient, x, *given, classes=classes) for x in groups), len(groups)


def _scoring(study: Study, split: Split, running: Any, params: Tree, fixed: Tree) -> int:
    layout = slopes._layout_of(study.model, split, np.arange(len(split)))
    batch = layout.gather(layout.table, trees.take(slopes._plan_of(layout), 0))
    return _bytes(slopes.Slopes(study.model)._compiled, running, params, fixed, params, batch)


def _fork(study: Study, split: Split, lora: _Adapted) -> int:
    def on_factors(function: Any) -> Any:
        return lambda own, *rest: function(lora.running(own["params"], own["base"]), *rest)

    assert isinstance(study.model, PackedModel)
    model = PackedModel(on_factors(study.model.apply), scorer=on_factors(study.model.scorer))
    updater, variables = Updater(optax.adamw(1e-4), lora.factors), {"params": lora.factors}
    trainer = Trainer(model, split, updater, _BATCH, lean=True)
    state = TrainState(np.int32(0), variables, jax.eval_shape(updater.init, lora.factors))
    program = trainer._program(Reweight, 1, (True,) * len(jax.tree.leaves(state)), False)
    (draws,), count, capacity = trainer.stream.next_dispatch([0], 0, 8, False)
    own = np.int32(0), np.uint32(0), trainer.arrays(Reweight(), variables), draws
    shared = program.shared[0], {"base": study.like}
    return _bytes(program.advance, state, own, shared, count, capacity)


def planned(config: dict[str, Any], length: int) -> Planned:
    model = model_of(architecture_of(config, (), "Llama-3-8B"))
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=(2 * _BATCH, length + 1))
    split, like = Split(ids[:, :-1], ids[:, 1:]), model.state_dict.like
    skill, lora = Skill("text", split), _Adapted(model)
    study = Study(model, skill_task([skill]), like)
    yield f"The {trees.count(like):,} weights", trees.size_in_bytes(like)
    yield "Skills", _skills(study)
    most, groups = _gradient(score.score_of(study, skill), like)
    yield f"The skill's gradient, in {groups} groups", most
    yield "Scoring examples", _scoring(study, split, lambda x, _: {"params": x}, like["params"], ())
    adapted = score.score_of(study, skill, running=lambda x: lora.running(x["params"], x["base"]))
    yield (
        "LoRA: the skill's gradient",
        _gradient(adapted, {"params": lora.factors, "base": like})[0],
    )
    yield "LoRA: scoring examples", _scoring(study, split, lora.running, lora.factors, like)
    yield "LoRA: a fork's step", _fork(study, split, lora)
    yield "LoRA: merging, to measure a fork", _bytes(jax.jit(lora.merged), lora.factors, like)


def main(_: Sequence[str]) -> None:
    os.environ[devices.HARDWARE_VARIABLE] = "accelerator"
    devices.free_memory = lambda: int(_DEVICE_BYTES)  # type: ignore[assignment]
    config, length = (_LLAMA_8B | _TINY, 16) if _TOY.value else (_LLAMA_8B, 2048)
    for work, needed in planned(config, length):
        print(f"{work:40}{needed / 1e9:6.1f} GB", flush=True)


if __name__ == "__main__":
    app.run(main)
