"""The decoder that every pretrained family is, and the parts that it is made of.

A part is a frozen record with three methods: a call, which computes it; `shapes`, those of its
weights; and `identity`, which names each of its settings. A family subclasses whichever part is
different, or the `Decoder` itself.

The layers' weights are stacked along a first axis and run by one `scan`, so compiling takes no
longer for a deep model. Kernels all end in the width D. Those of attention are [head, feature, D]
in each layer, and those of the feed-forward block [unit, D], so a head or a unit is a slice of
leading axes. Shapes: R rows of L tokens, N = R * L, H heads of K features, which are G groups of Q
heads that share a key and a value, S scored positions, V tokens in the vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.batches.layout import Packed
from trace_jax.errors import require
from trace_jax.models.layers import dropout, softmax, visibility
from trace_jax.models.parts import Groups, Shape
from trace_jax.models.rotary import Rotary, turned
from trace_jax.tracing.sites import site
from trace_jax.trees import Tree

_exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(("gelu", "gelu_python"), _exact_gelu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "tanh": jnp.tanh,
}
# If a backward pass would keep more numbers than this, it computes each layer again instead.
MOST_KEPT = 2**25
Shapes = dict[str, Shape]  # of one module's leaves, such as `kernel` and `bias`


class Layer(NamedTuple):
    """What a part may read besides its weights and its input."""

    depth: jax.Array
    positions_RL: jax.Array
    sees_RLL: jax.Array  # whether a query (middle axis) may see a key
    key: jax.Array | None  # for dropout

    @property
    def starts_RL(self) -> jax.Array:
        """Where in its row each token's sequence starts."""
        return self.sees_RLL.argmax(-1)


def read_from(x_ND: jax.Array, weights: Tree) -> jax.Array:
    """Through a kernel [..., D], to [N, the product of its other axes].

    LoRA's factors may lie beside it, as `left` [..., rank] and `right` [rank, D].
    """
    result = x_ND @ weights["kernel"].reshape(-1, x_ND.shape[1]).T
    if "left" in weights:
        result += x_ND @ weights["right"].T @ weights["left"].reshape(result.shape[1], -1).T
    return result + weights["bias"].reshape(-1) if "bias" in weights else result


def written_back(inner: jax.Array, weights: Tree) -> jax.Array:
    """The other way through a kernel [..., D], to [N, D]."""
    result = inner @ weights["kernel"].reshape(inner.shape[1], -1)
    if "left" in weights:
        result += inner @ weights["left"].reshape(inner.shape[1], -1) @ weights["right"]
    return result + weights.get("bias", 0)


def _dense(kernel: Shape, bias: Shape, is_biased: bool) -> Shapes:
    return {"kernel": kernel, "bias": bias} if is_biased else {"kernel": kernel}


@dataclasses.dataclass(frozen=True)
class RMSNorm:
    epsilon: float

    def __call__(self, weights: Tree, x: jax.Array) -> jax.Array:
        size = jnp.mean(x**2, -1, keepdims=True)
        return x * jax.lax.rsqrt(size + self.epsilon) * weights["scale"]

    def shapes(self, width: int) -> Shapes:
        return {"scale": (width,)}

    def identity(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "rms": True}


class LayerNorm(RMSNorm):
    """It also centres its input, and shifts its output."""

    def __call__(self, weights: Tree, x: jax.Array) -> jax.Array:
        return super().__call__(weights, x - x.mean(-1, keepdims=True)) + weights["bias"]

    def shapes(self, width: int) -> Shapes:
        return {"scale": (width,), "bias": (width,)}

    def identity(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon}


class Window(NamedTuple):
    """In some layers, a query sees only the latest keys of its sequence."""

    size: int  # how many, with its own
    layers: tuple[int, ...]
    rotary: Rotary | None = None  # if those layers have their own

    def is_in(self, layer: Layer) -> jax.Array:
        return jnp.any(layer.depth == np.array(self.layers))


