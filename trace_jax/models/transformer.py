"""The post-norm decoder of both papers.

Activations stay two-dimensional, [N, D] with N = R * L, so that every dense layer is one matrix
product. Shapes: R rows of L tokens, H heads of width K, S scored positions, V classes.
"""

import contextlib
from collections import OrderedDict
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from trace_jax import devices
from trace_jax.batches.layout import Batch, Packed, one_to_a_row
from trace_jax.models.layers import TILE_LOGITS, dropout, head_loss, softmax, visibility
from trace_jax.models.model import Model, PackedModel, Variables, cross_entropy
from trace_jax.models.parts import Groups
from trace_jax.models.transformer_config import TransformerConfig
from trace_jax.settings import identifying
from trace_jax.tracing import sites

# Stored results are keyed by these, in this order. Never change the list: see `identifying`.
_IDENTITY_FIELDS = (
    "layers",
    "width",
    "heads",
    "ffn",
    "dropout",
    "embedding_scale",
    "identical_layers",
    "mask",
    "precision",
)


def _uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


def _dense(inputs: int, outputs: int, name: str, dtype: Any) -> nn.Dense:
    """Initialised as PyTorch's `Linear` is, which both papers train."""
    init = _uniform(inputs**-0.5)
    return nn.Dense(outputs, kernel_init=init, bias_init=init, dtype=dtype, name=name)


def sinusoids(length: int, width: int) -> np.ndarray:
    angles = np.arange(length)[:, None] * 10_000.0 ** (-np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, width)


