"""A run that an earlier release trained goes on, from the state that it saved."""

import json
import tarfile

import numpy as np
import pytest

import trace_jax
from helpers import ROOT
from trace_jax import trees

ROUNDING = "rounding may differ"


def weights(run, step):
    leaves = trees.named_leaves(trace_jax.open_checkpoints(run / "checkpoints").load(step))
    # A key's bias has no gradient but rounding, which Adam scales up to a full step.
    return np.concatenate([x.ravel() for name, x in leaves.items() if "qkv/bias" not in name])


@pytest.mark.parametrize("version", [1, 2])
def test_it_ends_where_an_unbroken_run_of_today_does_and_says_that_it_may_round_otherwise(
    cli, tmp_path, version
):
    with tarfile.open(ROOT / "tests" / "fixtures" / f"format-{version}" / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old, new = tmp_path / "live", tmp_path / "new"
    config = json.loads((old / "run.json").read_text())["config"]
    assert config.get("optimiser", "adamw") == "adamw"
    status, _, said = cli("train", "--steps=34", f"--out={old}")
    assert (status, ROUNDING in said) == (0, True)

    flags = [f"--{name}={x}" for name, x in config.items() if name not in ("epochs", "steps")]
    for steps in (30, 34):
        status, _, said = cli("train", *flags, f"--steps={steps}", f"--out={new}")
        assert (status, ROUNDING in said) == (0, False)
    # The last four updates would be quite other ones without Adam's moments, or without its count.
    ours, theirs = (weights(run, 34) - weights(run, 30) for run in (new, old))
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(ours)
