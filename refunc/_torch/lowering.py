"""What lowering to a set of ops asks of torch."""
