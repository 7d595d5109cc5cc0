import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from trace_jax.estimators.probes import apply_mlp, fit_linear_probe, fit_presence_probe

KEY = jax.random.key(0)


def test_linear_probe_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=600)
    features = (
        rng.standard_normal((4, 10))[labels] * 0.6 + rng.standard_normal((600, 10))
    ) * np.logspace(-2, 2, 10)
    scaled = StandardScaler().fit_transform(features[:500])
    theirs = LogisticRegression(C=1 / (500 * 1e-2), tol=1e-8).fit(scaled, labels[:500])
    known = np.where(np.arange(600) < 500, labels, -1)
    ours = fit_linear_probe(jnp.asarray(features), known, 4, ridge=1e-2, tolerance=1e-5)
    assert ours.converged
    np.testing.assert_allclose(
        jax.nn.softmax(ours.logits(features[:500])), theirs.predict_proba(scaled), atol=1e-3
    )
    assert not fit_linear_probe(jnp.asarray(features), known, 4, max_iterations=2).converged


def test_presence_probe_learns_what_no_line_can():
    x = np.random.default_rng(0).standard_normal((1200, 2)).astype(np.float32)
    present = np.stack([x[:, 0] * x[:, 1] > 0, x[:, 0] > 0], 1)
    probe = fit_presence_probe(
        jnp.asarray(x[:1000]),
        jnp.asarray(present[:1000], float),
        key=KEY,
        width=64,
        learning_rate=3e-3,
    )
    assert np.all(((apply_mlp(probe, x[1000:]) > 0) == present[1000:]).mean(0) > 0.93)
