"""A skill: a named set of examples that are scored one by one.

An example has one or more options, of which one is right. An option's score is the summed
log-probability of its tokens. Shapes: N examples in R rows of T positions.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_data.errors import require
from trace_data.split import Split, joined_rows, mapped

SHARED = -1  # a prediction that counts for every option of its example
# In `labels`, a classifier's classes are the options, and an example is one prediction.
CHOSEN, WRITTEN = ("pairs", "choices", "labels"), ("completions", "text")


class Example(NamedTuple):
    """One record of a skill's file, as text."""

    place: int  # among the file's records, from 0
    prompt: str  # read but not scored; it may be empty
    options: Sequence[str]  # only one for a completion or a text
    right: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Skill:
    """Examples whose scores the `skills` signal keeps at every checkpoint.

    `read_skills` makes these from files. To make one of your own arrays, give a name and a `Split`.
    If that has `branches`, they are the options of each example, and the first is the right one.

    Attributes:
        name: What the report calls it.
        split: What the model reads, with a weight on each prediction that is scored.
        kind: `pairs`, `choices` or `labels`, where the model picks an option; `completions` or
            `text`, where there is only a loss. By default it is told from the number of options.
        examples: Each one's place in its file, its text, and which option is right.
        owners: [R], the example that each row of the split is part of. By default its own.
        options: Shaped like the split's weights: the option that each prediction counts for, or -1
            if it counts for all. By default its branch's.
        group: The name of the mean that it is part of, as the files of a folder are.
        notes: Sentences that tell the report's reader what was done to the examples.

    Examples:
        After the tokens 1 and 2, does the model prefer 3 to 4?

        >>> from trace_data import Skill, Split
        >>> pair = Split([[1, 2, 2]], [[2, 3, 4]], branches=[[0, 1, 2]])
        >>> skill = Skill("counting", pair)
        >>> skill.kind, skill.chance
        ('pairs', 0.5)
    """

    name: str
    split: Split
    _: dataclasses.KW_ONLY
    kind: str = ""
    examples: Sequence[Example] = ()
    owners: np.ndarray = None  # type: ignore[assignment]
    options: np.ndarray = None  # type: ignore[assignment]
    group: str = ""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        require(
            isinstance(self.name, str) and self.name and isinstance(self.split, Split),
            "A Skill takes its name first, and then a trace_data.Split.",
        )
        rows = len(self.split)
        owners = np.arange(rows) if self.owners is None else self.owners
        options = self.split.branches - 1 if self.options is None else self.options
        self._fill(owners=np.asarray(owners, np.int32), options=np.asarray(options, np.int16))
        require(
            self.owners.shape == (rows,)
            and self.options.shape == self.split.weights.shape
            and self.owners.min() >= 0,
            f"The skill {self.name!r} needs an owner from 0 for each row, and an option for each "
            "weight.",
        )
        counts = self._scored().sum(1)
        unnamed = (Example(place, "", ("",) * count) for place, count in enumerate(counts))
        usual = {1: "completions", 2: "pairs"}.get(int(counts.max()), "choices")
        self._fill(examples=tuple(self.examples or unnamed), kind=self.kind or usual)
        self._check()

    def _fill(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _scored(self) -> np.ndarray:
        """[N, options]: whether each has a prediction of its own, or shares one if it is alone."""
        owners, options = self.predictions()
        found = np.zeros((self.owners.max() + 1, max(1, options.max() + 1)), bool)
        is_own = (options != SHARED) | (found.shape[1] == 1)
        found[owners[is_own], options[is_own].clip(0)] = True
        return found

    def _check(self) -> None:
        kinds = (*CHOSEN, *WRITTEN)
        require(self.kind in kinds, f"The kind {self.kind!r} is not one of {', '.join(kinds)}.")
        scored = self._scored()
        counts = np.array([len(example.options) for example in self.examples])
        needed = np.ones_like(counts) if self.kind == "labels" else counts
        require(
            np.array_equal(scored, np.arange(needed.max()) < needed[:, None]),
            f"In the skill {self.name!r}, every option of every example needs a prediction with a "
            "weight.",
        )
        require(
            np.all(counts > 1 if self.kind in CHOSEN else counts == 1)
            and all(0 <= example.right < len(example.options) for example in self.examples),
            f"Each example of the skill {self.name!r} needs "
            f"{'several options' if self.kind in CHOSEN else 'just one option'}, since it is of "
            f"{self.kind}, and a right one among them.",
        )

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def rights(self) -> np.ndarray:
        """[N], the right option of each example."""
        return np.array([example.right for example in self.examples], np.int32)

    @property
    def chance(self) -> float | None:
        """The accuracy of a model that guesses, where there is an accuracy."""
        shares = [1 / len(example.options) for example in self.examples]
        return float(np.mean(shares)) if self.kind in CHOSEN else None

    def predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """The example and the option of each, in the order of `targets[weights > 0]`.

        Examples:
            >>> from trace_data import Skill, Split
            >>> skill = Skill("counting", Split([[1, 2, 2]], [[2, 3, 4]], branches=[[0, 1, 2]]))
            >>> [x.tolist() for x in skill.predictions()]
            [[0, 0, 0], [-1, 0, 1]]
        """
        scored = self.split.weights > 0
        return self.owners[np.nonzero(scored)[0]], self.options[scored]

    def sample(self, count: int) -> "Skill":
        """A fixed random `count` of its examples, in their order; all of them for 0.

        Args:
            count: the most examples to keep.

        Examples:
            >>> from trace_data import Skill, Split
            >>> skill = Skill("counting", Split([[1], [2], [3]], [[2], [3], [4]]))
            >>> len(skill.sample(2)), len(skill.sample(0))
            (2, 3)
        """
        if not 0 < count < len(self):
            return self
        return self.part(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def part(self, chosen: np.ndarray) -> "Skill":
        """Its examples of these numbers, which are in rising order.

        Args:
            chosen: places in `examples`.

        Examples:
            >>> from trace_data import Skill, Split
            >>> skill = Skill("counting", Split([[1], [2], [3]], [[2], [3], [4]]))
            >>> skill.part([0, 2]).split.targets.tolist()
            [[2], [4]]
        """
        rows = np.flatnonzero(np.isin(self.owners, chosen))
        return dataclasses.replace(
            self,
            split=joined_rows([(self.split, rows)], trim=False),
            examples=[self.examples[number] for number in chosen],
            owners=np.searchsorted(chosen, self.owners[rows]),
            options=self.options[rows],
        )

    def right_answers(self) -> tuple[Split, np.ndarray]:
        """The examples with only their right options, and the example that each row is part of.

        Examples:
            >>> from trace_data import Skill, Split
            >>> skill = Skill("counting", Split([[1, 2, 2]], [[2, 3, 4]], branches=[[0, 1, 2]]))
            >>> answers, owners = skill.right_answers()
            >>> answers.targets[answers.weights > 0].tolist()
            [2, 3]
        """
        split = self.split
        if self.kind not in ("pairs", "choices"):
            return split, self.owners
        rights = self.rights[self.owners].reshape(-1, *[1] * (split.weights.ndim - 1))
        is_right = (self.options == SHARED) | (self.options == rights)
        weights = split.weights * is_right
        if split.branches.max() > 0:
            is_kept = (split.branches == 0) | (split.branches == rights + 1)
            order = np.argsort(~is_kept, axis=1, kind="stable")

            def closed_up(array: np.ndarray) -> np.ndarray:
                by_position = array.shape[:2] == order.shape
                return array[np.arange(len(order))[:, None], order] if by_position else array

            arrays = mapped(closed_up, (split.targets, weights * is_kept, is_kept))
            split = Split(mapped(closed_up, split.inputs), *arrays[:2], mask=arrays[2])
        else:
            split = Split(split.inputs, split.targets, weights, mask=_mask(split))
        rows = np.flatnonzero(split.weights.reshape(len(split), -1).any(1))
        return joined_rows([(split, rows)], trim=False), self.owners[rows]


def _mask(split: Split) -> np.ndarray | None:
    return split.branches >= 0 if split.weights.ndim == 2 else split.mask
