"""The scores of skills, against each option run by itself."""

import dataclasses

import numpy as np
import pytest
import scipy.special
import torch

import trace_analysis
import trace_jax
from helpers import curve, read_rows
from planted_skills import WORDS, branched, random_cases
from torch_models import opened, tiny
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_data import DataError, Skill, Split, Task, skill_task
from trace_data.skill import Example

TABLE = np.random.default_rng(0).normal(size=(WORDS, WORDS)).astype(np.float32)
BIGRAMS = trace_jax.from_function(lambda table, ids: table[ids])


def by_hand(logits_of, cases, rights):
    """For each example: the right option's summed loss, its tokens, and the margin."""
    found = []
    for (prompt, *options), right in zip(cases, rights, strict=True):
        scores = []
        for option in options:
            ids = np.array([*prompt, *option])
            logprobs = scipy.special.log_softmax(np.float64(logits_of(ids[:-1])), -1)
            scores.append(logprobs[np.arange(len(ids) - 1), ids[1:]].sum())
        tokens = len(prompt) + len(options[right]) - 1
        found.append((-scores[right], tokens, scores[right] - np.delete(scores, right).max()))
    return np.array(found).T


def measure(folder, model, variables, task, signals=("skills",), **settings):
    with trace_analysis.Monitor(model, task, folder, signals=signals, settings=settings) as monitor:
        values = monitor.measure(0, variables)
    return values, StoredRun(RunFolder(folder))


def error_of(folder, metric, label):
    (row,) = read_rows(folder, signal="skills", metric=metric, label=label)
    return float(row["stderr"])


@pytest.mark.parametrize("packed", [False, True])
def test_scores_are_those_of_each_option_run_alone(tmp_path, packed, undrawn):
    """Skills of unlike lengths, sizes and numbers of options share pools."""
    model, variables, logits_of = BIGRAMS, {"params": TABLE}, lambda ids: TABLE[ids]
    if packed:
        network = tiny("llama")
        model, variables = opened(network, tmp_path / "model")[0], network.state_dict()
        logits_of = torch.no_grad()(lambda ids: network(torch.tensor(ids)[None]).logits[0].numpy())
    drawn = {"short": random_cases(0, 40, 2, 4), "mixed": random_cases(1, 7, 4, 9)}
    drawn["mixed"][0][2][0] *= 600 // len(drawn["mixed"][0][2][0])  # it needs a pool of its own
    skills = [branched(name, *cases, group="both") for name, cases in drawn.items()]
    values, run = measure(folder := tmp_path / "run", model, variables, skill_task(skills))
    means, errors = [], []
    for name, (cases, rights) in drawn.items():
        loss, tokens, margins = by_hand(logits_of, cases, rights)
        stored = run.array("skills", f"example_margin/{name}", 0)
        np.testing.assert_allclose(stored.value, margins, atol=1e-3)
        assert stored.coords["example"].tolist() == list(range(0, 3 * len(cases), 3))
        each = run.array("skills", f"example_loss/{name}", 0).value
        np.testing.assert_allclose(each, loss / tokens, rtol=1e-4)
        assert values[f"skills/loss/{name}"] == pytest.approx(loss.sum() / tokens.sum(), 1e-4)
        assert values[f"skills/accuracy/{name}"] == pytest.approx(np.mean(margins > 0))
        chance = np.mean([1 / (len(case) - 1) for case in cases])
        assert values[f"skills/chance/{name}"] == pytest.approx(chance)
        means.append(margins.mean())
        errors.append(margins.std(ddof=1) / len(margins) ** 0.5)
        assert error_of(folder, "margin", name) == pytest.approx(errors[-1], 1e-3)
    assert values["skills/margin/both"] == pytest.approx(np.mean(means), abs=1e-3)
    assert error_of(folder, "margin", "both") == pytest.approx(np.hypot(*errors) / 2, 1e-3)
    # Its seven examples are each a part, so their spread gives the same error.
    parts = run.parts(next(k for k in run.metrics if k.path == "skills/margin/mixed"), 0)
    assert np.sqrt(16 / 15 * np.sum(parts**2)) == pytest.approx(errors[-1], 2e-3)