class Attention(nn.Module):
    """Plain attention: the fused kernels have no forward-mode rule and no float64."""

    config: TransformerConfig
    dtype: Any

    @nn.compact
    def __call__(
        self, x_ND: jax.Array, sees_RLL: jax.Array, keep: Any, key: jax.Array | None, site: int
    ) -> jax.Array:
        width, heads = self.config.width, self.config.heads
        rows, length, _ = sees_RLL.shape
        init = _uniform((6 / (4 * width)) ** 0.5)
        qkv = nn.Dense(3 * width, kernel_init=init, dtype=self.dtype, name="qkv")(x_ND)
        q, k, v = (
            part.reshape(rows, length, heads, -1).swapaxes(1, 2) for part in jnp.split(qkv, 3, 1)
        )
        scores = jnp.einsum("rhqk,rhlk->rhql", q * (width // heads) ** -0.5, k)
        shares = softmax(scores.astype(x_ND.dtype), sees_RLL[:, None])
        shares = dropout(sites.site(shares, "attention"), self.config.dropout, key, site)
        mixed = jnp.einsum("rhql,rhlk->rhqk", shares.astype(v.dtype), v).swapaxes(1, 2)
        mixed = sites.site(mixed, "heads").reshape(-1, width)
        out = nn.Dense(width, kernel_init=_uniform(width**-0.5), dtype=self.dtype, name="out")
        return out(mixed[keep])


class FeedForward(nn.Module):
    config: TransformerConfig
    dtype: Any

    @nn.compact
    def __call__(self, x_ND: jax.Array, key: jax.Array | None, site: int) -> jax.Array:
        width, ffn = self.config.width, self.config.ffn
        inner = jax.nn.relu(_dense(width, ffn, "up", self.dtype)(x_ND))
        return _dense(ffn, width, "down", self.dtype)(
            dropout(inner, self.config.dropout, key, site)
        )


class Block(nn.Module):
    config: TransformerConfig
    dtype: Any

    @nn.compact
    def __call__(
        self, x_ND: jax.Array, sees_RLL: jax.Array, keep: Any, key: jax.Array | None, site: int
    ) -> jax.Array:
        """Only the positions `keep` go on past the attention."""
        config = self.config

        def add_and_norm(x: jax.Array, update: jax.Array, name: str, at: int) -> jax.Array:
            norm = nn.LayerNorm(epsilon=1e-5, name=name)
            return norm(x + dropout(update, config.dropout, key, at))

        update = Attention(config, self.dtype, name="attention")(x_ND, sees_RLL, keep, key, site)
        x_ND = add_and_norm(x_ND[keep], update, "attention_norm", site + 1)
        if config.ffn:
            update = FeedForward(config, self.dtype, name="feed_forward")(x_ND, key, site + 2)
            update = sites.site(update, "feed_forward")
            x_ND = add_and_norm(x_ND, update, "feed_forward_norm", site + 3)
        return x_ND


class Trunk(nn.Module):
    """Everything below the head. Returns the states at `inputs.readout`, and each layer's."""

    config: TransformerConfig
    vocabulary: int

    @nn.compact
    def __call__(
        self, inputs: Packed, key: jax.Array | None, readout_only: bool = False
    ) -> tuple[jax.Array, OrderedDict[str, jax.Array]]:
        config = self.config
        chex.assert_equal_shape_prefix([inputs.tokens, inputs.positions, inputs.segments], 2)
        rows, length = inputs.positions.shape
        table = self.param(
            "embedding", nn.initializers.normal(1.0), (self.vocabulary, config.width)
        )
        ids = inputs.tokens.reshape(rows * length, -1)
        x_ND = jnp.asarray(table)[ids[:, 0]]
        if ids.shape[1] > 1:
            # A token made of several features is the sum of their embeddings; 0 is no feature.
            extra = ids[:, 1:]
            x_ND += jnp.sum(jnp.asarray(table)[extra] * (extra > 0)[..., None], axis=1)
        waves = jnp.asarray(sinusoids(length, config.width), x_ND.dtype)
        x_ND = x_ND * config.embedding_scale + waves[inputs.positions.reshape(-1)]
        hidden = OrderedDict(embedding=x_ND)
        x_ND = dropout(x_ND, config.dropout, key)
        sees_RLL = visibility(inputs, config.mask == "inverted")
        dtype = jnp.bfloat16 if key is not None and config.precision == "bfloat16" else None
        for layer in range(config.layers):
            keep = inputs.readout if readout_only and layer == config.layers - 1 else ...
            block = Block(config, dtype, name=f"layer_{layer}")
            hidden[f"layer_{layer}"] = x_ND = block(x_ND, sees_RLL, keep, key, 1 + 4 * layer)
        return (x_ND if readout_only else x_ND[inputs.readout]), hidden


def _head(config: TransformerConfig, layer: int, head: int) -> list[str]:
    """Its columns among the queries, the keys and the values, and its rows of the projection."""
    size, path = config.width // config.heads, f"layer_{layer}/attention"
    starts = (head * size + part * config.width for part in range(3))
    spans = [f"{start}:{start + size}" for start in starts]
    return [
        *(f"{path}/qkv/kernel@:,{span}" for span in spans),
        *(f"{path}/qkv/bias@{span}" for span in spans),
        f"{path}/out/kernel@{spans[0]}",
    ]


def _groups(config: TransformerConfig) -> Groups:
    layers = ["embedding", *(f"layer_{layer}" for layer in range(config.layers)), "head"]
    components = {
        "embedding": ["embedding"],
        "attention": ["layer_*/attention"],
        "norm": ["layer_*/*_norm"],
        "head": ["head"],
    }
    depths, kinds = range(config.layers), ["attention"]
    if config.ffn:
        components["feed_forward"] = ["layer_*/feed_forward"]
        kinds.append("feed_forward")
    return {
        "layer": {name: [name] for name in layers},
        "component": components,
        "block": {f"{kind}_{d}": [f"layer_{d}/{kind}"] for d in depths for kind in kinds},
        "head": {f"L{d}H{h}": _head(config, d, h) for d in depths for h in range(config.heads)},
    }


def transformer(config: TransformerConfig, vocabulary: int, classes: int) -> Model:
    """The built-in model. Its `apply` reads `Packed` rows, or plain token ids [B, T]."""
    trunk = Trunk(config, vocabulary)

    def precision() -> contextlib.AbstractContextManager[Any]:
        full = config.precision == "full_float32"
        return jax.default_matmul_precision("highest") if full else contextlib.nullcontext()

    def run(variables: Variables, inputs: Packed, key: jax.Array | None, **options: Any) -> Any:
        with precision():
            return trunk.apply({"params": variables["params"]}, inputs, key, **options)

    def logits(variables: Variables, states_SD: jax.Array) -> jax.Array:
        head = variables["params"]["head"]
        with precision():
            return states_SD @ head["kernel"] + head["bias"]

    def init(key: jax.Array) -> Variables:
        trunk_key, kernel_key, bias_key = jax.random.split(key, 3)
        params = dict(trunk.init(trunk_key, one_to_a_row(jnp.zeros((1, 2), int)), None)["params"])
        if config.identical_layers:
            params |= {f"layer_{layer}": params["layer_0"] for layer in range(config.layers)}
        uniform = _uniform(config.width**-0.5)
        params["head"] = {
            "kernel": uniform(kernel_key, (config.width, classes)),
            "bias": uniform(bias_key, (classes,)),
        }
        return {"params": params}

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        packed = inputs if isinstance(inputs, Packed) else one_to_a_row(inputs)
        states_SD, hidden = run(variables, packed, key)
        result = logits(variables, states_SD), hidden
        if isinstance(inputs, Packed):
            return result
        return jax.tree.map(lambda x: x.reshape(*inputs.shape[:2], -1), result)

    def scorer(variables: Variables, batch: Batch, key: jax.Array | None) -> jax.Array:
        states_SD, _ = run(variables, batch.inputs, key, readout_only=True)
        if devices.current_hardware().tiles_head and len(states_SD) * classes > TILE_LOGITS // 4:
            head = variables["params"]["head"]
            return head_loss(states_SD, head["kernel"], head["bias"], batch.targets, batch.weights)
        return jnp.sum(cross_entropy(logits(variables, states_SD), batch.targets) * batch.weights)

    identity = f"transformer {identifying(config, _IDENTITY_FIELDS)} {vocabulary} {classes}"
    causal = config.mask == "causal"
    return PackedModel(
        apply, init, causal=causal, scorer=scorer, identity=identity, groups=_groups(config)
    )
