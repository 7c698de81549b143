"""Finding a way from a graph's ops to those of a backend, and cleaning up after it."""
