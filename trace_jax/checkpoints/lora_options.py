"""The options of a PEFT `adapter_config.json`: each is honoured, has no bearing, or is refused."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trace_jax.checkpoints.read import ADAPTER_CONFIG, adapter_shapes, read_json
from trace_jax.errors import DamagedCheckpoint, TraceError, require

MERGE_IT = "Merge each adapter into its base with peft's merge_and_unload, and save that."
# They chose the modules and biases to train, which the saved tensors show, or acted only during
# training, or are read only beside another option that is checked.
_NO_BEARING = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "inference_mode", "runtime_config", "peft_version"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
)
_REFUSED = {
    "alora_invocation_tokens": "switches the adapter on partway through a text, which no one set "
    "of weights can do. To measure it as if it were always on, remove that option.",
    "arrow_config": "routes each token among several adapters. Give one of those adapters.",
    "layer_replication": f"makes a model of other layers than its base. {MERGE_IT}",
}
# Any other way to start, such as PiSSA, OLoRA, CorDA or LoftQ, rewrites the base's weights.
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", *_HEADS)
# The two modules with a row for each token, as transformers' families name them.
_TABLES = {
    "embedding": r"embed_tokens|embed_in|wte|word_embeddings",
    "head": r"lm_head|embed_out|(lm_head|predictions)\.decoder",
}
# What peft puts into the name of a module's own tensor when it wraps the module.
WRAPPERS = r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)"


def table_of(module: str) -> str:
    """`embedding`, `head`, or nothing for any other module."""
    return next(
        (k for k, names in _TABLES.items() if re.fullmatch(rf"(.*\.)?({names})", module)), ""
    )


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


@dataclasses.dataclass(frozen=True)
class Options:
    """Those that are honoured, under peft's names and with its defaults."""

    base_model_name_or_path: str = ""
    revision: str = ""
    task_type: str | None = None
    auto_mapping: Mapping[str, str] = dataclasses.field(default_factory=dict)
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: Mapping[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = dataclasses.field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: Sequence[str] = ()
    ensure_weight_tying: bool = False
    trainable_token_indices: Sequence[int] | Mapping[str, Sequence[int]] = ()
    target_parameters: Sequence[str] = ()

    def rank(self, target: str) -> int:
        return int(_first_match(self.rank_pattern, target, self.r))

    def scale(self, target: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, target, self.lora_alpha), self.rank(target)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def scaling(self) -> str:
        """All that can change what the same tensors mean without changing their shapes."""
        return repr((float(self.lora_alpha), self.alpha_pattern, self.use_rslora))

    def trains_a_copy(self, module: str) -> bool:
        """Whether peft trained a copy of the module, which no other module then shares."""
        follows = self.ensure_weight_tying and table_of(module) == "head"
        return any(
            f"{saved}." in f"{module}." or (follows and table_of(saved))
            for saved in self.modules_to_save
        )

    def tokens(self, module: str) -> Sequence[int]:
        """Whose rows it trained. A tied head that is not named has those of the embedding."""
        given = self.trainable_token_indices
        if not isinstance(given, Mapping):
            return given
        own = [name for name in given if f".{module}".endswith(f".{name}")]
        names = own or [name for name in given if table_of(name) == "embedding"]
        return given[names[0]] if names else ()


def _first_match(patterns: Mapping[str, float], target: str, default: float) -> float:
    found = (x for pattern, x in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", target))
    return next(found, default)


def read_options(adapter: Path) -> Options:
    if not (adapter / ADAPTER_CONFIG).is_file():
        raise DamagedCheckpoint(f"Checkpoint {adapter} cannot be read: it has no {ADAPTER_CONFIG}")
    given = {k: v for k, v in read_json(adapter / ADAPTER_CONFIG).items() if v is not None}
    honoured = {field.name for field in dataclasses.fields(Options)}
    for name, value in {"peft_type": given.get("peft_type"), **given}.items():
        if (name not in honoured or name == "task_type") and (fault := _fault(name, value)):
            raise TraceError(f"{adapter / ADAPTER_CONFIG}: {name} = {value!r:.60} {fault}")
    options = Options(**{name: given[name] for name in honoured & given.keys()})
    ranks = (options.r, *options.rank_pattern.values())
    alphas = (options.lora_alpha, *options.alpha_pattern.values())
    require(
        all(isinstance(x, int) and x > 0 for x in ranks)
        and all(isinstance(x, int | float) for x in alphas),
        f"{adapter / ADAPTER_CONFIG}: each r must be a positive integer, and each lora_alpha a "
        "number. Restore it from a copy.",
    )
    return options


def _fault(name: str, value: Any) -> str:
    """Why an option is refused, and the remedy. Nothing if it is not."""
    if name == "peft_type":
        return "" if value == "LORA" else f"is not read; only LORA is. {MERGE_IT}"
    if name == "init_lora_weights" and str(value).lower() not in _KEEP_THE_BASE:
        return (
            "may have rewritten the base's weights, and the adapter does not hold those. Save it "
            f"as plain LoRA, with path_initial_model_for_weight_conversion. Or: {MERGE_IT}"
        )
    is_known = name in (*_NO_BEARING, "init_lora_weights") or (
        name == "task_type" and value in _TASKS
    )
    if is_known or not value:
        return ""
    return _REFUSED.get(name, f"is not implemented. {MERGE_IT}")


def adapted_config(config: Mapping[str, Any], adapter: Path) -> dict[str, Any]:
    """The base's `config.json`, made to describe the model that the adapter was trained in."""
    options, changes = read_options(adapter), dict[str, Any]()
    for saved, shape in adapter_shapes(adapter).items():
        name, is_lora, _ = re.sub(WRAPPERS, "", saved).partition(".lora_")
        module = name if is_lora else module_of(name)
        if table_of(module) and name.endswith(".weight"):
            changes["vocab_size"] = shape[0]
        if table_of(module) and (is_lora or options.trains_a_copy(module)):
            changes["tie_word_embeddings"] = False
        is_classifier = re.fullmatch(r".*\.(score|classifier(\.out_proj)?)", module) and not is_lora
        if is_classifier and shape[0] != len(config.get("id2label", ())):
            labels = {str(index): f"LABEL_{index}" for index in range(shape[0])}
            changes |= {"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}}
    tokens = options.trainable_token_indices
    if isinstance(tokens, Mapping) and "head" in map(table_of, tokens):
        changes["tie_word_embeddings"] = False
    return with_changes(config, changes) | _architectures(config, options)


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changed = {**config, **changes}
    if isinstance(text := config.get("text_config"), Mapping):  # of a model that also sees images
        changed["text_config"] = {**text, **changes}
    return changed


def _architectures(config: Mapping[str, Any], options: Options) -> dict[str, list[str]]:
    """A classifier's base is usually a language model, whose config names another head."""
    own = (config.get("architectures") or [""])[0]
    family = re.sub(r"(For[A-Z].*|(LMHead)?Model)$", "", own)
    if options.task_type in _HEADS:
        return {"architectures": [family + _HEADS[options.task_type]]}
    if options.task_type == "CAUSAL_LM" and own.endswith((*_HEADS.values(), "ForMaskedLM")):
        return {"architectures": [f"{family}ForCausalLM"]}
    trained = options.auto_mapping.get("base_model_class")
    return {"architectures": [trained]} if trained else {}
