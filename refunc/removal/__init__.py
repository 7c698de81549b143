"""Functionalization: taking the writes out of one graph."""
