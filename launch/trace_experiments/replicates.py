"""How many replicates a freeze has by default. `--help` reads it, and must not import JAX."""

# With fewer, most parts that delay nothing stay unresolved: see docs/calibration.md#forks.
REPLICATES = 8
