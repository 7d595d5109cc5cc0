"""The local learning coefficient: how many parameters the loss effectively uses at a checkpoint.

The refined one is that of each component or head, with its susceptibility to kinds of token.
"""

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_analysis.signals.built_in import INTERNAL
from trace_analysis.signals.display import Metric, Plot, Watch, evenly_spread
from trace_analysis.signals.signal import Cost, Reading, Signal
from trace_analysis.signals.study import Study, Unavailable, folds_of
from trace_data import Task
from trace_data.task import target_labels
from trace_jax import Batch, Model, devices, trees
from trace_jax.errors import require, unknown
from trace_jax.estimators import learning_coefficient as sgld
from trace_jax.estimators.learning_coefficient import Sampler, refined_coefficients
from trace_jax.models.model import Variables
from trace_jax.models.parts import DECLARABLE, Part, entries_of, parts_of
from trace_jax.settings import Settings, setting
from trace_jax.trees import Tree, free_part, is_free

SIGNALS = ("learning_coefficient", "refined_coefficient")
_CALIBRATION_CHECKPOINTS = 5
UNMIXED = "the chains disagree or still drift: raise steps or localisation"
NEGATIVE = "negative: the checkpoint is not near a minimum"
DIVERGED = "the chains diverged: lower step_size or n_beta"
_NO_SPREAD = "the chains diverged, or the loss does not depend on this part"
_NO_LABELS, _DRAWS = "none", 25
_METRICS = (
    Metric("llc", role="internal", title="LLC"),
    Metric("r_hat", role="internal", title="R-hat"),
    INTERNAL,
)


@dataclasses.dataclass(frozen=True)
class CoefficientSettings(Settings):
    examples: int = setting(2048, "Training examples that minibatches are drawn from.", least=1)
    batch_tokens: int = setting(512, "Tokens in a minibatch.", least=1)
    n_beta: float = setting(30.0, "Inverse temperature times the number of examples.", above=0)
    localisation: float = setting(300.0, "Strength of the pull back to the checkpoint.", above=0)
    chains: int = setting(4, "Chains.", least=2)
    steps: int = setting(200, "Steps of a chain; the first half is discarded.", least=8)
    step_size: float = setting(0.0, "0 calibrates one size for the whole trajectory.", least=0)


def minibatch_loss(
    model: Model, variables: Variables, batches: Batch, params: Tree, batch: Batch
) -> jax.Array:
    # Over the mean weight of a batch, not its own, so that the minibatch gradient is unbiased.
    total, _ = model.loss({**variables, "params": params}, batch)
    return total * len(batches.weights) / batches.weights.sum()


def calibration_steps(steps: Sequence[int], settings: CoefficientSettings) -> list[int]:
    count = 0 if settings.step_size else _CALIBRATION_CHECKPOINTS
    return evenly_spread(steps, count)


def step_size_for(study: Study, batches: Batch, settings: CoefficientSettings) -> np.ndarray:
    """One step size serves all checkpoints: a change of size would pass for a change of value."""

    @jax.jit
    def calibrate(variables: Variables, batches: Batch) -> jax.Array:
        return sgld.calibrate_step(
            functools.partial(minibatch_loss, study.model, variables, batches),
            variables["params"],
            batches,
            key=jax.random.key(0),
            n_beta=settings.n_beta,
            localisation=settings.localisation,
        )

    sizes = [calibrate(load(), batches) for load in study.anchors.values()]
    return np.asarray(settings.step_size or np.nanmin(sizes), np.float32)


def _prepare_whole(study: Study, settings: CoefficientSettings) -> tuple[Batch, Any]:
    batches = study.batches("train", settings.examples, tokens=settings.batch_tokens)
    return batches, (settings, step_size_for(study, batches, settings))


