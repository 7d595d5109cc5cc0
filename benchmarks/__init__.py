"""Ours and the peers on the same work. Run `python -m benchmarks --help` from a clone."""
