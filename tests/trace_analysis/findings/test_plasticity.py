from trace_analysis.findings.effects import Pair, Time, effect
from trace_analysis.findings.plasticity import averaged, window
from trace_analysis.findings.records import Delay, Fork, Plasticity, Window


def effects(by_step):
    """None is a fork that never completed the stage."""
    return [
        effect(
            "x", step, "B", [Pair(Time(d or 0, d is None), Time(0, False)) for d in delays], 10, 1
        )
        for step, delays in by_step.items()
    ]


def test_a_window_counts_censored_forks_and_is_not_closed_by_a_doubt():
    assert window(effects({0: [50], 10: [2], 20: [None], 30: [10]}), 10) == Window(20, 30)
    assert window(effects({0: [50, 52], 10: [0, 40], 20: [0, 1]}), 10) == Window(0, 20)


def test_seeds_are_averaged_from_each_anchor():
    def study(anchor, delays):
        forks = [
            Fork("x", step, dict.fromkeys("AB", Delay(delay or 0, censored=delay is None)))
            for step, delay in delays.items()
        ]
        return Plasticity("A", {"A": anchor, "B": 99}, 10, forks, {})

    mean = averaged([study(0, {0: 40, 20: 0}), study(5, {5: 20, 15: 10, 35: None})]).forks
    assert [(fork.step, fork.stages["B"]) for fork in mean] == [
        (0, Delay(30, False)),
        (10, Delay(15, False)),
        (20, Delay(2.5, True)),
    ]


def test_the_anchor_is_shown_only_if_a_freeze_may_have_delayed_it():
    def shown(delays):
        return Plasticity("B", {"B": 5, "C": 9}, 10, [], {}, effects({0: delays})).worth_showing

    assert (shown([0, 1]), shown([50, 52])) == (["C"], ["B", "C"])