def _measure_whole(
    model: Model, variables: Variables, batches: Batch, context: Any, key: jax.Array
) -> list[Reading]:
    settings, step_size = context
    result = sgld.learning_coefficient(
        functools.partial(minibatch_loss, model, variables, batches),
        variables["params"],
        jax.tree.map(jnp.asarray, batches),
        key=key,
        n_beta=settings.n_beta,
        localisation=settings.localisation,
        chains=settings.chains,
        steps=settings.steps,
        step_size=step_size,
    )
    flags = {
        UNMIXED: result.r_hat > sgld.MAX_R_HAT,
        NEGATIVE: result.value < 0,
        "the step size had to be cut here": result.step_size < step_size,
    }
    return [
        Reading("llc", result.value, result.stderr, flags=flags, split="train", undefined=DIVERGED),
        Reading("r_hat", result.r_hat, split="train", undefined=DIVERGED),
        Reading("step_size", result.step_size, split="train"),
    ]


def learning_coefficient(task: Task) -> Signal:
    """The local learning coefficient by SGLD. 800 gradients on 512 tokens each."""
    plot = Plot(
        "Local learning coefficient",
        ("llc", "r_hat"),
        caption=f"Compare it along a run, not across settings. An R-hat above {sgld.MAX_R_HAT} "
        "means that the chains have not mixed.",
        panels=("metric",),
    )
    return Signal(
        "learning_coefficient",
        _measure_whole,
        settings=CoefficientSettings(),
        prepare=_prepare_whole,
        vectorise=False,
        anchors=calibration_steps,
        plots=[plot],
        watch=[Watch("Learning coefficient", "llc", "train")],
        cost=Cost(passes=100),
        metrics=_METRICS,
        version="2",
    )


@dataclasses.dataclass(frozen=True)
class RefinedSettings(CoefficientSettings):
    examples: int = setting(512, "Training examples, which are dealt out to the chains.", least=2)
    by: str = setting("component", "The kind of part.", choices=DECLARABLE)
    parts: str = setting("*", "A pattern for the names of the parts to measure, such as L1H*.")
    labels: str = setting(
        "", f"The target annotation for susceptibilities, or {_NO_LABELS}. By default the first."
    )


class _Context(NamedTuple):
    sampler: Sampler
    parts: tuple[str, ...]
    entries: np.ndarray  # [C, P]
    kinds: tuple[str, ...]


def _chosen_parts(study: Study, settings: RefinedSettings) -> dict[str, Part]:
    params = study.like["params"]
    parts, leaves = parts_of(study.model.groups, settings.by, params), trees.named_leaves(params)
    parts = {name: p for name, p in parts.items() if any(is_free(leaves[x.leaf]) for x in p)}
    if not parts:
        raise Unavailable(f"the model's groups declare no {settings.by}s")
    chosen = {name: p for name, p in parts.items() if fnmatch.fnmatchcase(name, settings.parts)}
    require(chosen, f"parts={settings.parts} matches none of {', '.join(parts)}. Mend it.")
    require(
        4 * len(chosen) * trees.count(params) < devices.free_memory(),
        f"{len(chosen)} parts of this model do not fit in memory. Choose some by a pattern, as in "
        "refined_coefficient.parts=L5H*.",
    )
    return chosen


def _flat_entries(part: Part, params: Any) -> np.ndarray:
    """Of the free part, in which a complex weight is two entries."""

    def as_weights(inside: np.ndarray, leaf: Any) -> np.ndarray:
        return (inside * (1 + 1j if leaf.dtype.kind == "c" else 1)).astype(leaf.dtype)

    marked = jax.tree.map(as_weights, entries_of(part, params), params)
    return np.asarray(ravel_pytree(free_part(marked))[0]) > 0


def _kinds(study: Study, cells: np.ndarray, asked: str) -> tuple[list[str], np.ndarray]:
    """The labels that at least two folds have, and each cell's, or -1."""
    split = study.task.splits["train"]
    rows, columns = np.divmod(cells.clip(0), split.weights[0].size)
    distinct, places = np.unique(rows, return_inverse=True)
    known = target_labels(study.task, split, distinct)
    if asked == _NO_LABELS or not (asked or known):
        return [], np.full(cells.shape, -1)
    if (name := asked or next(iter(known))) not in known:
        raise unknown("target annotation", name, [*known, _NO_LABELS])
    scored = (cells >= 0) & (split.weights.reshape(-1)[cells] > 0)
    ids = np.where(scored, known[name].ids[places.reshape(rows.shape), columns], -1)
    used = [i for i in np.unique(ids[ids >= 0]) if sum(np.any(fold == i) for fold in ids) > 1]
    names = [known[name].names[i] for i in used]
    return names, np.where(np.isin(ids, used), np.searchsorted(used, ids), -1)


