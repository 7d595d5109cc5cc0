"""What the series say: landmarks, stages, the crossing, and their spread over seeds."""
