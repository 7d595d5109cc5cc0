"""A `Model` from any PyTorch module, whose operations torchax turns into JAX's."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.matching import widened
from trace_jax.checkpoints.torch import as_numpy, import_torch
from trace_jax.errors import TraceError, first_line, require, unknown
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.adapters import check_hidden, module_of, part_of, state_in
from trace_jax.models.model import (
    Criterion,
    Model,
    PyTorchModel,
    StateDict,
    Variables,
    cross_entropy,
)
from trace_jax.models.parts import Groups
from trace_jax.trees import Tree

# A call swaps the module's tensors for JAX's, and switches a mode on for all of PyTorch.
_TRACING = threading.RLock()
_AGREES = 1e-3
_NUDGE = 0.01  # so that weights which start at zero hide no difference


def _mapped(function: Any, value: Any) -> Any:
    """Of the tensors in a module's output, as plain dicts and tuples. All else is left out."""
    if isinstance(value, Mapping):
        return {str(name): _mapped(function, part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_mapped(function, part) for part in value]
        if hasattr(value, "_fields"):
            return dict(zip(value._fields, parts, strict=True))
        return tuple(parts)
    return function(value) if isinstance(value, import_torch("from_torch").Tensor) else None


def _call(module: Any, tensors: Mapping[str, Any], inputs: Any) -> Any:
    """A dict gives the arguments by name, and a tuple in order."""
    given = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
    return import_torch("from_torch").func.functional_call(module, dict(tensors), *given)


@contextlib.contextmanager
def _recording(module: Any, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
    """What each of these submodules last returned."""
    returned: dict[str, Any] = {}

    def keep(path: str, _module: Any, _inputs: Any, output: Any) -> None:
        # A later operation such as ReLU(inplace=True) may overwrite the tensor.
        returned[path] = _mapped(lambda tensor: tensor.clone(), output)

    with contextlib.ExitStack() as hooks:
        for path in paths:
            hook = module.get_submodule(path).register_forward_hook(functools.partial(keep, path))
            hooks.callback(hook.remove)
        yield returned


@contextlib.contextmanager
def _left_as_it_is(module: Any) -> Iterator[None]:
    """A module may keep what it computes for the next call, which a traced value must not reach."""
    before = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)


def _by_dotted_name(variables: Variables) -> dict[str, Any]:
    leaves = (trees.named_leaves(collection).items() for collection in variables.values())
    return {name.replace("/", "."): leaf for items in leaves for name, leaf in items}


def _traced(module: Any, hidden: Sequence[str], variables: Variables, inputs: Any) -> Any:
    import torchax
    from torchax.interop import jax_view, torch_view

    constants = {name: as_numpy(tensor) for name, tensor in module.named_buffers()}
    arrays = jax.tree.map(jnp.asarray, (constants | _by_dotted_name(variables), inputs))
    paths = [module_of(name).replace("/", ".") for name in hidden]
    with (
        _TRACING,
        torchax.default_env(),
        _left_as_it_is(module),
        _recording(module, paths) as returned,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Explicitly requested dtype.*int64")
        outputs = _call(module, *torch_view(arrays))
        outputs, returned = _mapped(jax_view, (outputs, returned))
    states = OrderedDict()
    for name, path in zip(hidden, paths, strict=True):
        require(path in returned, f"The submodule {path!r} is never called. Choose another.")
        states[name] = state_in(returned[path], name)
    return outputs, states


def _state_dict(module: Any) -> StateDict:
    parameters = {name: tuple(x.shape) for name, x in module.named_parameters()}
    first_names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
    saved = module.state_dict(keep_vars=True)
    names = {name: first_names[id(x)] for name, x in saved.items() if id(x) in first_names}
    buffers = {n: tuple(saved[n].shape) for n in names if n == names[n] and n not in parameters}

    def assemble(found: Mapping[str, np.ndarray]) -> Variables:
        def nested(wanted: Mapping[str, Any]) -> Tree:
            return trees.nested(
                {tuple(n.split(".")): widened(found[n]) for n in wanted if n in found}
            )

        return {"params": nested(parameters)} | ({"buffers": nested(buffers)} if buffers else {})

    like = trees.shapes(assemble({name: as_numpy(saved[name]) for name in names}))
    aliases = {name: first for name, first in names.items() if name != first}
    own = StateDict(parameters, like, assemble, _by_dotted_name, buffers, aliases)
    return dataclasses.replace(own, exported=_exported(module, own))


def _exported(module: Any, own: StateDict) -> StateDict | None:
    """Version 5 of transformers saves many models under the names and shapes of version 4."""
    library = sys.modules.get("transformers.core_model_loading")
    if library is None or not hasattr(module, "base_model_prefix"):
        return None
    torch, tensors = import_torch("from_torch"), module.state_dict(keep_vars=True)
    shapes = {**own.parameters, **own.buffers}
    names = {id(tensors[name]): name for name in shapes}
    written = library.revert_weight_conversion(module, tensors)
    renamed = {saved: names[id(x)] for saved, x in written.items() if id(x) in names}
    if written.keys() == renamed.keys() and all(x is tensors.get(n) for n, x in written.items()):
        return None
    rebuilt = [name for name in shapes if name not in renamed.values()]
    ends = np.cumsum([0, *(tensors[name].numel() for name in rebuilt)])
    first_names = {name: saved for saved, name in reversed(renamed.items())}

    def assemble(found: Mapping[str, np.ndarray]) -> Variables:
        arrays = {name: found[saved] for name, saved in first_names.items()}
        # Tensors that hold their own entries' numbers show where the conversion puts each entry.
        spans = dict(zip(rebuilt, itertools.pairwise(ends), strict=True))
        numbered = {name: torch.arange(*spans[name]).reshape(shapes[name]) for name in rebuilt}
        entries = np.full(ends[-1], np.nan, np.float32)
        for saved, places in library.revert_weight_conversion(module, numbered).items():
            entries[places.numpy()] = found[saved]
        arrays |= {name: entries[slice(*spans[name])].reshape(shapes[name]) for name in rebuilt}
        return own.assemble(arrays)

    aliases = {saved: first_names[n] for saved, n in renamed.items() if saved != first_names[n]}
    kept = {saved: tuple(x.shape) for saved, x in written.items() if saved not in aliases}
    buffers = {saved: shape for saved, shape in kept.items() if renamed.get(saved) in own.buffers}
    parameters = {saved: shape for saved, shape in kept.items() if saved not in buffers}
    return StateDict(parameters, own.like, assemble, own.take_apart, buffers, aliases)


def _floats(outputs: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(outputs) if "float" in str(x.dtype)]


def _gap(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """Relative to the length of all of theirs. An infinite entry, as under a mask, counts as 0."""
    pairs = [np.nan_to_num((a, b), posinf=0, neginf=0) for a, b in zip(ours, theirs, strict=True)]
    squares = np.sum([(np.sum((a - b) ** 2.0), np.sum(b**2.0)) for a, b in pairs], axis=0)
    return float(np.sqrt(squares[0] / max(squares[1], 1e-60)))


@full_precision
def check_against(module: Any, model: PyTorchModel, example: Any, output: Any = None) -> None:
    """The outputs, and the gradient of a random sum of them, against PyTorch's own."""
    torch, random = import_torch("from_torch"), np.random.default_rng(0)
    example = jax.tree.map(_as_array, dict(example) if isinstance(example, Mapping) else example)
    variables = _weights_of(module, model.state_dict)

    def nudged(leaf: np.ndarray) -> np.ndarray:
        return leaf + _NUDGE * (leaf.std() or 1) * random.standard_normal(leaf.shape, np.float32)

    params = jax.tree.map(lambda x: nudged(x) if x.dtype.kind == "f" else x, variables["params"])
    tensors = {
        name: torch.tensor(x, requires_grad=x.dtype.kind == "f")
        for name, x in _by_dotted_name({"params": params}).items()
    }
    free = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    with _TRACING, torch.enable_grad():
        returned = _call(module, tensors, jax.tree.map(as_tensor, example))
        theirs = _floats(part_of(_mapped(lambda tensor: tensor, returned), output))
        pulls = [random.standard_normal(x.shape, np.float32) for x in theirs]
        pairs = [(x, torch.tensor(pull)) for x, pull in zip(theirs, pulls, strict=True)]
        total = sum((x * pull).nan_to_num(0, 0, 0).sum() for x, pull in pairs)
        slopes = torch.autograd.grad(total, list(free.values()), materialize_grads=True)

    def projected(params: Tree) -> tuple[jax.Array, list[jax.Array]]:
        ours = _floats(model.apply({**variables, "params": params}, example, None)[0])
        terms = (
            jnp.nan_to_num(x * pull, False, 0, 0, 0) for x, pull in zip(ours, pulls, strict=True)
        )
        return jnp.stack([term.sum() for term in terms]).sum(), ours

    try:
        gradient, ours = jax.jit(jax.grad(projected, has_aux=True, allow_int=True))(params)
    except TraceError:
        raise
    except Exception as error:  # torchax raises whatever its missing operation leads to
        raise TraceError(
            f"The module cannot be run in JAX ({type(error).__name__}: {first_line(error)}). It "
            "must not branch on its tensors' values or call .item(), and each tensor that it holds "
            "must be a parameter or a buffer. Give nn.Transformer's layers is_causal with a mask."
        ) from error
    gradient = _by_dotted_name({"params": gradient})
    for what, gap in (
        ("outputs", _gap(ours, list(map(as_numpy, theirs)))),
        ("gradient", _gap([gradient[name] for name in free], list(map(as_numpy, slopes)))),
    ):
        require(
            gap < _AGREES,
            f"In JAX, the module's {what} would be {gap:.1%} away from PyTorch's. torch.no_grad() "
            "and the backward of an autograd.Function are lost there, and so is randomness: use "
            ".detach() and plain operations. Very large attention scores can do this too.",
        )


def as_tensor(array: np.ndarray) -> Any:
    """Integers are indices, which PyTorch wants in 64 bits."""
    return import_torch("from_torch").tensor(
        array.astype(np.int64) if array.dtype.kind in "iu" else array
    )


def _as_array(value: Any) -> np.ndarray:
    array = as_numpy(value) if hasattr(value, "detach") else np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _no_training(*_: Any) -> Any:
    raise TraceError(
        "A from_torch model is only measured. Train it in PyTorch and replay its checkpoints, or "
        "use from_pretrained on a family that is built in, which can be trained here."
    )


def _weights_of(module: Any, state_dict: StateDict) -> Variables:
    tensors, torch = module.state_dict(), import_torch("from_torch")
    return state_dict.assemble({n: as_numpy(x) for n, x in tensors.items() if torch.is_tensor(x)})


def unchecked(
    module: Any, hidden: Sequence[str] = (), output: str | int | None = None, **fields: Any
) -> PyTorchModel:
    """Of a module in float32 and evaluation mode, which the model keeps for itself."""
    torch, state_dict = import_torch("from_torch", "torchax"), _state_dict(module)
    # torchax offers JAX as an accelerator. With no other, a Trainer would choose it and fail.
    torch.jax.is_available = torch.cuda.is_available
    own = _weights_of(module, state_dict)

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        outputs, states = _traced(module, hidden, variables, inputs)
        return part_of(outputs, output), states

    return PyTorchModel(
        apply,
        lambda key: jax.tree.map(np.array, own),
        learner=_no_training,
        state_dict=state_dict,
        starts_saved=True,
        **fields,
    )


def from_torch(
    module: Any,
    example: Any,
    *,
    hidden: Sequence[str] = (),
    criterion: Criterion = cross_entropy,
    causal: bool | None = None,
    groups: Groups | None = None,
    output: str | int | None = None,
) -> Model:
    """A `Model` from a `torch.nn.Module`, to replay its checkpoints. Needs the `torch` extra.

    A copy of the module runs in JAX, in evaluation mode and float32. Its outputs and one gradient
    are first held against PyTorch's own. `init` gives the weights that the module has now, and
    `open_checkpoints(folder, model=model)` loads its saved state dicts.

    Args:
        module: it is never changed.
        example: a batch of inputs: an array or a tensor, or a tuple or a dict of the arguments.
        hidden: paths of the submodules whose outputs to measure, such as `transformer.h.0`.
        criterion: outputs and targets to one loss for each weight, in JAX. By default
            cross-entropy.
        causal: whether to check that no position sees a later one, as in `Model`.
        groups: the parameters of each layer and component, as in `Model`. By default guessed.
        output: the key or index of the output that the criterion gets, as in `from_function`.

    Examples:
        >>> import jax, numpy as np, torch, trace_jax
        >>> network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        >>> x = np.ones((5, 3), np.float32)
        >>> model = trace_jax.from_torch(network, x, hidden=["0"])
        >>> logits, hidden = model.apply(model.init(jax.random.key(0)), x, None)
        >>> logits.shape, hidden["0"].shape
        ((5, 2), (5, 4))
    """
    torch = import_torch("from_torch", "torchax")
    require(isinstance(module, torch.nn.Module), f"Give an nn.Module, not {type(module).__name__}.")
    check_hidden(hidden)
    module = copy.deepcopy(getattr(module, "_orig_mod", module)).cpu().float().eval()
    submodules = dict(module.named_modules(remove_duplicate=False))
    for path in {module_of(name).replace("/", ".") for name in hidden} - submodules.keys():
        raise unknown("submodule", path, submodules)
    model = unchecked(
        module, hidden, output, criterion=criterion, causal=causal, groups=groups or {}
    )
    check_against(module, model, example, output)
    return model
