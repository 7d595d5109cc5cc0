"""The labels of a split's targets, by which losses and accuracies are broken down."""

import jax
import numpy as np

from trace_data import Split, Task
from trace_data.targets import Labels, target_labels


def _read_next(split: Split) -> np.ndarray:
    """[N, T - 1]: whether each target is the input after it. All false unless that is the task."""
    branches, scored = split.branches, split.weights > 0
    goes_on = (branches[:, 1:] == branches[:, :-1]) | (branches[:, :-1] == 0)
    followed = scored[:, :-1] & goes_on & (branches[:, 1:] >= 0)
    # An example's last target, such as an end token, may be followed by padding that is not marked.
    is_inner = scored.cumsum(1)[:, :-1] < scored.sum(1, keepdims=True)
    for tokens in jax.tree.leaves(split.inputs):
        if tokens.shape == split.targets.shape == scored.shape:
            same = followed & (split.targets[:, :-1] == tokens[:, 1:])
            if same.any() and (same == followed)[is_inner].all():
                return same
    return np.zeros_like(followed)


def inherited_annotations(split: Split) -> dict[str, np.ndarray]:
    """Targets that are the next inputs have those inputs' labels, unless they are given others."""
    names = [name for name in split.annotations if name not in split.target_annotations]
    if not names or split.weights.ndim != 2 or not (is_next := _read_next(split)).any():
        return {}
    shifted = {name: np.where(is_next, split.annotations[name][:, 1:], -1) for name in names}
    return {k: np.pad(ids, ((0, 0), (0, 1)), constant_values=-1) for k, ids in shifted.items()}


def target_annotations(split: Split) -> dict[str, np.ndarray]:
    return {**split.target_annotations, **inherited_annotations(split)}


def labels_of_targets(task: Task, split: Split, rows: np.ndarray) -> dict[str, Labels]:
    """Of some examples: `target_labels`, and then the inherited ones."""
    inherited = inherited_annotations(split)
    return target_labels(task, split, rows) | {
        name: Labels(ids[rows], task.labels[name]) for name, ids in inherited.items()
    }
