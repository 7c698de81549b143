"""Tensors as data, and edits held aside."""
