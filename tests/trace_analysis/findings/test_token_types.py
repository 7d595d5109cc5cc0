"""Habits among made-up losses, and what must not pass for one."""

import numpy as np
import pytest

from trace_analysis import analyse, open_run
from trace_analysis.findings.token_types import Followed, token_types
from trace_data import Split, Task
from trace_jax import Trajectory, from_function

NAMES = [f" w{number}" for number in range(3000)]


def text(rng, examples=300, length=80):
    odds = 1 / np.arange(1, len(NAMES) + 1)
    return rng.choice(len(NAMES), (examples, length), p=odds / odds.sum())


def found_in(ids, gains):
    rows, columns = np.nonzero(np.ones_like(ids))
    losses = {0: np.full(ids.size, 9.0), 7: 9 - gains.ravel()}
    return token_types(Followed(Split(ids, ids), rows, columns, rows), losses, NAMES, rows)


def test_a_habit_made_of_the_commonest_tokens_stands_out_whole():
    rng = np.random.default_rng(0)
    ids, gains = text(rng), 1 + rng.normal(size=(300, 80))
    ids[::3, -3:] = 2, 0, 1
    gains[::3, -3:] += 4
    gains[ids == 40] -= 3
    found = found_in(ids, gains)
    (habit,), (lost,) = found.gained, found.lost
    assert (habit.text, lost.text) == (" w2 w0 w1", " w40")
    assert habit.examples >= 100 and 4 < habit.gain < 5.2


def test_a_repeated_token_is_one_phrase_with_the_error_of_its_examples():
    rng = np.random.default_rng(1)
    ids, gains = text(rng).clip(1), rng.normal(size=(300, 80))
    ids[:, -3:] = 0
    gains[:, -3:] += 5 + rng.normal(size=(300, 1))
    (habit,), means = found_in(ids, gains).gained, gains[:, -3:].mean(1)
    assert (habit.text, habit.tokens, habit.examples) == (" w0 w0 w0", 900, 300)
    assert (habit.gain, habit.error) == pytest.approx((means.mean(), means.std(ddof=1) / 300**0.5))


NOISES = {
    "heavy tails": lambda rng: rng.standard_t(2, (300, 80)),
    "skewed": lambda rng: rng.lognormal(0, 1.2, (300, 80)) - np.exp(0.72),
    "shared by an example": lambda rng: rng.normal(size=(300, 1)) + rng.normal(0, 0.3, (300, 80)),
    "all gain alike": lambda rng: 4 + rng.normal(size=(300, 80)),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_over_thousands_of_types_gives_no_finding(noise):
    rngs = map(np.random.default_rng, range(10))
    found = [found_in(text(rng), NOISES[noise](rng)) for rng in rngs]
    assert min(one.compared for one in found) > 1000
    assert sum(bool(one.gained or one.lost) for one in found) <= 1


def test_a_type_that_is_rare_or_nearly_all_in_one_example_is_no_finding():
    rng = np.random.default_rng(2)
    ids, gains = text(rng).clip(2), rng.normal(size=(300, 80))
    ids[:4, 5], ids[7], ids[8:14, 3] = 0, 1, 1
    gains[:4, 5], gains[7] = 8, 8
    assert found_in(ids, gains).gained == ()


def test_on_a_corpus_a_habit_is_found_and_its_last_document_is_not(tmp_path, undrawn):
    """The last tenth has a word of its own, whose loss rises more than the habit's falls."""
    ids = np.random.default_rng(0).integers(2, 30, (200, 21))
    ids[::2, 10], ids[180:, 3:9] = 0, 1
    split = Split(ids[:, :-1], ids[:, 1:])
    task = Task({"train": split, "val": split}, token_names=["<b>", *NAMES[1:30]])
    model = from_function(lambda bias, x: bias + 0 * x[..., None])
    biases = np.float32([[-6, 0, *[0] * 28], [0, -9, *[0] * 28]])
    saved = Trajectory([0, 1], lambda step: {"params": biases[step]})
    page = analyse(model, task, saved, tmp_path, signals=["tokens"]).read_text()
    found = open_run(tmp_path).findings.token_types
    assert ([x.text for x in found.gained], found.lost) == (["<b>"], ())
    assert found.gained[0].gain == pytest.approx(6, abs=1e-3)
    assert "the loss fell most for “&lt;b&gt;” (9.37 to 3.37" in page.partition("</header>")[0]
