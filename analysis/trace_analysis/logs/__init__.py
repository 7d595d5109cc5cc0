"""What other trainers and evaluators logged, read as series over steps."""
