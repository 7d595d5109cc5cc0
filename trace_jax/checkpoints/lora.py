"""Reading one PEFT LoRA adapter: what it does to each tensor of a model's state dict.

No base model is read here, and nothing is multiplied out. `lora_merging` does both.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trace_jax.checkpoints import read
from trace_jax.checkpoints.lora_options import (
    MERGE_IT,
    WRAPPERS,
    Options,
    module_of,
    read_options,
    table_of,
)
from trace_jax.checkpoints.matching import torch_parts, widened
from trace_jax.errors import TraceError, require
from trace_jax.models.model import StateDict

Shapes = Mapping[str, tuple[int, ...]]
Factors = Mapping[str, np.ndarray]  # of one update, by what follows `lora_` in their names

_FACTOR = r"(?P<module>.+?)(?P<depth>(\.base_layer)*)\.lora_(?P<factor>.+?)(\.weight)?"
_FOR_IMAGES = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, the rows themselves


@dataclasses.dataclass(frozen=True)
class LowRank:
    """It adds `scale * left @ right` to a weight, in the shape in which that is stored."""

    left: np.ndarray  # [rows, rank], after an axis of experts if the weight has one
    right: np.ndarray  # [rank, columns], likewise
    scale: float
    transposed: bool = False  # a row is an input, so `left` is peft's A and `right` is its B
    lengths: np.ndarray | None = None  # DoRA then scales each output's weights to these


@dataclasses.dataclass(frozen=True)
class Adapter:
    """By the names of the model's tensors. Each side of a tied pair has its own name."""

    updates: Mapping[str, LowRank]
    offsets: Mapping[str, np.ndarray]  # added to biases
    # Saved whole in place of the base's, such as trained biases and resized embeddings.
    replaced: Mapping[str, np.ndarray]
    copies: Mapping[str, np.ndarray]  # `modules_to_save`, which what was tied to them ignores
    rows: Mapping[str, tuple[Sequence[int], np.ndarray]]  # tokens, and their trained rows


def own_names(spec: StateDict) -> dict[str, str]:
    """The name that we give to each spelling of a tensor.

    An alias is either another spelling of one module, as `lm_head` is of `embed_out`, or a second
    module that shares the tensor. An adapter may change only one of two such modules.
    """
    first: dict[tuple[str, str], str] = {}
    names = {}
    for name in (*spec.parameters, *spec.buffers, *spec.aliases):
        module = module_of(name)
        place = table_of(module) or re.sub(r"^\D*\.(?=\d)", "", module)
        names[name] = first.setdefault((spec.aliases.get(name, name), place), name)
    # It may have been trained without its head, or as the part of a larger model that reads text.
    bodies = ("", f"language_model.{spec.body}.", f"{spec.body}.language_model.")
    return {
        body + name.removeprefix(f"{spec.body}."): own
        for name, own in names.items()
        for body in (bodies if name.startswith(f"{spec.body}.") else ("language_model.",))
    } | names


def _dotted(saved: str) -> str:
    return ".".join(torch_parts(saved)).removeprefix("base_model.model.")


def is_spelled_as(folder: Path, spec: StateDict) -> bool:
    """Whether `spec` knows every module of the adapter in `folder`."""
    saved = (re.sub(WRAPPERS, "", _dotted(name)) for name in read.adapter_shapes(folder))
    modules = {module_of(re.sub(r"\.lora_.*", ".weight", name)) for name in saved}
    known = set(map(module_of, (*own_names(spec), *_joined_experts(spec.parameters))))
    return all(module in known or _is_unread(f"{module}.weight", spec) for module in modules)


def _is_unread(name: str, spec: StateDict) -> bool:
    """Whether the model does without this tensor, as one for text does without those for images."""
    if re.fullmatch(_FOR_IMAGES, name):
        return not any(re.fullmatch(_FOR_IMAGES, own) for own in spec.parameters)
    is_own = name in spec.parameters or name in spec.buffers
    return not is_own and bool(re.fullmatch(spec.ignored, name))


def saved_tensors(folder: Path) -> dict[str, np.ndarray]:
    saved = read.read_adapter_file(folder)
    return {_dotted(name): widened(x) if is_factor(name) else x for name, x in saved.items()}


def is_factor(saved: str) -> bool:
    return bool(re.fullmatch(_FACTOR, saved))


def _is_copy(saved: str, options: Options) -> bool:
    module = module_of(re.sub(WRAPPERS, "", saved))
    return options.trains_a_copy(module) and ".original_module." not in saved


def is_usually_trained(saved: str, options: Options) -> bool:
    """An embedding or a head is also saved where it was only resized, or lies under an update."""
    is_table = table_of(module_of(re.sub(WRAPPERS, "", saved)))
    return not is_table or is_factor(saved) or saved.endswith(_ROWS) or _is_copy(saved, options)


