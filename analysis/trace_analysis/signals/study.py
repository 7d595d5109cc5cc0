"""The rows that signals measure: the same ones at every checkpoint."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from trace_data import Split, Task
from trace_jax import Batch, Model, trees
from trace_jax.batches.packing import Layout, Plan, fixed_batches, fold_batches, make_layout
from trace_jax.errors import require, unknown
from trace_jax.models.model import Variables, is_packed
from trace_jax.models.state_dict import is_built_in

CHUNK_TOKENS = 1024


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

    Example:
        >>> import trace_analysis
        >>> def prepare(study: trace_analysis.Study, settings):
        ...     return study.batch("train", 100), study.task.classes
    """

    model: Model
    task: Task
    like: Variables
    anchors: Mapping[int, Callable[[], Variables]] = dataclasses.field(default_factory=dict)
    rounding: Callable[[Variables], float | None] = lambda variables: None

    def batch(self, split: str, examples: int) -> Batch:
        """The first `examples` of one fixed shuffle of a split, as one batch.

        Args:
            split: such as `train` or `val`.
            examples: how many; all of them if the split has fewer.

        Example:
            >>> import numpy as np, trace_analysis, trace_data, trace_jax
            >>> split = trace_data.Split(np.ones((64, 3)), np.zeros(64, int))
            >>> task = trace_data.Task({"train": split, "val": split})
            >>> study = trace_analysis.Study(trace_jax.from_function(np.dot), task, {})
            >>> study.batch("val", 10).inputs.shape
            (10, 3)
        """
        return trees.take(sample_of(self, split, examples, None).batches, 0)

    def batches(self, split: str, examples: int, *, tokens: int = CHUNK_TOKENS) -> Batch:
        """The examples of `batch` as a stack of small batches, for `jax.lax.map` to go through.

        Args:
            split: such as `train` or `val`.
            examples: how many in all. The last batch is padded with rows of weight 0.
            tokens: about how many positions one batch holds. Fewer take less memory.

        Example:
            >>> import numpy as np, trace_analysis, trace_data, trace_jax
            >>> split = trace_data.Split(np.ones((64, 3)), np.zeros(64, int))
            >>> task = trace_data.Task({"train": split, "val": split})
            >>> study = trace_analysis.Study(trace_jax.from_function(np.dot), task, {})
            >>> study.batches("val", 40, tokens=10).inputs.shape
            (4, 10, 3)
        """
        return sample_of(self, split, examples, tokens).batches


def _chosen(study: Study, split: str, examples: int) -> tuple[Layout, np.ndarray]:
    if split not in study.task.splits:
        raise unknown("split", split, study.task.splits)
    require(examples >= 1, f"examples is {examples}; ask for at least 1.")
    layout = make_layout(study.task.splits[split], packed=is_packed(study.model))
    chosen = np.random.default_rng(0).permutation(len(layout))[:examples]
    if layout.packed and not is_built_in(study.model):  # padding is dear in a large model
        layout = dataclasses.replace(layout, row_length=int(layout.units.length[chosen].max()))
    return layout, chosen


def sample_of(study: Study, split: str, examples: int, tokens: int | None = CHUNK_TOKENS) -> Sample:
    """With the way back to the split's cells. `tokens` None makes one batch, however large."""
    layout, chosen = _chosen(study, split, examples)
    batches, plan = fixed_batches(layout, chosen, tokens)
    return Sample(study.task.splits[split], layout, plan, batches)


def folds_of(
    study: Study, split: str, examples: int, tokens: int, folds: int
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
