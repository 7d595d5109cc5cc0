import pytest
import scipy.stats

from trace_analysis.findings.effects import Pair, Time, effect


def judged(frozen, twins, resolution=1):
    """A negative time is censored."""
    pairs = [Pair(*(Time(abs(t), t < 0) for t in pair)) for pair in zip(frozen, twins, strict=True)]
    return effect("layer", 0, "stage", pairs, tolerance=10, resolution=resolution)


def test_the_interval_is_that_of_a_paired_t_test():
    frozen, twins = [140, 95, 190, 120], [100, 60, 148, 90]
    found = judged(frozen, twins)
    expected = scipy.stats.ttest_rel(frozen, twins).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert (found.delay, found.verdict) == (36.75, "delayed")


def test_forks_that_were_all_given_up_prove_less_where_luck_is_great():
    steady, lucky = ([100, 103, 97], [60, 100, 140])
    found = [judged([-(time + 22) for time in twins], twins) for twins in (steady, lucky)]
    assert [one.verdict for one in found] == ["delayed", "unresolved"]


def test_delays_that_tie_are_known_no_better_than_the_measuring_interval():
    found = judged([120] * 3, [100] * 3, resolution=10)
    assert (found.low, found.high, found.verdict) == (10, 30, "unresolved")
    assert judged([100] * 3, [100] * 3, resolution=10).verdict == "no_effect"


@pytest.mark.parametrize(
    ("frozen", "twins", "verdict", "bounded"),
    [
        ([101, 99, 100], [100, 100, 100], "no_effect", (True, True)),
        ([130, 90, 120], [100, 100, 100], "unresolved", (True, True)),
        ([900], [100], "unresolved", (False, False)),
        ([-150, -150, 148], [100, 100, 100], "delayed", (True, False)),
        # Forks that were given up early could have been late by any amount.
        ([-102, -102, -102], [100, 100, 100], "unresolved", (True, False)),
        ([-200, -200, -200], [-200, -200, -200], "unresolved", (False, False)),
    ],
)
def test_verdicts(frozen, twins, verdict, bounded):
    found = judged(frozen, twins)
    assert (found.verdict, (found.low is not None, found.high is not None)) == (verdict, bounded)
