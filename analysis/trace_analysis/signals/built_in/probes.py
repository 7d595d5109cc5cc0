"""Linear probes refitted at each checkpoint on each token's own label, with their baselines."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._choosing import if_finite
from trace_analysis.signals.built_in._labels import (
    Sentences,
    Tokens,
    TokenSettings,
    annotations,
    f1_scores,
    labelled_tokens,
    sentences_of,
)
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import Points, States, map_layers
from trace_analysis.signals.signal import OfStates, Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model
from trace_jax.estimators.probes import fit_linear_probe
from trace_jax.models.model import Variables
from trace_jax.settings import setting

_UNDEFINED = "no validation token of this kind"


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


def _words(*parts: Tokens) -> np.ndarray:
    """A number for each token's word type. An input such as a mask or a position is no word."""
    inputs = [tokens.sample.layout.inputs_at(tokens.cells) for tokens in parts]
    names = [name for name in inputs[0] if not re.search("mask|position|type|segment", name)]
    rows = [np.hstack([found[name] for name in names or found]) for found in inputs]
    width = max(part.shape[1] for part in rows)  # splits may be padded to different lengths
    padded = [np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in rows]
    return np.unique(np.concatenate(padded), axis=0, return_inverse=True)[1]


def _labels(study: Study, annotation: str, fit: Tokens, test: Tokens) -> _Labels:
    words = _words(fit, test)
    true = np.concatenate([fit.labels(annotation), test.labels(annotation)])
    # Hewitt and Liang's control: each word type gets one label, drawn with the true frequencies.
    drawn = np.random.default_rng(0).choice(
        true[true >= 0] if true.max() >= 0 else [-1], words.max() + 1
    )
    both, cut = np.stack([true, np.where(true >= 0, drawn[words], -1)]), len(fit.places)
    unseen = ~np.isin(words[cut:], words[:cut][true[:cut] >= 0])
    names = tuple(study.task.labels[annotation])
    return _Labels(names, both[:, :cut], both[:, cut:], unseen, sentences_of(test))


def _prepare(study: Study, settings: ProbeSettings) -> tuple[tuple[Points, Points], Any]:
    fit = labelled_tokens(study, "train", settings.fit_tokens)
    test = labelled_tokens(study, "val", settings.test_tokens)
    labels = {name: _labels(study, name, fit, test) for name in annotations(study.task)}
    return (fit.points, test.points), (labels, settings.ridge)


def _readings(
    name: str, labels: _Labels, layers: dict[str, Any], ridge: float
) -> Iterator[Reading]:
    classes, known = len(labels.names), labels.test[0] >= 0

    def fit_and_predict(states: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        probes = jax.vmap(lambda y: fit_linear_probe(states[0], y, classes, ridge=ridge))(
            labels.fit
        )
        return jax.vmap(lambda probe: probe.logits(states[1]).argmax(-1))(probes), probes.converged

    def accuracy(metric: str, right: jax.Array, among: jax.Array, **where: Any) -> Reading:
        share = labels.sentences.share(right & among, among)
        return Reading(f"{name}/{metric}", *share, split="val", undefined=_UNDEFINED, **where)

    def of_layer(layer: str, predicted: jax.Array, converged: jax.Array) -> Iterator[Reading]:
        right = predicted == labels.test
        flags = [{"unconverged: raise ridge": ~done} for done in converged]
        yield accuracy("accuracy", right[0], known, layer=layer, flags=flags[0])
        yield accuracy("unseen_words", right[0], known & labels.unseen, layer=layer, flags=flags[0])
        # It moves most with the words that the probe was fitted on, which one fit cannot show.
        control = accuracy("control_task", right[1], known, layer=layer, flags=flags[1])
        yield dataclasses.replace(control, stderr=None, parts=None)
        said, true = (
            (y[0, :, None] == jnp.arange(classes)) & known[:, None]
            for y in (predicted, labels.test)
        )
        f1 = f1_scores(said, true, labels.sentences)
        yield Reading(
            f"{name}/f1", *f1, split="val", layer=layer, labels=labels.names, undefined=_UNDEFINED
        )

    majority = jax.nn.one_hot(labels.fit[0], classes).sum(0).argmax()
    yield accuracy("majority_class", labels.test[0] == majority, known)
    for layer, found in map_layers(fit_and_predict, layers).items():
        yield from if_finite(of_layer(layer, *found), *layers[layer])


def _measure(
    model: Model, variables: Variables, states: tuple[States, States], context: Any, key: jax.Array
) -> list[Reading]:
    (fit, test), (labels, ridge) = states, context
    layers = {layer: (fit[layer], test[layer]) for layer in fit}
    return [r for name in labels for r in _readings(name, labels[name], layers, ridge)]


def probes(task: Task) -> Signal:
    """Linear probes refitted at each checkpoint. Two fits for each layer and annotation."""
    plots, watch = [], []
    for name in annotations(task):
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
    return OfStates(
        "probes",
        _measure,
        settings=ProbeSettings(),
        prepare=_prepare,
        plots=plots,
        watch=watch,
        version="2",
    )