def _prepare_refined(study: Study, settings: RefinedSettings) -> tuple[Any, _Context]:
    parts = _chosen_parts(study, settings)
    how = settings.examples, settings.batch_tokens, settings.chains
    folds, cells = folds_of(study, "train", *how)
    kinds, ids = _kinds(study, cells, settings.labels)
    size = step_size_for(study, trees.take(folds, 0), settings)
    every = max(1, settings.steps // 2 // _DRAWS)
    return (folds, ids), _Context(
        Sampler(settings.n_beta, settings.localisation, size, settings.steps, every),
        tuple(parts),
        np.stack([_flat_entries(part, study.like["params"]) for part in parts.values()]),
        tuple(kinds),
    )


def _measure_refined(
    model: Model, variables: Variables, folds: Any, context: _Context, key: jax.Array
) -> list[Reading]:
    def sums(values: jax.Array, labelled: tuple[Batch, jax.Array]) -> jax.Array:
        batch, ids = labelled
        weighted = jnp.ravel(jnp.where(batch.weights > 0, values, 0) * batch.weights)
        by_kind = jax.ops.segment_sum(weighted, ids.reshape(-1) + 1, 1 + len(context.kinds))
        return by_kind.at[0].set(weighted.sum())

    def losses(params: Any, labelled: tuple[Batch, jax.Array]) -> jax.Array:
        outputs, _ = model.apply({**variables, "params": params}, labelled[0].inputs, None)
        return sums(model.criterion(outputs, labelled[0].targets), labelled)

    weights = jax.vmap(lambda fold: sums(jnp.ones(()), fold))(folds)
    found = refined_coefficients(
        losses, variables["params"], folds, weights, context.entries, context.sampler, key
    )
    unmixed = {UNMIXED: found.r_hat > sgld.MAX_R_HAT}
    flags = unmixed | {NEGATIVE: found.coefficient.value < 0}
    where: dict[str, Any] = {"split": "train", "undefined": DIVERGED}
    pairs = tuple(f"{part}, {kind}" for part in context.parts for kind in context.kinds)
    readings = [
        Reading("llc", *found.coefficient, labels=context.parts, flags=flags, **where),
        Reading("r_hat", found.r_hat, labels=context.parts, split="train", undefined=_NO_SPREAD),
    ]
    if pairs:
        flat = jax.tree.map(lambda x: x.reshape(len(pairs), *x.shape[2:]), found.susceptibility)
        flags = {note: jnp.repeat(raised, len(context.kinds)) for note, raised in flags.items()}
        readings.append(Reading("susceptibility", *flat, labels=pairs, flags=flags, **where))
    return readings


def refined_coefficient(task: Task) -> Signal:
    """The learning coefficient of each part, and susceptibilities. 800 gradients for each part."""
    plots = [
        Plot(
            "Learning coefficient of each part",
            ["llc"],
            y_label="Refined LLC",
            caption="Only that part's weights are sampled. Compare it along a run, not across "
            "settings.",
        ),
        Plot(
            "Susceptibilities",
            ["susceptibility"],
            y_label="Part, label",
            caption="How a part's learning coefficient would respond if the data leaned towards "
            "tokens of one label, up to a constant factor.",
            kind="heatmap",
        ),
    ]
    return Signal(
        "refined_coefficient",
        _measure_refined,
        settings=RefinedSettings(),
        prepare=_prepare_refined,
        vectorise=False,
        anchors=calibration_steps,
        plots=plots,
        watch=[
            Watch("Refined learning coefficient", "llc", "train"),
            Watch("Susceptibility", "susceptibility", "train"),
        ],
        cost=Cost(passes=400),
        metrics=_METRICS,
        version="2",
    )