def owners(saved: Iterable[str], spec: StateDict) -> dict[str, str]:
    """The model's tensor that each saved one changes, or the first of those, in peft's order."""
    names, found = own_names(spec), {}
    order = {name: place for place, name in enumerate((*spec.parameters, *spec.aliases))}
    for name in saved:
        plain = re.sub(r"\.(lora_.*|trainable_tokens_delta)", ".weight", re.sub(WRAPPERS, "", name))
        inside = (own for x, own in names.items() if x.startswith(f"{module_of(plain)}."))
        if (own := names.get(plain) or next(inside, None)) in order:
            found[name] = own
    return {name: found[name] for name in sorted(found, key=lambda x: (order[found[x]], x))}


def read_adapter(folder: Path, spec: StateDict) -> Adapter:
    """Every tensor in its file is given a place, or refused."""
    options, saved = read_options(folder), saved_tensors(folder)
    try:
        require(
            saved and all(x.size for x in saved.values()),
            "its tensors are empty, as when DeepSpeed or FSDP left them apart. Save it again.",
        )
        return placed(saved, options, spec)
    except TraceError as error:
        raise TraceError(f"The adapter in {folder}: {error}") from None


class _Places:
    """A model's tensors, under every spelling of their names."""

    def __init__(self, spec: StateDict) -> None:
        self._names, sizes = own_names(spec), {**spec.parameters, **spec.buffers}
        self.shapes = {name: sizes[spec.aliases.get(x, x)] for name, x in self._names.items()}

    def of(self, name: str, shape: tuple[int, ...] | None = None) -> str:
        require(
            name in self.shapes,
            f"it changes {name}, which the model does not have. Give the model that it was trained "
            "in (--base), without peft's wrapping.",
        )
        require(
            shape in (None, self.shapes[name]),
            f"it is for a {name} of shape {list(shape or ())}, and the model's is "
            f"{list(self.shapes[name])}. Give the model that it was trained in (--base).",
        )
        return self._names[name]


def placed(saved: Mapping[str, np.ndarray], options: Options, spec: StateDict) -> Adapter:
    """It reads only shapes, so the tensors may be JAX's, in the middle of a training step."""
    places, updates, offsets, replaced, copies, rows = _Places(spec), {}, {}, {}, {}, {}
    # Each update of a module wraps the one before, which then has one more `base_layer`.
    factors: dict[str, dict[int, dict[str, np.ndarray]]] = collections.defaultdict(dict)
    for name, array in saved.items():
        plain = re.sub(WRAPPERS, "", name)
        if _is_unread(re.sub(r"\.lora_.*", ".weight", plain), spec):
            continue
        if match := re.fullmatch(_FACTOR, name):
            depth = match["depth"].count(".")
            factors[match["module"]].setdefault(depth, {})[match["factor"]] = array
        elif name.endswith(_ROWS):
            table = places.of(f"{name.removesuffix(_ROWS)}.weight")
            tokens = options.tokens(name.removesuffix(_ROWS))
            _check_rows(tokens, array, places.shapes[table])
            rows[table] = tokens, array
        elif _is_copy(name, options):
            copies[places.of(plain, array.shape)] = array
        else:
            replaced[places.of(plain, array.shape)] = array
    parameters = {**_joined_experts(spec.parameters), **spec.parameters}
    for module, by_depth in factors.items():
        nested = [by_depth[depth] for depth in sorted(by_depth, reverse=True)]
        for name, update in _of_any(module, nested, options, places, parameters):
            updates[places.of(name, (*update.left.shape[:-1], update.right.shape[-1]))] = update
        if options.lora_bias:
            require(
                f"{module}.bias" in places.shapes,
                f"lora_bias gives {module} a bias, and the model has none there. Wrap the PEFT "
                "model with trace_jax.from_torch, and save its state_dict.",
            )
            offset = options.scale(module) * nested[0]["B.bias"]
            offsets[places.of(f"{module}.bias", offset.shape)] = offset
    return Adapter(updates, offsets, replaced, copies, rows)


def _check_rows(tokens: Sequence[int], rows: np.ndarray, table: tuple[int, ...]) -> None:
    require(
        rows.shape == (len(tokens), *table[1:]) and all(0 <= x < table[0] for x in tokens),
        f"trainable_token_indices does not fit its {len(rows):,} saved rows and the model's "
        f"{table[0]:,} tokens. If tokens were added, save it with save_embedding_layers=True.",
    )


def _of_any(
    module: str, nested: Sequence[Factors], options: Options, places: _Places, parameters: Shapes
) -> Iterator[tuple[str, LowRank]]:
    if targets := options.target_parameters and _targeted(module, options, parameters):
        for name, update in _of_parameters(targets, nested, options, parameters):
            yield from [(name, update)] if name in places.shapes else _by_expert(name, update)
        return
    weight = places.of(f"{module}.weight")
    require(len(nested) == 1, f"it has {len(nested)} updates of {weight}. {MERGE_IT}")
    yield weight, _of_module(module, nested[0], options, places.shapes)


