"""What the series say: change points, stages, the crossing, and their spread over seeds."""
