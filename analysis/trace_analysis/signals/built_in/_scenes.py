"""The scenes that `heads` reads: validation examples, and repeats of random tokens.

A scene is a set of rows with the links between their positions. Its excerpt is the one example on
which every head's attention is kept, for the report.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.study import Sample, Study, Unavailable, at_cells, sample_of
from trace_data import Split, Task
from trace_data.descriptions import token_text
from trace_data.task import token_inputs
from trace_jax import Batch, TraceError, trees
from trace_jax.errors import require
from trace_jax.estimators.attention import Link, Rows, head_names
from trace_jax.models.model import is_packed
from trace_jax.tracing.sites import Site, sites_in

INDUCTION, PREVIOUS = "induction", "previous_token"
_LONGEST_BLOCK, _SHORTEST_BLOCK = 50, 3
_SHAPES = {
    "attention": "[examples, heads, positions, positions]",
    "heads": "[examples, positions, heads, features]",
    "feed_forward": "[examples, positions, features]",
}
_MOST_SHARES = 150_000  # over all heads, at one checkpoint
_FEWEST_POSITIONS, _MOST_POSITIONS = 16, 64


class Excerpt(NamedTuple):
    """P positions of one row, among M chunks of R rows."""

    row: np.ndarray  # [M, R], True for one
    positions: np.ndarray  # [P]
    names: tuple[str, ...]  # each position's place in its example, and its token


class Scene(NamedTuple):
    """Each array has a first axis of M chunks."""

    batches: Batch
    rows: Rows
    links: dict[str, Link]
    outputs: np.ndarray  # [examples, K], as from `Sample.outputs_by_example`
    examples: int
    excerpt: Excerpt


def _grid_of(site: Site) -> tuple[int, ...] | None:
    """Its rows and positions, if it has the axes of its kind and they tell."""
    if len(site.shape) != 4 or (site.kind == "attention" and site.shape[2] != site.shape[3]):
        return None
    return site.shape[:3:2] if site.kind == "attention" else site.shape[:2]


def _check(sites: Sequence[Site], grid: tuple[int, ...]) -> None:
    for site in sites:
        fits = _grid_of(site) == grid
        if site.kind == "feed_forward":
            fits = site.shape[:-1] in (grid, (math.prod(grid),))
        if not fits:
            raise Unavailable(
                f"a site of kind {site.kind!r} has shape {list(site.shape)} for {grid[0]} examples "
                f"of {grid[1]} positions; mark it as {_SHAPES[site.kind]}"
            )
        if site.kind != "attention" and not site.used:
            raise Unavailable(
                f"the model drops what `site(x, {site.kind!r})` returns, so nothing could be "
                "ablated there; go on with that value"
            )
    seen, written = (head_names(sites, kind) for kind in ("attention", "heads"))
    if seen and written and seen != written:
        raise Unavailable("the 'attention' and 'heads' sites differ in their layers or heads")


def _rows_of(sample: Sample, sites: Sequence[Site]) -> Rows:
    """With one prediction for each example, only the sites say how many positions there are."""
    cells, examples, mask = sample.plan.cells, sample.plan.segments, sample.split.mask
    if sample.layout.per_position:
        return Rows(examples, sample.layout.table.branches[cells])
    grids = [grid for site in sites if (grid := _grid_of(site))] or [sites[0].shape]
    real = np.ones(grids[0][1], bool) if mask is None else mask[cells[..., 0]]
    examples = np.where(real, examples, -1)
    return Rows(examples, 0 * examples)


def _sites_on(study: Study, sample: Sample) -> list[Site]:
    inputs = trees.take(sample.batches, 0).inputs
    try:
        sites = sites_in(lambda variables: study.model.apply(variables, inputs, None), study.like)
    except TraceError as error:
        raise Unavailable(str(error).rstrip(".")) from None
    if not sites:
        raise Unavailable("the model marks no attention heads; see trace_jax.site")
    _check(sites, _rows_of(sample, sites).examples.shape[1:])
    return sites


def checked_sites(study: Study, sample: Sample) -> list[Site]:
    """One size may equal another by chance and let a wrong order of axes pass, so two are tried."""
    if not is_packed(study.model):
        _sites_on(study, sample_of(study, "val", 1))
    return _sites_on(study, sample)


def scene_of(
    study: Study, sample: Sample, sites: Sequence[Site], links: Mapping[str, Any], previous: bool
) -> Scene:
    rows, cells = _rows_of(sample, sites), sample.plan.cells
    placed = {
        name: Link(at_cells(wants, cells), offers.reshape(-1, offers.shape[-1])[cells])
        for name, (wants, offers) in links.items()
    }
    if previous:
        counted = np.cumsum(rows.examples >= 0, axis=-1) - 1
        positions = sample.layout.table.positions[cells] if sample.layout.per_position else counted
        placed[PREVIOUS] = Link(positions - 1, positions[..., None])
    outputs, _ = sample.outputs_by_example()
    heads = max(1, len(head_names(sites, "attention")))
    excerpt = _excerpt_of(sample, rows, heads, study.task.token_names, placed.get(INDUCTION))
    return Scene(sample.batches, rows, placed, outputs, int(rows.examples.max()) + 1, excerpt)


def _repeating_split(task: Task, count: int, any_token: bool, trimmed: bool) -> Split | None:
    """The commonest first token, and then a block of distinct tokens over and over.

    Blocks differ in length, or a head that looks a fixed way back would pass for an induction head.
    """
    split = task.splits["val"]
    if (tokens := token_inputs(split)) is None:
        return None
    real = split.branches >= 0 if split.weights.ndim == 2 else split.mask
    real = np.ones(tokens.shape[:2], bool) if real is None else real
    vocabulary = np.arange(task.vocabulary or tokens.max() + 1)
    known = vocabulary if any_token else np.unique(tokens[real], axis=0)
    require(known.ndim == tokens.ndim - 1, "A token here is several ids. Leave out any_token.")
    firsts, uses = np.unique(
        tokens[np.arange(len(real)), real.argmax(1)], axis=0, return_counts=True
    )
    start = firsts[uses.argmax()]
    pool = known[(known != start).reshape(len(known), -1).any(1)].astype(np.int32)
    read = real & (split.branches <= 1).reshape(len(real), -1)  # a trunk and one branch
    if (longest := min(_LONGEST_BLOCK, (read.sum(1).max() - 1) // 2, len(pool))) < _SHORTEST_BLOCK:
        return None
    rng, width = np.random.default_rng(0), 2 * longest + 1 if trimmed else tokens.shape[1]
    periods = rng.integers(-(-3 * longest // 4), longest, (count, 1), endpoint=True)
    blocks = np.stack([rng.choice(len(pool), longest, replace=False) for _ in range(count)])
    places = np.arange(-1, width - 1) % periods
    ids = pool[np.take_along_axis(blocks, places, 1)]
    ids[:, 0] = start
    index = np.arange(width)
    in_second_copy = (index > periods) & (index <= 2 * periods)
    # A later copy's follower is the query's own neighbour, which a model may be able to see.
    follows_first = (index > 1) & (index <= periods + 1)
    link = np.where(in_second_copy, places, -1), np.where(follows_first, np.roll(places, 1, 1), -1)
    inputs: Any = ids
    if isinstance(split.inputs, dict):
        mask = {name: np.ones_like(ids, x.dtype) for name, x in split.inputs.items()}
        inputs = mask | {"input_ids": ids}
    return Split(inputs, np.zeros((count, width), np.int32), links={INDUCTION: link})


def repeats_of(study: Study, sites: Sequence[Site], count: int, any_token: bool) -> Scene | None:
    """None if the model reads no token ids, or too few for a repeat."""
    split = _repeating_split(study.task, count, any_token, trimmed=is_packed(study.model))
    if split is None or not head_names(sites, "attention"):
        return None
    lengths = {site.shape[-1] for site in sites if site.kind == "attention"}
    if not is_packed(study.model) and lengths != {split.weights.shape[1]}:
        return None  # it adds positions of its own, such as a class token
    repeating = dataclasses.replace(study, task=Task({"train": split, "val": split}))
    return scene_of(study, sample_of(repeating, "val", count), sites, split.links, previous=False)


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


def _excerpt_of(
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
