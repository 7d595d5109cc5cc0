import functools
import json

import jax
import numpy as np
import optax
import pytest

import circuits
import trace_jax
from helpers import dense_model, dense_task, small_model, small_task, task_of
from trace_analysis import analyse, open_run
from trace_analysis.attribution.question import skill_of
from trace_analysis.store.explained import Subject
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.weights import read_state, state_steps
from trace_data import Skill, Split, skill_task
from trace_data.skill import Example
from trace_experiments import explain, freeze, train
from trace_jax import TraceError, trees
from trace_jax.models.parts import entries_of, part_named

SGD = optax.sgd(0.05)
X = np.random.default_rng(0).standard_normal((64, 2)).astype(np.float32)


def test_a_frozen_head_keeps_every_bit_while_its_neighbour_moves(tmp_path, undrawn):
    task, (model, variables) = small_task(), small_model(small_task())
    how = {"optimiser": optax.adamw(0.01, weight_decay=0.1)}
    stages = ["performance/loss<=2.8"]
    train(model, task, tmp_path, 12, checkpoint_every=2, signals=[], stages=stages, **how)
    freeze(model, task, tmp_path, at=[0], frozen=["L0H1+feed_forward"], replicates=1, **how)
    (fork,), params = RunFolder(tmp_path).forks(), variables["params"]
    state = read_state(fork, state_steps(fork)[-1])
    frozen = entries_of(part_named(model.groups, params, "L0H1+feed_forward"), params)
    assert set(np.concatenate([np.ravel(x) for x in jax.tree.leaves(frozen)])) == {False, True}
    for name, inside in trees.named_leaves(frozen).items():
        start = trees.named_leaves(params)[name]
        np.testing.assert_array_equal(state.get(f"variables/params/{name}", start) == start, inside)


def four_heads(**options):
    """Only L0H2 reads the feature that matters, through a product that starts near 0."""

    def function(params, x):
        read = jax.numpy.stack([x[:, 1], 0 * x[:, 1], x[:, 0], 0 * x[:, 1]], axis=1)
        outputs = (read * params["w"].prod(1))[:, None, :, None] * np.array([-1, 1])
        return trace_jax.site(outputs, "heads").sum((1, 2))

    return trace_jax.from_function(function, lambda key: {"w": np.full((4, 3), 0.1)}, **options)


def test_the_head_that_a_transition_needed_is_told_from_its_control(tmp_path, unrendered):
    task = task_of(X, (X[:, 0] > 0).astype(int))
    model = four_heads(groups={"head": {f"L0H{head}": [f"w@{head}"] for head in range(4)}})
    how = {"optimiser": SGD, "batch_size": 16, "signals": ["performance"]}
    train(model, task, tmp_path, 600, checkpoint_every=20, **how)
    with pytest.raises(TraceError, match="declares its heads"):
        explain(four_heads(), task, tmp_path, optimiser=SGD, candidates=1)
    with pytest.raises(TraceError, match="Fork before that"):
        explain(model, task, tmp_path, optimiser=SGD, at=500)
    run = explain(model, task, tmp_path, optimiser=SGD, replicates=3, max_delay=60)
    (test,) = run.findings.fork_tests
    assert (test.candidates, len(test.controls)) == (("L0H2",), 1)
    verdicts = {effect.layer: effect.verdict for effect in test.effects}
    assert verdicts == {"L0H2": "delayed", test.controls[0]: "no_effect"}
    assert test.effects[0].step < test.before
    assert run.findings.plasticity is None
    top = next(row for row in run.findings.parts if row.kind == "head")
    assert (top.part, top.share) == ("L0H2", pytest.approx(1, abs=0.05))
    assert "freezing L0H2 delays it (at least" in run.report.read_text()
    curves = run.figure(f"frozen-heads-beside-their-twin-for-steps-{test.before}-and-{test.after}")
    names = {text.get_text().strip() for text in curves.legends[0].get_texts()}
    assert names == {"twin", "L0H2 frozen", f"{test.controls[0]} frozen", "threshold"}


HEADS = {f"L{layer}H{head}": [f"gates@{layer},{head}"] for layer in (0, 1) for head in (0, 1, 2)}
IS_FORMING = np.arange(6).reshape(2, 3) == 5
# Whatever the gradient, it opens the induction head's gate, most of the way by step 12.
OPENING = optax.stateless(lambda *_: {"gates": 2.0 * jax.numpy.asarray(IS_FORMING)})


def circuit(heads):
    """L1H2 becomes an induction head, fed by L0H1. L1H0 is a previous-token head all along."""

    def forward(params, ids):
        weights, gates = circuits.weights(induction=0.3, back=1)["params"], params["gates"]
        query = weights["query"] * jax.nn.sigmoid(gates)[..., None, None]
        return circuits.forward(weights | {"query": query}, ids)

    start = {"gates": np.where(IS_FORMING, -21, 21).astype(np.float32)}
    return trace_jax.from_function(forward, lambda key: start, groups={"head": heads})


def trained(model, folder):
    how = {"optimiser": OPENING, "batch_size": 4, "checkpoint_every": 1, "state_every": 1}
    signals = {"signals": ["performance", "heads"], "settings": {"heads.repeats": 8}}
    return train(model, circuits.task(), folder, 19, **how, **signals)


def test_a_control_neither_feeds_a_head_nor_holds_a_role(tmp_path, undrawn, monkeypatch):
    asked, model = [], circuit(HEADS)
    monkeypatch.setattr(
        "trace_experiments.head_tests.run_forks", lambda *_, **x: asked.append(x["roles"])
    )
    trained(model, tmp_path)
    explain(model, circuits.task(), tmp_path, optimiser=OPENING, candidates=3)
    candidates, controls = (set(asked[0][side]) for side in ("candidates", "controls"))
    assert {"L1H2", "L0H1"} < candidates
    assert controls == {"L0H0", "L0H2", "L1H1"} - candidates


