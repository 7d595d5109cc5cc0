"""How far a series goes to and fro between checkpoints, which more examples do not lessen."""

import numpy as np

_LEAST_POINTS = 5  # with fewer, one true turn would pass for the usual swing


def usual_swing(values: np.ndarray) -> float:
    """The upper quartile of how far a value lies outside the range of its two neighbours.

    It is 0 for a curve that seldom turns, however steep, and about the deviation of white noise.
    """
    if len(values) < _LEAST_POINTS:
        return 0.0
    middles = np.median([values[:-2], values[1:-1], values[2:]], axis=0)
    return float(np.quantile(np.abs(values[1:-1] - middles), 0.75, method="lower"))
