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
from trace_jax.models.decoder import ACTIVATIONS, Decoder

FAMILIES = tuple(x.name for x in pkgutil.iter_modules(__path__) if not x.name.startswith("_"))
# In every family, these change the model unless they are empty.
_ONLY_OFF = ("add_cross_attention", "per_layer_config", "pruned_heads")
# With these, the weights or the code are not those that PyTorch would be given either.
_NO_FALLBACK = ("auto_map", "quantization_config", "transformers_weights")
_REQUIRED = object()


class NotBuiltIn(TraceError):
    """A family or an option that our decoder lacks, in a config that may well be sound."""

    @property
    def cause(self) -> str:
        return str(self)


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
        cause = f"{name} = {value!r:.60} is not implemented."
        require(
            name not in _NO_FALLBACK,
            f"{cause} Wrap the PyTorch model with trace_jax.from_torch, and give that as --model. "
            f"If it has no bearing on the logits, give --ignore_options={name}.",
        )
        raise NotBuiltIn(cause)

    def with_defaults(self, **defaults: Any) -> "Config":
        """For the options that are missing. One that is null stays so, as in transformers."""
        return Config({**defaults, **self.given}, self.ignored)

    def changed(self, **options: Any) -> "Config":
        return Config({**self.given, **options}, self.ignored)

    def limit(self, name: str) -> float | None:
        """A positive number, or None if it is missing or null."""
        if self.given.get(name) is None:
            return None
        value = self.take(name, float)
        require(value > 0, f"{name} is {value!r}, where it needs a positive number. Mend it.")
        return value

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

    def refuse_what_no_family_has(self, published_code: Collection[str] = ()) -> None:
        """`auto_map` names a model's own code. Only what transformers has taken in may be there."""
        for role, code in self.take("auto_map", dict, {}).items():
            if role != "AutoTokenizer" and str(code).rpartition("--")[2] not in published_code:
                self.only("auto_map", False)
        for name in ("quantization_config", "transformers_weights", *_ONLY_OFF):
            self.only(name, False)
        self.only("is_causal", True)


def architecture_of(given: Mapping[str, Any], ignored: Collection[str], where: str) -> Decoder:
    """What a `config.json` describes. `where` it was found is for messages."""
    family, config = given.get("model_type"), Config(given, ignored)
    try:
        require_built_in(
            family in FAMILIES,
            f"its model_type is {family!r}, and only {', '.join(FAMILIES)} are built in.",
        )
        module = importlib.import_module(f"{__name__}.{family}")
        config.refuse_what_no_family_has(getattr(module, "PUBLISHED_CODE", ()))
        return module.read(config)
    except TraceError as error:
        raise type(error)(f"The config.json of {where}: {error}") from None
