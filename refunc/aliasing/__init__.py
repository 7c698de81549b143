"""Alias analysis: which tensors share a storage. Nothing here edits a graph."""
