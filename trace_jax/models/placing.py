"""PyTorch's tensors among a model's parameters, taken out and put back inside a JAX program."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.lora import Adapter, LowRank
from trace_jax.errors import CannotResume
from trace_jax.models.huggingface import PretrainedClassifier, PretrainedModel
from trace_jax.models.model import Model, StateDict, Variables
from trace_jax.models.parts import Shape, Slice
from trace_jax.models.pytorch_names import Tensor, tensors_of, whole_tensor

Leaves = Mapping[str, Any]  # the parameters, by path


@dataclasses.dataclass(frozen=True)
class Placing:
    """Where each tensor of a state dict lies. Its methods take tensors by PyTorch's names."""

    tensors: Mapping[str, Tensor]

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise CannotResume(f"{name} was trained, and transformers saved it in another shape.")
        return self.tensors[name]

    def slices(self, name: str) -> list[Slice]:
        return [Slice(name, piece.leaf, piece.entry) for piece in self._tensor(name).pieces]

    def taken(self, leaves: Leaves, name: str) -> Any:
        return self._tensor(name).taken(leaves)

    def changed(self, variables: Variables, adapter: Adapter, merge: bool = True) -> Variables:
        """As `lora_merging.merged` does on the host. A leaf that nothing changes is not copied.

        Unless they must `merge`, factors are laid beside the kernels of a built-in model's layers.
        Only the model's `apply` and `loss` read those.
        """
        leaves = trees.named_leaves(variables["params"])
        whole: dict[str, Any] = {**adapter.replaced, **adapter.copies}

        def tensor(name: str) -> jax.Array:
            return jnp.asarray(whole[name] if name in whole else self.taken(leaves, name))

        for name, (tokens, rows) in adapter.rows.items():
            whole[name] = tensor(name).at[np.array(tokens)].set(rows)
        whole |= {name: tensor(name) + offset for name, offset in adapter.offsets.items()}
        beside = {n: x for n, x in adapter.updates.items() if self._fits_beside(n, x)}
        whole |= {n: _updated(tensor(n), x) for n, x in adapter.updates.items() if n not in beside}
        entries: dict[str, dict[Any, jax.Array]] = collections.defaultdict(dict)
        for name, array in whole.items():
            for piece, part in self._tensor(name).split(array):
                entries[piece.leaf][piece.entry] = part
        leaves |= {leaf: _with_entries(leaves[leaf], parts) for leaf, parts in entries.items()}
        factors = self._stacked_factors(beside)
        leaves |= _folded_in(leaves, factors) if merge else factors
        params = trees.nested({tuple(path.split("/")): leaf for path, leaf in leaves.items()})
        return {**variables, "params": params}

    def _fits_beside(self, name: str, update: LowRank) -> bool:
        is_plain = update.lengths is None and update.left.ndim == 2
        return is_plain and all(len(piece.entry) == 1 for piece in self._tensor(name).pieces)

    def _stacked_factors(self, updates: Mapping[str, LowRank]) -> dict[str, jax.Array]:
        """Filled up with zeros, for a layer that has no update or one of a lower rank."""
        rank = max((len(update.right) for update in updates.values()), default=0)
        entries: dict[tuple[str, int], dict[Any, jax.Array]] = collections.defaultdict(dict)
        for name, update in updates.items():
            tensor, spare = self.tensors[name], (0, rank - len(update.right))
            left = jnp.pad(update.left, ((0, 0), spare))
            right = jnp.pad(update.scale * update.right, (spare, (0, 0)))
            inner, outer = (right, left.T) if tensor.transposed else (left, right)
            for piece, part in tensor.split(inner, (rank,)):
                module, layers = piece.leaf.removesuffix("kernel"), piece.leaf_shape[0]
                entries[f"{module}left", layers][piece.entry] = part
                entries[f"{module}right", layers][piece.entry] = outer
        return {
            leaf: _with_entries(jnp.zeros((layers, *next(iter(parts.values())).shape)), parts)
            for (leaf, layers), parts in entries.items()
        }


def _with_entries(leaf: Any, entries: Mapping[tuple[int, ...], jax.Array]) -> jax.Array:
    if () in entries:
        return entries[()]
    places, values = tuple(np.array(list(entries)).T), jnp.stack(list(entries.values()))
    return jnp.asarray(leaf).at[places].set(values, unique_indices=True)


def _folded_in(leaves: Leaves, factors: Leaves) -> dict[str, jax.Array]:
    """All the layers at once, since a copy of each would together be a copy of the model."""

    def kernel(module: str) -> jax.Array:
        pair = factors[f"{module}left"], factors[f"{module}right"]
        update = jnp.einsum("l...r,lrd->l...d", *pair, precision="highest")
        return leaves[f"{module}kernel"] + update

    modules = (name.removesuffix("left") for name in factors if name.endswith("left"))
    return {f"{module}kernel": kernel(module) for module in modules}


def _updated(weight: jax.Array, update: LowRank) -> jax.Array:
    result = weight + jnp.matmul(update.left, update.scale * update.right, precision="highest")
    if update.lengths is None:
        return result
    # DoRA trains as if the norms were constants.
    norms = jnp.linalg.norm(jax.lax.stop_gradient(result), axis=0 if update.transposed else 1)
    return result * jnp.expand_dims(update.lengths / norms, 0 if update.transposed else 1)


def placing_of(model: Model, spec: StateDict) -> Placing:
    """Under the names of `spec`, which may be those of the running module or of its files."""
    if isinstance(model, PretrainedModel | PretrainedClassifier):
        tensors = {tensor.name: tensor for tensor in tensors_of(model.architecture)}
        joined = spec.parameters.keys() - tensors.keys()
        tensors |= {name: _experts(name, spec.parameters[name], tensors) for name in joined}
    else:
        # Each tensor is filled with its own number. One that is only renamed is not even copied.
        shapes = list({**spec.parameters, **spec.buffers}.items())
        numbered = {n: np.broadcast_to(np.float32(i), x) for i, (n, x) in enumerate(shapes)}
        leaves = trees.named_leaves(spec.assemble(numbered)["params"]).items()
        found = [(*shapes[int(x.flat[0])], leaf) for leaf, x in leaves if not any(x.strides)]
        tensors = {name: whole_tensor(name, leaf, shape) for name, shape, leaf in found}
    aliases = {alias: tensors[name] for alias, name in spec.aliases.items() if name in tensors}
    return Placing(aliases | tensors)


def _experts(name: str, shape: Shape, apart: Mapping[str, Tensor]) -> Tensor:
    """One that joins a layer's experts, as `gate_up_proj` and `down_proj` do."""
    module, _, matrices = name.removesuffix("_proj").rpartition(".")
    firsts = [apart[f"{module}.0.{matrix}_proj.weight"] for matrix in matrices.split("_")]
    pieces = [x._replace(entry=x.entry[:1]) for first in firsts for x in first.pieces]
    return Tensor(name, shape, pieces, shape[0], firsts[0].transposed)
