"""Models: what one is, adapters for yours, their preflight, and our own two."""
