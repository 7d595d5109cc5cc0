"""Values read by column are those that are read a row at a time."""

import numpy as np

from trace_analysis.report.thinning import envelope
from trace_analysis.store.results import Measured, collect, rows_of, series_of, sheets_of


def test_series_are_the_same_where_rows_come_and_go():
    rng, found = np.random.default_rng(0), []
    for signal in "ab":
        for step in range(40):
            labels = ["xyz", "zx", ""][rng.choice(3, p=[0.7, 0.2, 0.1])]
            values = [None if rng.random() < 0.2 else rng.random() for _ in labels]
            rows = [
                ["m", "val", "", label, x, x and x / 2, "" if x else "undefined"]
                for label, x in zip(labels, values, strict=True)
            ]
            found.append((step, signal, rows))
    one_by_one = collect(Measured(*at, row) for *at, rows in found for row in rows_of(rows))
    by_column = series_of(sheets_of(found))
    assert list(by_column) == list(one_by_one) and len(by_column) == 6
    np.testing.assert_equal(by_column, one_by_one)


def test_a_bands_envelope_keeps_its_ends_its_spike_and_its_gap():
    x, low = np.arange(5000.0), np.random.default_rng(0).random(5000)
    low[1234], low[4000] = -9, np.nan
    at, lows, highs = envelope(x, low, low + 1, 200)
    assert len(at) <= 200 and (at[0], at[-1]) == (0, 4999)
    assert np.nanmin(lows) == -9 and abs(at[np.nanargmin(lows)] - 1234) < 20
    assert np.nanmax(highs) > 1.99 and np.isnan(highs).sum() == 1
