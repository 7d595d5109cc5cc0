import types

import pytest
import scipy.stats

from trace_analysis.findings.records import Change, Watched
from trace_analysis.findings.seeds import across_seeds
from trace_analysis.store.metrics import Key


def test_lags_are_paired_within_seeds():
    def findings(first, second):
        turns = [
            Watched(
                title,
                Key("", ""),
                9,
                (Change("transition", step - 5, step + 5, 1, 9, 0, (), False),),
            )
            for title, step in (("x", first), ("y", second))
        ]
        return types.SimpleNamespace(transitions=turns, stages={"A": None})

    found = across_seeds([findings(100, 150), findings(400, 445), findings(900, 955)])
    (lag,) = found.lags
    expected = scipy.stats.ttest_rel([150, 445, 955], [100, 400, 900]).confidence_interval()
    assert (lag.first, lag.clear) == ("x rises", True)
    assert (lag.low, lag.high) == pytest.approx(expected)
    assert found.times["x rises"].high > found.times["y rises"].mean
    assert not across_seeds([findings(100, 102)] * 3).lags[0].clear


def test_two_falls_are_matched_by_time_whichever_is_the_larger():
    def findings(*falls):
        found = [Change("transition", at - 5, at + 5, -size, 9, 0, (), False) for at, size in falls]
        return types.SimpleNamespace(transitions=[Watched("x", Key("", ""), 9, found)], stages={})

    seeds = [findings((200, 0.26), (600, 0.28)), findings((210, 0.36), (620, 0.2))]
    times = across_seeds([*seeds, findings((610, 0.1)), findings((190, 0.3))]).times
    assert {name: (at.seeds, at.mean) for name, at in times.items()} == {
        "x falls": (3, 200),
        "x falls (no. 2 by size)": (3, 610),
    }
