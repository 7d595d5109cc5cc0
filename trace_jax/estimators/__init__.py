"""One module for each mathematical idea. They take arrays, losses or matrix-vector products."""
