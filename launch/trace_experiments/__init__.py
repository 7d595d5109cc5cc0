"""Training, resuming, sweeping and freezing."""
