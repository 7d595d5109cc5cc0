import numpy as np

from helpers import series
from trace_analysis.report.document import Chart, Document, Line, Panel, Picture, Timeline
from trace_analysis.store.results import Key


def test_a_long_log_is_drawn_with_few_points_and_every_spike_and_gap():
    values = np.random.default_rng(0).normal(size=200_000)
    ups = np.arange(1, 199_000, 997)
    downs, gaps = ups + 1, ups + 2
    values[ups], values[downs], values[gaps] = 10, -10, np.nan
    whole = series(values)
    time = Timeline("step", 1, whole.steps)
    panel = Panel("", "", [Line("", whole, key=Key("log", "loss"))], time)
    (picture,) = Document("", time, [Picture("Loss", Chart([panel]))]).blocks
    drawn = picture.chart.lines[0].series
    assert len(drawn.steps) < 5_000
    assert {0, *ups, *downs, *gaps, 199_999} <= set(drawn.steps)
    np.testing.assert_array_equal(drawn.values, values[drawn.steps])
    assert "no spike is lost" in picture.caption
