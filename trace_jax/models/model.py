"""A model is a handful of pure functions."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp

from trace_jax.batches.packing import Batch
from trace_jax.trees import Tree

Variables = dict[str, Tree]  # "params" is differentiated; other collections are carried along
Apply = Callable[[Variables, Any, jax.Array | None], tuple[jax.Array, Mapping[str, jax.Array]]]
Criterion = Callable[[jax.Array, jax.Array], jax.Array]


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """[..., V] and [...] to [...], in at least float32."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    picked = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, axis=-1) - picked


@dataclasses.dataclass(frozen=True)
class Model:
    """What training and replay need of a network.

    Attributes:
        apply: `(variables, inputs, key)` to outputs and hidden states by name, from input to
            output. `key` is None for measurement, which must be deterministic.
        init: `key` to fresh variables. Training needs it, and checkpoints are checked against it.
        criterion: outputs and targets to one loss for each weight of the batch.
        causal: whether the preflight checks that no position sees a later one. By default it does
            where each target is the next input.
        learner: `(variables, batch, key)` to the weighted loss sum and the collections that a
            training step updates, such as batch statistics.
        identity: what keys stored results. Left empty, the traced computation is hashed.
    """

    apply: Apply
    init: Callable[[jax.Array], Variables] | None = None
    _: dataclasses.KW_ONLY
    criterion: Criterion = cross_entropy
    causal: bool | None = None
    learner: Callable[[Variables, Batch, jax.Array], tuple[jax.Array, Variables]] | None = None
    identity: str = ""

    def loss(
        self, variables: Variables, batch: Batch, key: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of losses and the total weight, so that batches combine exactly."""
        outputs, _ = self.apply(variables, batch.inputs, key)
        return weighted_sum(self.criterion, outputs, batch), batch.weights.sum()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedModel(Model):
    """One whose `apply` reads `Packed` rows. `scorer` is a faster way to the same loss sum."""

    scorer: Callable[[Variables, Batch, jax.Array | None], jax.Array]

    def loss(
        self, variables: Variables, batch: Batch, key: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        return self.scorer(variables, batch, key), batch.weights.sum()


def is_packed(model: Model) -> bool:
    return isinstance(model, PackedModel)


def weighted_sum(criterion: Criterion, outputs: jax.Array, batch: Batch) -> jax.Array:
    losses = criterion(outputs, batch.targets)
    chex.assert_equal_shape([losses, batch.weights])
    return jnp.sum(losses * batch.weights)


def layer_of(leaf: str) -> str:
    """The layer that holds a parameter: its path up to the first numbered part, else its root."""
    parts = leaf.split("/")
    numbered = [i for i, part in enumerate(parts[:-1]) if re.search(r"(^|[_.])\d+$", part)]
    return "/".join(parts[: numbered[0] + 1 if numbered else 1])


_COMPONENTS = {
    "norm": r"norm|(^|/)ln",
    "attention": r"attention|attn",
    "feed_forward": r"feed_forward|ffn|mlp",
    "embedding": r"embed|wte|wpe",
    "head": r"head|output",
}


def component_of(leaf: str) -> str:
    """The kind of a parameter, read from the names that most transformers use."""
    matches = (name for name, hint in _COMPONENTS.items() if re.search(hint, leaf.lower()))
    return next(matches, "other")
