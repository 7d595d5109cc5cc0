"""What a model is: a handful of pure functions, and the way that their outputs are read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.batches.layout import Batch
from trace_jax.errors import TraceError
from trace_jax.models.parts import Groups, check_declaration
from trace_jax.models.profile import Profile
from trace_jax.trees import Tree

Variables = dict[str, Tree]  # "params" is differentiated; other collections are carried along
Apply = Callable[[Variables, Any, jax.Array | None], tuple[Any, Mapping[str, jax.Array]]]
Criterion = Callable[[Any, jax.Array], jax.Array]


def cross_entropy(outputs: Any, targets: jax.Array) -> jax.Array:
    """[..., V] and [...] to [...], in at least float32. The logits may be among other outputs."""
    logits = required_logits(outputs, targets.shape)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    picked = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, axis=-1) - picked


@dataclasses.dataclass(frozen=True)
class Model:
    """What training and replay need of a network. The adapters make one from Flax or a function.

    Attributes:
        apply: `(variables, inputs, key)` to outputs and hidden states by name, from input to
            output. `key` is None for measurement, which must be deterministic. Inputs and outputs
            may be dicts or tuples. A state of stacked layers is measured layer by layer.
        init: `key` to fresh variables. Training needs it, and checkpoints are checked against it.
        criterion: outputs and targets to one loss for each weight of the batch.
        causal: whether the preflight checks that no position sees a later one. By default it does
            where each target is the next input.
        learner: `(variables, batch, key)` to the weighted loss sum and the collections that a
            training step updates, such as batch statistics.
        identity: text that stands for the computation in a run folder, and that you must change
            when the computation does. Left empty, the computation itself is compared.
        groups: which parameters make up each `"layer"`, `"component"`, `"block"` and `"head"`,
            and each `"key_value"` that several heads share. A group is a list of paths under
            `params`, which may hold `*`, and may end in indices of leading axes, as in `blocks@0`.
            Those of the last three kinds may be ranges, as in `qkv@:,0:16`.
            Parameters in no layer or component are in `other`. Layers and components that are left
            out are guessed from the names.

    Examples:
        >>> import jax.numpy as jnp, trace_jax
        >>> def apply(variables, x, key):
        ...     hidden = jnp.tanh(x @ variables["params"]["w1"])
        ...     return hidden @ variables["params"]["w2"], {"hidden": hidden}
        >>> model = trace_jax.Model(apply, groups={"layer": {"body": ["w1"], "head": ["w2"]}})
        >>> params = {"w1": jnp.ones((3, 4)), "w2": jnp.ones((4, 2))}
        >>> model.apply({"params": params}, jnp.ones((5, 3)), None)[0].shape
        (5, 2)
    """

    apply: Apply
    init: Callable[[jax.Array], Variables] | None = None
    _: dataclasses.KW_ONLY
    criterion: Criterion = cross_entropy
    causal: bool | None = None
    learner: Callable[[Variables, Batch, jax.Array], tuple[jax.Array, Variables]] | None = None
    identity: str = ""
    groups: Groups = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_declaration(self.groups)

    def loss(
        self, variables: Variables, batch: Batch, key: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of losses and the total weight, so that batches combine exactly.

        Args:
            variables: a dict with the key `params`.
            batch: the inputs, targets and weights.
            key: passed to `apply`. None turns dropout off.

        Examples:
            >>> import jax.numpy as jnp, trace_jax
            >>> model = trace_jax.from_function(lambda w, x: x @ w)
            >>> batch = trace_jax.Batch(jnp.ones((4, 3)), jnp.zeros(4, int), jnp.ones(4), None)
            >>> total, weight = model.loss({"params": jnp.zeros((3, 2))}, batch)
            >>> round(float(total / weight), 3)
            0.693
        """
        outputs, _ = self.apply(variables, batch.inputs, key)
        return weighted_sum(self.criterion, outputs, batch), batch.weights.sum()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedModel(Model):
    """One whose `apply` reads `Packed` rows. `scorer` is a faster way to the same loss sum."""

    scorer: Callable[[Variables, Batch, jax.Array | None], jax.Array]

    def loss(
        self, variables: Variables, batch: Batch, key: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        if self.criterion is not cross_entropy:
            return Model.loss(self, variables, batch, key)
        return self.scorer(variables, batch, key), batch.weights.sum()


@dataclasses.dataclass(frozen=True, eq=False)
class StateDict:
    """What a model's state dict holds, and how that becomes its variables."""

    parameters: Mapping[str, tuple[int, ...]]  # shapes, in the order of `named_parameters`
    like: Variables  # the shapes of the variables
    assemble: Callable[[Mapping[str, np.ndarray]], Variables]  # only moves entries about
    take_apart: Callable[[Variables], Mapping[str, np.ndarray]]  # the other way, for the parameters
    buffers: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    # Other names of a parameter, as of a head that is tied to the embedding.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    body: str = ""  # a first part of the names that a file may leave out
    ignored: str = ""  # a regular expression for entries that may be there and are not read
    # Given a checkpoint's `config.json` and where that is, it refuses one of another model.
    check_config: Callable[[Any, str], None] | None = None
    # The same model as `save_pretrained` writes it, where that renames, joins or splits tensors.
    exported: "StateDict | None" = None
    # Given the variables and an average of their gradients, whether that has its layers mixed up.
    has_mixed_layers: Callable[[Variables, Variables], bool] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PyTorchModel(Model):
    """One whose checkpoints are PyTorch's, which name and shape the weights in their own way."""

    state_dict: StateDict
    starts_saved: bool = False  # `init` gives saved weights, whatever the key
    profile: Profile | None = None  # of one from `from_pretrained`
    # Of such a one too: its config and its tokenizer, as files by name.
    files_beside: Callable[[], Mapping[str, bytes]] | None = dataclasses.field(
        default=None, compare=False
    )


def profile_of(model: Model) -> Profile | None:
    return model.profile if isinstance(model, PyTorchModel) else None


def is_packed(model: Model) -> bool:
    return isinstance(model, PackedModel)


def starts_saved(model: Model) -> bool:
    return isinstance(model, PyTorchModel) and model.starts_saved


def is_built_in(model: Model) -> bool:
    """Whether it is the papers' transformer, which a run's settings describe wholly."""
    return is_packed(model) and not isinstance(model, PyTorchModel)


def training_loss(
    model: Model, variables: Variables, batch: Batch, key: jax.Array
) -> tuple[jax.Array, Variables]:
    """The weighted loss sum in training mode, and the collections that the step updates."""
    if model.learner is not None:
        return model.learner(variables, batch, key)
    return model.loss(variables, batch, key)[0], {}


def weighted_sum(criterion: Criterion, outputs: Any, batch: Batch) -> jax.Array:
    losses = criterion(outputs, batch.targets)
    chex.assert_equal_shape([losses, batch.weights])
    return jnp.sum(jnp.where(batch.weights > 0, losses, 0) * batch.weights)


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def described(outputs: Any) -> str:
    leaves = trees.named_leaves(outputs).items()
    return ", ".join(f"{name} {list(jnp.shape(leaf))}".strip() for name, leaf in leaves)


def logits_in(outputs: Any, shape: tuple[int, ...]) -> Any | None:
    """The array named `logits`, or else the only one with an axis of classes after `shape`."""
    fitting = {
        name: leaf
        for name, leaf in trees.named_leaves(outputs).items()
        if is_array(leaf)
        and leaf.ndim == len(shape) + 1
        and leaf.shape[:-1] == shape
        and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    return fitting.get("logits", next(iter(fitting.values())) if len(fitting) == 1 else None)


def required_logits(outputs: Any, shape: tuple[int, ...]) -> Any:
    if is_array(outputs):
        return outputs
    if (logits := logits_in(outputs, shape)) is None:
        raise TraceError(
            f"The model returns {described(outputs)}, and it is not clear which are the logits for "
            f"targets of shape {list(shape)}. Name them in its adapter, as in output=0 or "
            "output='scores'."
        )
    return logits
