"""Applying a decomposition table."""
