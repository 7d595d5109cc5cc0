"""Dataclass fields that carry their own description and range, for flags and validation."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from trace_jax.errors import TraceError, require, unknown

T = TypeVar("T")
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # Adam's, where nothing says otherwise
JOINED = "+"  # between the names of a model's parts that are taken together


def setting(
    default: T,
    description: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: Iterable[str] = (),
) -> T:
    limits = {"least": least, "above": above, "below": below, "choices": tuple(choices)}
    return dataclasses.field(default=default, metadata={"description": description, **limits})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of frozen settings: checks each field against the range that `setting` gave it."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value, limits = field.name, getattr(self, field.name), field.metadata
            if limits.get("choices") and value not in limits["choices"]:
                raise unknown(name, value, limits["choices"])
            if isinstance(value, float):
                require(math.isfinite(value), f"{name} is {value}; give a finite number.")
            if (least := limits.get("least")) is not None:
                require(value >= least, f"{name} is {value}; it must be at least {least}.")
            if (above := limits.get("above")) is not None:
                require(value > above, f"{name} is {value}; it must be above {above}.")
            if (below := limits.get("below")) is not None:
                require(value < below, f"{name} is {value}; it must be below {below}.")


def identifying(settings: Any, always: Sequence[str]) -> dict[str, Any]:
    """The fields of a dataclass that key stored results: `always`, and others not at their default.

    A setting that is added later therefore changes no key until someone uses it.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    later = [n for n in sorted(defaults) if n not in always and getattr(settings, n) != defaults[n]]
    return {name: getattr(settings, name) for name in (*always, *later)}


def parse_like(default: Any, name: str, value: Any) -> Any:
    """Convert text from a command line to the type of the setting's default."""
    if not isinstance(value, str) or isinstance(default, str):
        return value
    if isinstance(default, bool):
        require(value.lower() in ("true", "false"), f"{name} is {value!r}; give true or false.")
        return value.lower() == "true"
    try:
        return type(default)(value)
    except ValueError:
        kind = "a whole number" if isinstance(default, int) else "a number"
        raise TraceError(f"{name} is {value!r}; give {kind}.") from None
