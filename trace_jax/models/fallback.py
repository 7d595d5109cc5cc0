"""A Hugging Face model that is not built in: transformers' own module, run by `from_torch`.

The module is built from the config alone, and checkpoints are read as any other model's are. Only
classes of transformers itself are used, so no code of a model's repository is run.
"""

import dataclasses
import functools
import inspect
import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.checkpoints.torch import import_torch
from trace_jax.errors import TraceError, first_line, require
from trace_jax.models.model import PyTorchModel, StateDict, Variables
from trace_jax.models.profile import (
    CLASSES,
    MASKED,
    NEXT_TOKEN,
    Profile,
    about_config,
    class_names,
    introduction,
    require_same,
    saved_class,
    stated_objective,
    token_arrays,
)
from trace_jax.models.pytorch_names import BUFFERS, old_spellings
from trace_jax.models.torch_adapter import as_tensor, check_against, unchecked

_AUTO_CLASSES = {
    NEXT_TOKEN: "AutoModelForCausalLM",
    MASKED: "AutoModelForMaskedLM",
    CLASSES: "AutoModelForSequenceClassification",
}
_REFUSED = {
    "auto_map": "names code of its own, which is never run. If transformers' own class computes "
    "the same, give --ignore_options=auto_map",
    "quantization_config": "says that its weights are quantised. Save them in full precision",
    "transformers_weights": "names another file of weights. Save the model again without it",
}
# These may name a kernel that transformers would fetch from the hub, and run.
_IMPLEMENTATIONS = r"_.*|.*_implementation"
# Options that change no logit, and so may differ between checkpoints.
_UNREAD = (
    r"_.*|.*(_token_id|dropout|pdrop|layerdrop|loss_coef|dtype).*|architectures|use_cache"
    r"|transformers_version|initializer_range|id2label|label2id|problem_type|output_.*"
)
_NO_LIMIT = 8192  # the context of a model that states none
_EXAMPLE_LENGTH = 6
_UNMOVED = 1e-4  # of the logits' size, by padding


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A config as transformers reads it."""

    config: Any
    objective: str
    classes: tuple[str, ...]
    reason: str  # why it is not built in
    ignored: Collection[str]

    def module(self) -> Any:
        """With random weights, which leave PyTorch's own random state as it was."""
        torch, transformers = _libraries(self.reason)
        auto = getattr(transformers, _AUTO_CLASSES[self.objective])
        # The usual experts loop over those that were chosen, which cannot be traced.
        options = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                module = auto.from_config(
                    self.config, trust_remote_code=False, dtype=torch.float32, **options
                )
        except Exception as error:  # each class raises what it likes
            raise TraceError(
                f"transformers cannot build {self.config.model_type} as an {auto.__name__} "
                f"({first_line(error)}). Wrap your own module with trace_jax.from_torch."
            ) from error
        return module.eval()

    @functools.cached_property
    def profile(self) -> Profile:
        text = self.config.get_text_config()
        limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        context = next((limit for limit in limits if limit and limit > 0), _NO_LIMIT)
        with import_torch("from_pretrained").device("meta"):
            module = self.module()
        for name, table in module.named_modules():  # RoBERTa's kin count from the padding token
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
                context -= table.padding_idx + 1
        description = (
            f"{introduction(self.config.model_type, self.objective, self.classes)}; since "
            f"{self.reason}, it is run by transformers' own code, so its attention heads cannot be "
            "measured and it cannot be trained or forked here."
        )
        return Profile(self.objective, context, description, self.classes)


def _libraries(reason: str) -> tuple[Any, Any]:
    purpose = f"This model is not built in, since {reason}. Running it from PyTorch"
    torch = import_torch(purpose, "torchax", "transformers")
    import transformers

    return torch, transformers


