"""What a signal is, the rows that it reads, and the built-in ones."""