def _pair(target: str, factors: Factors, options: Options, experts: int = 1) -> list[np.ndarray]:
    """peft's A [experts * rank, inputs] and B [outputs, experts * rank]."""
    pair = ["embedding_A", "embedding_B"] if "embedding_A" in factors else ["A", "B"]
    further = {"magnitude_vector": options.use_dora, "B.bias": options.lora_bias}
    expected = {*pair, *filter(further.get, further)}
    require(
        factors.keys() == expected,
        f"{target} has lora_{', lora_'.join(sorted(factors))}, and its adapter_config.json calls "
        f"for lora_{', lora_'.join(sorted(expected))}. Restore both files from a copy.",
    )
    a, b = (factors[name] for name in pair)
    require(a.ndim == b.ndim == 2, f"{target} is not a linear layer or an embedding. {MERGE_IT}")
    require(
        a.shape[0] == b.shape[1] == experts * options.rank(target),
        f"{target} has rank {a.shape[0] // experts}, and r or rank_pattern says "
        f"{options.rank(target)}. Mend its adapter_config.json.",
    )
    return [a, b]


def _of_module(module: str, factors: Factors, options: Options, shapes: Shapes) -> LowRank:
    a, b = _pair(module, factors, options)
    lengths = factors.get("magnitude_vector")
    require(
        lengths is None or lengths.shape == b.shape[:1],
        f"the lora_magnitude_vector of {module} has not one entry for each output. {MERGE_IT}",
    )
    if "embedding_A" in factors or _is_conv1d(module, a.shape[1], options, shapes):
        return LowRank(a.T, b.T, options.scale(module), True, lengths)
    return LowRank(b, a, options.scale(module), False, lengths)


def _is_conv1d(module: str, inputs: int, options: Options, shapes: Shapes) -> bool:
    """Whether it stores [inputs, outputs], as GPT-2's layers do. Such a layer always has a bias.

    peft goes by each module's class, and saves as `fan_in_fan_out` only what was true of the last.
    So a square weight is taken to lie as its oblong neighbours do, whose biases show which way.
    """
    shape = shapes[f"{module}.weight"]
    if f"{module}.bias" not in shapes or shape[0] != shape[-1]:
        return f"{module}.bias" in shapes and shape[0] == inputs
    neighbours = {
        shapes[bias][0] == other[1]
        for name, other in shapes.items()
        if name.endswith(".weight") and module_of(module_of(name)) == module_of(module)
        if (bias := f"{module_of(name)}.bias") in shapes and len(set(other)) == len(other) == 2
    }
    return neighbours.pop() if len(neighbours) == 1 else options.fan_in_fan_out


# `target_parameters`, by which peft adapts a mixture's experts


def _targeted(module: str, options: Options, shapes: Shapes) -> list[str]:
    ends = tuple(f".{target}" for target in options.target_parameters)
    return [name for name in shapes if f".{name}".endswith(ends) and module_of(name) == module]


def _of_parameters(
    targets: Sequence[str], nested: Sequence[Factors], options: Options, shapes: Shapes
) -> Iterator[tuple[str, LowRank]]:
    """A module's targets are wrapped in its own order, so the first is innermost."""
    require(
        len(targets) == len(nested),
        f"target_parameters names {', '.join(targets)}, and {len(nested)} updates were saved for "
        "them. Restore both files from a copy.",
    )
    experts = {name: shapes[name][0] if len(shapes[name]) == 3 else 1 for name in targets}
    pairs = {n: _pair(n, x, options, experts[n]) for n, x in zip(targets, nested, strict=True)}
    # Which axis of an expert counts as its inputs depends on the family and on peft's version.
    ways = {a.shape[1] == shapes[n][-2] for n, (a, b) in pairs.items() if a.shape[1] != len(b)}
    for name, (a, b) in pairs.items():
        if len(shapes[name]) != 3:
            yield name, LowRank(b, a, options.scale(name))
            continue
        require(
            len(ways) == 1,
            f"target_parameters has {name}, and nothing shows which of its axes is the input. "
            f"{MERGE_IT}",
        )
        a = a.reshape(experts[name], -1, a.shape[1])
        b = b.reshape(len(b), -1, experts[name]).transpose(2, 0, 1)
        left, right = (a.swapaxes(1, 2), b.swapaxes(1, 2)) if True in ways else (b, a)
        yield name, LowRank(left, right, options.scale(name), True in ways)


def _joined_experts(parameters: Shapes) -> Shapes:
    """Transformers 5 saves each expert's matrices apart, and joins them in the running module."""
    joined = {}
    for name, shape in parameters.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.down_proj\.weight", name):
            count, (width, inner) = int(match[2]) + 1, shape
            joined[f"{match[1]}.gate_up_proj"] = count, 2 * inner, width
            joined[f"{match[1]}.down_proj"] = count, width, inner
    return joined


def _by_expert(name: str, update: LowRank) -> Iterator[tuple[str, LowRank]]:
    matrices = ("gate_proj", "up_proj") if name.endswith("gate_up_proj") else ("down_proj",)
    for expert, (joined, right) in enumerate(zip(update.left, update.right, strict=True)):
        for matrix, left in zip(matrices, np.split(joined, len(matrices)), strict=True):
            part = dataclasses.replace(update, left=left, right=right)
            yield f"{module_of(name)}.{expert}.{matrix}.weight", part
