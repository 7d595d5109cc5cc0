from trace_analysis.findings.plasticity import averaged, window
from trace_analysis.findings.records import Delay, Fork, Plasticity, Window


def test_windows_count_censored_forks_and_average_from_each_anchor():
    def study(anchor, delays):
        forks = [
            Fork("x", step, dict.fromkeys("AB", Delay(delay or 0, censored=delay is None)))
            for step, delay in delays.items()
        ]
        return Plasticity("A", {"A": anchor, "B": 99}, 10, forks, {})

    assert window(study(0, {0: 50, 10: 2, 20: None, 30: 10}).forks, "B", 10) == Window(20, 30)
    mean = averaged([study(0, {0: 40, 20: 0}), study(5, {5: 20, 15: 10, 35: None})]).forks
    assert [(fork.step, fork.stages["B"]) for fork in mean] == [
        (0, Delay(30, False)),
        (10, Delay(15, False)),
        (20, Delay(2.5, True)),
    ]
