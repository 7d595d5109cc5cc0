"""A `Model` from a plain function, a Flax Linen module or a Flax NNX module."""

import functools
import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from trace_jax import trees
from trace_jax.batches.layout import Batch
from trace_jax.errors import TraceError, require, unknown
from trace_jax.models.model import Criterion, Model, Variables, cross_entropy, weighted_sum
from trace_jax.models.parts import Groups
from trace_jax.tracing.sites import tag, with_tagged
from trace_jax.trees import Tree

_STATE_NAMES = ("hidden", "hidden_state", "hidden_states", "last_hidden_state")


def check_hidden(hidden: Sequence[str] | None) -> None:
    require(not isinstance(hidden, str), f"Give hidden as a list, such as [{hidden!r}].")


def part_of(outputs: Any, name: str | int | None) -> Any:
    """By a key, an attribute or an index; all of it for None."""
    if name is None:
        return outputs
    parts = trees.named_leaves(outputs)
    if isinstance(outputs, Mapping):
        parts |= {str(key): part for key, part in outputs.items()}
    if str(name) not in parts:
        raise unknown("output", str(name), parts)
    return parts[str(name)]


def module_of(name: str) -> str:
    """A state is named `module`, or `module:part` for one of several things that it returns."""
    return name.partition(":")[0]


def state_in(returned: Any, name: str) -> jax.Array:
    """The state of this name, in what its module returned."""
    return _first_array(part_of(returned, name.partition(":")[2] or None), name)


def _first_array(returned: Any, name: str) -> jax.Array:
    """A block that returns a tuple gives its state first. The keys of a dict have no order."""
    if isinstance(returned, Mapping) and len(jax.tree.leaves(returned)) > 1:
        named = [key for key in _STATE_NAMES if key in returned]
        require(
            len(named) == 1,
            f"The hidden state {name!r} is a dict of {', '.join(map(str, returned))}. Name one "
            f"entry, as in '{name}:{next(iter(returned))}'.",
        )
        returned = returned[named[0]]
    leaves = jax.tree.leaves(returned)
    require(leaves, f"The hidden state {name!r} holds no array. Choose another.")
    return leaves[0]


def _chosen(states: Mapping[str, Any], names: Sequence[str]) -> OrderedDict[str, jax.Array]:
    chosen = OrderedDict()
    for name in names:
        if name in states:
            chosen[name] = _first_array(states[name], name)
        elif module_of(name) in states:
            chosen[name] = state_in(states[module_of(name)], name)
        else:
            raise unknown("hidden state", name, states)
    return chosen


def _in_order(names: Sequence[str]) -> list[str]:
    """`jit` sorts a dict's keys as text, which puts `layer_10` before `layer_2`."""

    def natural(name: str) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]

    return sorted(names, key=natural) if list(names) == sorted(names) else list(names)


