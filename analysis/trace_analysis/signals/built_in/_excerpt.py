"""The one example of a scene on which `heads` keeps every head's attention, for the report."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.study import Sample
from trace_data.targets import token_inputs, token_text
from trace_jax.estimators.attention import Link, Rows

_MOST_SHARES = 150_000  # over all heads, at one checkpoint
_FEWEST_POSITIONS, _MOST_POSITIONS = 16, 64


class Excerpt(NamedTuple):
    """P positions of one row, among M chunks of R rows."""

    row: np.ndarray  # [M, R], True for one
    positions: np.ndarray  # [P]
    names: tuple[str, ...]  # each position's place in its example, and its token


def _kept(branches: np.ndarray, asked: np.ndarray, most: int) -> np.ndarray:
    """The places to keep of an example: its start, and else where something is asked of it."""
    places = np.flatnonzero(branches <= branches[branches > 0].min(initial=branches.max()))
    if len(places) <= most:
        return places
    if asked.any():
        return np.union1d(places[: most // 2 + 1], np.flatnonzero(asked)[: most // 2 - 1])
    return (
        np.union1d(places[: most // 2], places[-most // 2 :]) if branches.any() else places[:most]
    )


def _tokens(sample: Sample, chunk: int, row: int, width: int) -> np.ndarray | None:
    """At each position of a row. None if the model's positions are not those of its input."""
    tokens, cells = token_inputs(sample.split), sample.plan.cells[chunk, row]
    if tokens is None:
        return None
    if sample.layout.per_position:
        return tokens.reshape(-1, *tokens.shape[2:])[cells]
    return tokens[cells[0]] if tokens.shape[1] == width else None


def excerpt_of(
    sample: Sample, rows: Rows, heads: int, token_names: Sequence[str], repeat: Link | None
) -> Excerpt:
    """Of the longest example. With a `repeat`, both copies of its block are kept in view."""
    is_longest = rows.examples == np.bincount(rows.examples[rows.examples >= 0]).argmax()
    chunk, row, _ = np.argwhere(is_longest)[0]
    positions = np.flatnonzero(is_longest[chunk, row])
    asked = repeat.wants[chunk, row, positions] >= 0 if repeat else np.zeros(len(positions), bool)
    most = int(np.clip(math.isqrt(_MOST_SHARES // heads), _FEWEST_POSITIONS, _MOST_POSITIONS))
    places = _kept(rows.branches[chunk, row, positions], asked, most)
    tokens = _tokens(sample, chunk, row, rows.examples.shape[-1])
    names = tuple(
        str(place) + ("" if tokens is None else f": {token_text(token_names, tokens[position])}")
        for place, position in zip(places, positions[places], strict=True)
    )
    is_row = np.zeros(rows.examples.shape[:2], bool)
    is_row[chunk, row] = True
    return Excerpt(is_row, positions[places], names)


def cropped(shares: jax.Array, row: Any, positions: Any) -> jax.Array:
    """[H, P, P] of a chunk's `shares` [R, H, L, L], or zeros if `row` [R] picks none."""
    own = shares[jnp.argmax(row)][:, positions][:, :, positions]
    return jnp.where(jnp.any(row), own, 0)
