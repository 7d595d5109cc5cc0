import numpy as np
import pytest

from trace_jax.estimators import attention


def test_an_even_head_with_a_window_has_the_highest_entropy_on_a_later_branch_too():
    branches = np.array([[0, 0, 0, 1, 1, 1, 2, 2, 2]])
    positions = np.array([0, 1, 2, 3, 4, 5, 3, 4, 5])
    back = positions[:, None] - positions
    seen = (branches == 0) | (branches == branches.T)
    reached = seen & (back >= 0) & (back < 3)
    shares = (reached / reached.sum(1, keepdims=True))[None, None].astype(np.float32)
    rows = attention.Rows(np.zeros_like(branches), branches)
    found = attention.entropy(shares, attention.visible(shares, rows), rows, 1)
    assert found.uniform[0] == pytest.approx(np.log(2) + 7 * np.log(3))
    assert found.total[0, 0] == pytest.approx(found.uniform[0])
