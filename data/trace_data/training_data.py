"""The examples that a model was trained on, a block at a time.

A record's place is its number in its file, from 0. Shapes: N records in R rows.
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trace_data.errors import require
from trace_data.split import Split, joined_rows, real_positions
from trace_data.storage import split_digest
from trace_data.task import Task, token_inputs
from trace_data.training_rows import Rows, rows_by_place

_AT_ONCE = 256  # records whose tokens are held as Python's lists


class Block(NamedTuple):
    """Some records. One that has no loss is in no block, and the others keep their places."""

    places: np.ndarray  # [N], rising
    split: Split  # of R rows, padded to the longest of this block
    owners: np.ndarray  # [R], rising: each row's record, from 0 to N - 1
    texts: Sequence[str]  # of each record
    columns: Mapping[str, Sequence[str]]  # its other short fields. Every block has the same names


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingData(abc.ABC):
    """What a model was trained on, from `read_training_data` or `training_data_of`.

    Its length is the number of records, with those that training passed over.

    Attributes:
        name: What the report calls it.
        digest: Changes with the records, and with how they are read.
        notes: Sentences that tell the report's reader how they are read.
        count: Of the records.
        token_names: The text of each token id.

    Examples:
        >>> from trace_data import Split, Task, training_data_of
        >>> split = Split([[1], [2], [3]], [[2], [3], [4]])
        >>> len(training_data_of(split, Task({"train": split, "val": split})))
        3
    """

    name: str
    digest: str
    notes: Sequence[str]
    count: int
    token_names: Sequence[str] = dataclasses.field(repr=False)

    @abc.abstractmethod
    def _records(self) -> Iterable[Any]:
        """In order, and at little cost."""

    @abc.abstractmethod
    def _block(self, records: Mapping[int, Any]) -> Block | None:
        """Of these, by place. None if none of them has a loss."""

    def __len__(self) -> int:
        return self.count

    def blocks(
        self, size: int, wanted: Callable[[int], bool] = lambda number: True
    ) -> Iterator[tuple[int, Block]]:
        """Each with its number. Only one is held at a time, and one that would be empty is skipped.

        Args:
            size: Block `n` has the places from `n * size` up to `(n + 1) * size`.
            wanted: Of a block's number. The others are not tokenised.

        Examples:
            >>> from trace_data import Split, Task, training_data_of
            >>> split = Split([[1], [2], [3]], [[2], [3], [4]])
            >>> data = training_data_of(split, Task({"train": split, "val": split}))
            >>> [(number, block.places.tolist()) for number, block in data.blocks(2)]
            [(0, [0, 1]), (1, [2])]
        """
        require(size >= 1, f"A block's size is {size}; give 1 or more.")
        for number, records in itertools.groupby(
            enumerate(self._records()), lambda x: x[0] // size
        ):
            if wanted(number) and (block := self._block(dict(records))):
                yield number, block

    def take(self, places: Iterable[int]) -> Block:
        """Those records, once each and in the file's order.

        Args:
            places: Of records, from 0.

        Examples:
            >>> from trace_data import Split, Task, training_data_of
            >>> split = Split([[1], [2], [3]], [[2], [3], [4]])
            >>> data = training_data_of(split, Task({"train": split, "val": split}))
            >>> data.take([2, 0]).split.targets.tolist()
            [[2], [4]]
        """
        chosen = self._checked(places)
        records = zip(range(max(chosen, default=-1) + 1), self._records(), strict=False)
        return self._joined([self._block({i: record for i, record in records if i in chosen})])

    def whole(self) -> Block:
        """Every record, held at once and padded to the longest.

        Examples:
            >>> from trace_data import Split, Task, training_data_of
            >>> split = Split([[1], [2], [3]], [[2], [3], [4]])
            >>> training_data_of(split, Task({"train": split, "val": split})).whole().places
            array([0, 1, 2])
        """
        return self._joined(block for _, block in self.blocks(_AT_ONCE))

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """The text of each token, or its number if it has none. Joined, they read as the row.

        Args:
            ids: Of a row of a block's inputs or targets.

        Examples:
            >>> from trace_data import Split, Task, training_data_of
            >>> split = Split([[0, 1]], [[1, 2]])
            >>> task = Task({"train": split, "val": split}, token_names=["dogs", "bark"])
            >>> training_data_of(split, task).token_texts([1, 2])
            [' bark', ' 2']
        """
        names = self.token_names
        return [names[i] if 0 <= i < len(names) else f" {i}" for i in ids]

    def rows_in(self, split: Split, places: Iterable[int]) -> np.ndarray:
        """The rows of a run's training split that hold any of those records, in rising order.

        A record that the run held out has none. Where the run joined its documents and cut them
        into windows, a row holds a record's neighbours too.

        Args:
            split: What the run was trained on.
            places: Of records, from 0.

        Raises:
            DataError: If the split was not made from these records.

        Examples:
            >>> from trace_data import Split, Task, training_data_of
            >>> split = Split([[1], [2], [3]], [[2], [3], [4]])
            >>> data = training_data_of(split, Task({"train": split, "val": split}))
            >>> data.rows_in(Split([[3], [1]], [[4], [2]]), [0, 1]).tolist()
            [1]
        """
        chosen, rows = self._checked(places), self._rows_by_place(split)
        return np.unique(np.array([row for i in chosen for row in rows.get(i, ())], int))

    def _rows_by_place(
        self, split: Split, special: Sequence[int] = ()
    ) -> Mapping[int, Sequence[int]]:
        def records() -> Iterator[Rows]:
            for _, block in self.blocks(_AT_ONCE):
                edges = np.searchsorted(block.owners, np.arange(len(block.places) + 1)).tolist()
                for place, edge in zip(
                    block.places.tolist(), itertools.pairwise(edges), strict=True
                ):
                    yield Rows(place, block.split, range(*edge))

        return rows_by_place(self.name, records, split, special)

    def _checked(self, places: Iterable[int]) -> set[int]:
        chosen = set(map(int, places))
        outside = min((place for place in chosen if not 0 <= place < self.count), default=None)
        require(
            outside is None,
            f"{self.name} has no record {outside}. Give places from 0 to {self.count - 1}.",
        )
        return chosen

    def _joined(self, parts: Iterable[Block | None]) -> Block:
        blocks = list(filter(None, parts))
        require(blocks, f"None of these records of {self.name} has a token to train on.")
        firsts = np.cumsum([0, *(len(block.places) for block in blocks)])
        return Block(
            np.concatenate([block.places for block in blocks]),
            joined_rows([(x.split, np.arange(len(x.split))) for x in blocks], trim=True),
            np.concatenate([first + x.owners for first, x in zip(firsts, blocks, strict=False)]),
            [text for block in blocks for text in block.texts],
            {name: [v for x in blocks for v in x.columns[name]] for name in blocks[0].columns},
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Arrays(TrainingData):
    split: Split

    def _records(self) -> Iterable[Any]:
        return np.count_nonzero(self.split.weights.reshape(self.count, -1), axis=1)

    def _block(self, records: Mapping[int, Any]) -> Block | None:
        places = np.array([place for place, has_loss in records.items() if has_loss])
        if not len(places):
            return None
        split = joined_rows([(self.split, places)], trim=False)
        return Block(places, split, np.arange(len(places)), self._texts(split), {})

    def _texts(self, split: Split) -> list[str]:
        tokens, real = token_inputs(split), real_positions(split)
        if tokens is None:
            return [""] * len(split)
        rows = (own[is_real].ravel() for own, is_real in zip(tokens, real, strict=True))
        return ["".join(self.token_texts(row)).strip() for row in rows]

    def _joined(self, parts: Iterable[Block | None]) -> Block:
        # Inputs of any shape may have no padding to trim.
        places = [place for block in filter(None, parts) for place in block.places.tolist()]
        require(places, f"None of these rows of {self.name} has a weight.")
        return self._block(dict.fromkeys(places, True))  # type: ignore[return-value]


def training_data_of(split: Split, task: Task) -> TrainingData:
    """Arrays as training data: each row is a record.

    Args:
        split: What the model was trained on, such as `task.splits["train"]`.
        task: Gives its name, and the text of its tokens.

    Examples:
        >>> from trace_data import Split, Task, training_data_of
        >>> split = Split([[0, 1]], [[1, 2]])
        >>> task = Task({"train": split, "val": split}, token_names=["dogs", "bark"])
        >>> training_data_of(split, task).whole().texts
        ['dogs bark']
    """
    notes = ["An example's index is its row in the training split, from 0."]
    names = task.token_names
    # A vocabulary of words has no spaces of its own, and one of subwords has them on most.
    if 10 * sum(name.startswith(" ") for name in names) <= len(names):
        names = [f" {name}" for name in names]
    return _Arrays(task.name, split_digest(split), notes, len(split), names, split)
