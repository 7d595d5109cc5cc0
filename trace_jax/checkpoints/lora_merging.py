"""A base model's tensors, and the model's variables with a LoRA adapter merged into them."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from trace_jax.checkpoints.lora import Adapter, LowRank, own_names
from trace_jax.checkpoints.lora_options import MERGE_IT, module_of, table_of, with_changes
from trace_jax.checkpoints.matching import find_tensors, require_tensors, widened
from trace_jax.errors import TraceError, require
from trace_jax.models.model import StateDict, Variables
from trace_jax.trees import Tree

_BLOCK = 1024  # rows that are worked out at a time


@dataclasses.dataclass(frozen=True)
class Base:
    """In the precision in which it was saved. It may lack what adapters bring, as a classifier."""

    spec: StateDict
    tensors: Mapping[str, np.ndarray]
    tied: Collection[str] = ()  # the embedding and the head, if they are one here and two in `spec`

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {**self.spec.parameters, **self.spec.buffers}

    @functools.cached_property
    def vocabulary(self) -> int | None:
        tables = (x for name, x in self.tensors.items() if table_of(module_of(name)))
        return next(map(len, tables), None)

    def described(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Its `config.json`, with the tokens of the model that was trained, and untied like it."""
        changes: dict[str, Any] = {"tie_word_embeddings": False} if self.tied else {}
        if tables := [x for name, x in self.shapes.items() if table_of(module_of(name))]:
            changes["vocab_size"] = tables[0][0]
        return with_changes(config, changes)

    def rounded(self, dtype: str) -> "Base":
        weights = self.tensors.keys() & self.spec.parameters.keys()
        narrow = {name: self.tensors[name].astype(dtype, copy=False) for name in weights}
        return dataclasses.replace(self, tensors={**self.tensors, **narrow})

    def is_resized(self, name: str) -> bool:
        """Whether the model has more or fewer tokens' rows of this tensor."""
        own, wanted = self.tensors[name].shape, self.shapes[name]
        return own != wanted and own == (self.vocabulary, *wanted[1:])

    def lacking(self) -> list[str]:
        """The tensors that were drawn afresh for the training."""
        return [
            name
            for name, shape in self.shapes.items()
            if name not in self.tensors
            or not (self.tensors[name].shape == shape or self.is_resized(name))
        ]


def base_in(
    tree: Tree, spec: StateDict, may_be_tied: bool, is_usable: Callable[[StateDict], bool]
) -> Base:
    """Under the names of its own file if those are usable, and else under the running module's."""
    spec = dataclasses.replace(
        _with_body(spec), exported=spec.exported and _with_body(spec.exported)
    )
    if (found := find_tensors(tree, spec, exported=True)) is None:
        raise TraceError("it holds none of the model's weights. Give the right one with --base.")
    written, tensors, others = found
    # Another task's head is passed over, as in transformers, but not further layers or biases.
    modules = {module_of(name) for name in own_names(written)}
    layers = {layer_of(module) for module in modules}
    extra = [x for x in others if module_of(x) in modules or layer_of(x) not in {"", *layers}]
    integers = {name: x for name, x in tensors.items() if x.dtype.kind in "iu"}
    require_tensors(written, integers, extra, whole=False)
    tables = [n for n in written.parameters if table_of(module_of(n)) and n.endswith(".weight")]
    held = [tensors[name] for name in tables if name in tensors]
    is_tied = may_be_tied and len(tables) == 2 and held and np.array_equal(held[0], held[-1])
    tensors |= dict.fromkeys(tables, held[0]) if is_tied else {}
    if written is not spec and not is_usable(written):
        absent = {n: np.full(x, np.nan) for n, x in written.parameters.items() if n not in tensors}
        renamed = spec.take_apart(written.assemble(tensors | absent))
        written, tensors = spec, {n: x for n, x in renamed.items() if n not in absent}
        tables = [n for n in spec.parameters if table_of(module_of(n)) and n.endswith(".weight")]
    return Base(written, tensors, tables if is_tied else ())


def _with_body(spec: StateDict) -> StateDict:
    """A base may have been saved without its head, and so without the first part of its names."""
    firsts = collections.Counter(name.partition(".")[0] for name in spec.parameters)
    return dataclasses.replace(spec, body=spec.body or firsts.most_common(1)[0][0])


def layer_of(name: str) -> str:
    """`model.layers.3` of `model.layers.3.mlp`, and nothing outside the numbered layers."""
    return match[1] if (match := re.match(r"(\D*\.\d+)(\.|$)", name)) else ""


