import jax
import numpy as np
import pytest
import sacrebleu
import scipy.stats

from trace_jax.estimators.sampling import bleu, ratio


def test_bleu_matches_sacrebleu():
    rng = np.random.default_rng(0)
    reference, lengths = rng.integers(4, size=(50, 12)), rng.integers(1, 13, 50)
    predicted = np.where(rng.random((50, 12)) < 0.7, reference, rng.integers(4, size=(50, 12)))
    texts = [
        [" ".join(map(str, row[:n])) for row, n in zip(x, lengths, strict=True)]
        for x in (predicted, reference)
    ]
    theirs = sacrebleu.corpus_bleu(
        texts[0], [texts[1]], tokenize="none", smooth_method="none"
    ).score
    assert 100 * bleu(
        predicted, reference, np.arange(12) < lengths[:, None]
    ).value == pytest.approx(theirs, rel=1e-5)


def test_the_error_of_bleu_is_its_spread_over_other_sentences():
    rng = np.random.default_rng(0)
    reference = rng.integers(4, size=(100, 80, 12))
    right = rng.random(reference.shape) < rng.uniform(0.4, 1, (100, 80, 1))
    found = jax.vmap(bleu)(np.where(right, reference, 5), reference, np.ones_like(right))
    assert found.stderr.mean() == pytest.approx(float(found.value.std()), rel=0.2)


def test_ratio_counts_examples_not_their_correlated_tokens():
    right = np.random.default_rng(0).random(100) < 0.3
    assert ratio(10.0 * right, np.full(100, 10.0)).stderr == pytest.approx(
        scipy.stats.sem(right), rel=1e-5
    )
