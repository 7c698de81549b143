"""Tensor metadata as plain data, and graph edits that are drafted before they are applied."""
