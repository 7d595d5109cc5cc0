"""A proportion at or near 0 or 1 is as unsure as a binomial count of the examples."""

import jax
import numpy as np
import pytest
import scipy.stats

import trace_jax
from helpers import QUICKLY, measured, read_rows
from trace_analysis import analyse
from trace_analysis.signals.built_in.probes import Sentences, f1_from, overlap_of
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Key
from trace_analysis.store.stored_run import StoredRun
from trace_data import Split, Task, nested_events
from trace_jax.estimators import sampling

N, T = 40, 6
TOKENS = np.random.default_rng(0).permuted(np.tile(np.arange(T) % 2, (N, 1)), axis=1)
RIGHT = 30 * np.eye(2, dtype=np.float32)
WILSON = scipy.stats.binomtest(0, N).proportion_ci(method="wilson").high / 1.96
MODEL = trace_jax.from_function(lambda w, x: (w[x], {"h": w[x]}))


def copying():
    labels = {"kind": TOKENS}
    sets = {"A": TOKENS.reshape(-1, 1)}
    split = Split(TOKENS, TOKENS, annotations=labels, target_annotations=labels, candidates=sets)
    splits = {"train": split, "val": split}
    return Task(splits, labels={"kind": ["a", "b"]}, events=nested_events("A"))


@pytest.mark.parametrize("end", [0, 1])
def test_accuracies_at_either_end_have_wilsons_interval_over_the_examples(end):
    variables = {"params": RIGHT if end else -RIGHT}
    rows, _ = measured(MODEL, copying(), variables, "performance", "events")
    for name in ("token_accuracy/val", "exact_match/train", "kind/token_accuracy/val/a"):
        assert rows[f"performance/{name}"].value == end
        assert rows[f"performance/{name}"].stderr == pytest.approx(WILSON, rel=1e-3)
    assert rows["events/C/val"].stderr == pytest.approx(WILSON, rel=1e-3)
    assert rows["performance/bleu/val"].stderr > 0.9 * WILSON


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """Always wrong, then with states of NaN, and then twice always right."""
    out, task = tmp_path_factory.mktemp("proportions"), copying()
    tables = [-RIGHT, 0 * RIGHT, RIGHT, 2 * RIGHT]
    model = trace_jax.from_function(lambda w, x: (w[x], {"h": w[x] / abs(w).max()}))
    trajectory = trace_jax.Trajectory(range(4), lambda step: {"params": tables[step]})
    signals = ["performance", "probes", "paper_probes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: None)
        settings = QUICKLY | {"paper_probes.learning_rate": 0.1, "paper_probes.epochs": 20}
        analyse(model, task, trajectory, out, signals=signals, settings=settings)
    return out


def error_of(folder, signal, metric, **where):
    row = read_rows(folder, step="3", signal=signal, metric=f"kind/{metric}", **where)[0]
    return float(row["value"]), float(row["stderr"] or "nan")


def test_a_perfect_probe_has_a_binomial_error(replayed):
    for name in ("probes/accuracy", "paper_probes/precision", "paper_probes/mean_accuracy"):
        assert error_of(replayed, *name.split("/")) == pytest.approx((1, WILSON), rel=1e-3)
    # Near 1, a miss costs F1 half of what it costs an accuracy.
    for name in ("probes/f1", "paper_probes/f1", "paper_probes/always_yes_f1"):
        assert error_of(replayed, *name.split("/")) == pytest.approx(
            (1, WILSON / (2 - 1.96 * WILSON)), rel=1e-3
        )


def test_what_a_new_fit_would_move_most_has_no_error(replayed):
    names = ("confidence", "control_confidence", "control_f1", "recall")
    for signal, metric in [("probes", "control_task"), *(("paper_probes", x) for x in names)]:
        value, error = error_of(replayed, signal, metric)
        assert np.isfinite(value)
        assert np.isnan(error)


def test_a_probe_has_no_score_on_states_that_are_not_finite(replayed):
    rows = read_rows(replayed, step="1", metric="kind/accuracy")
    assert {(row["signal"], row["value"]) for row in rows} == {
        ("probes", "nan"),
        ("paper_probes", "nan"),
    }


def test_a_change_from_0_to_1_has_a_paired_error_and_staying_at_1_has_none(replayed):
    run, key = StoredRun(RunFolder(replayed)), Key("performance", "token_accuracy", "val")

    def paired(start, stop):
        moved = run.parts(key, stop) - run.parts(key, start)
        return np.sqrt(len(moved) * moved.var(ddof=1))

    # The examples that might go the other way would each count twice.
    assert paired(0, 3) == pytest.approx(2 * WILSON, rel=1e-2)
    assert paired(2, 3) == 0


@pytest.mark.parametrize("rate", [0.002, 0.01, 0.02, 0.04, 0.06, 0.1, 0.5, 0.99])
def test_two_errors_cover_the_true_rate_near_the_ends_too(rate):
    """Exactly, over each count of 200 examples whose 5 tokens are all right or all wrong."""
    counts = np.arange(201)
    found = jax.jit(sampling.proportion)(5 * (np.arange(200)[:, None] < counts), np.full((1, 1), 5))
    covers = np.abs(found.value - rate) <= 1.96 * found.stderr
    assert scipy.stats.binom.pmf(counts, 200, rate) @ covers > 0.92


def test_errors_away_from_the_ends_are_the_spread_of_the_examples():
    few_but_long = np.array([500.0, 505, 498, 509])
    for hits, trials in ((1.0 * (np.arange(50) < 10), 1), (few_but_long, 512)):
        found = sampling.proportion(hits, np.full(len(hits), trials))
        assert found.stderr == pytest.approx(scipy.stats.sem(hits / trials), rel=1e-4)


def test_the_interval_of_an_f1_of_0_ends_at_the_f1_of_wilsons_end():
    true = np.arange(20)[:, None] < 2
    found = f1_from(
        Sentences(np.arange(20), 20).shares(f1=overlap_of(np.zeros_like(true), true))["f1"]
    )
    end = scipy.stats.binomtest(0, 2).proportion_ci(method="wilson").high
    assert 1.96 * found.stderr.item() == pytest.approx(2 * end / (1 + end), rel=1e-3)
