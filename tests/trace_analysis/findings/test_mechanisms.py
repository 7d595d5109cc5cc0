import re

import numpy as np
import pytest
import scipy.special

import circuits
from calibration.mechanisms import ONE_GROUP, curves, grouped
from helpers import findings, task_of
from trace_analysis import analyse, open_run
from trace_analysis.findings.explanations import _jitter
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.tokens import token_losses
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Series
from trace_analysis.store.stored_run import StoredRun
from trace_data import Split, Task
from trace_jax import Trajectory, from_function, site


def test_planted_groups_are_found_though_the_mean_loss_hides_them():
    rng = np.random.default_rng(0)
    kinds = rng.choice(4, 2000, p=[0.45, 0.3, 0.05, 0.2])
    found = grouped(curves(np.array([120, 260, 450, 5000])[kinds] + rng.normal(0, 15, 2000), rng))
    assert [np.bincount(kinds[own]).argmax() for own in found] == [0, 1, 2]
    for kind, own in enumerate(found):
        assert (
            np.mean(kinds[own] == kind) > 0.85 < np.sum(kinds[own] == kind) / np.sum(kinds == kind)
        )


def test_groups_that_share_an_early_gain_are_told_apart():
    rng = np.random.default_rng(1)
    late = np.arange(2000) % 2
    losses = 3 * curves(np.full(2000, 40), rng, noise=0.03) + curves(
        250 + 150 * late, rng, noise=0.1
    )
    assert [late[own].mean().round(1) for own in grouped(losses)] == [0, 1]


@pytest.mark.parametrize("case", ONE_GROUP)
def test_one_group_is_found_where_there_is_one(case):
    assert [len(grouped(ONE_GROUP[case](np.random.default_rng(seed)))) for seed in range(3)] == [
        1
    ] * 3


def forming(step):
    """The previous-token head is there from the start, and the induction head comes at 100."""
    return circuits.weights(induction=0.3 * scipy.special.expit((step - 105) / 5))


def replayed(folder, model):
    signals, trajectory = ["performance", "heads", "tokens"], Trajectory(range(0, 190, 10), forming)
    settings = {"heads.repeats": 8}
    return analyse(model, circuits.task(), trajectory, folder, signals=signals, settings=settings)


def test_the_report_names_the_head_its_feeder_and_the_tokens(tmp_path, unrendered):
    page = replayed(tmp_path, circuits.model()).read_text()
    (found,) = open_run(tmp_path).findings.explanations
    assert found.moment.before < 105 < found.moment.after
    assert [(h.part, h.role, h.fed_by) for h in found.heads if h.role] == [
        ("L1H2", "induction", ("L0H1",))
    ]
    # The feeder's weights never change, though the model comes to need it.
    assert [head.part for head in found.heads if head.leads] == ["L1H2"]
    assert {head.part for head in found.heads if head.needed} == {"L1H2", "L0H1"}
    assert (found.gain.labels[0].label, found.gain.labels[0].share > 0.9) == ("repeated pair", True)
    example = found.gain.examples[0]
    assert f"{example.context.split()[-1]} {example.target}" in example.context
    assert "head L1H2 became an induction head" in page
    assert ("not a cause" in page, "&lt;w1&gt;" in page, "<w1>" in page) == (True, True, False)
    assert len(findings(tmp_path)["token_groups"]["learned"]) == 1


def test_what_the_model_needs_is_not_told_as_what_training_changed(tmp_path, undrawn):
    """Only the last block is ever updated. It comes to use the first, whose cost then soars."""

    def forward(params, x):
        first = site(x[:, None] @ params["first"], "feed_forward")
        idle = site(0 * first, "feed_forward") + site(0 * first, "feed_forward")
        return site(params["last"] * (first + idle), "feed_forward")[:, 0]

    def saved(step):
        last = np.float32(4 * scipy.special.expit((step - 105) / 3) + step / 1e4)
        return {"params": {"first": np.eye(2, dtype=np.float32), "last": last}}

    points = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    model, task = from_function(forward), task_of(points, points.argmax(1))
    trajectory, signals = Trajectory(range(0, 200, 10), saved), ["performance", "heads"]
    page = analyse(model, task, trajectory, tmp_path, signals=signals).read_text()
    told = dict(re.findall(r"(?s)<dt>(.*?)</dt>(.*?)</dd>", page))
    assert not re.search("feed_forward|blation", told["Changed inside"])
    assert "The model needs" not in told
    folded = page[page.index("as tables</summary>") :]
    assert re.search(r"(?s)<td>feed_forward_0</td>.*not where training acted", folded)
    (found,) = findings(tmp_path)["explanations"]
    assert {(block["strength"], block["leads"]) for block in found["blocks"]} == {(0, False)}
    needed = {block["part"] for block in found["blocks"] if block["needed"]}
    assert needed == {"feed_forward_0", "feed_forward_3"}


def test_moving_a_site_measures_the_heads_again(tmp_path, undrawn):
    def only(kinds):
        model = circuits.model(mark=lambda x, kind: site(x, kind) if kind in kinds else x)
        analyse(model, circuits.task(), Trajectory([0], forming), tmp_path, signals=["heads"])
        return set(open_run(tmp_path).metrics.metric)

    assert "ablation" not in only(["attention"])
    assert "ablation" in only(["attention", "heads"])


def test_shares_are_of_the_net_gain_in_the_weighted_loss(tmp_path, undrawn):
    """Of three kinds of token, one churns, one gains much but has little weight, and one gains."""
    kinds = np.arange(300) % 3
    gains = np.choose(kinds, [np.resize([2, -2], 300), 3, 1]).astype(np.float32)
    labelled = {"target_annotations": {"kind": kinds}}
    split = Split(gains[:, None], 0 * gains, np.where(kinds == 1, 0.01, 1), **labelled)
    task = Task({"train": split, "val": split}, labels={"kind": ["churn", "light", "real"]})
    model = from_function(lambda w, x: 5 - w * x[:, 0], criterion=lambda y, t: y + t)
    saved = Trajectory(range(20), lambda step: {"params": np.float32((step > 9) + step * 1e-5)})
    analyse(model, task, saved, tmp_path, signals=["performance", "tokens"])
    gain = token_losses(Glossary(StoredRun(RunFolder(tmp_path)))).gain(9, 10)
    assert [(x.label, round(x.share, 2)) for x in gain.labels] == [("real", 0.97)]


def test_a_head_that_gives_up_its_role_has_changed(tmp_path, undrawn):
    model = circuits.model(mark=lambda x, kind: site(x, kind) if kind == "attention" else x)
    saved = Trajectory(range(0, 190, 10), lambda step: forming(180 - step))
    analyse(model, circuits.task(), saved, tmp_path, signals=["performance", "heads"])
    (found,) = open_run(tmp_path).findings.explanations
    assert [(head.part, head.role) for head in found.heads if head.leads] == [("L1H2", "")]


def test_six_checkpoints_that_zigzag_give_a_head_an_error_and_a_clean_step_gives_none():
    def error(*values):
        return _jitter(Series(np.arange(6), np.array(values), np.zeros(6), {}), (2, 3), 0.001)

    assert error(0.1, 0.4, 0.1, 0.5, 0.2, 0.4) > 0.2
    assert error(0.1, 0.1, 0.1, 0.5, 0.5, 0.5) == 0