def _arguments(module: Any, inputs: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A dict of the module's own argument names, or a tuple for several, is spread over them."""
    taken = inspect.signature(type(module).__call__).parameters
    _, *named = (p for p in taken.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    free = [p for p in named if p.name not in given]
    if isinstance(inputs, Mapping) and (
        {p.name for p in free} >= inputs.keys() or any(p.name in inputs for p in free[:1])
    ):
        return (), {**inputs, **given}
    # An argument such as `train=False` takes no array, and `mask=None` does.
    arrays = [p for p in free if p.default is p.empty or p.default is None]
    spreads = isinstance(inputs, tuple) and arrays[: len(inputs)] == free[: len(inputs)]
    return inputs if spreads and 1 < len(inputs) <= len(arrays) else (inputs,), dict(given)


def from_function(
    function: Callable[[Tree, Any], Any],
    init: Callable[[jax.Array], Tree] | None = None,
    *,
    hidden: Sequence[str] | None = None,
    criterion: Criterion = cross_entropy,
    causal: bool | None = None,
    groups: Groups | None = None,
    output: str | int | None = None,
) -> Model:
    """A `Model` from a plain function.

    Args:
        function: `(params, inputs)` to outputs, or to outputs and a dict of hidden states.
        init: `key` to fresh parameters. Only training needs it.
        hidden: the names of the states to measure, from input to output. By default all. Without
            a dict of states, they are paths among the outputs, such as `hidden_states/0`.
        criterion: outputs and targets to one loss for each weight. By default cross-entropy.
        causal: whether to check that no position sees a later one, as in `Model`.
        groups: the parameters of each layer and component, as in `Model`. By default guessed.
        output: the key, attribute or index of the output that the criterion gets. By default it
            gets all, and cross-entropy takes the one named `logits`, or the only one that fits.

    Examples:
        >>> import jax, trace_jax
        >>> model = trace_jax.from_function(
        ...     lambda w, x: x @ w, lambda key: jax.random.normal(key, (3, 2))
        ... )
        >>> model.init(jax.random.key(0))["params"].shape
        (3, 2)
    """
    check_hidden(hidden)

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        result = function(variables["params"], inputs)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            outputs, states = result
            names = _in_order(list(states)) if hidden is None else hidden
        else:
            outputs, states, names = result, trees.named_leaves(result), hidden or ()
        return part_of(outputs, output), _chosen(states, names)

    initial = init and (lambda key: {"params": init(key)})
    return Model(apply, initial, criterion=criterion, causal=causal, groups=groups or {})


def _tagging(names: Sequence[str], method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    result, path = method(*args, **kwargs), "/".join(context.module.path)
    for name in names:
        if context.method_name == "__call__" and module_of(name) == path:
            tag(state_in(result, name), name)
    return result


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
    output: str | int | None = None,
) -> Model:
    """A `Model` from a Flax Linen module.

    Args:
        module: called as `module(inputs, **kwargs)`. Its dropout draws from the stream `dropout`.
            Inputs that are a dict of its arguments, or a tuple of several, are spread.
        example: a batch of inputs, from which the module takes its shapes.
        hidden: submodules by path (`Block_0/Dense_1`), or sown intermediates, from input to output.
        eval_kwargs: for every measuring call, such as `{"train": False}`.
        train_kwargs: for training steps. By default `eval_kwargs`.
        criterion: outputs and targets to one loss for each weight. By default cross-entropy.
        causal: whether to check that no position sees a later one, as in `Model`.
        groups: the parameters of each layer and component, as in `Model`. By default guessed.
        output: the key, attribute or index of the output that the criterion gets. By default it
            gets all, and cross-entropy takes the one named `logits`, or the only one that fits.

    Examples:
        >>> import flax.linen as nn, jax, numpy as np, trace_jax
        >>> x = np.ones((5, 3), np.float32)
        >>> network = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> model = trace_jax.from_linen(network, x, hidden=["layers_0"])
        >>> outputs, hidden = model.apply(model.init(jax.random.key(0)), x, None)
        >>> outputs.shape, hidden["layers_0"].shape
        ((5, 2), (5, 8))
    """
    check_hidden(hidden)
    eval_kwargs = dict(eval_kwargs or {})

    def init(key: jax.Array) -> Variables:
        args, kwargs = _arguments(module, example, eval_kwargs)
        variables = module.init(key, *args, **kwargs)
        return {name: tree for name, tree in variables.items() if name != "intermediates"}

    def captured(variables: Variables, inputs: Any) -> tuple[Any, dict[str, Any]]:
        args, kwargs = _arguments(module, inputs, eval_kwargs)
        outputs, found = module.apply(
            variables, *args, capture_intermediates=True, mutable="intermediates", **kwargs
        )
        calls = jax.tree_util.tree_leaves_with_path(
            found["intermediates"], is_leaf=lambda node: isinstance(node, tuple)
        )
        states = {
            "/".join(part.key for part in path if part.key != "__call__"): values[-1]
            for path, values in calls
        }
        return part_of(outputs, output), {name: state for name, state in states.items() if name}

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        outputs, states = captured(variables, inputs)
        if missing := [name for name in hidden if not states.keys() & {name, module_of(name)}]:
            # Flax drops the intermediates of an `nn.scan` that does not list them among its axes.
            from flax import linen

            with linen.intercept_methods(functools.partial(_tagging, missing)):
                (outputs, states), tagged = with_tagged(lambda: captured(variables, inputs))
            states |= tagged
        return outputs, _chosen(states, hidden)

    def learner(variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, Variables]:
        mode = eval_kwargs if train_kwargs is None else train_kwargs
        args, kwargs = _arguments(module, batch.inputs, mode)
        carried = [name for name in variables if name != "params"]
        outputs, updated = module.apply(
            variables, *args, rngs={"dropout": key}, mutable=carried, **kwargs
        )
        return weighted_sum(criterion, part_of(outputs, output), batch), dict(updated)

    return Model(
        apply, init, criterion=criterion, causal=causal, learner=learner, groups=groups or {}
    )


def _tag_calls(submodule: Any, name: str) -> None:
    """NNX has no hook that every version shares, so a private copy gets a subclass."""
    original = type(submodule)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original.__call__(self, *args, **kwargs)
        tag(state_in(result, name), name)
        return result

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
    output: str | int | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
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
        output: the key, attribute or index of the output that the criterion gets. By default it
            gets all, and cross-entropy takes the one named `logits`, or the only one that fits.
        eval_kwargs: for every measuring call, such as `{"train": False}`.
        train_kwargs: for training steps. By default `eval_kwargs`.

    Examples:
        >>> import jax, trace_jax
        >>> from flax import nnx
        >>> model = trace_jax.from_nnx(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> sorted(model.init(jax.random.key(0))["params"])
        ['bias', 'kernel']
    """
    check_hidden(hidden)
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        raise TraceError(f"flax.nnx does not import ({error}). Upgrade flax.") from error
    parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
    graph, params, streams, rest = parts

    def pure(state: Any) -> dict[str, Any]:
        return dict(nnx.to_pure_dict(state))

    def rebuilt(variables: Variables, streams: Any) -> Any:
        def filled(name: str, state: Any) -> Any:
            leaves = jax.tree.leaves(trees.arranged_as(pure(state), variables.get(name, {})))
            return jax.tree.unflatten(jax.tree.structure(state), leaves)

        states = filled("params", params), filled("state", rest)
        return nnx.merge(graph, *states, streams, copy=True)

    def init(key: jax.Array) -> Variables:
        return {"params": pure(params)} | ({"state": pure(rest)} if trees.count(rest) else {})

    def call(copy: Any, inputs: Any, mode: Mapping[str, Any] | None) -> Any:
        args, kwargs = _arguments(copy, inputs, mode or {})
        return part_of(copy(*args, **kwargs), output)

    def evaluate(variables: Variables, inputs: Any) -> Any:
        copy = rebuilt(variables, streams)
        copy.eval()
        submodules = {
            "/".join(map(str, path)): part for path, part in nnx.iter_modules(copy) if path
        }
        for name in hidden:
            if module_of(name) not in submodules:
                raise unknown("hidden state", name, submodules)
            _tag_calls(submodules[module_of(name)], name)
        return call(copy, inputs, eval_kwargs)

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        if not hidden:
            return evaluate(variables, inputs), OrderedDict()
        outputs, states = with_tagged(lambda: evaluate(variables, inputs))
        for name in hidden:
            require(name in states, f"The module {name!r} is never called. Choose another state.")
        return outputs, _chosen(states, hidden)

    def learner(variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, Variables]:
        leaves, structure = jax.tree.flatten(streams)
        rekeyed = [
            jax.random.fold_in(key, index) if trees.is_key(leaf) else leaf
            for index, leaf in enumerate(leaves)
        ]
        copy = rebuilt(variables, jax.tree.unflatten(structure, rekeyed))
        copy.train()
        outputs = call(copy, batch.inputs, eval_kwargs if train_kwargs is None else train_kwargs)
        total = weighted_sum(criterion, outputs, batch)
        updated = nnx.split(copy, nnx.Param, nnx.RngState, ...)[-1]
        return total, {"state": pure(updated)} if "state" in variables else {}

    return Model(
        apply, init, criterion=criterion, causal=causal, learner=learner, groups=groups or {}
    )
