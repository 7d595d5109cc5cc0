"""From examples to batches: how they are packed, and which ones a step sees."""
