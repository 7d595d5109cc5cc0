"""TRACE's probes (B.6, B.7): MLPs fitted on the last checkpoint and applied to every one.

Each position is asked which labels occur anywhere in its sentence. The control is fitted in the
same way on the first checkpoint.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._choosing import if_finite
from trace_analysis.signals.built_in._labels import (
    Tokens,
    TokenSettings,
    annotations,
    f1_scores,
    labelled_tokens,
    sentences_of,
)
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import Points, States, map_layers, repeatable_jit, states_of
from trace_analysis.signals.signal import OfStates, Reading, Signal, Unavailable, evenly_spread
from trace_analysis.signals.study import Study, at_cells
from trace_data import Task
from trace_data.absynth.published import PAPERS_TOKENS
from trace_jax import Model
from trace_jax.estimators.mlp import apply_mlp
from trace_jax.estimators.probes import fit_presence_probe
from trace_jax.models.model import Variables
from trace_jax.settings import setting

_UNDEFINED = "the label never occurs or is never predicted"


@dataclasses.dataclass(frozen=True)
class PaperProbeSettings(TokenSettings):
    fit_tokens: int = setting(16_384, "Labelled training tokens to fit on.", least=2)
    epochs: int = setting(30, "Passes over them.", least=1)
    width: int = setting(256, "Width of the probe.", least=1)
    dropout: float = setting(0.5, "The probe's dropout rate.", least=0, below=1)
    learning_rate: float = setting(1e-4, "The probe's Adam rate.", above=0)


def _anchors(steps: Sequence[int], settings: PaperProbeSettings) -> list[int]:
    return evenly_spread(steps, 2)


def _present(tokens: Tokens, annotation: str, classes: int) -> np.ndarray:
    """[N, C]: whether each label occurs in each token's sentence."""
    sample = tokens.sample
    labels = at_cells(sample.split.annotations[annotation], sample.cells)
    occurs = np.zeros((sample.examples.max() + 1, classes), bool)
    occurs[sample.examples[labels >= 0], labels[labels >= 0]] = True
    return occurs[tokens.examples]


def _prepare(study: Study, settings: PaperProbeSettings) -> tuple[tuple[Points], Any]:
    fit = labelled_tokens(study, "train", settings.fit_tokens)
    test = labelled_tokens(study, "val", settings.test_tokens)
    states, options = states_of(study, fit.points), dataclasses.asdict(settings)
    options = {name: options[name] for name in ("epochs", "width", "dropout", "learning_rate")}

    @repeatable_jit
    def fit_layers(layers: Any, present: jax.Array) -> Any:
        return map_layers(
            lambda x: fit_presence_probe(x, present, key=jax.random.key(0), **options), layers
        )

    first, last = (states(study.anchors[pick(study.anchors)]()) for pick in (min, max))
    context = {}
    for name in annotations(study.task):
        labels = tuple(study.task.labels[name])
        present = _present(fit, name, len(labels)).astype(np.float32)
        fitted = fit_layers(last, present), fit_layers(first, present)
        context[name] = labels, _present(test, name, len(labels)), *fitted
    return (test.points,), (context, sentences_of(test), len(fit.places))


def _measure(
    model: Model, variables: Variables, states: tuple[States], context: Any, key: jax.Array
) -> list[Reading]:
    (fitted, sentences, fitted_on), one = context, jnp.ones(())
    (layers,) = states
    readings = [Reading("fitted_tokens", fitted_on, split="train")]
    for name, (labels, present, probes, controls) in fitted.items():
        where: dict[str, Any] = {"split": "val", "labels": labels, "undefined": _UNDEFINED}
        always = f1_scores(jnp.ones_like(present), present, sentences)
        readings.append(Reading(f"{name}/always_yes_f1", *always, **where))
        beliefs = map_layers(
            lambda entry: [jax.nn.sigmoid(apply_mlp(probe, entry[0])) for probe in entry[1:]],
            {layer: (x, probes[layer], controls[layer]) for layer, x in layers.items()},
        )
        for layer, (belief, control) in beliefs.items():
            said, at = belief > 0.5, where | {"layer": layer}
            overall = sentences.share(jnp.mean(said == present, 1), one)
            # Some have no error, since a new fit moves them far more than other sentences do.
            scores: dict[str, Any] = {
                "confidence": (belief.mean(0),),
                "accuracy": sentences.share(said == present, one),
                "precision": sentences.share(said & present, said),
                "recall": (sentences.share(said & present, present).value,),
                "f1": f1_scores(said, present, sentences),
            }
            of_probe = [
                *(Reading(f"{name}/{metric}", *found, **at) for metric, found in scores.items()),
                Reading(f"{name}/mean_accuracy", *overall, split="val", layer=layer),
            ]
            control_f1 = f1_scores(control > 0.5, present, sentences).value
            of_control = [
                Reading(f"{name}/control_confidence", control.mean(0), **at),
                Reading(f"{name}/control_f1", control_f1, **at),
            ]
            readings += [
                Reading(f"{name}/count", present.sum(0), **at),
                *if_finite(of_probe, belief),
                *if_finite(of_control, control),
            ]
    return readings


def paper_probes(task: Task) -> Signal:
    """TRACE's MLP probes. Fitted once, about 10 s for each layer and annotation; then cheap."""
    if task.splits["val"].branches.max() > 0:
        raise Unavailable("its labels describe whole sentences, and this task has none; use probes")
    plots, watch = [], []
    for name in annotations(task):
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
    return OfStates(
        "paper_probes",
        _measure,
        settings=PaperProbeSettings(),
        prepare=_prepare,
        anchors=_anchors,
        plots=plots,
        watch=watch,
        version="2",
    )
