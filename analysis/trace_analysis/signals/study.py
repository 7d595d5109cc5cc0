"""The rows that signals measure: the same ones at every checkpoint."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from trace_data import Split, Task
from trace_data.storage import task_digest
from trace_jax import Batch, Model, trees
from trace_jax.batches.packing import Layout, Plan, fixed_batches, make_layout
from trace_jax.errors import require, unknown
from trace_jax.models.model import Variables, is_packed
from trace_jax.models.preflight import preflight

CHUNK_TOKENS = 1024
_PREFLIGHT_EXAMPLES = 4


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
    """What a signal's `prepare` receives: the `model`, the `task`, and batches of its examples.

    `like` has the shapes of the variables. `anchors` maps the steps that the signal asked for to
    functions that load them.
    """

    model: Model
    task: Task
    like: Variables
    anchors: Mapping[int, Callable[[], Variables]] = dataclasses.field(default_factory=dict)

    def batch(self, split: str, examples: int) -> Batch:
        """The first `examples` of one fixed shuffle of a split, as one batch."""
        return trees.take(sample_of(self, split, examples, None).batches, 0)

    def batches(self, split: str, examples: int, *, tokens: int = CHUNK_TOKENS) -> Batch:
        """The same examples as a stack of batches of about `tokens` each, for `jax.lax.map`."""
        return sample_of(self, split, examples, tokens).batches

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the data or the model's computation, and so keys stored results."""
        model = self.model.identity
        if not model:
            batch = self.batch("val", 2)
            traced = jax.make_jaxpr(
                lambda v, b: (self.model.apply(v, b.inputs, None), self.model.loss(v, b)),
                return_shape=True,
            )(self.like, batch)
            model = re.sub(r"0x[0-9a-f]+| at \S+:\d+", "", str(traced))
            model += trees.digest([c for c in traced[0].consts if isinstance(c, np.ndarray)])
        return hashlib.sha256((task_digest(self.task) + model).encode()).hexdigest()[:32]


def sample_of(study: Study, split: str, examples: int, tokens: int | None = CHUNK_TOKENS) -> Sample:
    """With the way back to the split's cells. `tokens` None makes one batch, however large."""
    if split not in study.task.splits:
        raise unknown("split", split, study.task.splits)
    require(examples >= 1, f"examples is {examples}; ask for at least 1.")
    data = study.task.splits[split]
    layout = make_layout(data, packed=is_packed(study.model))
    chosen = np.random.default_rng(0).permutation(len(layout))[:examples]
    batches, plan = fixed_batches(layout, chosen, tokens)
    return Sample(data, layout, plan, batches)


def bounded_batch(study: Study, split: str, examples: int) -> Batch:
    """With fewer examples where sequences are so long that attention would outgrow memory."""
    return trees.take(study.batches(split, examples, tokens=2**30), 0)


def check_model(study: Study, variables: Variables) -> list[str]:
    batch = bounded_batch(study, "train", _PREFLIGHT_EXAMPLES)
    return preflight(study.model, variables, batch, study.task.classes)