def fallback_of(given: Mapping[str, Any], ignored: Collection[str], reason: str) -> Fallback:
    for name, fault in _REFUSED.items():
        require(not given.get(name) or name in ignored, f"its {name} {fault}.")
    objective, family = stated_objective(given), given.get("model_type")
    _, transformers = _libraries(reason)
    require(
        isinstance(family, str) and family in transformers.CONFIG_MAPPING,
        f"its model_type is {family!r}, which neither trace-jax nor transformers "
        f"{transformers.__version__} has. Upgrade transformers, or wrap the PyTorch model with "
        "trace_jax.from_torch and give that as --model.",
    )
    options = {name: x for name, x in _plain(given).items() if name not in _REFUSED}
    try:
        config = transformers.CONFIG_MAPPING[family].from_dict(options)
    except Exception as error:  # each class raises what it likes
        raise TraceError(f"transformers cannot read it ({first_line(error)}). Mend it.") from error
    require(
        not config.is_encoder_decoder,
        f"{saved_class(given) or family} has both an encoder and a decoder, which is not read. "
        "Wrap it with trace_jax.from_torch, and give that as --model with a --task of your own.",
    )
    if objective is None:
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        objective = MASKED if is_masked else NEXT_TOKEN
    for part in (config, config.get_text_config()):
        part.use_cache = False
    config.output_hidden_states, config.output_attentions, config.return_dict = True, False, True
    classes = class_names(given) if objective == CLASSES else ()
    return Fallback(config, objective, classes, reason, ignored)


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if not re.fullmatch(_IMPLEMENTATIONS, name)
    }


