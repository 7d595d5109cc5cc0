import numpy as np
import pytest

from helpers import series
from trace_analysis.findings.summary import changes, last_fall_below


def test_a_turn_within_the_standard_error_is_not_reported():
    step = series([0] * 8 + [1] * 8)
    (change,) = changes(step._replace(errors=np.full(16, 0.4), notes={8: "unconverged"}))
    assert (change.after, change.value_after, change.flagged) == (8, 1, True)
    assert changes(step._replace(errors=np.full(16, 0.6))) == ()


def test_the_crossing_does_not_depend_on_the_axes():
    falling, rising = np.array([4.0, 3, 2, 1, 0]), np.array([0.0, 1, 3, 4, 4])
    for scale in (1, 1000):
        assert last_fall_below(series(scale * falling + 7), series(rising)) == (
            pytest.approx(5 / 3),
            1,
        )
    assert last_fall_below(series(rising), series(falling)) == (None, 1)
    assert last_fall_below(series(0 * rising), series(rising)) == (None, 0)
