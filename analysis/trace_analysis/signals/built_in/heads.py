"""What each attention head attends to, and what the loss would be without it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._scenes import (
    INDUCTION,
    PREVIOUS,
    Scene,
    checked_sites,
    cropped,
    repeats_of,
    scene_of,
)
from trace_analysis.signals.display import Metric, Plot, Watch
from trace_analysis.signals.signal import Cost, Reading, Signal
from trace_analysis.signals.study import Study, Unavailable, sample_of
from trace_data import Task
from trace_data.storage import links_digest
from trace_jax import Model, trees
from trace_jax.estimators import attention
from trace_jax.estimators.attention import Tally
from trace_jax.estimators.sampling import Sampled, ratio
from trace_jax.models.model import Variables
from trace_jax.settings import Settings, setting
from trace_jax.tracing.sites import visiting

SIGNALS = ("heads",)
_NOT_SHARES = "this head's marked weights are not shares that sum to 1"
_UNLINKED = "no position can see one that it is linked to"


@dataclasses.dataclass(frozen=True)
class HeadSettings(Settings):
    examples: int = setting(128, "Validation examples to read.", least=2)
    repeats: int = setting(32, "Sequences of repeated tokens, for the induction score.", least=2)
    any_token: bool = setting(False, "Draw those from the whole vocabulary, not from the data.")
    ablate: bool = setting(True, "Also ablate each head and block: one more pass for each.")


class _Context(NamedTuple):
    sites: int
    heads: tuple[str, ...]  # whose attention is marked
    ablations: attention.Ablations | None


class _Pass(NamedTuple):
    """Over a whole scene."""

    tallies: dict[str, Tally]
    odd: Any  # [H], whether the weights are not shares
    shares: Any  # [H, P, P], on the scene's excerpt
    means: list[Any]  # for each site
    losses: Any  # [examples], each one's weighted sum


def _prepare(study: Study, settings: HeadSettings) -> tuple[Any, _Context]:
    sample = sample_of(study, "val", settings.examples)
    sites = checked_sites(study, sample)
    for name, (wants, _) in sample.split.links.items():
        if wants.shape != sample.split.weights.shape:
            raise Unavailable(
                f"the link {name!r} has shape {wants.shape} and the split's weights "
                f"{sample.split.weights.shape}; give it theirs, or give the split links={{}}"
            )
    links = {f"attention_to/{name}": link for name, link in sample.split.links.items()}
    scenes = (
        scene_of(study, sample, sites, links, True),
        repeats_of(study, sites, settings.repeats, settings.any_token),
    )
    ablations = attention.ablations_of(sites)
    return scenes, _Context(
        len(sites),
        attention.head_names(sites, "attention"),
        ablations if settings.ablate and ablations.blocks else None,
    )


def _joined(layers: Sequence[Mapping[str, Tally]]) -> dict[str, Tally]:
    """With a column for each head in every field."""

    def by_head(tally: Tally) -> Tally:
        return Tally(*jnp.broadcast_arrays(tally.total, *(x[:, None] for x in tally[1:])))

    spread = [{name: by_head(tally) for name, tally in layer.items()} for layer in layers]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *spread) if layers else {}


def _run(model: Model, variables: Variables, scene: Scene, scored: bool, given: Any) -> _Pass:
    """`given` has each site's mask and mean, or None. What the caller does not use is not run."""

    def of_chunk(chunk: Any) -> Any:
        batch, rows, links, shown = chunk

        def visit(kind: str, value: jax.Array, replacement: Any) -> tuple[jax.Array, Any]:
            if kind != "attention":
                total = attention.summed(kind, value, rows.examples >= 0)
                return attention.ablated(kind, value, *replacement) if replacement else value, total
            seen = value, attention.visible(value, rows), rows, scene.examples
            tallies = {name: attention.along(link, *seen) for name, link in links.items()}
            odd = attention.are_not_shares(value, rows)
            shares = cropped(value, shown, scene.excerpt.positions)
            return value, (tallies | {"entropy": attention.entropy(*seen)}, odd, shares)

        forward = functools.partial(model.apply, variables, batch.inputs, None)
        (outputs, _), readings = visiting(forward, visit, given)
        return readings, model.criterion(outputs, batch.targets) * batch.weights if scored else None

    chunks = scene.batches, scene.rows, scene.links, scene.excerpt.row
    readings, losses = jax.lax.map(of_chunk, chunks)
    readings = jax.tree.map(lambda x: x.sum(0), readings)
    layers = [found for found in readings if isinstance(found, tuple)]
    tokens = jnp.sum(scene.rows.examples >= 0)
    return _Pass(
        _joined([tallies for tallies, _, _ in layers]),
        jnp.concatenate([odd for _, odd, _ in layers]) > 0 if layers else None,
        jnp.concatenate([shares for _, _, shares in layers]) if layers else None,
        [None if isinstance(found, tuple) else found / tokens for found in readings],
        _by_example(losses, scene) if scored else None,
    )


