import numpy as np
import pytest

from trace_analysis import Reading
from trace_analysis.replay.readings import as_result
from trace_jax import TraceError


@pytest.mark.parametrize(
    ("readings", "message"),
    [
        ([Reading("a", 1.0), Reading("a", 2.0)], "gives a 2 times"),
        ([Reading("a", np.ones(2), labels=("x", "x"))], "gives a/x 2 times"),
        ([Reading("a", 1.0), Reading("a", np.ones(2), dims=("d",))], "gives a 2 times"),
        ([Reading("a", 1 + 2j)], "is complex"),
    ],
)
def test_what_a_row_cannot_hold_is_refused(readings, message):
    with pytest.raises(TraceError, match=message):
        as_result(readings)


def test_a_masked_entry_is_undefined_and_a_real_eigenvalue_is_real():
    masked = Reading("a", np.ma.masked_equal([1, 2], 2), labels=("x", "y"))
    rows = as_result([masked, Reading("b", 3 + 0j)]).rows
    np.testing.assert_array_equal([row.value for row in rows], [1, np.nan, 3])
