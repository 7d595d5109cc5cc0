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