def test_where_no_head_can_be_a_control_the_report_says_so(tmp_path, undrawn):
    model = circuit(HEADS | dict.fromkeys(("L0H0", "L0H2", "L1H1"), HEADS["L0H1"]))
    trained(model, tmp_path)
    run = explain(model, circuits.task(), tmp_path, optimiser=OPENING, candidates=1, replicates=2)
    (test,) = run.findings.fork_tests
    assert (test.candidates, test.controls) == (("L1H2",), ())
    assert [effect.layer for effect in test.effects] == ["L1H2"]
    assert "There are no controls" in run.report.read_text()
    # An earlier release could store a feeder as a control.
    (design,) = tmp_path.glob("explain-*/design.json")
    design.write_text(json.dumps(json.loads(design.read_text()) | {"controls": ["L0H1"]}))
    (test,) = open_run(tmp_path).findings.fork_tests
    assert (test.candidates, test.controls) == (("L1H2", "L0H1"), ())


def test_a_model_without_heads_gets_the_parts_of_its_losss_change(tmp_path, undrawn):
    model, task = dense_model(), dense_task()
    train(model, task, tmp_path, 40, optimiser=optax.sgd(0.3), checkpoint_every=8, signals=[])
    run = explain(model, task, tmp_path, optimiser=optax.sgd(0.3), between=[8, 32])
    (answer,), loss = run.findings.explained, run.array("performance", "loss").sel(split="val")
    fall = float(loss.sel(step=8) - loss.sel(step=32))
    assert (answer.parts.change, answer.subject.improved) == (pytest.approx(fall, 1e-3), fall > 0)


def test_a_folder_of_skills_is_one_skill_with_all_their_examples():
    pairs = [
        Skill("short", Split([[1, 2, 2]], [[2, 3, 4]], branches=[[0, 1, 2]]), group="both"),
        Skill("long", Split([[5, 6, 6, 6]], [[6, 7, 8, 9]], branches=[[0, 1, 2, 3]]), group="both"),
    ]
    pooled = skill_of(Subject("both", (), (0, 1), True, examples="x"), skill_task(pairs))
    examples, options = pooled.predictions()
    assert pooled.split.targets[pooled.split.weights > 0].tolist() == [2, 3, 4, 6, 7, 8, 9]
    assert (examples.tolist(), options.tolist()) == ([0] * 3 + [1] * 4, [-1, 0, 1, -1, 0, 1, 2])


def analysed(folder, weights, *skills):
    """The margin of an example is its features times the weights `a` and `b` of that step."""
    model = trace_jax.from_function(
        lambda p, x: (x @ jax.numpy.stack([p["a"], p["b"]]))[:, None] * np.array([1, 0])
    )
    saved = trace_jax.Trajectory(
        range(len(weights)),
        lambda at: {"params": dict(zip("ab", np.float32(weights[at]), strict=True))},
    )
    task = skill_task(skills)
    report = analyse(model, task, saved, folder, signals=["skills"])
    return report, functools.partial(explain, model, task, folder, checkpoints=saved)


def labelled(name, features, count, group=""):
    """Each of the `features` so many times, half of them with each label."""
    x = np.repeat(features, count, 0)
    x, labels = x * np.random.default_rng(0).uniform(0.9, 1.1, x.shape), np.arange(len(x)) % 2
    examples = [Example(place, "", ("no", "yes"), int(y)) for place, y in enumerate(labels)]
    split = Split(np.float32(x * (1 - 2 * labels[:, None])), labels)
    return Skill(name, split, kind="labels", examples=examples, group=group)


def test_a_folder_is_explained_as_the_mean_of_its_files_that_the_report_shows(tmp_path, undrawn):
    """Pooled, the many examples that lose a little would outweigh the few that gain much."""
    skills = labelled("few", [[1, 0]], 60, "both"), labelled("many", [[0, 1]], 300, "both")
    written = Skill("written", Split(np.ones((4, 2), np.float32), np.zeros(4, int)), group="both")
    _, ask = analysed(tmp_path, [(-2, 5), (2, 3)], *skills, written)
    (answer,) = ask().findings.explained
    assert (answer.subject.improved, answer.parts.change) == (True, pytest.approx(1, abs=0.1))
    assert [row.part for row in answer.parts.rows] == ["a", "b"]


def test_a_gain_in_accuracy_is_not_explained_as_a_decline(tmp_path, undrawn, capsys):
    skill = labelled("habit", [[1, 0], [0, 1]], 20)
    _, ask = analysed(tmp_path, [(-1, 9), (1, 2)], skill)
    assert ask().findings.explained == ()
    assert "--between=0,1" in capsys.readouterr().err
    page = ask(between=[0, 1]).report.read_text()
    assert ("got worse" in page, "the other way, from 50.0% to 100.0%" in page) == (False, True)


def test_a_report_says_how_to_ask_and_how_little_of_a_change_a_span_holds(
    tmp_path, undrawn, capsys
):
    weights = [(a, 0) for a in (-1, 1, 9, 9, -1)]
    report, ask = analysed(tmp_path, weights, labelled("habit", [[1, 0]], 40))
    assert "trace_experiments.explain" in report.read_text()
    page = ask().report.read_text()
    assert "20% of its range" in page and "Which parts" in page
    assert "--between=3,4" in capsys.readouterr().err
    assert "Its accuracy went from 0.0% to 100.0%" in page
    assert "Its accuracy stayed at 100.0%" in ask(between=[1, 2]).report.read_text()
