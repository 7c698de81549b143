"""Running a transformation on a private copy of the caller's graph, and building the result."""
