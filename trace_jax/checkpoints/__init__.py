"""Trajectories on disk: writing ours, and reading anyone's."""
