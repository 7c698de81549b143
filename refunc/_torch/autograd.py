"""Autograd, and the signature of its graphs."""
