"""A model with some of its sites held at fixed values, as in Singh et al. (2024, arXiv:2404.07129).

Each site has a code for each of its heads, or one for a feed-forward block: 0 leaves it free, and
any other is the place of a pattern in `PATTERNS`, from 1. Codes are data, so one compiled program
serves every clamp. Shapes: R rows of L positions.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.errors import require, unknown
from trace_jax.estimators.attention import block_names, head_names
from trace_jax.models.model import Model, Variables
from trace_jax.settings import JOINED
from trace_jax.tracing.masks import masks_in
from trace_jax.tracing.sites import Site, site, sites_in, visiting

Held = Sequence[tuple[str, str]]  # parts, each with its pattern
ZERO = "zero"
_HEAD_AXIS = {"attention": 1, "heads": 2}


def _previous_token(sees_RLL: jax.Array) -> jax.Array:
    """The latest earlier key that a query may see. A sequence's first token attends to itself."""
    index = jnp.arange(sees_RLL.shape[-1])
    latest = jnp.where(sees_RLL & (index < index[:, None]), index, -1).max(-1)
    return index == jnp.where(latest < 0, index, latest)[..., None]


def _uniform(sees_RLL: jax.Array) -> jax.Array:
    return sees_RLL / sees_RLL.sum(-1, keepdims=True).clip(1)


_OF_ATTENTION = {"previous_token": _previous_token, "uniform": _uniform}
PATTERNS = (*_OF_ATTENTION, ZERO)


def parsed(text: str) -> Held:
    """Of text such as `L0H0:previous_token+feed_forward_1:zero`."""
    held = []
    for piece in text.split(JOINED):
        require(
            re.fullmatch(r"\w+:\w+", piece),
            f"The clamp {text!r} is not understood. Give PART:PATTERN, such as "
            f"L0H0:previous_token, or several with {JOINED} between them.",
        )
        part, pattern = piece.split(":")
        if pattern not in PATTERNS:
            raise unknown("pattern", pattern, PATTERNS)
        held.append((part, pattern))
    return held


def _check_shapes(sites: Sequence[Site]) -> None:
    require(sites, "The model marks no sites, so nothing can be clamped. See trace_jax.site.")
    remedy = "Give each site the axes that trace_jax.site states."
    for kind, shape, _ in sites:
        fits = len(shape) == 4 and (kind == "heads" or shape[2] == shape[3])
        require(fits or kind not in _HEAD_AXIS, f"A site of {kind!r} is {list(shape)}. {remedy}")
    seen, written = (head_names(sites, kind) for kind in _HEAD_AXIS)
    require(
        seen == written or not (seen and written),
        f"The 'attention' and 'heads' sites differ in their layers or heads. {remedy}",
    )


def _slots(sites: Sequence[Site]) -> list[np.ndarray]:
    """For each site, [heads or 1, 2]: the names of each head and of its block."""
    slots, kinds = [], [one.kind for one in sites]
    for index, (one, block) in enumerate(zip(sites, block_names(sites), strict=True)):
        if one.kind not in _HEAD_AXIS:
            slots.append(np.array([[block, block]]))
            continue
        layer, heads = kinds[:index].count(one.kind), range(one.shape[_HEAD_AXIS[one.kind]])
        slots.append(np.array([[f"L{layer}H{head}", f"attention_{layer}"] for head in heads]))
    return slots


def codes_for(held: Held, sites: Sequence[Site]) -> list[np.ndarray]:
    """For each site, [heads or 1]."""
    _check_shapes(sites)
    slots = _slots(sites)
    codes = [np.zeros(len(names), np.int32) for names in slots]
    for part, pattern in held:
        if not (places := [index for index, names in enumerate(slots) if part in names]):
            raise unknown("head or block", part, np.unique(np.concatenate(slots)).tolist())
        require(
            pattern == ZERO or not part.startswith("feed_forward"),
            f"{part} has no attention to hold at {pattern}. Give {part}:{ZERO}.",
        )
        places = [
            i for i in places if sites[i].used and (pattern == ZERO or sites[i].kind == "attention")
        ]
        require(
            places,
            f"{part} cannot be held at {pattern}: the model does not mark that value, or drops "
            "what trace_jax.site returns. Go on with that value.",
        )
        own, chosen = codes[places[-1]], (slots[places[-1]] == part).any(1)
        require(not own[chosen].any(), f"Some of {part} is clamped twice. Give each head once.")
        own[chosen] = 1 + PATTERNS.index(pattern)
    return codes


def _hold(kind: str, value: jax.Array, given: tuple[Any, Any]) -> tuple[jax.Array, None]:
    codes, sees_RLL = given
    if kind in _HEAD_AXIS:
        codes = codes.reshape(-1, *[1] * (value.ndim - 1 - _HEAD_AXIS[kind]))
    for code, pattern in enumerate(_OF_ATTENTION.values() if kind == "attention" else (), 1):
        value = jnp.where(codes == code, pattern(sees_RLL)[:, None].astype(value.dtype), value)
    # It is marked again, so that signals see what the model goes on with.
    return site(jnp.where(codes == 1 + PATTERNS.index(ZERO), 0, value), kind), None


def clamped(model: Model, codes_of: Callable[[Sequence[Site]], Sequence[Any]]) -> Model:
    """With the same variables. No gradient passes through a value that is held."""

    def holding(function: Callable[..., Any]) -> Callable[..., Any]:
        def held(variables: Variables, *data: Any) -> Any:
            run = functools.partial(function, variables, *data)
            codes = codes_of(sites_in(run))
            masks = masks_in(lambda: function(jax.lax.stop_gradient(variables), *data), len(codes))
            return visiting(run, _hold, list(zip(codes, masks, strict=True)), rematerialise=True)[0]

        return held

    functions = {name: getattr(model, name, None) for name in ("apply", "learner", "scorer")}
    changes: dict[str, Any] = {name: holding(own) for name, own in functions.items() if own}
    return dataclasses.replace(model, **changes)
