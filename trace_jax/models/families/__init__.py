"""The Hugging Face families that `from_pretrained` reads, and the reading of a `config.json`.

A family is the module here that is named as its `model_type`. Its `read(config)` gives a `Decoder`.
That takes the options which it implements, and refuses any other that transformers reads to make
the logits. A key that transformers does not read changes nothing, there or here.
"""

import dataclasses
import importlib
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from trace_jax.errors import TraceError, require
from trace_jax.models.decoder import ACTIVATIONS, Decoder, Rotary

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))
_USE_TORCH = "Wrap the PyTorch model with trace_jax.from_torch, and give that as --model."
# In every family, these change the model unless they are empty.
_ONLY_OFF = (
    "add_cross_attention",
    "auto_map",  # the model's own code
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "transformers_weights",
)
_REQUIRED = object()


class NotBuiltIn(TraceError):
    """A family or an option that our decoder lacks, in a config that may well be sound."""

    def __init__(self, cause: str, remedy: str = _USE_TORCH) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def require_built_in(condition: object, cause: str) -> None:
    if not condition:
        raise NotBuiltIn(cause)


@dataclasses.dataclass(frozen=True)
class Config:
    given: Mapping[str, Any]
    ignored: Collection[str] = ()  # options that the user knows to have no bearing on the logits

    def take(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The default stands for an option that is missing or null."""
        value = default if self.given.get(name) is None else self.given[name]
        require(value is not _REQUIRED, f"it lacks {name}. Restore it from a copy.")
        fits = isinstance(value, int | float if kind is float else kind)
        wanted = "positive int" if kind is int else kind.__name__
        require(
            fits and not (kind is int and value < 1),
            f"{name} is {value!r}, where it needs a {wanted}. Mend it.",
        )
        return kind(value)

    def only(self, name: str, implemented: Any) -> None:
        """Refuse any other value of this option."""
        value = self.given.get(name)
        if value is None or name in self.ignored or (value or None) == (implemented or None):
            return
        raise NotBuiltIn(
            f"{name} = {value!r:.60} is not implemented.",
            f"{_USE_TORCH} If it has no bearing on the logits, give --ignore_options={name}.",
        )

    def with_defaults(self, **defaults: Any) -> "Config":
        """For the options that are missing. One that is null stays so, as in transformers."""
        return Config({**defaults, **self.given}, self.ignored)

    def activation(self, name: str, default: str) -> str:
        found = self.take(name, str, default)
        require_built_in(found in ACTIVATIONS, f"the activation {found!r} is not implemented.")
        return found

    def common(self) -> dict[str, Any]:
        """The fields of a `Decoder` that every family reads from the same options."""
        return {
            "family": self.take("model_type", str),
            "vocabulary": self.take("vocab_size", int),
            "layers": self.take("num_hidden_layers", int),
            "width": self.take("hidden_size", int),
            "context": self.take("max_position_embeddings", int, 2048),
            "tied": self.take("tie_word_embeddings", bool, False),
            "initial_deviation": self.take("initializer_range", float, 0.02),
        }

    def rotary(self, head_width: int, base: float, share: float | None = None) -> Rotary:
        """Version 5 of transformers gathers in `rope_parameters` what version 4 wrote apart.

        `base` and `share` are those of version 4. `share` is the part of a head that turns, in a
        family that lets it vary.
        """
        gathered = self.take("rope_parameters", dict, {})
        rope = Config(self.take("rope_scaling", dict, {}) or gathered, self.ignored)
        base = rope.take("rope_theta", float, base)
        part = 1.0 if share is None else rope.take("partial_rotary_factor", float, share)
        require(0 <= part <= 1, f"its rotary part is {part} of a head. Give 0 to 1.")
        # Some versions write these again under names that others do not read, so they must agree.
        self.only("rope_theta", base)
        for holder in (self, rope):
            holder.only("partial_rotary_factor", part)
        width = int(head_width * part)
        require_built_in(width % 2 == 0, f"its rotary part has the odd width {width}.")
        kind = rope.take("rope_type", str, rope.take("type", str, "default"))
        require_built_in(
            kind in ("default", "linear", "llama3"),
            f"rope_type = {kind!r} is not implemented.",
        )
        for name, value in rope.given.items():
            require_built_in(
                not isinstance(value, dict | list) or f"rope_parameters.{name}" in self.ignored,
                f"rope_parameters.{name} makes positions differ by layer or by axis, which is not "
                "implemented.",
            )
        if kind != "llama3":
            return Rotary(base, width, rope.take("factor", float) if kind == "linear" else 1.0)
        context = rope.take("original_max_position_embeddings", int)
        self.only("original_max_position_embeddings", context)
        blend = tuple(rope.take(f"{end}_freq_factor", float) / context for end in ("low", "high"))
        return Rotary(base, width, rope.take("factor", float), blend)


def architecture_of(given: Mapping[str, Any], ignored: Collection[str], where: str) -> Decoder:
    """What a `config.json` describes. `where` it was found is for messages."""
    family, config = given.get("model_type"), Config(given, ignored)
    try:
        require_built_in(
            family in FAMILIES,
            f"its model_type is {family!r}, and only {', '.join(FAMILIES)} are built in.",
        )
        decoder = importlib.import_module(f"{__name__}.{family}").read(config)
        config.only("is_causal", True)
        for name in _ONLY_OFF:
            config.only(name, False)
    except NotBuiltIn as error:
        raise NotBuiltIn(f"The config.json of {where}: {error.cause}", error.remedy) from None
    except TraceError as error:
        raise TraceError(f"The config.json of {where}: {error}") from None
    return decoder
