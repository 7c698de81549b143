"""Falling back to torch's own tracers and functionalization, with the workarounds that they need."""
