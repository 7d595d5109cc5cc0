"""The built-in transformer with a cheaper training step, for Alchemy's long rows on a CPU.

Every row of such a task is one support and then queries of one length. So attention can skip the
scores that the mask would hide, and the last layer needs only each query's last token. A step
reads only some of a support's queries. The built-in model does all the measuring.

Shapes: R rows, H heads of width K, Q queries of P tokens.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from trace_data import Task
from trace_jax import Batch, Model
from trace_jax.models.model import Variables, cross_entropy
from trace_jax.models.transformer import sinusoids, transformer
from trace_jax.models.transformer_config import TransformerConfig

CONFIG = TransformerConfig(layers=2, width=64, heads=4, ffn=128, dropout=0.0)
_BLOCK = 144  # tokens of the support that attend at a time


def _dense(weights: Any, x: jax.Array) -> jax.Array:
    return x @ weights["kernel"] + weights["bias"]


def _normed(weights: Any, x: jax.Array) -> jax.Array:
    return jnp.asarray(nn.LayerNorm(epsilon=1e-5).apply({"params": weights}, x))


def _later(queries: int, keys: int) -> np.ndarray:
    """Added to the scores of the last `queries` among `keys` tokens, it hides later ones."""
    return np.triu(np.full((queries, keys), -1e30, np.float32), keys - queries + 1)


def _peak(scores: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(scores).max(-1, keepdims=True)


def _within_support(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Each is [R, H, tokens, K]. The result is not yet divided by the sum of the odds."""
    length, blocks = q.shape[2], []
    for start, end in itertools.pairwise(
        np.linspace(0, length, -(-length // _BLOCK) + 1, dtype=int)
    ):
        scores = q[:, :, start:end] @ k[:, :, :end].mT + _later(end - start, end)
        blocks.append(jnp.exp(scores - _peak(scores)) @ v[:, :, :end])
    return jnp.concatenate(blocks, 2)


def _of_queries(q: jax.Array, k: jax.Array, v: jax.Array, support: int) -> jax.Array:
    """As `_within_support`, for `q` [R, H, Q, at most P, K], the last tokens of each query."""
    flat = q.reshape(*q.shape[:2], -1, q.shape[-1])
    own_k, own_v = (x[:, :, support:].reshape(*q.shape[:3], -1, x.shape[-1]) for x in (k, v))
    shared = flat @ k[:, :, :support].mT
    own = jnp.sum(q[..., None, :] * own_k[:, :, :, None], -1) + _later(q.shape[3], own_k.shape[3])
    peak = jnp.maximum(_peak(shared), _peak(own).reshape(*shared.shape[:3], 1))
    odds = jnp.exp(own - peak.reshape(*own.shape[:-1], 1))
    mixed = jnp.sum(odds[..., None] * own_v[:, :, :, None], -2)
    return jnp.exp(shared - peak) @ v[:, :, :support] + mixed.reshape(*flat.shape[:3], -1)


def _last_states(
    params: Any, tokens: jax.Array, positions: jax.Array, support: int, query: int
) -> jax.Array:
    """[R, Q, width], from rows of `support` tokens and then queries of `query` tokens each."""
    (rows, length), heads, size = tokens.shape, CONFIG.heads, CONFIG.width // CONFIG.heads
    x = jnp.asarray(params["embedding"])[tokens]
    x += jnp.asarray(sinusoids(length, CONFIG.width), x.dtype)[positions]
    for depth in range(CONFIG.layers):
        layer = params[f"layer_{depth}"]
        qkv = _dense(layer["attention"]["qkv"], x).reshape(rows, length, 3, heads, size)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        # A column of ones gives the sum of the odds, with no pass of its own over them.
        q, v = q * size**-0.5, jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)
        asking = q[:, :, support:].reshape(rows, heads, -1, query, size)
        if depth < CONFIG.layers - 1:
            within = _within_support(*(part[:, :, :support] for part in (q, k, v)))
            mixed = jnp.concatenate([within, _of_queries(asking, k, v, support)], 2)
        else:
            mixed = _of_queries(asking[:, :, :, -1:], k, v, support)
            x = x[:, support + query - 1 :: query]
        mixed = (mixed[..., :-1] / mixed[..., -1:]).swapaxes(1, 2).reshape(x.shape)
        x = _normed(layer["attention_norm"], x + _dense(layer["attention"]["out"], mixed))
        inner = jax.nn.relu(_dense(layer["feed_forward"]["up"], x))
        x = _normed(layer["feed_forward_norm"], x + _dense(layer["feed_forward"]["down"], inner))
    return x


def _learner(
    support: int, query: int, drawn: int, variables: Variables, batch: Batch, key: jax.Array
) -> tuple[jax.Array, Variables]:
    """The loss sum of `drawn` random queries, scaled to stand for all of them."""
    params, inputs = variables["params"], batch.inputs
    rows, length = inputs.positions.shape
    queries = (length - support) // query
    row, place = jnp.divmod(inputs.readout, length)
    chosen = jax.random.permutation(key, queries)[:drawn]

    def of_chosen(by_readout: jax.Array) -> jax.Array:
        """[R, drawn]. A readout that is only padding adds 0."""
        every = jnp.zeros((rows, queries), by_readout.dtype)
        real = jnp.where(batch.weights > 0, by_readout, 0)
        return every.at[row, ((place - support) // query).clip(0)].add(real)[:, chosen]

    kept = jnp.append(jnp.arange(support), support + query * chosen[:, None] + jnp.arange(query))
    states = _last_states(params, inputs.tokens[:, kept], inputs.positions[:, kept], support, query)
    losses = cross_entropy(_dense(params["head"], states), of_chosen(batch.targets))
    return jnp.sum(losses * of_chosen(batch.weights)) * queries / len(chosen), {}


def model(task: Task, drawn: int = 12) -> Model:
    """For `--model`, with `--share_support` and the paper's encoding."""
    support, query, *_ = np.bincount(task.splits["train"].branches[0]).tolist()
    learner = functools.partial(_learner, support, query, drawn)
    return dataclasses.replace(transformer(CONFIG, task.vocabulary, task.classes), learner=learner)