def _centred(keys_RLGK: jax.Array, starts_RL: jax.Array) -> jax.Array:
    """Less the first key of each one's own sequence, which changes no softmax.

    Trained keys can share an offset so large that scores reach 100,000. Float32 then keeps too few
    digits of their differences for a second derivative.
    """
    return keys_RLGK - jnp.take_along_axis(keys_RLGK, starts_RL[:, :, None, None], axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    key_heads: int  # fewer than `heads` where several queries share a key and a value
    head_width: int
    rotary: Rotary | None
    biased: tuple[str, ...]  # of `qkv` and `out`
    dropout: float
    window: Window | None = None

    def __post_init__(self) -> None:
        require(
            self.heads % self.key_heads == 0,
            f"its {self.heads} heads cannot share {self.key_heads} keys equally. Mend it.",
        )

    def __call__(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        rows, length = layer.positions_RL.shape
        queries, keys, values = (
            self.projected(weights, name, x_ND).reshape(rows, length, -1, self.head_width)
            for name in ("query", "key", "value")
        )
        queries, keys = self.scaled(self.turned(queries, layer), layer), self.turned(keys, layer)
        grouped = queries.reshape(rows, length, self.key_heads, -1, self.head_width)
        scores = self.scores(grouped, keys, layer)
        shares = softmax(scores.reshape(rows, -1, length, length), self.sees(layer)[:, None])
        shares = dropout(site(shares, "attention"), self.dropout, layer.key)
        mixed = shares.reshape(rows, self.key_heads, -1, length) @ values.swapaxes(1, 2)
        mixed = site(mixed.reshape(rows, -1, length, self.head_width).swapaxes(1, 2), "heads")
        return written_back(mixed.reshape(rows * length, -1), weights["out"])

    def projected(self, weights: Tree, name: str, x_ND: jax.Array) -> jax.Array:
        """The `query`, `key` or `value` of every head: [N, H * K], or [N, H, K]."""
        return read_from(x_ND, weights[name])

    def turned(self, x_RLHK: jax.Array, layer: Layer) -> jax.Array:
        if not self.rotary:
            return x_RLHK
        given = layer.positions_RL, layer.starts_RL, x_RLHK.dtype
        waves = self.rotary.waves(*given)
        if self.window and self.window.rotary:
            waves = jnp.where(self.window.is_in(layer), self.window.rotary.waves(*given), waves)
        return turned(x_RLHK, waves)

    def sees(self, layer: Layer) -> jax.Array:
        """[R, L, L]. A window goes by positions, as a branch may lie far from its trunk."""
        if not self.window:
            return layer.sees_RLL
        distances = layer.positions_RL[:, :, None] - layer.positions_RL[:, None]
        return layer.sees_RLL & ~(self.window.is_in(layer) & (distances >= self.window.size))

    def scaled(self, queries: jax.Array, layer: Layer) -> jax.Array:
        return queries * self.head_width**-0.5

    def scores(self, queries_RLGQK: jax.Array, keys_RLGK: jax.Array, layer: Layer) -> jax.Array:
        """[R, G, Q, L, L], up to a constant for each query.

        A function that is not linear, such as a cap, needs scores from keys that are not centred.
        """
        rows, length, groups, _, width = queries_RLGQK.shape
        # With the heads first, XLA's products on a CPU take half the time of one einsum.
        queries = queries_RLGQK.transpose(0, 2, 3, 1, 4).reshape(rows, groups, -1, width)
        scores = queries @ _centred(keys_RLGK, layer.starts_RL).transpose(0, 2, 3, 1)
        return scores.reshape(rows, groups, -1, length, length)

    def shapes(self, width: int) -> dict[str, Shapes]:
        own, shared = (self.heads, self.head_width), (self.key_heads, self.head_width)
        return {
            "query": _dense((*own, width), own, "qkv" in self.biased),
            "key": _dense((*shared, width), shared, "qkv" in self.biased),
            "value": _dense((*shared, width), shared, "qkv" in self.biased),
            "out": _dense((*own, width), (width,), "out" in self.biased),
        }

    def identity(self) -> dict[str, Any]:
        return {
            "heads": self.heads,
            "key_heads": self.key_heads,
            "head_width": self.head_width,
            "rotary": self.rotary,
            "attention_dropout": self.dropout,
            "window": self.window,
        }


@dataclasses.dataclass(frozen=True)
class FeedForward:
    units: int
    activation: str  # one of `ACTIVATIONS`
    biased: bool

    def __call__(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        inner = ACTIVATIONS[self.activation](read_from(x_ND, weights["up"]))
        return written_back(inner, weights["down"])

    def shapes(self, width: int) -> dict[str, Shapes]:
        return {
            "up": _dense((self.units, width), (self.units,), self.biased),
            "down": _dense((self.units, width), (width,), self.biased),
        }

    def identity(self) -> dict[str, Any]:
        return {"ffn": self.units, "activation": self.activation}


class GatedFeedForward(FeedForward):
    def __call__(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        gate = ACTIVATIONS[self.activation](read_from(x_ND, weights["gate"]))
        return written_back(gate * read_from(x_ND, weights["up"]), weights["down"])

    def shapes(self, width: int) -> dict[str, Shapes]:
        plain = super().shapes(width)
        return plain | {"gate": plain["up"]}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"gated": True}


class Holds(NamedTuple):
    """What one of PyTorch's modules in a layer holds."""

    # Ours, joined along their outputs. Each may end in an index, as in `feed_forward/up@3`.
    modules: Sequence[str]
    transposed: bool = False  # its kernel is [D, ...], as that of a `Linear` that writes to D is
    interleaved: bool = False  # they are joined for each head, and not one after another


class Names(NamedTuple):
    """Where the weights are in a family's state dict."""

    modules: Mapping[str, Holds]  # those of one layer, in the order of `named_parameters`
    body: str = "model"
    embedding: str = "embed_tokens"
    positions: str = ""  # if they are learned
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """An embedding, a stack of like blocks, a final norm and a head."""

    family: str
    vocabulary: int
    layers: int
    width: int
    context: int  # the positions that it was made for
    tied: bool  # the head is the token embedding
    attention: Attention
    feed_forward: FeedForward
    norm: RMSNorm
    names: Names = dataclasses.field(hash=False)
    # The rest describe its training alone, and change no logit.
    initial_deviation: float
    padding: int | None = None  # the token whose embedding has no gradient where it is looked up
    padding_in_doubt: bool = False  # the module that was trained may have been built without it
    embedding_dropout: float = 0.0
    update_dropout: float = 0.0

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def branches(self) -> dict[str, Attention | FeedForward]:
        return {"attention": self.attention, "feed_forward": self.feed_forward}

    def __call__(
        self, params: Tree, inputs: Packed, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """What the head reads at `inputs.readout`, the embedding [N, D] and each layer's state."""
        require(
            inputs.tokens.size == inputs.positions.size,
            "The model reads one token id for each position.",
        )
        embedded = self.embedded(params["embedding"], inputs, key)
        first, sees_RLL = dropout(embedded, self.embedding_dropout, key), visibility(inputs, False)
        last, states = self.through_layers(params["layers"], first, inputs.positions, sees_RLL, key)
        return self.norm(params.get("final_norm"), last[inputs.readout]), embedded, states

    def through_layers(
        self,
        layers: Tree,
        x_ND: jax.Array,
        positions_RL: jax.Array,
        sees_RLL: jax.Array,
        key: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        """The last layer's state, and every layer's."""

        def step(x_ND: jax.Array, turn: tuple[Tree, jax.Array]) -> tuple[jax.Array, jax.Array]:
            weights, depth = turn
            own_key = None if key is None else jax.random.fold_in(key, depth)
            x_ND = self.block(weights, x_ND, Layer(depth, positions_RL, sees_RLL, own_key))
            return x_ND, x_ND

        # Roughly how many numbers the backward pass reads, for each token in each layer.
        kept = 10 * self.width + 3 * self.feed_forward.units + 2 * self.heads * sees_RLL.shape[1]
        if kept * len(x_ND) * self.layers > MOST_KEPT:
            step = jax.checkpoint(step, prevent_cse=False)
        return jax.lax.scan(step, x_ND, (layers, jnp.arange(self.layers)))

    def embedded(self, tables: Tree, inputs: Packed, key: jax.Array | None) -> jax.Array:
        # JAX would read the nearest row for an id that is out of range. NaN cannot pass unnoticed.
        x_ND = jnp.take(tables["tokens"], inputs.tokens.reshape(-1), axis=0, mode="fill")
        if self.padding is not None:
            is_padding = inputs.tokens.reshape(-1, 1) == self.padding % self.vocabulary
            if self.padding_in_doubt and key is None:
                # A module that was built with a padding token drew its row as zeros, and left it.
                is_padding = ~x_ND.any(-1, keepdims=True)
            x_ND = jnp.where(is_padding, jax.lax.stop_gradient(x_ND), x_ND)
        if self.names.positions:
            x_ND += jnp.take(tables["positions"], inputs.positions.reshape(-1), axis=0, mode="fill")
        return x_ND

    def block(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        x_ND += self.update("attention", weights, x_ND, layer)
        return x_ND + self.update("feed_forward", weights, x_ND, layer)

    def update(self, name: str, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        """What one of the `branches` adds to the residual stream."""
        change = self.normed_branch(name, weights, x_ND, layer)
        if name == "attention":
            return dropout(change, self.update_dropout, layer.key, 1)
        return dropout(site(change, "feed_forward"), self.update_dropout, layer.key, 2)

    def normed_branch(self, name: str, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        normed = self.norm(weights.get(f"{name}_norm"), x_ND)
        return self.branches[name](weights[name], normed, layer)

    def logits(self, states_SD: jax.Array, head_VD: jax.Array) -> jax.Array:
        return self.capped(states_SD @ head_VD.T)

    def capped(self, products: jax.Array) -> jax.Array:
        """The logits, each from its own product of a state and a row of the head."""
        return products

    def shapes(self, module: str) -> Shapes:
        """In one layer. A module that is in neither branch is a norm of the residual stream."""
        branch, _, name = module.partition("/")
        if branch in self.branches:
            return self.branches[branch].shapes(self.width)[name]
        return self.norm.shapes(self.width)

    def drawn(self, leaf: str, shape: Shape, key: jax.Array) -> jax.Array:
        """Fresh weights, as transformers draws them."""
        if leaf.endswith("bias"):
            return jnp.zeros(shape, np.float32)
        if leaf.endswith("scale"):
            return jnp.ones(shape, np.float32)
        drawn = self.initial_deviation * jax.random.normal(key, shape, np.float32)
        has_padding = leaf == "embedding/tokens" and self.padding is not None
        return drawn.at[self.padding].set(0) if has_padding else drawn

    def identity(self) -> dict[str, Any]:
        """All that tells it from another model. These key stored results, so never rename one.

        A setting that is added to a family later must be left out where it is not used. The doubt
        about padding is left out, as it must not part a run from the losses that it has stored.
        """
        biased = self.attention.biased
        return {
            "family": self.family,
            "vocabulary": self.vocabulary,
            "layers": self.layers,
            "width": self.width,
            "context": self.context,
            "tied": self.tied,
            **self.attention.identity(),
            **self.feed_forward.identity(),
            **self.norm.identity(),
            "biased": (*biased, "ffn") if self.feed_forward.biased else biased,
            "initial_deviation": self.initial_deviation,
            "padding": self.padding,
            "embedding_dropout": self.embedding_dropout,
            "update_dropout": self.update_dropout,
        }

    def groups(self) -> Groups:
        """A key and a value that several heads share belong to none of them, and are a part."""
        head, depths = [] if self.tied else ["head"], range(self.layers)
        shared = () if self.attention.key_heads == self.heads else ("key", "value")
        projections = {
            name: f"layers/attention/{name}" for name in ("query", "key", "value", "out")
        }
        own = [projections[name] for name in ("query", "key", "value") if name not in shared]
        blocks = {"attention": [*projections.values()], "feed_forward": ["layers/feed_forward"]}
        return {
            "layer": {
                "embedding": ["embedding"],
                **{f"layer_{depth}": [f"layers@{depth}"] for depth in depths},
                "head": ["final_norm", *head],
            },
            "component": {"embedding": ["embedding"], **blocks, "norm": ["*_norm"], "head": head},
            "block": {
                f"{kind}_{depth}": [f"{path}@{depth}" for path in paths]
                for depth in depths
                for kind, paths in blocks.items()
            },
            "head": {
                f"L{depth}H{index}": [
                    f"{path}@{depth},{index}" for path in (*own, "layers/attention/out/kernel")
                ]
                for depth in depths
                for index in range(self.heads)
            },
            "key_value": {
                f"L{depth}KV{index}": [f"{projections[name]}@{depth},{index}" for name in shared]
                for depth in depths
                for index in range(self.attention.key_heads)
                if shared
            },
        }
