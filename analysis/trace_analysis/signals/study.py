"""What signals measure on: examples in batches, and hidden states as points [N, D].

Both are the same at every checkpoint.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_data import Split, Task
from trace_data.skill_tasks import answers_of, skills_named
from trace_jax import Batch, Model, devices, trees
from trace_jax.batches.layout import Layout, Plan, make_layout
from trace_jax.batches.sampling import fixed_batches, fold_batches
from trace_jax.errors import TraceError, require, unknown
from trace_jax.models.model import Variables, is_built_in, is_packed
from trace_jax.settings import Settings, setting

CHUNK_TOKENS = 1024
POINT_KINDS = ("auto", "sentence", "token", "scored", "flat")
_MANTISSA_BITS = 24


class Unavailable(TraceError):
    """This task or model lacks what the signal needs. Replay skips it and states the reason."""


class Sample(NamedTuple):
    """Examples as a stack of M batches, and the way back from their arrays to the split's."""

    split: Split
    layout: Layout
    plan: Plan
    batches: Batch

    @property
    def cells(self) -> np.ndarray:
        """[M, n]: the cell of the split behind each hidden state, or -1."""
        return self.plan.cells.reshape(len(self.plan.cells), -1)

    @property
    def examples(self) -> np.ndarray:
        """[M, n]: which of the sampled examples each hidden state belongs to, or -1."""
        return self.plan.segments.reshape(self.cells.shape)

    def outputs_by_example(self) -> tuple[np.ndarray, np.ndarray]:
        """[examples, K]: each one's scored outputs, as flat indices and as cells; or -1."""
        cells = self.layout.output_cells(self.plan)
        owners = self.layout.output_cells(self.plan._replace(cells=self.plan.segments))
        outputs = np.flatnonzero(self.batches.weights.reshape(-1) > 0)
        outputs = outputs[np.lexsort((cells[outputs], owners[outputs]))]
        _, counts = np.unique(owners[outputs], return_counts=True)
        grid = np.full((len(counts), counts.max()), -1)
        grid[np.arange(counts.max()) < counts[:, None]] = outputs
        return grid, np.where(grid >= 0, cells[grid], -1)


