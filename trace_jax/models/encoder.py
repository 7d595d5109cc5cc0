"""BERT's encoder, from the decoder's parts, with a head for masked tokens or for classes.

Each token sees all of its sequence, and a norm follows each sum in place of preceding each branch.
Shapes are as in `decoder.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_jax.batches.layout import Packed
from trace_jax.models.decoder import ACTIVATIONS, Decoder, Layer, read_from
from trace_jax.models.layers import dropout
from trace_jax.models.parts import Groups, Shape
from trace_jax.trees import Tree


class Outside(NamedTuple):
    """PyTorch's names for the weights that are in no layer, in order, each with our leaf."""

    before: Mapping[str, str]
    after: Mapping[str, str]
    aliases: Mapping[str, str]  # of what is tied
    unread: str  # a regular expression for other heads that may be saved too


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder(Decoder):
    """Its head is a dense layer and an activation, and then logits with a bias.

    For masked tokens a norm comes between, and the logits are read with the token embedding.
    """

    token_types: int  # for the first and the second text of a pair
    head_activation: str
    outside: Outside = dataclasses.field(hash=False)
    # RoBERTa numbers its positions from the padding token's id on, and passes over that token.
    first_position: int = 0
    classes: tuple[str, ...] = ()  # none where it fills in masked tokens
    head_dropouts: tuple[float, float] = (0, 0)  # before its dense layer, and after

    def __call__(
        self, params: Tree, inputs: Packed, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`inputs.tokens` is [R, L, 2]: ids and token types. The head's input ends in a 1."""
        sees_RLL = inputs.segments[:, :, None] == inputs.segments[:, None, :]
        embedded = self._embedded(params["embedding"], inputs, sees_RLL, key)
        first = dropout(embedded, self.embedding_dropout, key)
        last, states = self.through_layers(params["layers"], first, inputs.positions, sees_RLL, key)
        head, (before, after) = params["head"], self.head_dropouts
        dense = read_from(dropout(last[inputs.readout], before, key, 3), head["dense"])
        read_SD = dropout(ACTIVATIONS[self.head_activation](dense), after, key, 4)
        read_SD = read_SD if self.classes else self.norm(head["norm"], read_SD)
        return jnp.pad(read_SD, ((0, 0), (0, 1)), constant_values=1), embedded, states

    def head(self, params: Tree) -> jax.Array:
        """[V, D + 1], with the bias as a last column, so that any rows of it give their logits."""
        kernel = params["head"]["kernel"] if self.classes else params["embedding"]["tokens"]
        return jnp.hstack([kernel, params["head"]["bias"][:, None]])

    def _embedded(
        self, tables: Tree, inputs: Packed, sees_RLL: jax.Array, key: jax.Array | None
    ) -> jax.Array:
        ids, types = inputs.tokens[..., 0], inputs.tokens[..., 1]
        positions = inputs.positions
        if self.first_position:
            padding, table = self.first_position - 1, jnp.asarray(tables["positions"])
            counts = (ids != padding) & (inputs.segments >= 0)
            positions = padding + counts * jnp.sum(jnp.tril(sees_RLL) & counts[:, None], -1)
            still = table.at[padding].set(jax.lax.stop_gradient(table[padding]))
            tables = {**tables, "positions": still}
        x_ND = self.embedded(tables, inputs._replace(tokens=ids, positions=positions), key)
        # A model with one type was given none, whatever its tokenizer makes of a second text.
        types = types.reshape(-1) * (self.token_types > 1)
        x_ND += jnp.take(tables["types"], types, axis=0, mode="fill")
        return self.norm(tables["norm"], x_ND)

    def block(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        for name in self.branches:
            x_ND = self.norm(
                weights[f"{name}_norm"], x_ND + self.update(name, weights, x_ND, layer)
            )
        return x_ND

    def normed_branch(self, name: str, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        return self.branches[name](weights[name], x_ND, layer)

    def outer_shape(self, leaf: str) -> Shape:
        """Of a leaf that is in no layer."""
        outputs = len(self.classes) or self.vocabulary
        rows = {
            "embedding/tokens": self.vocabulary,
            "embedding/positions": self.first_position + self.context,
            "embedding/types": self.token_types,
            "head/dense/kernel": self.width,
            "head/kernel": outputs,
        }
        if leaf in rows:
            return rows[leaf], self.width
        return (outputs,) if leaf == "head/bias" else (self.width,)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "token_types": self.token_types,
            "first_position": self.first_position,
            "classes": len(self.classes) or None,
            "head_dropout": max(self.head_dropouts),
        }

    def groups(self) -> Groups:
        groups = {kind: dict(members) for kind, members in super().groups().items()}
        groups["layer"]["head"] = groups["component"]["head"] = ["head"]
        return groups
