"""Putting writes back into a functional graph, where that is safe and saves a copy."""
