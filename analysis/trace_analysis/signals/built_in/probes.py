"""Probes: how well each word's labels can be read off the hidden states.

`probes` are linear, and are refitted at each checkpoint on each token's own label.

`paper_probes` are TRACE's (B.6, B.7): MLPs fitted on the last checkpoint and applied to every one.
Each position is asked which labels occur anywhere in its sentence. The control is fitted in the
same way on the first checkpoint.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in import INTERNAL, undefined_if
from trace_analysis.signals.display import Metric, Plot, Watch, evenly_spread
from trace_analysis.signals.signal import Cost, Reading, Signal
from trace_analysis.signals.study import (
    Points,
    Sample,
    States,
    Study,
    Unavailable,
    at_cells,
    hidden_names,
    in_sample_order,
    map_layers,
    repeatable_jit,
    sample_of,
    states_of,
    token_points,
)
from trace_data import Task
from trace_data.absynth import PAPERS_TOKENS
from trace_jax import Model, trees
from trace_jax.estimators.probes import Layers, apply_mlp, fit_linear_probe, fit_presence_probe
from trace_jax.estimators.sampling import Z_95, Sampled, proportion
from trace_jax.models.model import Variables, is_packed
from trace_jax.settings import Settings, setting

SIGNALS = ("probes", "paper_probes")
_NO_TOKEN = "no validation token of this kind"
_NO_LABEL = "the label never occurs or is never predicted"
_OF_PROBE = ("confidence", "accuracy", "precision", "recall", "f1", "mean_accuracy")
_OF_CONTROL = ("control_confidence", "control_f1")
Tally = tuple[Any, Any]  # [N] or [N, C]: hits, and the tokens that they are among
_F1 = Metric("*f1", role="internal", title="*F1")


@dataclasses.dataclass(frozen=True)
class TokenSettings(Settings):
    fit_tokens: int = setting(2048, "Labelled training tokens to fit on.", least=2)
    test_tokens: int = setting(2048, "Labelled validation tokens to score on.", least=2)


class _Tokens(NamedTuple):
    sample: Sample
    places: np.ndarray  # [N], flat indices of hidden states
    points: Points

    @property
    def cells(self) -> np.ndarray:
        return self.sample.cells.flat[self.places]

    @property
    def examples(self) -> np.ndarray:
        return self.sample.examples.flat[self.places]

    def labels(self, annotation: str) -> np.ndarray:
        return at_cells(self.sample.split.annotations[annotation], self.cells)


def _annotations(task: Task) -> list[str]:
    train, val = (task.splits[split].annotations for split in ("train", "val"))
    names = [name for name in train if name in val and min(train[name].max(), val[name].max()) >= 0]
    if not names:
        raise Unavailable("the data has no word labels to probe for")
    return names


def _labelled_tokens(study: Study, split: str, count: int) -> _Tokens:
    """From whole sentences of one split, so that none is both fitted and scored on."""
    hidden_names(study)
    data = study.task.splits[split]
    labelled = np.max([data.annotations[name] for name in _annotations(study.task)], axis=0)
    per_example = np.count_nonzero(labelled >= 0) / len(data)
    if not is_packed(study.model):
        per_example /= max(1, data.branches.max())
    sample = sample_of(study, split, int(1.2 * count / per_example) + 8)
    places = in_sample_order(sample, at_cells(labelled, sample.cells) >= 0)[:count]
    return _Tokens(sample, places, token_points(sample, places))


class Sentences(NamedTuple):
    """Which sentence each token is in. Errors count sentences, since their tokens are alike."""

    owners: np.ndarray  # [N]
    total: int

    def shares(self, **tallies: Tally) -> dict[str, Sampled]:
        """For each, the sum of its hits over that of the tokens they are among; NaN if that is 0.

        Side by side they compile in about the time of one.
        """
        pairs = [jnp.broadcast_arrays(*tally) for tally in tallies.values()]
        columns = (jnp.column_stack(side).astype(jnp.float32) for side in zip(*pairs, strict=True))
        every = proportion(*(jax.ops.segment_sum(x, self.owners, self.total) for x in columns))
        found, start = {}, 0
        for name, (hits, _) in zip(tallies, pairs, strict=True):
            end = start + hits[0].size
            found[name] = trees.take(every, slice(start, end) if hits.ndim > 1 else start)
            start = end
        return found


def _sentences_of(tokens: _Tokens) -> Sentences:
    return Sentences(tokens.examples, int(tokens.examples.max()) + 1)


def overlap_of(said: Any, true: Any) -> Tally:
    """From [N, C] booleans: hits, among the tokens that have a label or are said to."""
    return said & true, said | true


def f1_from(overlaps: Sampled) -> Sampled:
    """F1 counts each hit twice. It is 2J / (1 + J), where J is the share of `overlap_of`."""
    overlap, error, parts = overlaps
    # The slope of a chord to the end of the interval. A tangent at 0 would reach past 1.
    far = (overlap + Z_95 * error * jnp.sign(0.5 - overlap)).clip(0, 1)
    slope = 2 / ((1 + overlap) * (1 + far))
    return Sampled(2 * overlap / (1 + overlap), slope * error, slope[:, None] * parts)


def _are_finite(*states: jax.Array) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in states]).all()


def _only_if(is_finite: jax.Array, readings: Iterable[Reading]) -> Iterator[Reading]:
    """A probe's readings. On NaN it would give one answer throughout, which can score well."""
    return undefined_if(~is_finite, "the hidden states are not finite", readings)