def fallback_model(fallback: Fallback, padding_in_doubt: bool = False) -> PyTorchModel:
    """Its weights are random. Its outputs and a gradient have been held against PyTorch's.

    With `padding_in_doubt`, the pad token's embedding has a gradient like any other.
    """
    profile, module = fallback.profile, fallback.module()
    embedding = module.get_input_embeddings()
    if padding_in_doubt:
        embedding.padding_idx = None
    for part in module.modules():
        # It branches on the positions, and changes nothing until they pass the context.
        if getattr(part, "rope_type", None) == "dynamic":
            part.rope_type = "default"
    arguments = functools.partial(_arguments, fallback, _marked_padding(module, fallback), module)
    length = min(_EXAMPLE_LENGTH, profile.context)
    ids = np.random.default_rng(0).choice(len(embedding.weight), (2, length))
    real = np.arange(length) < np.array([[length], [length // 2]])
    padded = arguments({"input_ids": ids, "attention_mask": real})
    inner = unchecked(module, causal=profile.objective == NEXT_TOKEN or None)
    try:
        _check_padding(_run(module, arguments(ids[1:, real[1]])), _run(module, padded))
        names = _state_names(
            _run(module, arguments(np.array([[0, 2], [1, 2]]) + len(embedding.weight) // 2))
        )
        check_against(module, inner, padded)
    except TraceError as error:
        raise TraceError(
            f"This model is not built in, since {fallback.reason}, and transformers' own "
            f"{type(module).__name__} cannot stand in. {error}"
        ) from error

    def apply(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        outputs, _ = inner.apply(variables, arguments(inputs), key)
        return outputs["logits"], OrderedDict(zip(names, outputs["hidden_states"], strict=True))

    state_dict = _as_saved(inner.state_dict, module, fallback)
    return dataclasses.replace(inner, apply=apply, state_dict=state_dict, profile=profile)


def _marked_padding(module: Any, fallback: Fallback) -> int | None:
    """The id to pad with. A decoder's classifier reads the last token that is not that one."""
    text = module.config.get_text_config()
    if fallback.objective == CLASSES and getattr(text, "pad_token_id", None) is None:
        # It was trained on one text at a time, and read the very last token, whichever that was.
        module.config.pad_token_id = text.pad_token_id = -1
        module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(min=0))
    return text.pad_token_id if fallback.objective == CLASSES else None


def _arguments(fallback: Fallback, padding: int | None, module: Any, inputs: Any) -> dict[str, Any]:
    ids, mask, types = token_arrays(inputs)
    real = jnp.ones(ids.shape, bool) if mask is None else jnp.asarray(mask) > 0
    require(
        ids.shape[1] <= fallback.profile.context,
        f"Sequences have up to {ids.shape[1]:,} tokens, and the model is for "
        f"{fallback.profile.context:,}. Shorten them (--window).",
    )
    arguments = {"input_ids": ids if padding is None else jnp.where(real, ids, padding)}
    arguments["attention_mask"] = real.astype(jnp.int32)
    takes = inspect.signature(module.forward).parameters
    # Some decoders take them too, and would add the embedding of the token with that id.
    if types is not None and getattr(fallback.config, "type_vocab_size", 0) > 1:
        arguments["token_type_ids"] = types
    # Padding on the left must not count. RoBERTa's kin see to that themselves.
    is_plain = fallback.objective == NEXT_TOKEN and not hasattr(fallback.config, "type_vocab_size")
    if is_plain and "position_ids" in takes and mask is not None:
        arguments["position_ids"] = (real.cumsum(1) - 1).clip(0)
    return arguments


def _run(module: Any, arguments: Mapping[str, Any]) -> Any:
    """In PyTorch."""
    try:
        with import_torch("from_pretrained").no_grad():
            return module(**{name: as_tensor(np.asarray(x)) for name, x in arguments.items()})
    except Exception as error:  # each class raises what it likes
        raise TraceError(
            f"It fails on token ids alone ({type(error).__name__}: {first_line(error)}). Wrap it "
            "with trace_jax.from_torch, and give that as --model."
        ) from error


def _state_names(outputs: Any) -> list[str]:
    """From the outputs for two texts that differ only in their first token.

    Most models give their embedding first. Some, such as Mamba, begin with their first layer, and
    end with their last both before and after the final norm.
    """
    first, *others = outputs.hidden_states
    layers = [f"layer_{depth}" for depth in range(len(others))]
    is_embedding = np.allclose(first[0, -1], first[1, -1], rtol=1e-6, atol=0)
    return ["embedding", *layers] if is_embedding else [*layers, "final_norm"]


def _check_padding(alone: Any, padded: Any) -> None:
    """Of the outputs for one text, and for a batch whose last text is that one with padding."""
    wanted, found = alone.logits[-1], padded.logits[-1]
    require(
        (found[: len(wanted)] - wanted).abs().max() <= _UNMOVED * wanted.abs().max(),
        "Padding after a text changes its logits, so they would depend on the other examples. Wrap "
        "it with trace_jax.from_torch, and pad as in its training.",
    )


def _as_saved(own: StateDict, module: Any, fallback: Fallback) -> StateDict:
    """It passes over what transformers does when it loads a file, such as an unused pooler."""
    unread = [f".*(?:{x}).*" for x in module._keys_to_ignore_on_load_unexpected or ()]
    unread += [re.escape(name) for name, _ in module.named_buffers()]
    unread += [BUFFERS, r".*\.pooler\.dense\..*|cls\.seq_relationship\..*"]

    def lenient(spec: StateDict) -> StateDict:
        return dataclasses.replace(
            spec,
            aliases={**spec.aliases, **old_spellings(spec.parameters)},
            body=module.base_model_prefix,
            ignored="|".join(unread),
            check_config=functools.partial(_check_same, fallback, _options(fallback)),
            exported=spec.exported and lenient(spec.exported),
        )

    return lenient(own)


def _options(fallback: Fallback) -> dict[str, Any]:
    """Those that its class knows, and that may bear on the logits."""
    text = fallback.config.get_text_config()
    given = text.to_dict()
    known = [field.name for field in dataclasses.fields(text) if field.name in given]
    options = {name: given[name] for name in known if not re.fullmatch(_UNREAD, name)}
    return options | {"model_type": text.model_type, "objective": fallback.objective}


def _check_same(fallback: Fallback, own: Mapping[str, Any], config: Any, where: str) -> None:
    with about_config(where):
        other = _options(fallback_of(config, fallback.ignored, fallback.reason))
    require_same(own, other, where)
