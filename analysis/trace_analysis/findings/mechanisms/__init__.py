"""What changed with each transition in performance: which heads, and on which tokens."""
