"""Taking the writes out of one graph."""
