"""Sizes of weight arrays, in NumPy and double precision."""

from typing import Any

import numpy as np
import scipy.sparse.linalg

_MOST_DENSE = 128  # rows or columns; beyond that, iterating finds one singular value sooner
_BLOCK = 2**20  # entries that are widened at a time


def squared_distance(array: Any, other: Any = None) -> float:
    """From `other`, or from 0."""
    flat, total = np.ravel(array), 0.0
    origin = None if other is None else np.ravel(other)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.result_type(flat, np.float64))
        block -= 0 if origin is None else origin[start : start + _BLOCK]
        total += np.vdot(block, block).real
    return float(total)


def largest_singular_value(matrix: np.ndarray) -> float:
    if not 0 < (largest := np.abs(matrix).max()) < np.inf:
        return float(largest)
    scaled = matrix / largest
    if min(matrix.shape) <= _MOST_DENSE:
        tall = (scaled if len(scaled) > scaled.shape[1] else scaled.T).astype(
            np.result_type(scaled, np.float64)
        )
        return float(largest) * float(np.linalg.eigvalsh(tall.conj().T @ tall)[-1]) ** 0.5
    start = np.random.default_rng(0).standard_normal(min(matrix.shape)).astype(scaled.dtype)
    (top,) = scipy.sparse.linalg.svds(scaled, 1, tol=1e-2, v0=start, return_singular_vectors=False)
    return float(largest) * float(top)
