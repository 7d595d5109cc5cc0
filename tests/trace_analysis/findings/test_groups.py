"""Only true seeds are averaged."""

import shutil

import numpy as np
import optax
import pytest
import scipy.stats

from helpers import dense_model, dense_task, findings
from trace_analysis import analyse, compare, open_run
from trace_experiments import train
from trace_jax import TraceError

pytestmark = pytest.mark.usefixtures("undrawn")
STAGE = "performance/loss<=0.5"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("runs"), {}
    variants = {
        "0": {"seed": 0},
        "1": {"seed": 1},
        "2": {"seed": 2},
        "rate": {"seed": 3, "optimiser": optax.sgd(0.3)},
        "setting": {"seed": 4, "settings": {"performance.examples": 9}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: "")
        for name, changes in variants.items():
            how = {
                "optimiser": optax.sgd(0.2),
                "checkpoint_every": 40,
                "measure_every": 1,
            } | changes
            out = folder / name / "trace"
            made[name] = train(
                dense_model(), dense_task(), out, 40, signals=[], stages=[STAGE], **how
            ).path
        for name in "01":
            made[f"outside {name}"] = out = folder / f"outside {name}" / "trace"
            analyse(
                dense_model(),
                dense_task(),
                made[name] / "checkpoints",
                out,
                signals=["performance"],
            )
    return made | {"copy": shutil.copytree(made["0"], folder / "copy" / "trace")}


def sizes(out):
    return {name: group["runs"] for name, group in findings(out)["groups"].items()}


@pytest.mark.parametrize("other", ["rate", "setting", "copy", "outside 1"])
def test_what_differs_in_more_than_its_seed_stays_apart(cli, runs, tmp_path, other):
    chosen, board = [runs["0"], runs["2"], runs[other]], tmp_path / "board"
    status, _, messages = cli("report", *chosen, f"--out={tmp_path}", f"--tensorboard={board}")
    assert (status, sorted(sizes(tmp_path).values())) == (0, [1, 2])
    assert ("they are one training" in messages) == (other == "copy")
    assert len(list(board.glob("*/trace/events*"))) == 3


def test_users_own_runs_are_pooled_only_as_declared(runs, tmp_path):
    own = [runs["outside 0"], runs["outside 1"]]
    compare(own, tmp_path)
    assert sizes(tmp_path) == {"outside 0/trace": 1, "outside 1/trace": 1}
    seeds = [open_run(runs[name]) for name in "012"]
    page = compare({"<i>mine": own, "seeds": seeds}, tmp_path).read_text()
    assert sizes(tmp_path) == {"<i>mine": 2, "seeds": 3}
    assert ("&lt;i&gt;mine" in page, "<i>" in page) == (True, False)
    times = [run.findings.stages[STAGE] for run in seeds]
    found = findings(tmp_path)["groups"]["seeds"]["times"][f"{STAGE} is complete"]
    assert len(set(times)) > 1
    expected = np.clip(scipy.stats.ttest_1samp(times, 0).confidence_interval(), 0, 40)
    assert [found["low"], found["high"]] == pytest.approx(expected)


def test_a_declared_group_that_the_folders_contradict(runs, tmp_path):
    for other, cause in (
        ("copy", "one training"),
        ("0", "one training"),
        ("setting", "performance.examples"),
    ):
        with pytest.raises(TraceError, match=cause):
            compare({"seeds": [runs["0"], runs[other]]}, tmp_path)
    with pytest.warns(UserWarning, match="pooled as declared, but differ in: optimiser"):
        compare({"seeds": [runs["0"], runs["rate"]]}, tmp_path)
