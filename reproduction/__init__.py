"""The tables and figures of docs/reproduction.md."""
