import numpy as np

import trace_jax
from helpers import measured
from trace_data import Split, Task

N_BETA, LOCALISATION = 20.0, 10.0
SETTINGS = {"n_beta": N_BETA, "localisation": LOCALISATION, "chains": 32, "examples": 4096}
SETTINGS |= {"steps": 1500, "step_size": 0.02, "by": "head"}


def refined(step_size=0.02):
    """Least squares at its minimum, on two kinds of example that use the weights differently."""
    rng, kinds = np.random.default_rng(0), np.arange(4096) % 2
    x = rng.standard_normal((4096, 4)) * np.array([[2, 1, 0.2, 0.5], [0.3, 1, 1.5, 0.5]])[kinds]
    x[:, 2] += 0.5 * x[:, 1]
    split = Split(x, np.zeros(4096), target_annotations={"kind": kinds})
    task = Task({"train": split, "val": split}, labels={"kind": ["a", "b"]})
    model = trace_jax.from_function(
        lambda p, x: x @ p["w"],
        criterion=lambda y, t: (y - t) ** 2 / 2 + 3,
        groups={"head": {"first": ["w@:2"], "second": ["w@2:"]}},
    )
    settings = {
        f"refined_coefficient__{k}": v for k, v in (SETTINGS | {"step_size": step_size}).items()
    }
    variables = {"params": {"w": np.zeros(4, np.float32)}}
    return measured(model, task, variables, "refined_coefficient", **settings)[0], x, kinds


def test_coefficients_and_susceptibilities_have_their_closed_forms():
    rows, x, kinds = refined()
    hessian = x.T @ x / len(x)
    everything = np.linalg.inv(N_BETA * hessian + LOCALISATION * np.eye(4))
    for part, own in (("first", np.s_[:2, :2]), ("second", np.s_[2:, 2:])):
        covariance = np.zeros((4, 4))
        covariance[own] = np.linalg.inv(N_BETA * hessian[own] + LOCALISATION * np.eye(2))
        rise = np.trace(hessian @ covariance) / 2
        expected = {f"llc/train/{part}": N_BETA * rise}
        for kind, name in enumerate("ab"):
            lead = hessian - x[kinds == kind].T @ x[kinds == kind] / 2048
            expected[f"susceptibility/train/{part}, {name}"] = (
                np.trace(hessian @ covariance @ lead @ covariance)
                + rise * np.trace(lead @ (covariance - everything))
            ) / 2
        for path, value in expected.items():
            row = rows[f"refined_coefficient/{path}"]
            assert abs(row.value - value) < 3 * row.stderr < 0.6 * abs(value), path
            assert not row.note


def test_chains_that_diverge_give_no_value():
    rows, *_ = refined(step_size=1.0)
    assert np.isnan(rows["refined_coefficient/llc/train/first"].value)
    assert all("diverged" in row.note for row in rows.values())
