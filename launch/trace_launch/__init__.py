"""The `trace-jax` command: flags, presets, and the order of the stages."""
