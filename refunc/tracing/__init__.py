"""The tracer: one run of a model on fake tensors, as a graph of the ops that it calls."""
