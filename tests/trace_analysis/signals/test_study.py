import numpy as np

import trace_jax
from trace_analysis import Signal, Study
from trace_data import Split, Task


def test_the_default_batch_shrinks_for_long_sequences_and_a_requested_one_does_not():
    tokens = np.zeros((8, 2048), int)
    split = Split(tokens, tokens)
    study = Study(trace_jax.Model(None), Task({"train": split, "val": split}), {})
    default, _ = Signal("any", print).prepare(study, None)
    assert len(default.inputs) == 2
    assert len(study.batch("val", 8).inputs) == 8
