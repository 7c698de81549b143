"""Who shares with whom. Nothing here edits a graph."""