def _by_example(values: Any, scene: Scene) -> jax.Array:
    return jnp.where(scene.outputs >= 0, jnp.ravel(values)[scene.outputs], 0).sum(1)


def _split_of(metric: str) -> str:
    """The induction score is measured on repeats of random tokens, and so on no split."""
    return "" if metric == INDUCTION else "val"


def _scores(found: _Pass, names: Sequence[str], heads: Sequence[str]) -> Iterator[Reading]:
    for name in names if heads else ():
        total, queries, uniform = found.tallies[name]
        where: dict[str, Any] = {"split": _split_of(name), "undefined": _UNLINKED}
        where["labels"] = tuple(heads)
        yield Reading(name, *ratio(total, queries), flags={_NOT_SHARES: found.odd}, **where)
        yield Reading(f"uniform({name})", uniform.sum(0) / queries.sum(0), **where)


def _costs(losses: jax.Array, scene: Scene, ablations: attention.Ablations) -> Iterator[Reading]:
    """From `losses` [ablations, examples]. Each is compared with the first, example by example."""
    weights, count = _by_example(scene.batches.weights, scene), len(ablations.heads)
    yield Reading("loss", *ratio(losses[0], weights), split="val")
    for metric, names, own in (
        ("ablation", ablations.heads, losses[1 : 1 + count]),
        ("block_ablation", ablations.blocks, losses[1 + count :]),
    ):
        if names:
            rise = ratio((own - losses[0]).T, weights[:, None])
            yield Reading(metric, *rise, split="val", labels=names)


def _reliance(name: str, tally: Tally, heads: Sequence[str]) -> Reading:
    """How far each head's score falls without each other head. `tally` is [ablations, ...]."""
    falls = (tally.total[0] - tally.total[1 : 1 + len(heads)]).swapaxes(0, 1)
    fall: Sampled = ratio(falls, tally.queries[0][:, None])
    coords = {"ablated": tuple(heads), "head": tuple(heads)}
    return Reading(
        f"reliance({name})", *fall[:2], dims=tuple(coords), coords=coords, undefined=_UNLINKED
    )


def _on_excerpt(metric: str, found: _Pass, scene: Scene, heads: Sequence[str]) -> Reading:
    coords = {"head": tuple(heads), "query": scene.excerpt.names, "key": scene.excerpt.names}
    return Reading(metric, found.shares.astype(jnp.float16), dims=tuple(coords), coords=coords)


