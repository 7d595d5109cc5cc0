"""The files in `tables/` hold numbers, whole and with their errors."""

import re

import numpy as np
import pytest
import scipy.special

import circuits
from helpers import read_rows
from made_up import compared, table
from trace_analysis import analyse, open_run
from trace_jax import Trajectory

_WORDS = {"series", "what", "first", "second", "part", "fed by", "group", "label", "typical"}
_WORDS |= {"context", "target"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def forming(at):
        return lambda step: circuits.weights(induction=0.3 * scipy.special.expit((step - at) / 50))

    folder, model = tmp_path_factory.mktemp("tables"), circuits.model()
    how = {"signals": ["performance", "heads", "tokens"], "settings": {"heads.repeats": 8}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: None)
        for name, at in (("a", 1250), ("b", 1350)):
            saved = Trajectory(range(0, 2100, 100), forming(at))
            analyse(model, circuits.task(), saved, folder / name, **how)
        compared(folder, [folder / "a", folder / "b"])
    return folder


def test_no_number_is_written_as_text(folder):
    paths = sorted(folder.glob("*/tables/*.csv"))
    assert len(paths) > 12
    for path in paths:
        for row in table(path.parent.parent, path.stem):
            for name, cell in row.items():
                if name not in _WORDS and re.search(r"\d", cell):
                    assert re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", cell), (path.name, name)


def test_a_value_has_its_error_and_every_digit(folder):
    rows = {row["split"]: row for row in table(folder / "a", "performance-at")}
    (stored,) = read_rows(
        folder / "a", step="2000", signal="performance", metric="loss", split="val"
    )
    assert (rows["val"]["loss"], rows["val"].get("loss stderr")) == (
        stored["value"],
        stored["stderr"],
    )
    last = {"step": "2000", "metric": "perplexity", "split": "val"}
    finals = [float(read_rows(folder / name, **last)[0]["value"]) for name in "ab"]
    (mean,) = table(folder / "out", "validation")
    assert float(mean["perplexity stderr"]) == pytest.approx(np.ptp(finals) / 2)


def test_steps_changes_and_p_values_are_those_of_the_findings(folder):
    found = open_run(folder / "a").findings
    (fall,) = found.transitions[0].landmarks
    row = table(folder / "a", "landmarks")[0]
    assert (row["after step"], row["by step"]) == (str(fall.before), str(fall.after))
    assert (float(row["change"]), float(row["p"]), fall.after > 1000) == (
        fall.size,
        fall.p_value,
        True,
    )
    (explained,) = (one for one in found.explanations if one.moment.before == fall.before)
    start = f"the-attention-of-heads-between-steps-{fall.before:,}".replace(",", "-")
    score, row = explained.heads[0].shifts[0], table(folder / "a", start)[0]
    columns = (f"induction score {end}" for end in ("before", "after", "change stderr"))
    assert [float(row[name]) for name in columns] == [score.start, score.end, score.error]