def merged(base: Base, adapter: Adapter) -> Variables:
    """Each tensor is worked out as it is put into its place, so no third model is ever held."""
    spec, users = base.spec, _users(base)
    unmerged = {
        name: x
        for user in users.values()
        for name in user
        if (x := _unmerged(base, adapter, name, user)) is not None
    }
    require(
        not (absent := [name for name in users if name not in unmerged]),
        f"neither holds {', '.join(absent[:3])}. If that is the right base (--base), these were "
        "drawn at random for the training and not saved, which modules_to_save would have done.",
    )
    require_tensors(spec, {name: unmerged[name] for name in users}, ())

    def tensor(name: str) -> np.ndarray:
        sharing = [*users[name], *(base.tied if name in base.tied else ())]
        own, *others = (
            _changed(unmerged.get(n, unmerged[name]), adapter, n, sharing) for n in users[name]
        )
        require(
            all(np.allclose(own, other, 1e-6, 1e-7, equal_nan=True) for other in others),
            f"the adapter makes {' and '.join(users[name])} differ, and in the model they are one "
            "tensor. Give a model in which they are two, as with tie_word_embeddings=False.",
        )
        return own

    return spec.assemble(_Lazy(users, tensor))


def at_start(base: Base, replaced: Mapping[str, np.ndarray]) -> Variables:
    """The base itself. Added tokens have the rows that they began with, if `replaced` kept those.

    Otherwise they have the mean row, about which transformers draws them.
    """
    users = _users(base)

    def tensor(name: str) -> np.ndarray:
        own, count = base.tensors[name], base.shapes[name][:1]
        if not base.is_resized(name) or count[0] < len(own):
            return own[: count[0]] if count else own
        kept = _replacement(base, replaced, name, users[name])
        if kept is None:
            kept = np.broadcast_to(widened(own).mean(0, np.float64), base.shapes[name])
        return np.concatenate([own, kept[len(own) :]], dtype=widened(own[:0]).dtype)

    return base.spec.assemble(_Lazy(users, tensor))


def _users(base: Base) -> dict[str, list[str]]:
    """For each tensor, its name in each module that uses it."""
    users = {name: [name] for name in base.shapes}
    for name in sorted(set(own_names(base.spec).values()) - users.keys()):
        users[base.spec.aliases[name]].append(name)
    return users


def _replacement(
    base: Base, replaced: Mapping[str, np.ndarray], name: str, users: Collection[str]
) -> np.ndarray | None:
    """What takes the place of the base's tensor does so on both sides of a tied pair."""
    sharing = (name, *users, *(base.tied if name in base.tied else ()))
    return next((replaced[n] for n in sharing if n in replaced), None)


def _unmerged(base: Base, adapter: Adapter, name: str, users: list[str]) -> np.ndarray | None:
    saved = adapter.copies.get(name, _replacement(base, adapter.replaced, name, users))
    if saved is not None:
        return saved
    own = base.tensors.get(first := users[0])
    return own[: base.shapes[first][0]] if own is not None and base.is_resized(first) else own


def _changed(tensor: np.ndarray, adapter: Adapter, name: str, sharing: list[str]) -> np.ndarray:
    # Of all that peft does to an embedding, it passes only these rows on to a tied head.
    sources = [name, *(other for other in sharing if table_of(module_of(other)) == "embedding")]
    if rows := next((adapter.rows[n] for n in sources if n in adapter.rows), None):
        require(
            name not in adapter.updates and name not in adapter.copies,
            f"trainable_token_indices and another option both change {name}. {MERGE_IT}",
        )
        tensor = np.array(widened(tensor))
        tensor[list(rows[0])] = rows[1]
    if name in adapter.offsets:
        return widened(tensor) + adapter.offsets[name]
    return updated(tensor, adapter.updates[name]) if name in adapter.updates else tensor


def updated(weight: np.ndarray, update: LowRank) -> np.ndarray:
    """Sums are taken in float64, so that a checkpoint's digest does not depend on their order."""
    result = np.empty(weight.shape, widened(weight[:0]).dtype)
    right = update.scale * update.right.astype(np.float64)
    for start in range(0, weight.shape[-2], _BLOCK):
        block = np.s_[..., start : start + _BLOCK, :]
        result[block] = widened(weight[block]) + update.left[block] @ right
    if update.lengths is not None:
        by_output = result.T if update.transposed else result
        norms = np.sqrt(np.einsum("oi,oi->o", by_output, by_output, dtype=np.float64))
        by_output *= (update.lengths / norms)[:, None]
    return result


class _Lazy(Mapping[str, np.ndarray]):
    def __init__(self, names: Collection[str], tensor: Callable[[str], np.ndarray]) -> None:
        self._names, self._tensor = names, tensor

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
