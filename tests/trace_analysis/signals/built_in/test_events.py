import jax
import numpy as np
import pytest

from trace_analysis.signals.built_in.performance import NO_CHOICE, events, factorise
from trace_analysis.signals.study import Study
from trace_data import (
    DataError,
    Split,
    Task,
    alchemy_task,
    generate_episodes,
    nested_events,
)
from trace_data.alchemy.episodes import chemistries
from trace_jax.models.model import PackedModel


def factors(task, guess):
    signal = events(task)
    batches, context = signal.prepare(
        Study(PackedModel(None, scorer=None), task, {}), signal.settings
    )
    truth = batches.targets.reshape(-1)[context.outputs]
    readings = jax.jit(lambda p: list(factorise(p, context)))(guess(truth, context))
    found = {reading.metric: np.asarray(reading.value) for reading in readings}
    # An empty array would pass every comparison with a number.
    for event in task.events:
        groups = len(task.labels[event.by]) if event.by else 1
        for metric in (event.name, f"chance({event.name})", f"trials({event.name})"):
            assert found[metric].shape == (groups,), metric
    return found


def test_a_prediction_that_was_never_made_leaves_the_factors_undefined():
    task = alchemy_task(*generate_episodes("withheld"), encoding="transitions")
    found = factors(
        task, lambda truth, _: np.where(np.arange(len(truth))[:, None], truth, NO_CHOICE)
    )
    assert np.isnan([found["A"], found["hits(A)"], found["chance(A)"]]).tolist() == [
        [True],
        [True],
        [False],
    ]


CHANCE = {
    ("withheld", 2): {
        "B|A": 1 / 2,
        "C|AB": 1 / 4,
        "wrong_half|A": 1 / 2,
        "adjacent|A": 3 / 8,
        "wrong_adjacent|A": 1 / 4,
        "reward_adjacent|A": [3 / 8, 1 / 2, 1 / 2, 3 / 8],
        "C|reward_adjacent": [1 / 3, 1 / 4, 1 / 4, 1 / 3],
    },
    ("composition", 2): {"R|A": 3 / 8, "C|AR": 1 / 3},
    ("composition", 3): {"R|A": 1 / 2, "C|AR": 1 / 4},
    ("decomposition", 2): {"B|A": 1 / 2, "C|AB": 1 / 4, "EN|A": 6 / 8, "NR|EN": 4 / 6},
}


@pytest.mark.parametrize(("kind", "hops"), CHANCE)
def test_a_guesser_scores_chance_and_the_factors_multiply(kind, hops):
    task = alchemy_task(*generate_episodes(kind, hops)[::-1], encoding="transitions")
    rng = np.random.default_rng(0)

    def guess(truth, context):
        present = np.take_along_axis(context.sets["A"], rng.integers(8, size=(*truth.shape, 1)), 2)[
            ..., 0
        ]
        return np.where(rng.random(truth.shape) < 0.8, present, rng.integers(108, size=truth.shape))

    found = factors(task, guess)
    assert found["chance(A)"] == pytest.approx(8 / 108)
    assert found["A"] == pytest.approx(0.8 + 0.2 * 8 / 108, abs=0.015)
    for name, chance in CHANCE[kind, hops].items():
        np.testing.assert_allclose(found[f"chance({name})"], chance, rtol=1e-6)
        assert np.all(abs(found[name] - chance) < 4 * np.sqrt(0.25 / found[f"trials({name})"]))
    assert np.prod([found[e.name] for e in task.events if e.stage]) == pytest.approx(
        found["C"][0], rel=1e-5
    )
    perfect = factors(task, lambda truth, _: truth)
    assert all(perfect[e.name] == pytest.approx(1) for e in task.events if e.stage)


def test_a_conditional_with_no_trials_is_undefined():
    task = alchemy_task(*generate_episodes("withheld"), encoding="transitions")
    absent = np.setdiff1d(np.arange(108), chemistries())[0]
    found = factors(task, lambda truth, _: np.full_like(truth, absent))
    assert found["A"] == 0
    assert np.isnan(found["B|A"])


def test_sets_that_do_not_nest_are_refused():
    split = Split(np.zeros((1, 2), int), np.array([1]), candidates={"A": [[0, 1]], "B": [[1, 2]]})
    with pytest.raises(DataError, match="not within"):
        Task({"train": split, "val": split}, events=nested_events("A", "B"))