def at_cells(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Per-cell integer `values` of a split at `cells`, and -1 where the cell is -1."""
    return np.where(cells >= 0, values.reshape(-1)[cells], -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """What a signal's `prepare` receives, to choose its examples from.

    Attributes:
        model: the model that is measured.
        task: its data.
        like: the shapes of its variables.
        anchors: for each step that the signal's `anchors` asked for, a function that loads it.
        rounding: variables to how far a Hessian-vector product in float32 is from float64's, as a
            share of its length. It gives None where that is not checked.
        data: the signal's own `data`.

    Examples:
        >>> import trace_analysis
        >>> def prepare(study: trace_analysis.Study, settings):
        ...     return study.batch("train", 100), study.task.classes
    """

    model: Model
    task: Task
    like: Variables
    anchors: Mapping[int, Callable[[], Variables]] = dataclasses.field(default_factory=dict)
    rounding: Callable[[Variables], float | None] = lambda variables: None
    data: Any = None

    def batch(self, split: str | Split, examples: int) -> Batch:
        """The first `examples` of one fixed shuffle of a split, as one batch.

        Args:
            split: `train`, `val`, a skill's name for its right answers, or a `Split` of your own.
            examples: how many; all of them if the split has fewer.

        Examples:
            >>> import numpy as np, trace_analysis, trace_data, trace_jax
            >>> split = trace_data.Split(np.ones((64, 3)), np.zeros(64, int))
            >>> task = trace_data.Task({"train": split, "val": split})
            >>> study = trace_analysis.Study(trace_jax.from_function(np.dot), task, {})
            >>> study.batch("val", 10).inputs.shape
            (10, 3)
        """
        return trees.take(sample_of(self, split, examples, None).batches, 0)

    def batches(self, split: str | Split, examples: int, *, tokens: int = CHUNK_TOKENS) -> Batch:
        """The examples of `batch` as a stack of small batches, for `jax.lax.map` to go through.

        Args:
            split: `train`, `val`, a skill's name for its right answers, or a `Split` of your own.
            examples: how many in all. The last batch is padded with rows of weight 0.
            tokens: about how many positions one batch holds. Fewer take less memory.

        Examples:
            >>> import numpy as np, trace_analysis, trace_data, trace_jax
            >>> split = trace_data.Split(np.ones((64, 3)), np.zeros(64, int))
            >>> task = trace_data.Task({"train": split, "val": split})
            >>> study = trace_analysis.Study(trace_jax.from_function(np.dot), task, {})
            >>> study.batches("val", 40, tokens=10).inputs.shape
            (4, 10, 3)
        """
        return sample_of(self, split, examples, tokens).batches

    def points(self, split: str | Split, examples: int, *, kind: str = "auto") -> "Points":
        """Where to read hidden states, for a signal that `needs_states`. At most 2,500 are kept.

        Args:
            split: `train`, `val`, a skill's name for its right answers, or a `Split` of your own.
            examples: how many to read. One that repeats another is left out.
            kind: a point is a `sentence` (the mean of its real tokens), a `token`, a `scored`
                token, or a sentence laid `flat`.

        Examples:
            >>> import trace_analysis
            >>> def prepare(study: trace_analysis.Study, settings):
            ...     return study.points("val", 500, kind="token"), None
        """
        return choose_points(self, PointSettings(examples, points=kind), split)[0]


def _split(study: Study, split: str | Split) -> Split:
    if isinstance(split, Split):
        return split
    require(
        isinstance(split, str),
        "A Study draws examples from a split's name, such as 'val', or a trace_data.Split, and was "
        f"given {type(split).__name__}. Wrap your own arrays as Split(inputs, targets).",
    )
    if split in study.task.splits:
        return study.task.splits[split]
    if skills := skills_named(study.task, split):
        return answers_of(skills)[0]
    raise unknown("split", split, [*study.task.splits, *(s.name for s in study.task.skills)])


def _chosen(study: Study, split: str | Split, examples: int) -> tuple[Layout, np.ndarray]:
    require(examples >= 1, f"examples is {examples}; ask for at least 1.")
    layout = make_layout(_split(study, split), packed=is_packed(study.model))
    chosen = np.random.default_rng(0).permutation(len(layout))[:examples]
    if layout.packed and not is_built_in(study.model):  # padding is dear in a large model
        layout = dataclasses.replace(layout, row_length=int(layout.units.length[chosen].max()))
    return layout, chosen


def sample_of(
    study: Study, split: str | Split, examples: int, tokens: int | None = CHUNK_TOKENS
) -> Sample:
    """With the way back to the split's cells. `tokens` None makes one batch, however large."""
    layout, chosen = _chosen(study, split, examples)
    batches, plan = fixed_batches(layout, chosen, tokens)
    return Sample(_split(study, split), layout, plan, batches)


def folds_of(
    study: Study, split: str | Split, examples: int, tokens: int, folds: int
) -> tuple[Batch, np.ndarray]:
    """The examples of `sample_of` in disjoint folds [F, M, ...], and the cell of each weight."""
    return fold_batches(*_chosen(study, split, examples), folds, tokens)


def bounded_batch(study: Study, split: str, examples: int) -> Batch:
    """With fewer examples where sequences are so long that attention would outgrow memory."""
    return trees.take(study.batches(split, examples, tokens=2**30), 0)


def batch_of_scored(study: Study, examples: int) -> Batch:
    """As `bounded_batch`, of training examples that have some weight."""
    weights = study.task.splits["train"].weights
    layout, order = _chosen(study, "train", weights.size)
    scored = (weights.reshape(len(weights), -1).max(1) > 0)[
        layout.units.origin[order] // layout.width
    ]
    return trees.take(fixed_batches(layout, order[scored][:examples], 2**30)[0], 0)


@dataclasses.dataclass(frozen=True)
class PointSettings(Settings):
    examples: int = setting(2500, "Validation examples to read.", least=1)
    max_points: int = setting(2500, "Points to keep.", least=4)
    points: str = setting(
        "auto",
        "A point is a 'sentence' (mean of its real tokens), a 'token', a 'scored' token, or a "
        "sentence laid 'flat' with zeros for padding. 'auto' is scored for Alchemy, else sentence.",
        choices=POINT_KINDS,
    )


class Points(NamedTuple):
    """Hidden state j of batch m is added to part `owners[m, j]`. `parts` parts make a point."""

    batches: Batch
    owners: np.ndarray  # [M, n]; one past the last part for a state that is not used
    scale: np.ndarray  # [N * parts], one over the number of states in each part
    parts: int = 1
    masks: np.ndarray | None = None  # [M, n, T], where a state is a whole padded example


States = OrderedDict[str, jax.Array]  # each layer's points [N, D]


def hidden_names(study: Study) -> list[str]:
    batch = study.batch("val", 1)
    hidden = jax.eval_shape(
        lambda v, x: OrderedDict(study.model.apply(v, x, None)[1]), study.like, batch.inputs
    )
    if not hidden:
        raise Unavailable("the model names no hidden states; give its adapter hidden=[...]")
    return list(hidden)


def _points(sample: Sample, owners: np.ndarray, count: int, parts: int = 1) -> Points:
    owners = np.where((owners >= 0) & (owners < count * parts), owners, count * parts)
    sizes = np.bincount(owners.reshape(-1), minlength=count * parts + 1)[:-1]
    needed = (owners < count * parts).any(1)
    scale = 1 / np.maximum(sizes, 1).astype(np.float32)
    masks = None if sample.split.mask is None else sample.split.mask[sample.cells[needed]]
    batches = trees.take(sample.batches, needed)
    return Points(batches, owners[needed].astype(np.int32), scale, parts, masks)


def in_sample_order(sample: Sample, wanted: np.ndarray) -> np.ndarray:
    """Flat indices of the `wanted` [M, n] real tokens, by example and then by position."""
    places = np.flatnonzero(wanted & (sample.cells >= 0))
    return places[np.lexsort((sample.cells.flat[places], sample.examples.flat[places]))]


def token_points(sample: Sample, places: np.ndarray) -> Points:
    owners = np.full(sample.cells.shape, -1)
    owners.flat[places] = np.arange(len(places))
    return _points(sample, owners, len(places))


def _prefix_ids(sample: Sample) -> np.ndarray:
    """[M, n]: equal for tokens that end equal prefixes of their examples."""
    table, ids = sample.layout.table, np.full(sample.cells.shape, -1)
    seen: dict[tuple[int, bytes], int] = {}
    trunk = before = branch = -1
    places = in_sample_order(sample, sample.cells >= 0)
    cells = sample.cells.flat[places]
    inputs = np.hstack([x.view(np.uint8) for x in sample.layout.inputs_at(cells).values()])
    for place, cell, token in zip(places, cells, inputs, strict=True):
        if table.positions[cell] == 0:
            before = -1
        elif table.branches[cell] != branch:
            before = trunk
        before = ids.flat[place] = seen.setdefault((before, token.tobytes()), len(seen))
        branch = table.branches[cell]
        trunk = before if branch == 0 else trunk
    return ids


def _first_distinct(ids: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """Where the first `most` distinct ids stand, and how many repeats were passed on the way."""
    first = np.sort(np.unique(ids, return_index=True)[1])
    read = int(first[most]) if len(first) > most else len(ids)
    return first[:most], read - len(first[:most])


def choose_points(
    study: Study, settings: PointSettings, split: str | Split = "val"
) -> tuple[Points, str, int]:
    """The points, their kind, and how many were left out because their input repeats another's.

    Equal inputs give states that differ only by rounding, which would pass for very near
    neighbours.
    """
    hidden_names(study)
    sample, kind = sample_of(study, split, settings.examples), settings.points
    if kind == "auto":
        kind = "scored" if sample.split.branches.max() > 0 else "sentence"
    prefixes = _prefix_ids(sample)
    if kind in ("token", "scored"):
        scored = sample.layout.table.weights[sample.cells] > 0
        places = in_sample_order(sample, scored | (kind == "token"))
        first, repeats = _first_distinct(prefixes.flat[places], settings.max_points)
        return token_points(sample, places[first]), kind, repeats
    places = in_sample_order(sample, sample.cells >= 0)
    ends = places[np.diff(sample.examples.flat[places], append=-1) != 0]
    first, repeats = _first_distinct(prefixes.flat[ends], settings.max_points)
    number = np.full(sample.examples.max() + 2, -1)
    number[sample.examples.flat[ends[first]]] = np.arange(len(first))
    owners, parts = number[sample.examples], 1
    if kind == "flat":
        offsets = np.zeros(owners.shape, int)
        examples = sample.examples.flat[places]
        offsets.flat[places] = np.arange(len(places)) - np.searchsorted(examples, examples)
        parts = int(offsets.max()) + 1
        owners = np.where(owners >= 0, owners * parts + offsets, -1)
    return _points(sample, owners, len(first), parts), kind, repeats


def _summable(x: jax.Array, largest: jax.Array, terms: Any) -> jax.Array:
    """`x` rounded just enough that a sum of `terms` values of up to `largest` is exact.

    Its order then cannot matter. Without positions, the same words in another order would differ
    only by rounding, and pass for very near neighbours.
    """
    carry = jnp.frexp(jnp.float32(terms) - 1)[1]
    exponent = (jnp.frexp(largest)[1] + carry - _MANTISSA_BITS).clip(-126, 127)
    unit = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)  # 2 ** exponent
    return jnp.round(x / unit) * unit


def _by_token(state: jax.Array, tokens: int, mask: jax.Array | None) -> jax.Array:
    """[tokens, D]. Axes between the tokens and the features are averaged, less any padding."""
    if jnp.iscomplexobj(state):
        state = jnp.concatenate([state.real, state.imag], axis=-1)
    x = state.reshape(tokens, -1, state.shape[-1]).astype(jnp.float32)
    if x.shape[1] == 1:
        return x[:, 0]
    terms: Any = x.shape[1]
    if mask is not None and state.shape[:2] == mask.shape:
        real = jnp.repeat(mask, x.shape[1] // mask.shape[1], axis=1)[..., None]
        x, terms = jnp.where(real, x, 0), jnp.maximum(real.sum(1, keepdims=True), 1)
    total = _summable(x, jnp.abs(x).max(1, keepdims=True), terms).sum(1, keepdims=True)
    return (total / terms)[:, 0]


def hidden_points(model: Model, variables: Variables, points: Points) -> States:
    sizes = jnp.round(1 / jnp.append(points.scale, 1))

    def states(batch: Batch, mask: Any) -> OrderedDict[str, jax.Array]:
        hidden = model.apply(variables, batch.inputs, None)[1]
        return OrderedDict(
            (name, _by_token(x, batch.real.size, mask)) for name, x in hidden.items()
        )

    def add(sums: Any, chunk: tuple[Batch, Any, Any]) -> tuple[Any, None]:
        batch, mask, owners = chunk

        def added(total: jax.Array, x: jax.Array) -> jax.Array:
            largest = jax.ops.segment_max(jnp.abs(x), owners, len(sizes))[owners]
            return total.at[owners].add(_summable(x, largest, sizes[owners, None]), mode="drop")

        return jax.tree.map(added, sums, states(batch, mask)), None

    shapes = jax.eval_shape(states, *trees.take((points.batches, points.masks), 0))
    zeros = jax.tree.map(lambda x: jnp.zeros((len(points.scale), x.shape[1]), x.dtype), shapes)
    sums, _ = jax.lax.scan(add, zeros, (points.batches, points.masks, points.owners))
    count = len(points.scale) // points.parts
    return jax.tree.map(lambda total: (total * points.scale[:, None]).reshape(count, -1), sums)


def map_layers(function: Callable[[Any], Any], layers: Mapping[Any, Any]) -> dict[Any, Any]:
    """`function` of each entry, under one `vmap` for all the entries of a shape."""
    groups: dict[str, list[Any]] = {}
    for name, value in layers.items():
        groups.setdefault(str(jax.tree.map(jnp.shape, value)), []).append(name)
    results: dict[Any, Any] = {}
    for names in groups.values():
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *(layers[name] for name in names))
        mapped = jax.vmap(function)(stacked)
        results |= {name: trees.take(mapped, index) for index, name in enumerate(names)}
    return {name: results[name] for name in layers}


def repeatable_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what a signal prepares, which must be the same in every replay of a folder."""
    options = devices.quick_to_compile() | dict(devices.current_hardware().repeatable)
    return jax.jit(function, compiler_options=options)


def states_of(study: Study, points: Points) -> Callable[[Variables], States]:
    """`hidden_points` compiled, for the anchors that a signal reads while it prepares."""
    compiled = repeatable_jit(
        lambda v, p: hidden_points(study.model, v, p._replace(parts=points.parts))
    )
    return lambda variables: compiled(variables, points)
