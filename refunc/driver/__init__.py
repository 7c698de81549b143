"""From the caller's graph, and back to it."""
