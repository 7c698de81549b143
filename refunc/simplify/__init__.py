"""Erasing the calls that nothing can observe."""
