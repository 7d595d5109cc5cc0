"""What a signal is, the examples and states that it reads, and the built-in ones."""
