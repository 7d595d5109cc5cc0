import numpy as np

from helpers import series
from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.store.metrics import Key


def test_a_stage_needs_three_in_a_row_on_its_grid():
    def completion(values, stage=None, **options):
        stage = stage or Stage("A", "events", "A")
        return stage.completion({Key("events", "A", "val"): series(values)}, **options)

    assert completion([0, 0.96, 0.96, 0.9, 0.95, 1, 1]) == 4
    assert completion([1, np.nan, 1, 1]) is None
    assert completion([0, 1, 1, 1, 1, 1, 1], every=2) == 2
    assert completion([3, 2, 1, 0, 0], *parse_stages("events/A<=2")) == 1
