"""State that several methods share, for runtimes that keep state and for those that do not."""