def test_each_token_of_a_completion_is_kept_and_a_sample_is_the_stored_one(tmp_path, undrawn):
    ids = np.random.default_rng(2).integers(WORDS, size=(9, 6))
    weights = np.arange(5) >= np.arange(9)[:, None] % 4
    skill = Skill("answers", Split(ids[:, :-1], ids[:, 1:], weights), owners=np.arange(9) // 2)
    settings = {"skills.examples": 3}
    values, run = measure(tmp_path, BIGRAMS, {"params": TABLE}, skill_task([skill]), **settings)
    (kept,) = run.skills()
    rows = np.isin(np.arange(9) // 2, [example.place for example in kept.examples])
    losses = -scipy.special.log_softmax(TABLE, -1)[ids[:, :-1], ids[:, 1:]][rows][weights[rows]]
    assert (kept.kind, len(kept), set(values)) == ("completions", 3, {"skills/loss/answers"})
    np.testing.assert_allclose(run.array("skills", "token_loss/answers", 0).value, losses, 1e-5)
    assert values["skills/loss/answers"] == pytest.approx(losses.mean(), 1e-5)


def test_a_model_that_only_gives_one_answer_is_flagged_and_ties_score_chance(tmp_path, undrawn):
    """The answers change places, and nine in ten of the right ones are yes."""
    yes, no = 1, 2
    cases = [[[3 + (i % 10 == 0)], *([[yes], [no]][:: 1 - 2 * (i % 2)])] for i in range(40)]
    texts = [["It is yes .", "It is no ."][:: 1 - 2 * (i % 2)] for i in range(40)]
    rights = [(i % 2) ^ (i % 10 == 0) for i in range(40)]
    task = skill_task([branched("asked", cases, rights, texts)])
    tables = np.zeros((3, WORDS, WORDS), np.float32)
    tables[1:, :, yes], tables[2, 4, no] = 1, 2
    with trace_analysis.Monitor(BIGRAMS, task, tmp_path, signals=["skills"]) as monitor:
        found = [monitor.measure(step, {"params": table}) for step, table in enumerate(tables)]
    rows = read_rows(tmp_path, signal="skills", metric="accuracy")
    assert [float(row["value"]) for row in rows] == pytest.approx([0.5, 0.9, 1])
    assert [row["note"] for row in rows] == ["", "constant answer", ""]
    assert [x["skills/commonest_answer/asked"] for x in found[1:]] == pytest.approx([1, 0.9])


def test_a_habit_that_is_never_shown_is_no_constant_answer(tmp_path, undrawn):
    cases, texts = [[[3 + i % 2], [1], [2]] for i in range(40)], [["Done !", "Done ."]] * 40
    task, table = skill_task([branched("habit", cases, [0] * 40, texts)]), np.zeros_like(TABLE)
    table[:, 2] = 1
    measure(tmp_path, BIGRAMS, {"params": table}, task)
    (row,) = read_rows(tmp_path, signal="skills", metric="accuracy")
    assert (float(row["value"]), row["note"]) == (0, "")


def test_a_classifier_chooses_among_its_classes(tmp_path, undrawn):
    inputs, targets = np.arange(WORDS), np.arange(WORDS) % 3
    examples = [Example(i, "", ["a", "b", "c"], right) for i, right in enumerate(targets)]
    skill = Skill("sorting", Split(inputs, targets), kind="labels", examples=examples)
    values, _ = measure(tmp_path, BIGRAMS, {"params": TABLE[:, :3]}, skill_task([skill]))
    logprobs = scipy.special.log_softmax(TABLE[:, :3], -1)
    assert values["skills/loss/sorting"] == pytest.approx(-logprobs[inputs, targets].mean(), 1e-5)
    assert values["skills/accuracy/sorting"] == pytest.approx(
        np.mean(logprobs.argmax(1) == targets)
    )


def test_another_signal_reads_a_skill_beside_the_splits(tmp_path, undrawn):
    cases, rights = random_cases(3, 10, 3, 4)
    other = Split(np.ones((4, 3), int), np.ones((4, 3), int))
    task = Task({"train": other, "val": other}, skills=[branched("my-skill", cases, rights)])
    signals = ["performance", "performance@my-skill"]
    values, _ = measure(tmp_path, BIGRAMS, {"params": TABLE}, task, signals)
    loss, tokens, _ = by_hand(lambda ids: TABLE[ids], cases, rights)
    on_skill = values["performance_on_my_skill/loss/my-skill"]
    assert on_skill == pytest.approx(loss.sum() / tokens.sum(), 1e-5)
    assert values["performance/loss/val"] == pytest.approx(-scipy.special.log_softmax(TABLE[1])[1])
    with pytest.raises(trace_jax.TraceError, match="my-skill"):
        trace_analysis.Monitor(BIGRAMS, task, tmp_path, signals=["heads@my_skill"])


def test_an_edited_skill_is_measured_again_in_the_same_folder(tmp_path, undrawn):
    cases, rights = random_cases(4, 10, 2, 4)
    task = skill_task([branched("pairs", cases, rights)])
    edited = dataclasses.replace(task, skills=[branched("pairs", cases, [1 - x for x in rights])])
    saved = trace_jax.Trajectory([0], lambda step: {"params": TABLE})
    margins = []
    for given in (task, edited):
        trace_analysis.analyse(BIGRAMS, given, saved, tmp_path, signals=["skills"])
        run = StoredRun(RunFolder(tmp_path))
        margins.append(run.array("skills", "example_margin/pairs", 0).value)
        assert run.skills()[0].rights.tolist() == given.skills[0].rights.tolist()
    np.testing.assert_allclose(margins[0], -margins[1], rtol=1e-5)


def test_skills_that_cannot_be_scored_are_refused(tmp_path):
    with pytest.raises(DataError, match="every option of every example"):
        Skill(
            "x",
            Split([[1, 1]], [[2, 3]], [[1, 0]], branches=[[1, 2]]),
            examples=[Example(0, "", "ab")],
        )
    fine, beyond = (Skill(f"up to {x}", Split([[1]], [[x]])) for x in (2, WORDS))
    with pytest.raises(DataError, match="Two skills are named"):
        skill_task([fine, fine])
    task = dataclasses.replace(skill_task([fine]), skills=[fine, beyond])
    with pytest.raises(trace_jax.TraceError, match="own tokenizer"):
        measure(tmp_path, BIGRAMS, {"params": TABLE}, task)


def test_an_added_skill_does_not_hide_the_others_at_deleted_checkpoints(tmp_path, undrawn):
    kept, member, edited, added = (
        branched(name, *random_cases(seed, 20, 2, 3), group=group)
        for seed, (name, group) in enumerate([("kept", ""), ("a", "g"), ("b", "g"), ("new", "")])
    )
    task = skill_task([kept, member, edited])
    edited = branched("b", *random_cases(9, 20, 2, 3), group="g")
    for steps, skills in (([1, 2, 3], task.skills), ([3, 4], [added, kept, member, edited])):
        saved = trace_jax.Trajectory(steps, lambda step: {"params": TABLE * step})
        given = dataclasses.replace(task, skills=skills)
        trace_analysis.analyse(BIGRAMS, given, saved, tmp_path, signals=["skills"])
    firsts = {"kept": 1, "a": 1, "b": 3, "g": 3, "new": 3}
    for name, first in firsts.items():
        assert list(curve(tmp_path, metric="margin", label=name)) == list(range(first, 5))
    run = trace_analysis.open_run(tmp_path)
    assert {one.name: one.overall.first.step for one in run.findings.skills} == firsts
    margins = by_hand(lambda ids: TABLE[ids], *random_cases(0, 20, 2, 3))[2]
    np.testing.assert_allclose(run.examples("kept").step_1, margins, atol=1e-4)
    assert run.array("skills", "example_margin/new").shape == (2, 20)
    assert any("new was scored at only 2 of the 4 steps" in x for x in run.findings.cautions)