@dataclasses.dataclass(frozen=True)
class ProbeSettings(TokenSettings):
    ridge: float = setting(
        1e-3, "L2 penalty beside the mean loss, on standardised states.", above=0
    )


class _Labels(NamedTuple):
    names: tuple[str, ...]
    fit: np.ndarray  # [2, N]: the true labels and the control task's; -1 is unknown
    test: np.ndarray
    unseen: np.ndarray  # [N], validation tokens whose word the probe was not fitted on
    sentences: Sentences  # of the validation tokens


def _words(*parts: _Tokens) -> np.ndarray:
    """A number for each token's word type. An input such as a mask or a position is no word."""
    inputs = [tokens.sample.layout.inputs_at(tokens.cells) for tokens in parts]
    names = [name for name in inputs[0] if not re.search("mask|position|type|segment", name)]
    rows = [np.hstack([found[name] for name in names or found]) for found in inputs]
    width = max(part.shape[1] for part in rows)  # splits may be padded to different lengths
    padded = [np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in rows]
    return np.unique(np.concatenate(padded), axis=0, return_inverse=True)[1]


def _labels(study: Study, annotation: str, fit: _Tokens, test: _Tokens) -> _Labels:
    words = _words(fit, test)
    true = np.concatenate([fit.labels(annotation), test.labels(annotation)])
    # Hewitt and Liang's control: each word type gets one label, drawn with the true frequencies.
    drawn = np.random.default_rng(0).choice(
        true[true >= 0] if true.max() >= 0 else [-1], words.max() + 1
    )
    both, cut = np.stack([true, np.where(true >= 0, drawn[words], -1)]), len(fit.places)
    unseen = ~np.isin(words[cut:], words[:cut][true[:cut] >= 0])
    names = tuple(study.task.labels[annotation])
    return _Labels(names, both[:, :cut], both[:, cut:], unseen, _sentences_of(test))


def _prepare_linear(study: Study, settings: ProbeSettings) -> tuple[tuple[Points, Points], Any]:
    fit = _labelled_tokens(study, "train", settings.fit_tokens)
    test = _labelled_tokens(study, "val", settings.test_tokens)
    labels = {name: _labels(study, name, fit, test) for name in _annotations(study.task)}
    return (fit.points, test.points), (labels, settings.ridge)


