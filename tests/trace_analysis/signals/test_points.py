import numpy as np

from helpers import small_model
from trace_analysis.signals.study import PointSettings, Study, choose_points, hidden_points
from trace_data import Split, Task


def test_points_leave_out_padding_and_repeated_prefixes():
    inputs, lengths = np.array([[1, 2, 3], [1, 2, 4], [5, 6, 0], [1, 2, 3]]), np.array([3, 3, 2, 3])
    split = Split(inputs, inputs, lengths=lengths)
    task = Task({"train": split, "val": split})
    model, variables = small_model(task)
    states = np.asarray(model.apply(variables, inputs)[1]["layer_0"]) * split.weights[..., None]
    expected = {
        "sentence": (states.sum(1)[:3] / lengths[:3, None], 1),
        "flat": (states.reshape(4, -1)[:3], 1),
        "token": (np.vstack([states[0], states[1, 2:], states[2, :2]]), 5),
    }
    for kind, (points, repeats) in expected.items():
        chosen, _, dropped = choose_points(
            Study(model, task, variables), PointSettings(points=kind)
        )
        found = hidden_points(model, variables, chosen)["layer_0"]
        np.testing.assert_allclose(np.sort(found, 0), np.sort(points, 0), atol=1e-5)
        assert dropped == repeats
