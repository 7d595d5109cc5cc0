"""A `Model` from a plain function, a Flax Linen module or a Flax NNX module."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from trace_jax import trees
from trace_jax.batches.packing import Batch
from trace_jax.errors import TraceError, require, unknown
from trace_jax.models.groups import Groups
from trace_jax.models.model import Criterion, Model, Variables, cross_entropy, weighted_sum
from trace_jax.trees import Tree


def _check_hidden(hidden: Sequence[str] | None) -> None:
    require(not isinstance(hidden, str), f"Give hidden as a list, such as [{hidden!r}].")


def _chosen(states: Mapping[str, Any], names: Sequence[str]) -> OrderedDict[str, jax.Array]:
    for name in names:
        if name not in states:
            raise unknown("hidden state", name, states)
    # A block that returns several things is taken to return its state first.
    return OrderedDict((name, jax.tree.leaves(states[name])[0]) for name in names)


def from_function(
    function: Callable[[Tree, Any], Any],
    init: Callable[[jax.Array], Tree] | None = None,
    *,
    hidden: Sequence[str] | None = None,
    criterion: Criterion = cross_entropy,
    causal: bool | None = None,
    groups: Groups | None = None,
) -> Model:
    """A `Model` from a plain function.

    Args:
        function: `(params, inputs)` to outputs, or to outputs and a dict of hidden states.
        init: `key` to fresh parameters. Only training needs it.
        hidden: the names of the states to measure, from input to output. By default all.
        criterion: outputs and targets to one loss for each weight. By default cross-entropy.
        causal: whether to check that no position sees a later one, as in `Model`.
        groups: the parameters of each layer and component, as in `Model`. By default guessed.

    Example:
        >>> import jax, trace_jax
        >>> model = trace_jax.from_function(
        ...     lambda w, x: x @ w, lambda key: jax.random.normal(key, (3, 2))
        ... )
        >>> model.init(jax.random.key(0))["params"].shape
        (3, 2)
    """
    _check_hidden(hidden)

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        result = function(variables["params"], inputs)
        outputs, states = result if isinstance(result, tuple) else (result, {})
        return outputs, _chosen(states, list(states) if hidden is None else hidden)

    initial = init and (lambda key: {"params": init(key)})
    return Model(apply, initial, criterion=criterion, causal=causal, groups=groups or {})


def from_linen(
    module: Any,
    example: Any,
    *,
    hidden: Sequence[str] = (),
    eval_kwargs: Mapping[str, Any] | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
    criterion: Criterion = cross_entropy,
    causal: bool | None = None,
    groups: Groups | None = None,
) -> Model:
    """A `Model` from a Flax Linen module.

    Args:
        module: called as `module(inputs, **kwargs)`. Its dropout draws from the stream `dropout`.
        example: a batch of inputs, from which the module takes its shapes.
        hidden: submodules by path (`Block_0/Dense_1`), or sown intermediates, from input to output.
        eval_kwargs: for every measuring call, such as `{"train": False}`.
        train_kwargs: for training steps. By default `eval_kwargs`.
        criterion: outputs and targets to one loss for each weight. By default cross-entropy.
        causal: whether to check that no position sees a later one, as in `Model`.
        groups: the parameters of each layer and component, as in `Model`. By default guessed.

    Example:
        >>> import flax.linen as nn, jax, numpy as np, trace_jax
        >>> x = np.ones((5, 3), np.float32)
        >>> network = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> model = trace_jax.from_linen(network, x, hidden=["layers_0"])
        >>> outputs, hidden = model.apply(model.init(jax.random.key(0)), x, None)
        >>> outputs.shape, hidden["layers_0"].shape
        ((5, 2), (5, 8))
    """
    _check_hidden(hidden)
    eval_kwargs = dict(eval_kwargs or {})

    def init(key: jax.Array) -> Variables:
        variables = module.init(key, example, **eval_kwargs)
        return {name: tree for name, tree in variables.items() if name != "intermediates"}

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        outputs, captured = module.apply(
            variables, inputs, capture_intermediates=True, mutable="intermediates", **eval_kwargs
        )
        calls = jax.tree_util.tree_leaves_with_path(
            captured["intermediates"], is_leaf=lambda node: isinstance(node, tuple)
        )
        states = {
            "/".join(part.key for part in path if part.key != "__call__"): values[-1]
            for path, values in calls
        }
        return outputs, _chosen({name: state for name, state in states.items() if name}, hidden)

    def learner(variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, Variables]:
        kwargs = eval_kwargs if train_kwargs is None else train_kwargs
        carried = [name for name in variables if name != "params"]
        outputs, updated = module.apply(
            variables, batch.inputs, rngs={"dropout": key}, mutable=carried, **kwargs
        )
        return weighted_sum(criterion, outputs, batch), dict(updated)

    return Model(
        apply, init, criterion=criterion, causal=causal, learner=learner, groups=groups or {}
    )


def _record_calls(submodule: Any, name: str, states: dict[str, Any]) -> None:
    """NNX has no hook that every version shares, so a private copy gets a subclass."""
    original = type(submodule)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        states[name] = original.__call__(self, *args, **kwargs)
        return states[name]

    object.__setattr__(
        submodule, "__class__", type(original.__name__, (original,), {"__call__": call})
    )


def from_nnx(
    module: Any,
    *,
    hidden: Sequence[str] = (),
    criterion: Criterion = cross_entropy,
    causal: bool | None = None,
    groups: Groups | None = None,
) -> Model:
    """A `Model` from a Flax NNX module.

    Args:
        module: never changed. Its present weights are what `init` returns, whatever the key.
            Training steps use a copy in `train()` mode, and measurements one in `eval()` mode,
            whatever `deterministic` or `use_running_average` its layers were built with.
        hidden: submodules by path (`blocks/0`), from input to output.
        criterion: outputs and targets to one loss for each weight. By default cross-entropy.
        causal: whether to check that no position sees a later one, as in `Model`.
        groups: the parameters of each layer and component, as in `Model`. By default guessed.

    Example:
        >>> import jax, trace_jax
        >>> from flax import nnx
        >>> model = trace_jax.from_nnx(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> sorted(model.init(jax.random.key(0))["params"])
        ['bias', 'kernel']
    """
    _check_hidden(hidden)
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        raise TraceError(f"flax.nnx does not import ({error}). Upgrade flax.") from error
    parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
    graph, params, streams, rest = parts

    def pure(state: Any) -> dict[str, Any]:
        return dict(nnx.to_pure_dict(state))

    def rebuilt(variables: Variables, streams: Any) -> Any:
        states = [
            jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(variables.get(name, {})))
            for name, state in (("params", params), ("state", rest))
        ]
        return nnx.merge(graph, *states, streams, copy=True)

    def init(key: jax.Array) -> Variables:
        return {"params": pure(params)} | ({"state": pure(rest)} if trees.count(rest) else {})

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        copy, states = rebuilt(variables, streams), dict[str, Any]()
        copy.eval()
        submodules = {
            "/".join(map(str, path)): part for path, part in nnx.iter_modules(copy) if path
        }
        for name in hidden:
            if name not in submodules:
                raise unknown("hidden state", name, submodules)
            _record_calls(submodules[name], name, states)
        return copy(inputs), _chosen(states, hidden)

    def learner(variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, Variables]:
        leaves, structure = jax.tree.flatten(streams)
        rekeyed = [
            jax.random.fold_in(key, index) if trees.is_key(leaf) else leaf
            for index, leaf in enumerate(leaves)
        ]
        copy = rebuilt(variables, jax.tree.unflatten(structure, rekeyed))
        copy.train()
        total = weighted_sum(criterion, copy(batch.inputs), batch)
        updated = nnx.split(copy, nnx.Param, nnx.RngState, ...)[-1]
        return total, {"state": pure(updated)} if "state" in variables else {}

    return Model(
        apply, init, criterion=criterion, causal=causal, learner=learner, groups=groups or {}
    )