def _of_scene(
    model: Model, variables: Variables, scene: Scene, context: _Context, scored: bool
) -> Iterator[Reading]:
    run = functools.partial(_run, model, variables, scene)
    intact = run(False, [None] * context.sites)
    scores = [*scene.links, "entropy"] if scored else list(scene.links)
    yield from _scores(intact, scores, context.heads)
    if context.heads:
        metric = "attention" if scored else "attention_on_repeats"
        yield _on_excerpt(metric, intact, scene, context.heads)
    ablations = context.ablations
    if ablations is None or not (scored or ablations.heads):
        return
    fed = [name for name in scene.links if name != PREVIOUS and ablations.heads and context.heads]

    def without(masks: Any) -> Any:
        pairs = zip(masks, intact.means, strict=True)
        found = run(scored, [None if mask is None else (mask, mean) for mask, mean in pairs])
        return found.losses, {name: found.tallies[name] for name in fed}

    needed = np.s_[: None if scored else 1 + len(ablations.heads)]
    losses, tallies = jax.lax.map(without, trees.take(ablations.masks, needed))
    if scored:
        yield from _costs(losses, scene, ablations)
    yield from (_reliance(name, tallies[name], context.heads) for name in fed)


def _measure(
    model: Model, variables: Variables, scenes: Any, context: _Context, key: jax.Array
) -> list[Reading]:
    data, repeats = scenes
    readings = [] if repeats is None else [*_of_scene(model, variables, repeats, context, False)]
    return [*readings, *_of_scene(model, variables, data, context, True)]


def _cost(model: Model, settings: HeadSettings) -> Cost:
    heads, blocks = (len(model.groups.get(kind, ())) for kind in ("head", "block"))
    return Cost(
        passes=1 + heads + blocks if settings.ablate else 1,
        budget=3e11 / max(1, heads),
        counts=("examples", "repeats"),
    )


def heads(task: Task) -> Signal:
    """Each head's attention scores and ablation cost. A forward pass for each head and block."""
    val = task.splits["val"]
    titles = {
        INDUCTION: "Induction score",
        PREVIOUS: "Previous-token score",
        **{f"attention_to/{name}": f"Attention to {name.replace('_', ' ')}" for name in val.links},
        "entropy": "Attention entropy",
    }
    plots = [
        Plot(
            "Where heads attend",
            list(titles),
            caption="Each score is the share of a head's attention that goes there; entropy is in "
            "nats. L1H2 is head 2 of layer 1. The dashed line is a head that attends evenly.",
            panels=("metric",),
            references={f"uniform({metric})": metric for metric in titles},
        ),
        Plot(
            "What heads and blocks are worth",
            ("ablation", "block_ablation"),
            y_label="Rise in loss",
            caption="When the part's output is replaced by its mean. Parts that stand in for each "
            "other each look cheap.",
            panels=("metric",),
        ),
    ]
    titles |= {"ablation": "Ablation cost", "block_ablation": "Ablation cost"}
    replaced = "the rise in loss when a {}'s output is replaced by its mean"
    metrics = [
        Metric(
            INDUCTION,
            role="attention",
            title="induction score",
            meaning="a head's attention to what followed the present token earlier on",
            head_kind="induction head",
        ),
        Metric(
            PREVIOUS,
            role="attention",
            title="previous-token score",
            meaning="a head's attention to the token just before",
            head_kind="previous-token head",
        ),
        Metric(
            "attention_to/*",
            role="attention",
            title="attention to *",
            meaning="the share of a head's attention that goes to those tokens",
        ),
        Metric("entropy", role="internal", meaning="how widely a head spreads its attention"),
        Metric("uniform(*)", role="baseline", of="*", title="uniform", meaning="even attention"),
        Metric("reliance(*)", role="reliance", of="*"),
        Metric("loss", role="loss"),
        Metric("ablation", role="ablation", meaning=replaced.format("head")),
        Metric("block_ablation", role="ablation", meaning=replaced.format("block")),
        Metric("attention", role="pattern", title="An example of the data"),
        Metric("attention_on_repeats", role="pattern", title="Random tokens, repeated"),
    ]
    return Signal(
        "heads",
        _measure,
        settings=HeadSettings(),
        prepare=_prepare,
        vectorise=False,
        plots=plots,
        watch=[Watch(title, name, _split_of(name)) for name, title in titles.items()],
        cost=_cost,
        metrics=metrics,
        version=f"2 {links_digest(val)}",
    )
