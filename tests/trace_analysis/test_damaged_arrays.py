"""NumPy takes any file that it does not know for a pickle, and advises loading it unsafely."""

import numpy as np

from helpers import dense_model, dense_task, weights
from trace_analysis import analyse, open_run


def test_a_damaged_npz_is_not_called_a_pickle(tmp_path, undrawn, recwarn):
    (saved := tmp_path / "saved").mkdir()
    np.savez(saved / "step_0.npz", **weights(0)["params"])
    (saved / "step_1.npz").write_text("damaged")
    analyse(dense_model(), dense_task(), saved, tmp_path / "run", signals=["performance"])
    (tmp_path / "run" / "data.npz").write_text("damaged")
    text = open_run(tmp_path / "run")._repr_html_()
    assert (text.count("not a zip file"), "pickle" in text) == (2, False)
