"""An induction circuit built by hand, as a user would write it, with sites in a `scan`.

The stream holds a token, a position, the previous token and the answer, each one-hot.
"""

import jax
import jax.numpy as jnp
import numpy as np

import trace_jax
from trace_data import Task
from trace_data.token_ids import next_token_split

TOKENS, LENGTH, HEADS = 20, 24, 3
TOKEN, POSITION, PREVIOUS, ANSWER = (
    np.eye(4 * LENGTH)[i * LENGTH : (i + 1) * LENGTH] for i in range(4)
)


def weights(previous=1.0, induction=1.0, back=9):
    """L0H1 reads the previous token, L1H2 is the induction head, and L1H0 looks `back` places."""
    query, key, value, out = np.zeros((4, 2, HEADS, LENGTH, 4 * LENGTH), np.float32)
    query[0, 1], key[0, 1] = 30 * previous * np.eye(LENGTH, k=1) @ POSITION, POSITION
    value[0, 1], out[0, 1] = TOKEN, PREVIOUS
    query[1, 2], key[1, 2], value[1, 2], out[1, 2] = 30 * induction * TOKEN, PREVIOUS, TOKEN, ANSWER
    query[1, 0], key[1, 0] = 30 * np.eye(LENGTH, k=back) @ POSITION, POSITION
    return {"params": {"query": query, "key": key, "value": value, "out": out}}


def forward(params, ids, mark=trace_jax.site):
    def layer(x, own):
        q, k, v = (jnp.einsum("btd,hkd->bthk", x, own[name]) for name in ("query", "key", "value"))
        scores = jnp.where(np.tri(LENGTH), jnp.einsum("bihk,bjhk->bhij", q, k), -1e30)
        shares = mark(jax.nn.softmax(scores), "attention")
        mixed = mark(jnp.einsum("bhij,bjhk->bihk", shares, v), "heads")
        return x + jnp.einsum("bthk,hkd->btd", mixed, own["out"]), None

    x, _ = jax.lax.scan(layer, jnp.asarray(TOKEN)[ids] + POSITION, params)
    return 6 * x @ ANSWER[:TOKENS].T


def model(**options):
    return trace_jax.from_function(lambda params, ids: forward(params, ids, **options))


def task(count=24):
    rng = np.random.default_rng(0)
    blocks = rng.permuted(np.tile(np.arange(TOKENS), (count, 1)), axis=1)
    ids = np.take_along_axis(blocks, np.arange(LENGTH + 1) % rng.integers(8, 13, (count, 1)), 1)
    names = [f"<w{number}>" for number in range(TOKENS)]
    return Task(dict.fromkeys(("train", "val"), next_token_split(ids)), token_names=names)
