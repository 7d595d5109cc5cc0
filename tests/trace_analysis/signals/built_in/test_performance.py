import dataclasses

import jax
import jax.flatten_util
import numpy as np
import pytest

from helpers import (
    small_model,
    small_task,
)
from trace_analysis.replay.meter import Meter
from trace_analysis.signals import registry
from trace_analysis.signals.study import Study


def test_performance_equals_a_direct_count():
    task = small_task()
    model, variables = small_model(task)
    study, split = Study(model, task, variables), task.splits["val"]
    split = dataclasses.replace(split, logprobs=-0.5 * split.weights)
    study = dataclasses.replace(
        study, task=dataclasses.replace(task, splits=task.splits | {"val": split})
    )
    variables["params"]["head"]["bias"] = (
        np.bincount(split.targets[split.weights > 0], minlength=task.classes).astype(np.float32)
        / 40
    )
    ((rows, *_),) = Meter(registry.find("performance")(task), study, variables, chunk=1).results(
        [variables]
    )
    found = {(row.metric, row.label): row.value for row in rows if row.split == "val"}
    logits, scored = np.asarray(jax.jit(model.apply)(variables, split.inputs)[0]), split.weights > 0
    losses = -np.take_along_axis(
        np.asarray(jax.nn.log_softmax(logits)), split.targets[..., None], -1
    )[..., 0]
    predicted, noun = logits.argmax(-1), task.labels["pos"].index("NOUN")
    nouns = np.concatenate(
        [s.targets[s.target_annotations["pos"] == noun] for s in task.splits.values()]
    )
    assert found["perplexity", ""] == pytest.approx(np.exp(losses[scored].mean()), rel=1e-4)
    assert found["floor_loss", ""] == pytest.approx(0.5)
    assert (
        0
        < found["token_accuracy", ""]
        == pytest.approx(np.mean((predicted == split.targets)[scored]))
    )
    assert (
        0
        < found["pos/category_accuracy", "NOUN"]
        == pytest.approx(np.isin(predicted[split.target_annotations["pos"] == noun], nouns).mean())
    )
