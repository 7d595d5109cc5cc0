"""What the series say, as typed records. `summary.py` is where one run's findings come from."""
