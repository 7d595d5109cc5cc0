import numpy as np
import pytest

from helpers import series
from trace_analysis.findings.summary import last_fall_below


def test_the_crossing_does_not_depend_on_the_axes():
    falling, rising = np.array([4.0, 3, 2, 1, 0]), np.array([0.0, 1, 3, 4, 4])
    for scale in (1, 1000):
        assert last_fall_below(series(scale * falling + 7), series(rising)) == (
            pytest.approx(5 / 3),
            1,
        )
    assert last_fall_below(series(rising), series(falling)) == (None, 1)
    assert last_fall_below(series(0 * rising), series(rising)) == (None, 0)
