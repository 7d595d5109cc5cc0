"""A study is told from the descriptions of its forks, whatever they changed."""

import re

import numpy as np
import pytest

from trace_analysis.findings.records import (
    Delay,
    Effect,
    Findings,
    Fork,
    ForkTest,
    Plasticity,
    Window,
)
from trace_analysis.report import forks, page, paper
from trace_analysis.report.document import Bullets, Document, Timeline
from trace_analysis.report.words import in_columns

TIME = Timeline("step", 1, np.arange(0, 800, 10))
DESCRIBED = {"layer_0": "layer_0 frozen", "rate-2": "the learning rate × 2"}


def effect(step, delay, verdict, name="layer_0", replicates=3):
    ends = (delay - 1, delay + 2) if replicates > 1 else (None, None)
    return Effect(name, step, "B", delay, *ends, verdict, replicates, 0, 0)


def study_of(*effects):
    made = [Fork(e.layer, e.step, {"B": Delay(e.delay, False)}) for e in effects]
    windows = {"B": {e.layer: Window(None, e.step) for e in effects}}
    return Plasticity("A", {"A": 1, "B": 50}, 10, made, windows, list(effects))


def claims_of(study=None, tests=()):
    findings = Findings({}, (), None, study, None, {}, {}, (), (), fork_tests=tests)
    return list(forks.claims(findings, DESCRIBED, TIME))


def told(*effects):
    return " ".join(claim.text for claim in claims_of(study_of(*effects)))


def test_a_fork_after_a_stage_is_not_told_as_evidence_on_it():
    late = told(effect(60, 0, "no_effect"))
    both = told(*(effect(at, 0, "no_effect") for at in (20, 30, 50)))
    assert ("already complete at 1 of the 1" in late, "tolerance" in late) == (True, False)
    assert re.search("In 2 of 2 tested.*layer_0 frozen from step 20.*complete at 1 of the 3", both)
    delayed = told(effect(50, 30, "delayed"))
    assert delayed.startswith("B was delayed with layer_0 frozen from step 50")


@pytest.mark.parametrize(
    ("ends", "censored", "text"),
    [
        ((30, None), (1, 0), "at least 40 steps, 95% interval 30 or more"),
        ((None, 50), (0, 1), "at most 40 steps, 95% interval 50 or less"),
        ((None, None), (1, 1), "of unknown size"),
    ],
)
def test_a_delay_that_is_only_a_bound_says_which(ends, censored, text):
    found = Effect("layer_0", 0, "B", 40, *ends, "unresolved", 3, *censored)
    assert forks.size_of_delay(found, TIME).startswith(text)


@pytest.mark.parametrize(
    ("found", "size"),
    [
        (effect(5, -30, "hastened", "rate-2"), "30 steps, 95% interval 28 to 31"),
        (effect(5, -30, "unresolved", "rate-2", replicates=1), "30 steps"),
        (
            Effect("rate-2", 5, "B", -30, None, -20, "hastened", 3, 0, 1),
            "at least 30 steps, 95% interval 20 or more",
        ),
    ],
)
def test_a_stage_that_came_sooner_is_told_with_how_much_sooner(found, size):
    assert f"B came sooner with the learning rate × 2 from step 5 ({size})." in told(found)
    assert not re.search("delay|later|tolerance", told(found))


def test_a_head_whose_freezing_hastens_a_transition_is_not_said_to_delay_it():
    test = ForkTest(10, 20, ("L0H1",), (), 10, (effect(5, -30, "hastened", "L0H1"),))
    text = "Of the candidates, freezing L0H1 brings it sooner (30 steps, 95% interval 28 to 31)."
    assert text in [claim.text for claim in claims_of(tests=(test,))]


def test_nothing_in_a_study_of_the_rate_speaks_of_freezing_or_layers():
    outcomes = [(30, "delayed"), (-30, "hastened"), (0, "no_effect"), (9, "unresolved")]
    effects = [effect(at, *outcome, "rate-2") for at, outcome in enumerate(outcomes)]
    late, single = effect(60, 0, "no_effect", "rate-2"), effect(9, 20, "unresolved", "rate-2", 1)
    study = study_of(*effects, single, late)
    picture, windows, delays = forks.study_blocks({"": study}, DESCRIBED, TIME)
    document = Document("run", TIME, [Bullets(claims_of(study)), picture, windows, delays])
    text = page.rendered(document).partition("<main>")[2].partition("</main>")[0]
    drawn = paper.draw(picture.chart).findobj(lambda part: hasattr(part, "get_text"))
    for words in (text, " ".join(part.get_text() for part in drawn)):
        assert "the learning rate × 2" in words
        assert not re.search("(?i)freez|frozen|layer", words)
    assert list(document.pictures()) == ["plasticity-windows"]
    header, _, sooner, *_ = in_columns(delays.header, delays.rows)
    row = dict(zip(header, sooner, strict=True))
    assert (row["fork"], row["delay"], row["verdict"]) == ("rate-2", -30, "hastened")


def test_several_seeds_get_a_panel_for_their_mean_and_a_column_for_the_run():
    studies = {
        seed: study_of(effect(5, delay, "delayed")) for seed, delay in (("a", 20), ("b", 40))
    }
    picture, windows, delays = forks.study_blocks(studies, DESCRIBED, TIME)
    drawn = {panel.title: panel.lines[0].estimates[0].delay for panel in picture.chart.panels}
    assert drawn == {"B, mean of seeds": 30, "B, a": 20, "B, b": 40}
    for table in (windows, delays):
        assert [row[0] for row in in_columns(table.header, table.rows)] == ["run", "a", "b"]
