"""Lowering a graph to the ops, ranks and dtypes of a backend."""
