import numpy as np
import pytest

from helpers import series
from trace_analysis.findings.stages import Stage, parse_stages, stage_in_words
from trace_analysis.store.results import Key


def test_a_stage_needs_three_in_a_row_on_its_grid():
    def completion(values, stage=None, **options):
        stage = stage or Stage("A", "events", "A")
        return stage.completion({Key("events", "A", "val"): series(values)}, **options)

    assert completion([0, 0.96, 0.96, 0.9, 0.95, 1, 1]) == 4
    assert completion([1, np.nan, 1, 1]) is None
    assert completion([0, 1, 1, 1, 1, 1, 1], every=2) == 2
    assert completion([3, 2, 1, 0, 0], *parse_stages("events/A<=2")) == 1


def test_a_stage_can_name_its_split_and_its_layer():
    metrics = {
        Key("probes", "pos/accuracy", split, layer): series([0] * start + [1] * 3)
        for start, (split, layer) in enumerate(
            [("val", "a"), ("val", "b"), ("train", "a"), ("train", "b")]
        )
    }
    names = ("", "@a", "/val", "/train", "/train@a", "/test")
    stages = [parse_stages(f"probes/pos/accuracy{name}>=1e+0")[0] for name in names]
    assert [stage.completion(metrics) for stage in stages] == [1, 0, 1, 3, 2, None]


def test_a_stage_that_was_cut_short_may_have_begun_at_its_last_passes():
    stage = Stage("s", "signal", "metric")
    assert stage.earliest(series([0, 1, 0, 1, 1]), 1, end=4) == 3
    assert stage.earliest(series([0, 1, 1, 0]), 1, end=4) == 4


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("performance/loss/val<=2.6", "“validation loss ≤ 2.6”"),
        ("probes/pos/accuracy@layer_1>=0.9", "“pos/accuracy in layer_1 ≥ 0.9”"),
        ("B|A", "B|A"),
    ],
)
def test_a_threshold_is_named_in_words(name, words):
    assert stage_in_words(name) == words