def _readings(
    name: str, labels: _Labels, layers: dict[str, Any], ridge: float
) -> Iterator[Reading]:
    classes, known = len(labels.names), labels.test[0] >= 0

    def scored(states: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
        probes = jax.vmap(lambda y: fit_linear_probe(states[0], y, classes, ridge=ridge))(
            labels.fit
        )
        predicted = jax.vmap(lambda probe: probe.logits(states[1]).argmax(-1))(probes)
        right, unseen = predicted == labels.test, known & labels.unseen
        said, true = (
            (y[0, :, None] == jnp.arange(classes)) & known[:, None]
            for y in (predicted, labels.test)
        )
        found = labels.sentences.shares(
            accuracy=(right[0] & known, known),
            unseen_words=(right[0] & unseen, unseen),
            control_task=(right[1] & known, known),
            majority_class=((labels.test[0] == majority) & known, known),
            f1=overlap_of(said, true),
        )
        return found | {"f1": f1_from(found["f1"])}, probes.converged, _are_finite(*states)

    def reading(metric: str, *found: Any, **where: Any) -> Reading:
        return Reading(f"{name}/{metric}", *found, split="val", undefined=_NO_TOKEN, **where)

    majority = jax.nn.one_hot(labels.fit[0], classes).sum(0).argmax()
    by_layer = map_layers(scored, layers)
    yield reading("majority_class", *next(iter(by_layer.values()))[0]["majority_class"])
    for layer, (found, converged, is_finite) in by_layer.items():
        own, control = ({"unconverged: raise ridge": ~done} for done in converged)
        readings = [
            *(reading(x, *found[x], layer=layer, flags=own) for x in ("accuracy", "unseen_words")),
            # It moves most with the words that the probe was fitted on, which one fit cannot show.
            reading("control_task", found["control_task"].value, layer=layer, flags=control),
            reading("f1", *found["f1"], layer=layer, labels=labels.names),
        ]
        yield from _only_if(is_finite, readings)


def _measure_linear(
    model: Model, variables: Variables, states: tuple[States, States], context: Any, key: jax.Array
) -> list[Reading]:
    (fit, test), (labels, ridge) = states, context
    layers = {layer: (fit[layer], test[layer]) for layer in fit}
    return [r for name in labels for r in _readings(name, labels[name], layers, ridge)]


def probes(task: Task) -> Signal:
    """Linear probes refitted at each checkpoint. Two fits for each layer and annotation."""
    plots, watch = [], []
    for name in _annotations(task):
        scores = [f"{name}/{metric}" for metric in ("accuracy", "unseen_words", "control_task")]
        plots += [
            Plot(
                f"Linear probe for {name}",
                scores,
                y_label="Accuracy",
                caption="What can be read off linearly at each step. Judge it against step 0, the "
                "majority class, words that the probe never saw, and a control task that gives "
                "each word a random label.",
                panels=("layer",),
                references={f"{name}/majority_class": ""},
            ),
            Plot(
                f"Linear probe for {name}, by label",
                (f"{name}/f1",),
                y_label="F1",
                panels=("layer",),
            ),
            Plot(
                f"Linear probe for {name} at the last step",
                (scores[0], f"{scores[0]}@first", *scores[1:], f"{name}/majority_class"),
                kind="table",
            ),
        ]
        watch.append(Watch(f"Probe for {name}", scores[0], "val"))
    metrics = [
        Metric(
            "*/accuracy",
            role="internal",
            meaning="how well a linear classifier reads the label off the last layer",
        ),
        Metric(
            "*/majority_class",
            role="baseline",
            of="*/accuracy",
            meaning="always the commonest label",
        ),
        Metric(
            "*/control_task",
            role="baseline",
            of="*/accuracy",
            meaning="the same probe on random labels",
        ),
        _F1,
        INTERNAL,
    ]
    return Signal(
        "probes",
        _measure_linear,
        settings=ProbeSettings(),
        prepare=_prepare_linear,
        plots=plots,
        watch=watch,
        needs_states=True,
        cost=Cost(),
        metrics=metrics,
        version="2",
    )


@dataclasses.dataclass(frozen=True)
class PaperProbeSettings(TokenSettings):
    fit_tokens: int = setting(16_384, "Labelled training tokens to fit on.", least=2)
    epochs: int = setting(30, "Passes over them.", least=1)
    width: int = setting(256, "Width of the probe.", least=1)
    dropout: float = setting(0.5, "The probe's dropout rate.", least=0, below=1)
    learning_rate: float = setting(1e-4, "The probe's Adam rate.", above=0)


def _present(tokens: _Tokens, annotation: str, classes: int) -> np.ndarray:
    """[N, C]: whether each label occurs in each token's sentence."""
    sample = tokens.sample
    labels = at_cells(sample.split.annotations[annotation], sample.cells)
    occurs = np.zeros((sample.examples.max() + 1, classes), bool)
    occurs[sample.examples[labels >= 0], labels[labels >= 0]] = True
    return occurs[tokens.examples]


def _prepare_paper(study: Study, settings: PaperProbeSettings) -> tuple[Points, Any]:
    fit = _labelled_tokens(study, "train", settings.fit_tokens)
    test = _labelled_tokens(study, "val", settings.test_tokens)
    states, options = states_of(study, fit.points), dataclasses.asdict(settings)
    options = {name: options[name] for name in ("epochs", "width", "dropout", "learning_rate")}

    @repeatable_jit
    def fit_layers(layers: Any, present: jax.Array) -> Any:
        return map_layers(
            lambda x: fit_presence_probe(x, present, key=jax.random.key(0), **options), layers
        )

    first, last = (states(study.anchors[pick(study.anchors)]()) for pick in (min, max))
    context = {}
    for name in _annotations(study.task):
        labels = tuple(study.task.labels[name])
        present = _present(fit, name, len(labels)).astype(np.float32)
        fitted = fit_layers(last, present), fit_layers(first, present)
        context[name] = labels, _present(test, name, len(labels)), *fitted
    return test.points, (context, _sentences_of(test), len(fit.places))


def _paper_scores(
    present: jax.Array, sentences: Sentences, entry: tuple[jax.Array, Layers, Layers]
) -> tuple[dict[str, Any], list[jax.Array]]:
    """Of one layer's states under its probe and its control, and whether each is finite."""
    belief, control = (jax.nn.sigmoid(apply_mlp(probe, entry[0])) for probe in entry[1:])
    said = belief > 0.5
    found = sentences.shares(
        accuracy=(said == present, 1),
        mean_accuracy=(jnp.mean(said == present, 1), 1),
        precision=(said & present, said),
        recall=(said & present, present),
        f1=overlap_of(said, present),
        control_f1=overlap_of(control > 0.5, present),
        always_yes_f1=overlap_of(jnp.ones_like(present), present),
    )
    found |= {name: f1_from(share) for name, share in found.items() if name.endswith("f1")}
    # These have no error, since a new fit moves them far more than other sentences do.
    bare = {name: found[name].value for name in ("recall", "control_f1")}
    bare |= {"confidence": belief.mean(0), "control_confidence": control.mean(0)}
    scores = found | {name: (value,) for name, value in bare.items()}
    return scores, [_are_finite(belief), _are_finite(control)]


def _paper_readings(name: str, fitted: Any, layers: States, sentences: Sentences) -> list[Reading]:
    labels, present, probes, controls = fitted
    by_layer = map_layers(
        functools.partial(_paper_scores, present, sentences),
        {layer: (x, probes[layer], controls[layer]) for layer, x in layers.items()},
    )

    def reading(metric: str, *found: Any, layer: str = "") -> Reading:
        where: dict[str, Any] = {"labels": labels, "undefined": _NO_LABEL} if found[0].ndim else {}
        return Reading(f"{name}/{metric}", *found, split="val", layer=layer, **where)

    readings = [reading("always_yes_f1", *next(iter(by_layer.values()))[0]["always_yes_f1"])]
    for layer, (scores, are_finite) in by_layer.items():
        readings.append(reading("count", present.sum(0), layer=layer))
        for metrics, is_finite in zip((_OF_PROBE, _OF_CONTROL), are_finite, strict=True):
            readings += _only_if(is_finite, (reading(x, *scores[x], layer=layer) for x in metrics))
    return readings


def _measure_paper(
    model: Model, variables: Variables, layers: States, context: Any, key: jax.Array
) -> list[Reading]:
    fitted, sentences, fitted_on = context
    by_label = (
        r for name in fitted for r in _paper_readings(name, fitted[name], layers, sentences)
    )
    return [Reading("fitted_tokens", fitted_on, split="train"), *by_label]


def paper_probes(task: Task) -> Signal:
    """TRACE's MLP probes. Fitted once, about 10 s for each layer and annotation; then cheap."""
    if task.splits["val"].branches.max() > 0:
        raise Unavailable("its labels describe whole sentences, and this task has none; use probes")
    plots, watch = [], []
    for name in _annotations(task):
        columns = (
            "count",
            "accuracy",
            "precision",
            "recall",
            "f1",
            "control_f1@first",
            "always_yes_f1",
        )
        plots += [
            Plot(
                f"Probe confidence for {name}",
                (f"{name}/confidence",),
                y_label="Mean confidence",
                caption="TRACE's probe, fitted on the last checkpoint: it shows how far each "
                "step's states agree with the final ones, not what could be read from them then. "
                "Each position is asked about its whole sentence, "
                "so rare labels are seldom predicted.",
                panels=("layer",),
                compare=True,
            ),
            Plot(
                f"Probe confidence for {name}, control",
                (f"{name}/control_confidence",),
                y_label="Mean confidence",
                caption="The same probe fitted on the first checkpoint, which at step 0 "
                "is untrained.",
                panels=("layer",),
            ),
            Plot(
                f"TRACE's probe for {name} at the last step",
                [*(f"{name}/{column}" for column in columns), "fitted_tokens"],
                caption=f"The paper's table counts {PAPERS_TOKENS:,} positions. Fitted on far "
                "fewer, the probe is undertrained, and its control most of all. Raise "
                "paper_probes.fit_tokens before you compare the two.",
                kind="table",
                panels=("layer",),
            ),
        ]
        watch.append(Watch(f"TRACE's probe for {name}", f"{name}/mean_accuracy", "val"))
    metrics = [
        Metric(
            "*/mean_accuracy",
            role="internal",
            meaning="a small network that was fitted to read the label at the last checkpoint, so "
            "it tends to rise as the model nears that",
        ),
        _F1,
        INTERNAL,
    ]
    return Signal(
        "paper_probes",
        _measure_paper,
        settings=PaperProbeSettings(),
        prepare=_prepare_paper,
        anchors=lambda steps, settings: evenly_spread(steps, 2),  # the first and the last
        plots=plots,
        watch=watch,
        needs_states=True,
        cost=Cost(),
        metrics=metrics,
        version="2",
    )
