from trace_analysis.report.words import numbers


def test_close_values_get_the_digits_that_tell_them_apart():
    assert [float(text) for text in numbers([12.0001, 12.0003])] == [12.0001, 12.0003]
    assert [float(text) for text in numbers([0.12345, 0.98765])] == [0.123, 0.988]
