import csv

from trace_analysis.store import export


def test_a_carriage_return_in_a_cell_starts_no_row(tmp_path):
    export.write_table(tmp_path / "a.csv", ["text"], [["a\r=cmd()"]])
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["text"], ["a\n=cmd()"]]
