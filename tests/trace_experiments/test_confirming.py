"""Forks that test culprits, in a run of our own where each example has a weight to itself."""

import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trace_jax
from trace_analysis.attribution.question import Question
from trace_analysis.findings.confirmation import confirmation_of
from trace_analysis.report.confirmation import sentence
from trace_analysis.store.explained import Subject, begin
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_data import Skill, Split, Task, training_data_of
from trace_experiments import confirmation, train, training
from trace_experiments.experiment import for_forking
from trace_experiments.spec import Explaining

pytestmark = pytest.mark.usefixtures("undrawn")


def asked(out, target):
    """Training takes every output from 0 to 1, and the skill wants `target` of examples 1 and 2."""
    inputs, sgd = np.eye(12), optax.sgd(0.2)
    split, skill = Split(inputs, np.ones(12)), Skill("x", Split(inputs[1:3], np.full(2, target)))
    task = Task({"train": split, "val": split}, skills=[skill])
    model = trace_jax.from_function(
        lambda p, x: x @ p["w"],
        lambda key: {"w": jnp.zeros(12)},
        criterion=lambda outputs, targets: (outputs - targets) ** 2,
    )
    train(model, task, out, 60, optimiser=sgd, batch_size=4, checkpoint_every=6, signals=["skills"])
    experiment = for_forking(folder := RunFolder(out), model, task, sgd, (), None)
    subject = Subject("x", ["skills", "loss", "", "", "x"], [0, 6, 12, 18, 24], target > 0)
    trajectory, data = training.trajectory_of(experiment), training_data_of(split, task)
    question = Question(subject, begin(folder, subject), experiment.study, trajectory, skill)

    def confirm(culprits, **spec):
        confirmation.confirm(experiment, question, data, culprits, Explaining(**spec))
        blamed = types.SimpleNamespace(culprits=culprits, digest=data.digest)
        return confirmation_of(StoredRun(folder), question.folder, blamed)

    return confirm


def test_half_of_the_examples_that_made_a_skill_worse_take_half_of_that_away(tmp_path):
    found = asked(tmp_path, target=-1.0)([1, 7], until=24)
    assert found.verdict in ("confirmed", "unresolved") and found.forked.until == 24
    assert found.forked.without.share.mean == pytest.approx(0.5, abs=0.06)
    assert "of the decline by step 24 goes" in sentence(found)


def test_forks_go_as_far_as_the_time_allows(tmp_path, monkeypatch):
    confirm = asked(tmp_path, target=1.0)
    monkeypatch.setattr(confirmation._Forks, "seconds", lambda self, until: 60.0 * until)
    refused = confirm([1, 2], minutes=9 * 5)
    assert (refused.verdict, refused.forked) == ("unconfirmed", None)
    assert refused.remedy.startswith("explain(..., minutes=")
    short = confirm([1, 2], minutes=9 * 30)
    assert (short.verdict, short.forked.until) == ("confirmed", 24)
    assert short.forked.without.share.mean == 1 and "until=60" in short.remedy
    with pytest.warns(UserWarning, match="The earlier forks stand"):
        assert confirm([1, 2], minutes=9 * 30, until=60) == short
    whole = confirm([1, 2], minutes=9 * 70, until=60)
    assert (whole.verdict, whole.forked.until, whole.remedy) == ("confirmed", 60, "")


def test_replicates_are_added_while_there_is_time(tmp_path, monkeypatch):
    scores = confirmation._Forks.scores

    def noisy(forks, arm, replicate, steps):
        noise = 0.5 * (-1) ** replicate * (arm == "without")
        return (x + noise * (k > 0) for k, x in enumerate(scores(forks, arm, replicate, steps)))

    monkeypatch.setattr(confirmation._Forks, "scores", noisy)
    found = asked(tmp_path, target=1.0)([1, 2], minutes=600)
    assert found.verdict == "confirmed" and found.forked.replicates > 5
